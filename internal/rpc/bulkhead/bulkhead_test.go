package bulkhead

import (
	"cmp"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	mebibyte     = 1 << 20
	defaultStall = 5 * time.Second
)

func memory(bytes, limit int) Claim { return Claim{Memory: SocketMemory, Bytes: bytes, Limit: limit} }

// A caller makes calls on one connection, all with the same claim.
type caller struct {
	*Conn
	claim Claim
}

// A site is a limiter, with the connections that must be closed in the end.
type site struct {
	*Limiter
	conns   []*Conn
	volumes Volume
}

func (s *site) connect(host byte, claim Claim) caller {
	claim.Credits = cmp.Or(claim.Credits, 64)
	c := s.Open(NewConnID(), netip.AddrFrom4([4]byte{192, 0, 2, host}))
	s.conns = append(s.conns, c)
	return caller{c, claim}
}

func (s *site) newVolume() Volume {
	s.volumes++
	return s.volumes
}

// run does what a transport does with a call. after is the sending of its reply.
func (c caller) run(v Volume, handler, after func()) error {
	resumed := make(chan error, 1)
	ticket := c.NewTicket(func(err error) { resumed <- err })
	defer ticket.Leave()
	waits, err := ticket.Enter(v, c.claim)
	if waits {
		err = <-resumed
	}
	if err == nil {
		ticket.SetRunning(true)
		handler()
		ticket.SetRunning(false)
		after()
	}
	return err
}

// A flood counts what becomes of its calls.
type flood struct {
	wg                     sync.WaitGroup
	running, done, refused atomic.Int32
}

func (f *flood) send(l Volume, call caller, n int, work func()) {
	for range n {
		f.wg.Go(func() {
			err := call.run(l, func() {
				f.running.Add(1)
				work()
				f.running.Add(-1)
				f.done.Add(1)
			}, func() {})
			if err != nil {
				f.refused.Add(1)
			}
		})
	}
	synctest.Wait()
}

func (f *flood) expect(t *testing.T, running, done, refused int32) {
	t.Helper()
	synctest.Wait()
	if r, d, x := f.running.Load(), f.done.Load(), f.refused.Load(); r != running || d != done || x != refused {
		t.Errorf("%d running, %d done, %d refused; want %d, %d, %d", r, d, x, running, done, refused)
	}
}

// expectServed checks that none of n calls that take a second is refused.
func expectServed(t *testing.T, l Volume, call caller, n int32) {
	t.Helper()
	var f flood
	f.send(l, call, int(n), func() { time.Sleep(time.Second) })
	f.wg.Wait()
	f.expect(t, 0, n, 0)
}

// onDisks runs test with a disk that hangs until it ends, and checks that
// everything is then given back.
func onDisks(t *testing.T, cfg Config, test func(t *testing.T, all *site, hang func())) {
	synctest.Test(t, func(t *testing.T) {
		cfg.MaxCalls, cfg.MaxAbandoned, cfg.Stall = cmp.Or(cfg.MaxCalls, 4096), cmp.Or(cfg.MaxAbandoned, 512), defaultStall
		all, disk := &site{Limiter: New(cfg)}, make(chan struct{})
		t.Cleanup(func() {
			close(disk)
			synctest.Wait()
			for _, a := range all.accounts {
				for r := range a.queues {
					if q := &a.queues[r]; a.abandoned != 0 || q.held != 0 || q.holders != 0 || q.running.Load() != 0 || q.first != nil {
						t.Errorf("left with %+v", a)
					}
				}
			}
			for _, c := range all.conns {
				c.Close()
			}
			if len(all.accounts) > 0 {
				t.Errorf("%d accounts outlast their connections", len(all.accounts))
			}
		})
		test(t, all, func() { <-disk })
	})
}

func TestHungVolumeGivesCreditsBack(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, _ func()) {
		var f flood
		l, call, disk := all.newVolume(), all.connect(1, Claim{}), make(chan struct{})
		hang := func() { <-disk }
		f.send(l, call, 64, hang)
		time.Sleep(defaultStall - time.Millisecond)
		f.expect(t, 32, 0, 0)
		time.Sleep(time.Millisecond)
		f.expect(t, 32, 0, 32)

		f.send(l, call, 5, hang) // these need not wait to learn it
		f.expect(t, 32, 0, 37)

		close(disk)
		f.expect(t, 0, 32, 37)
		expectServed(t, l, call, 64)
	})
}

// An RDMA connection starts with few credits, and gets more.
func TestVolumeRecoversFromAHangAtFewerCredits(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, hang func()) {
		var early, late flood
		l, call, disk := all.newVolume(), all.connect(1, Claim{Credits: 7}), make(chan struct{})
		early.send(l, call, 7, hang)
		time.Sleep(defaultStall)
		early.expect(t, 3, 0, 4)

		grown := call
		grown.claim.Credits = 64
		late.send(l, grown, 29, func() { <-disk })
		close(disk)
		late.expect(t, 0, 29, 0)
		expectServed(t, l, grown, 61)
	})
}

func TestSlowVolumeRefusesNothing(t *testing.T) {
	for name, claim := range map[string]Claim{
		"small": {}, "few credits": {Credits: 1}, "large": memory(mebibyte, 64*mebibyte), "little memory": memory(mebibyte, mebibyte),
	} {
		t.Run(name, func(t *testing.T) {
			onDisks(t, Config{MaxCalls: 16}, func(t *testing.T, all *site, _ func()) {
				var f flood
				l, disk := all.newVolume(), make(chan struct{}, 1)
				// One call at a time ends, so the last waits for minutes.
				for host := range byte(4) {
					f.send(l, all.connect(host, claim), 100, func() {
						disk <- struct{}{}
						time.Sleep(defaultStall/8 - time.Millisecond)
						<-disk
					})
				}
				f.wg.Wait()
				f.expect(t, 0, 400, 0)
			})
		})
	}
}

func TestBusyVolumeRefusesNothing(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, _ func()) {
		var f flood
		disk := make(chan struct{}, 1)
		f.send(all.newVolume(), all.connect(1, Claim{}), 200, func() {
			disk <- struct{}{}
			time.Sleep(defaultStall - time.Millisecond)
			<-disk
		})
		f.wg.Wait()
		f.expect(t, 0, 200, 0)
	})
}

func TestOneHungCallRefusesNothing(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, hang func()) {
		l, claim := all.newVolume(), memory(mebibyte, 64*mebibyte)
		call := all.connect(1, claim)
		new(flood).send(l, call, 1, hang)
		time.Sleep(time.Minute)
		expectServed(t, l, call, 100)
		call.Lose()
		expectServed(t, l, all.connect(1, claim), 100)
	})
}

func TestSeveralHungVolumesLeaveRoomForAnother(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg         Config
		claim       Claim
		connections byte
	}{
		"credits": {connections: 1},
		"memory":  {claim: memory(mebibyte, 64*mebibyte), connections: 8},
		"threads": {cfg: Config{MaxCalls: 64}, connections: 8},
	} {
		t.Run(name, func(t *testing.T) {
			onDisks(t, tc.cfg, func(t *testing.T, all *site, hang func()) {
				var hung flood
				var calls []caller
				for host := range tc.connections {
					calls = append(calls, all.connect(host, tc.claim))
				}
				for range 6 {
					l := all.newVolume()
					for _, call := range calls {
						hung.send(l, call, 64, hang)
					}
					time.Sleep(time.Minute)
				}
				running := hung.running.Load()
				if running < 48 || running > 48+3 {
					t.Errorf("%d of 64 are held; want three quarters, and one for each later volume", running)
				}
				hung.expect(t, running, 0, 6*64*int32(tc.connections)-running)
				expectServed(t, all.newVolume(), calls[0], 64)
			})
		})
	}
}

func TestSmallCallsDoNotHideHungLargeOnes(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, hang func()) {
		var large flood
		l, call := all.newVolume(), all.connect(1, memory(mebibyte, 9*mebibyte))
		large.send(l, call, 3, hang)
		time.Sleep(defaultStall)
		large.expect(t, 2, 0, 1)
		expectServed(t, l, all.connect(1, memory(4096, 9*mebibyte)), 1)
		large.send(l, call, 1, hang)
		large.expect(t, 2, 0, 2)
	})
}

func TestAbandonedCallsAreBounded(t *testing.T) {
	onDisks(t, Config{MaxAbandoned: 40}, func(t *testing.T, all *site, hang func()) {
		l := all.newVolume()
		// The first address meets its own limit, and the second that of all.
		for host, want := range []int32{32, 8, 1} {
			var f flood
			for range 100 {
				call := all.connect(byte(host), Claim{})
				f.send(l, call, 1, hang)
				call.Lose()
				time.Sleep(time.Minute)
			}
			f.expect(t, want, 0, 100-want)
		}
		expectServed(t, all.newVolume(), all.connect(0, Claim{}), 64)
	})
}

func TestReconnectToSlowVolumeRefusesNothing(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, _ func()) {
		var f flood
		l, disk := all.newVolume(), make(chan struct{}, 1)
		for range 4 {
			call := all.connect(1, Claim{})
			f.send(l, call, 32, func() {
				disk <- struct{}{}
				time.Sleep(time.Second)
				<-disk
			})
			time.AfterFunc(time.Millisecond, call.Lose)
		}
		time.Sleep(time.Second)
		expectServed(t, l, all.connect(1, Claim{}), 64)
		f.wg.Wait()
		f.expect(t, 0, 128, 0)
	})
}

// Calls hold their part until their replies are sent, which a client can put off.
func TestClientsThatReadNoRepliesStopNobodyElse(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, hang func()) {
		l, claim := all.newVolume(), memory(mebibyte, 1024*mebibyte)
		var refused atomic.Int32
		for conn := range byte(4 * 32) {
			call := all.connect(conn%4, claim)
			for range 64 {
				go func() {
					if call.run(l, func() {}, hang) != nil {
						refused.Add(1)
					}
				}()
			}
		}
		time.Sleep(time.Minute)
		if expectServed(t, l, all.connect(9, claim), 64); refused.Load() != 0 {
			t.Errorf("%d calls were told that the disk hangs", refused.Load())
		}
	})
}

func TestTurnsDoNotAllocate(t *testing.T) {
	all := site{Limiter: New(Config{MaxCalls: 16, MaxAbandoned: 2, Stall: defaultStall})}
	call := all.connect(1, memory(mebibyte, mebibyte))
	first, second := call.NewTicket(nil), call.NewTicket(func(error) {})
	if n := testing.AllocsPerRun(100, func() {
		_, _ = first.Enter(1, call.claim)
		if waits, _ := second.Enter(1, call.claim); !waits {
			t.Error("there is room for two")
		}
		first.Leave()
		second.Leave()
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
