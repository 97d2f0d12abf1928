package gate

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const mebibyte = 1 << 20

type loan struct{ size, limit int }

func (l loan) Size() (size, limit int) { return l.size, l.limit }
func (loan) SetBlocked(bool)           {}

// connect returns a call on a new connection from host, and what ends that.
func connect(t *testing.T, host byte, stake oncrpc.Stake) (*oncrpc.Call, context.CancelFunc) {
	ctx, hangUp := context.WithCancel(t.Context())
	origin := oncrpc.Origin{Transport: oncrpc.TCP, Peer: netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, host}), 700)}
	var call oncrpc.Call
	keep := oncrpc.HandlerFunc(func(c *oncrpc.Call, _ *oncrpc.Reply) error { call = *c; return nil })
	x := oncrpc.NewMux(oncrpc.Program{Procedures: []oncrpc.Procedure{{Handler: keep}}}).Open(ctx, origin, 1).NewExchange()
	if err := x.Decode(new(oncrpc.CallHeader).Append(nil)); err != nil {
		t.Fatal(err)
	}
	if _, _, err := x.Run(oncrpc.Buffers{Message: make([]byte, 64), Stake: stake}, false); err != nil {
		t.Fatal(err)
	}
	return &call, hangUp
}

// plain returns a call on a connection that lasts.
func plain(t *testing.T, host byte, stake oncrpc.Stake) *oncrpc.Call {
	call, _ := connect(t, host, stake)
	return call
}

// A flood counts what becomes of its calls.
type flood struct {
	wg                     sync.WaitGroup
	running, done, refused atomic.Int32
}

func (f *flood) send(l *load, call *oncrpc.Call, n int, work func()) {
	for range n {
		f.wg.Go(func() {
			err := l.run(call, func() {
				f.running.Add(1)
				work()
				f.running.Add(-1)
				f.done.Add(1)
			})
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
func expectServed(t *testing.T, l *load, call *oncrpc.Call, n int32) {
	t.Helper()
	var f flood
	f.send(l, call, int(n), func() { time.Sleep(time.Second) })
	f.wg.Wait()
	f.expect(t, 0, n, 0)
}

// onDisks runs test with a disk that hangs until it ends, and checks that
// everything is then given back.
func onDisks(t *testing.T, cfg Config, test func(t *testing.T, all *totals, hang func())) {
	synctest.Test(t, func(t *testing.T) {
		all, disk := newTotals(&cfg), make(chan struct{})
		t.Cleanup(func() {
			close(disk)
			synctest.Wait()
			c := &all.callers
			if all.calls.Load() != 0 || all.memory[oncrpc.TCP].Load() != 0 || len(c.credits)+len(c.abandoned)+len(c.debts) > 0 {
				t.Errorf("left with %+v", all)
			}
		})
		test(t, all, func() { <-disk })
	})
}

func TestHungExportGivesCreditsBack(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *totals, _ func()) {
		var f flood
		l, call, disk := all.newLoad(), plain(t, 1, oncrpc.Stake{}), make(chan struct{})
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
func TestExportRecoversFromAHangAtFewerCredits(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *totals, hang func()) {
		var early, late flood
		l, call, disk := all.newLoad(), plain(t, 1, oncrpc.Stake{Credits: 7}), make(chan struct{})
		early.send(l, call, 7, hang)
		time.Sleep(defaultStall)
		early.expect(t, 3, 0, 4)

		grown := *call
		grown.Stake.Credits = 64
		late.send(l, &grown, 29, func() { <-disk })
		close(disk)
		late.expect(t, 0, 29, 0)
		expectServed(t, l, &grown, 61)
	})
}

func TestSlowExportRefusesNothing(t *testing.T) {
	for name, stake := range map[string]oncrpc.Stake{
		"small": {}, "few credits": {Credits: 1}, "large": {Loan: loan{mebibyte, 64 * mebibyte}}, "little memory": {Loan: loan{mebibyte, mebibyte}},
	} {
		t.Run(name, func(t *testing.T) {
			onDisks(t, Config{MaxCalls: 16}, func(t *testing.T, all *totals, _ func()) {
				var f flood
				l, disk := all.newLoad(), make(chan struct{}, 1)
				// One call at a time ends, so the last waits for minutes.
				for host := range byte(4) {
					f.send(l, plain(t, host, stake), 100, func() {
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

func TestBusyExportRefusesNothing(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *totals, _ func()) {
		var f flood
		disk := make(chan struct{}, 1)
		f.send(all.newLoad(), plain(t, 1, oncrpc.Stake{}), 200, func() {
			disk <- struct{}{}
			time.Sleep(defaultStall - time.Millisecond)
			<-disk
		})
		f.wg.Wait()
		f.expect(t, 0, 200, 0)
	})
}

func TestOneHungCallRefusesNothing(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *totals, hang func()) {
		l, stake := all.newLoad(), oncrpc.Stake{Loan: loan{mebibyte, 64 * mebibyte}}
		call, hangUp := connect(t, 1, stake)
		new(flood).send(l, call, 1, hang)
		time.Sleep(time.Minute)
		expectServed(t, l, call, 100)
		hangUp()
		expectServed(t, l, plain(t, 1, stake), 100)
	})
}

func TestSeveralHungExportsLeaveRoomForAnother(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg         Config
		stake       oncrpc.Stake
		connections byte
	}{
		"credits": {connections: 1},
		"memory":  {stake: oncrpc.Stake{Loan: loan{mebibyte, 64 * mebibyte}}, connections: 8},
		"threads": {cfg: Config{MaxCalls: 64}, connections: 8},
	} {
		t.Run(name, func(t *testing.T) {
			onDisks(t, tc.cfg, func(t *testing.T, all *totals, hang func()) {
				var hung flood
				var calls []*oncrpc.Call
				for host := range tc.connections {
					calls = append(calls, plain(t, host, tc.stake))
				}
				for range 6 {
					l := all.newLoad()
					for _, call := range calls {
						hung.send(l, call, 64, hang)
					}
					time.Sleep(time.Minute)
				}
				running := hung.running.Load()
				if running < 48 || running > 48+3 {
					t.Errorf("%d of 64 are held; want three quarters, and one for each later export", running)
				}
				hung.expect(t, running, 0, 6*64*int32(tc.connections)-running)
				expectServed(t, all.newLoad(), calls[0], 64)
			})
		})
	}
}

func TestSmallCallsDoNotHideHungLargeOnes(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *totals, hang func()) {
		var large flood
		l, call := all.newLoad(), plain(t, 1, oncrpc.Stake{Loan: loan{mebibyte, 5 * mebibyte}})
		large.send(l, call, 3, hang)
		time.Sleep(defaultStall)
		large.expect(t, 2, 0, 1)
		expectServed(t, l, plain(t, 1, oncrpc.Stake{Loan: loan{4096, 5 * mebibyte}}), 1)
		large.send(l, call, 1, hang)
		large.expect(t, 2, 0, 2)
	})
}

func TestAbandonedCallsAreBounded(t *testing.T) {
	onDisks(t, Config{MaxAbandoned: 40}, func(t *testing.T, all *totals, hang func()) {
		l := all.newLoad()
		// The first address meets its own limit, and the second that of all.
		for host, want := range []int32{32, 8, 1} {
			var f flood
			for range 100 {
				call, hangUp := connect(t, byte(host), oncrpc.Stake{})
				f.send(l, call, 1, hang)
				hangUp()
				time.Sleep(time.Minute)
			}
			f.expect(t, want, 0, 100-want)
		}
		expectServed(t, all.newLoad(), plain(t, 0, oncrpc.Stake{}), 64)
	})
}

func TestReconnectToSlowExportRefusesNothing(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *totals, _ func()) {
		var f flood
		l, disk := all.newLoad(), make(chan struct{}, 1)
		for range 4 {
			call, hangUp := connect(t, 1, oncrpc.Stake{})
			f.send(l, call, 32, func() {
				disk <- struct{}{}
				time.Sleep(time.Second)
				<-disk
			})
			time.AfterFunc(time.Millisecond, hangUp)
		}
		time.Sleep(time.Second)
		expectServed(t, l, plain(t, 1, oncrpc.Stake{}), 64)
		f.wg.Wait()
		f.expect(t, 0, 128, 0)
	})
}

func TestTurnsDoNotAllocate(t *testing.T) {
	l, call := newTotals(new(Config)).newLoad(), plain(t, 1, oncrpc.Stake{Loan: loan{mebibyte, 64 * mebibyte}})
	if n := testing.AllocsPerRun(100, func() { _ = l.run(call, func() {}) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
