package fairshare

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

const length = 20 * time.Second

// A disk serves calls in the order of their arrival, some at once.
type disk struct {
	volume bulkhead.Volume
	busy   chan struct{}
	takes  time.Duration
}

func newDisk(volume bulkhead.Volume, parallel int, takes time.Duration) *disk {
	return &disk{volume, make(chan struct{}, parallel), takes}
}

// capacity is the calls that it serves during a test, and idle those of a user who is alone.
func (d *disk) capacity() float64 { return float64(cap(d.busy)) * d.idle() }
func (d *disk) idle() float64     { return float64(length / d.takes) }

type server struct {
	*Scheduler
	end     time.Time
	running sync.WaitGroup
}

func newServer() *server { return &server{Scheduler: New(), end: time.Now().Add(length)} }

func (s *server) wait() {
	s.running.Wait()
	s.Close()
}

// load has a user keep depth calls outstanding on each of some hosts, and counts those that are done.
func (s *server) load(d *disk, user UID, firstHost byte, hosts, depth int) *atomic.Int64 {
	done := new(atomic.Int64)
	for host := range byte(hosts) {
		conn := s.Open(netip.AddrFrom4([4]byte{192, 0, 2, firstHost + host}))
		for range depth {
			resumed := make(chan struct{}, 1)
			t := conn.NewTicket(func() { resumed <- struct{}{} })
			s.running.Go(func() {
				for time.Now().Before(s.end) {
					if t.Enter(Caller{user, d.volume}, 0) {
						<-resumed
					}
					d.busy <- struct{}{}
					time.Sleep(d.takes)
					<-d.busy
					if t.Leave(); time.Now().Before(s.end) {
						done.Add(1)
					}
				}
			})
		}
	}
	return done
}

func expectPart(t *testing.T, who string, done *atomic.Int64, whole, least float64) {
	t.Helper()
	if got := float64(done.Load()) / whole; got < least {
		t.Errorf("%s got %.2f, want at least %.2f", who, got, least)
	} else {
		t.Logf("%s got %.2f", who, got)
	}
}

func TestALightUserKeepsAThird(t *testing.T) {
	for name, c := range map[string]struct {
		parallel     int
		takes        time.Duration
		user         UID
		hosts, depth int
		volume       bulkhead.Volume
	}{
		"a slow disk":                     {1, 2 * time.Millisecond, 2, 4, 64, 1},
		"a thousand calls":                {1, 2 * time.Millisecond, 2, 16, 64, 1},
		"a very slow disk":                {1, 10 * time.Millisecond, 2, 2, 32, 1},
		"a parallel disk":                 {4, time.Millisecond, 2, 4, 64, 1},
		"one call from each of many":      {1, 2 * time.Millisecond, 2, 40, 1, 1},
		"the same user on other hosts":    {1, 2 * time.Millisecond, 1, 4, 64, 1},
		"another volume on the same disk": {1, 2 * time.Millisecond, 2, 4, 64, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, d := newServer(), newDisk(1, c.parallel, c.takes)
				light, heavy := s.load(d, 1, 1, 1, 1), s.load(&disk{c.volume, d.busy, d.takes}, c.user, 2, c.hosts, c.depth)
				s.wait()
				expectPart(t, "of its idle rate, the light user", light, d.idle(), 1.0/3)
				expectPart(t, "of the disk, the heavy one", heavy, d.capacity(), 0.45)
			})
		})
	}
}

func TestALightUserSoonHasItsShare(t *testing.T) {
	for name, earlier := range map[string]time.Duration{"on an idle server": 0, "after a probe that showed no need": time.Second} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				before, roomy := &server{Scheduler: New(), end: time.Now().Add(earlier)}, newDisk(1, 64, time.Millisecond)
				before.load(roomy, 3, 9, 1, 1)
				before.load(roomy, 4, 10, 1, 16)
				before.running.Wait()
				time.Sleep(2 * censusInterval)

				s, d := &server{Scheduler: before.Scheduler, end: time.Now().Add(time.Second)}, newDisk(1, 1, 50*time.Microsecond)
				light, _ := s.load(d, 1, 1, 1, 1), s.load(d, 2, 2, 4, 64)
				s.wait()
				expectPart(t, "of its idle rate in the first second, the light user", light, float64(time.Second/d.takes), 1.0/3)
			})
		})
	}
}

func TestNobodyIsHeldBackInVain(t *testing.T) {
	t.Run("the disk has room for all", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s, d := newServer(), newDisk(1, 64, 4*time.Millisecond)
			_, heavy := s.load(d, 1, 1, 1, 1), s.load(d, 2, 2, 1, 16)
			s.wait()
			expectPart(t, "the heavy user", heavy, 16*d.idle(), 0.97)
		})
	})
	t.Run("all are heavy", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s, d := newServer(), newDisk(1, 1, 4*time.Millisecond)
			s.load(d, 1, 1, 1, 8)
			s.load(d, 2, 2, 1, 64)
			time.Sleep(length) // after that, a user's last calls are those of a light one
			if s.Paused() > 0 {
				t.Errorf("they were paused for %v", s.Paused())
			}
			s.wait()
		})
	})
	t.Run("a heavy user is on another disk", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s, a, b := newServer(), newDisk(1, 1, 2*time.Millisecond), newDisk(2, 1, 2*time.Millisecond)
			light, _, apart := s.load(a, 1, 1, 1, 1), s.load(a, 2, 2, 1, 64), s.load(b, 3, 3, 1, 64)
			s.wait()
			expectPart(t, "the light user", light, a.idle(), 1.0/3)
			expectPart(t, "the one apart", apart, b.capacity(), 0.97)
		})
	})
	t.Run("the light user's disk hangs", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s, hung, d := newServer(), newDisk(1, 1, 2*length), newDisk(2, 1, 2*time.Millisecond)
			_, heavy := s.load(hung, 1, 1, 1, 1), s.load(d, 2, 2, 1, 64)
			s.wait()
			expectPart(t, "the heavy user", heavy, d.capacity(), 0.97)
		})
	})
}

// The bulkhead must see the calls to a hung disk, to turn them away.
func TestCallsToAHungDiskAreNotKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, d := newServer(), newDisk(1, 1, 2*time.Millisecond)
		s.load(d, 1, 1, 1, 1)
		s.load(d, 2, 2, 8, 64)
		time.Sleep(length / 2)
		conn := s.Open(netip.MustParseAddr("192.0.2.2"))
		var started atomic.Int32
		for range 1000 { // which never leave
			if !conn.NewTicket(func() { started.Add(1) }).Enter(Caller{2, 1}, 0) {
				started.Add(1)
			}
			time.Sleep(time.Millisecond)
		}
		if time.Sleep(hungAfter + time.Second); started.Load() != 1000 {
			t.Errorf("only %d have started", started.Load())
		}
		s.wait()
	})
}

// Some calls of a flow hang, while others are answered from memory or are turned away.
func TestHungCallsDoNotShutAWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, d := newServer(), newDisk(1, 1, 2*time.Millisecond)
		s.load(d, 1, 1, 1, 1)
		s.load(d, 2, 2, 8, 64)
		conn := s.Open(netip.MustParseAddr("192.0.2.99"))
		for range 64 {
			conn.NewTicket(nil).Enter(Caller{2, 1}, 0)
		}
		resumed := make(chan struct{}, 1)
		ticket := conn.NewTicket(func() { resumed <- struct{}{} })
		for time.Sleep(length / 4); time.Now().Before(s.end); time.Sleep(10 * time.Millisecond) {
			if ticket.Enter(Caller{2, 1}, 0) {
				if <-resumed; ticket.Waited() > time.Second {
					t.Errorf("a call waited for %v", ticket.Waited())
				}
			}
			ticket.Leave()
		}
		s.wait()
	})
}

func TestAnIdleSchedulerHasNoTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		s.load(newDisk(1, 1, time.Second), 1, 1, 1, 1)
		s.running.Wait()
		time.Sleep(time.Second)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.due {
			t.Error("it still looks for calls")
		}
	})
}
