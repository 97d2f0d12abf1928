package exports

import (
	"errors"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func wantNow(t *testing.T, e *Export, addr netip.Addr, want error) {
	t.Helper()
	if _, err := e.MatchNow(addr); !errors.Is(err, want) {
		t.Fatalf("%v gives %v, want %v", addr, err, want)
	}
}

func nthAddress(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{172, byte(n >> 16), byte(n >> 8), byte(n)})
}

var desk = netip.MustParseAddr("10.1.0.50")

func TestCallsShareOneLookup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		e, release := export(t, "desk", d), d.stall()
		var calls sync.WaitGroup
		for range 50 {
			calls.Go(func() { wantMatch(t, e, "10.1.0.50", "desk") })
		}
		synctest.Wait()
		wantNow(t, e, desk, ErrWouldBlock)
		release()
		calls.Wait()
		if n := d.count("desk"); n != 1 {
			t.Errorf("asked %d times", n)
		}
	})
}

func TestBusyClientNeverWaitsAndChangesArrive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		e := export(t, "desk", d)
		wantMatch(t, e, "10.1.0.50", "desk")
		for range 60 {
			time.Sleep(time.Minute)
			wantNow(t, e, desk, nil)
		}
		synctest.Wait()
		if n := d.count("desk"); n != 13 {
			t.Errorf("asked %d times in an hour, want once and then every five minutes", n)
		}
		d.set("desk", "10.1.0.51")
		time.Sleep(foundLife.expire)
		wantMatch(t, e, "10.1.0.50", ErrRefused)
		wantMatch(t, e, "10.1.0.51", "desk")
	})
}

func TestNewHostIsSoonAdmitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		e := export(t, "new*", d)
		wantMatch(t, e, "10.8.0.1", ErrRefused)
		d.set("10.8.0.1", "new1")
		d.set("new1", "10.8.0.1")
		wantMatch(t, e, "10.8.0.1", ErrRefused)
		time.Sleep(missingLife.expire)
		wantMatch(t, e, "10.8.0.1", "new*")
	})
}

func TestOutageKeepsKnownClients(t *testing.T) {
	for _, clients := range []string{"desk", "*.lab.example", "@trainers"} {
		synctest.Test(t, func(t *testing.T) {
			d := lab()
			e := export(t, clients, d)
			wantMatch(t, e, "10.1.0.50", clients)
			d.fail("*", true)
			for range 10 {
				time.Sleep(time.Hour)
				wantMatch(t, e, "10.1.0.50", clients)
			}
		})
	}
}

// A name server that is down more often stays silent than refuses.
func TestSilentOutageKeepsKnownClients(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		e := export(t, "desk", d)
		wantMatch(t, e, "10.1.0.50", "desk")
		defer d.stall()()
		for range 3600 {
			time.Sleep(time.Second)
			wantNow(t, e, desk, nil)
		}
	})
}

func TestSilentOutageHoldsNoNeighbourUp(t *testing.T) {
	for _, clients := range []string{"retired", "*.lab.example", "@trainers"} {
		for _, knownBefore := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				d := lab()
				e, neighbour := export(t, clients+"(rw,no_root_squash) *(rw)", d), nthAddress(1)
				if knownBefore {
					wantMatch(t, e, neighbour.String(), "*")
					time.Sleep(time.Hour)
				}
				defer d.stall()()
				wantMatch(t, e, neighbour.String(), "*")
				for range 600 {
					time.Sleep(time.Second)
					wantNow(t, e, neighbour, nil)
				}
				time.Sleep(time.Hour)
				wantMatch(t, e, neighbour.String(), "*")
			})
		}
	}
}

func TestReloadDuringOutageKeepsKnownClients(t *testing.T) {
	for _, clients := range []string{"desk", "*.lab.example", "@trainers"} {
		s, d := newSite(t), lab()
		table, _, err := s.load(t, "$R/a *(ro) "+clients+"(rw)", d)
		must(t, err)
		wantMatch(t, table.Exports()[0], "10.1.0.50", clients)
		reload := func() *Export {
			table, _, err = Load(s.expand("$R/exports"), Config{Resolver: d, Previous: table})
			must(t, err)
			return table.Exports()[0]
		}
		d.fail("*", true)
		wantMatch(t, reload(), "10.1.0.50", clients)
		d.fail("*", false)
		d.set("desk")
		d.set("10.1.0.50")
		wantMatch(t, reload(), "10.1.0.50", "*")
	}
}

// A resolver turns to its second server after five seconds.
func TestSlowAnswerCostsNoRights(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		time.AfterFunc(5*time.Second, d.stall())
		wantMatch(t, export(t, "desk(rw) *(ro)", d), "10.1.0.50", "desk")
	})
}

func TestFailureIsNotRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		d.fail("*", true)
		e := export(t, "desk", d)
		wantMatch(t, e, "10.1.0.50", ErrLookup)
		d.fail("*", false)
		time.Sleep(failedLife.refresh)
		_, _ = e.MatchNow(desk) // it starts the look-up
		synctest.Wait()
		wantNow(t, e, desk, nil)
	})
}

func TestWaitIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		defer d.stall()()
		start := time.Now()
		wantMatch(t, export(t, "desk", d), "10.1.0.50", ErrLookup)
		if waited := time.Since(start); waited != maxLookupWait {
			t.Errorf("waited %v", waited)
		}
	})
}

func TestStrangersCauseBoundedWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := lab()
		table := table(t, "$R/a gpu*\n$R/b desk", d)
		release := d.stall()
		for i := range maxPendingPeers {
			wantNow(t, table.Exports()[0], nthAddress(i), ErrWouldBlock)
		}
		wantNow(t, table.Exports()[0], nthAddress(maxPendingPeers), ErrLookup)
		wantNow(t, table.Exports()[1], desk, ErrWouldBlock)
		synctest.Wait()
		if d.count("desk") != 1 || d.top != maxRunning+1 {
			t.Errorf("%d look-ups at once, %d of them for the file's name", d.top, d.count("desk"))
		}
		release()
		synctest.Wait()
		wantMatch(t, table.Exports()[0], nthAddress(maxPendingPeers).String(), ErrRefused)
	})
}

func TestScanDoesNotEvictClients(t *testing.T) {
	d := lab()
	e := export(t, "*.lab.example", d)
	wantMatch(t, e, "10.1.0.50", "*.lab.example")
	const strangers = 2 * maxPeers
	for i := range strangers {
		if _, err := e.Match(t.Context(), nthAddress(i)); !errors.Is(err, ErrRefused) {
			t.Fatal(err)
		}
	}
	wantNow(t, e, desk, nil)
	forgotten := 0
	for i := range 100 {
		wantMatch(t, e, nthAddress(i).String(), ErrRefused)
		forgotten += d.count(nthAddress(i).String()) - 1
	}
	if forgotten < 50 {
		t.Errorf("only %d of the first 100 strangers were forgotten", forgotten)
	}
}
