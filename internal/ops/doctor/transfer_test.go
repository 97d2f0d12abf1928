package doctor

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A lossyWay ends a call's deadline when the test says so, and so no wait has to be short.
type lossyWay struct {
	*way
	deadline atomic.Pointer[context.CancelCauseFunc] // the latest
}

func newLossyWay(t *testing.T) *lossyWay {
	w := &lossyWay{way: newWay(t)}
	w.Machine.deadline = func(ctx context.Context, _ time.Duration) (context.Context, context.CancelFunc) {
		ctx, cancel := context.WithCancelCause(ctx)
		w.deadline.Store(&cancel)
		return ctx, func() { cancel(nil) }
	}
	return w
}

func (w *lossyWay) expire() { (*w.deadline.Load())(context.DeadlineExceeded) }

// lose leaves those calls of a procedure unanswered for which chosen is true.
func (w *lossyWay) lose(proc oncrpc.ProcedureNumber, chosen func(*oncrpc.Call) bool) {
	w.server.Hook(proc, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
		if !chosen(call) {
			return next.ServeRPC(call, reply)
		}
		w.expire()
		<-call.Context().Done()
		return oncrpc.SystemErr
	})
}

// postpone answers the chosen calls with JUKEBOX, and their deadline passes at a repeat.
func (w *lossyWay) postpone(proc oncrpc.ProcedureNumber, chosen func(*oncrpc.Call) bool) {
	var last atomic.Pointer[context.CancelCauseFunc]
	w.server.Hook(proc, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
		if !chosen(call) {
			return next.ServeRPC(call, reply)
		}
		if current := w.deadline.Load(); last.Swap(current) == current {
			w.expire()
		}
		return servertest.Refuse(nfsproto.ErrJukebox)(call, reply, next)
	})
}

func every(*oncrpc.Call) bool { return true }

func onlyFirst() func(*oncrpc.Call) bool {
	var seen atomic.Bool
	return func(*oncrpc.Call) bool { return !seen.Swap(true) }
}

func readsAbove(count uint32) func(*oncrpc.Call) bool {
	return func(call *oncrpc.Call) bool {
		var args nfsproto.RangeArgs
		return xdr.Parse(call.Args, &args) == nil && args.Count > count
	}
}

func readsPast(offset uint64) func(*oncrpc.Call) bool {
	return func(call *oncrpc.Call) bool {
		var args nfsproto.RangeArgs
		return xdr.Parse(call.Args, &args) == nil && args.Offset+uint64(args.Count) > offset
	}
}

func paddedAbove(n int) func(*oncrpc.Call) bool {
	return func(call *oncrpc.Call) bool { return len(call.Args) > n }
}

func TestLostTransfers(t *testing.T) {
	const null, read, list = nfsproto.ProcNull, nfsproto.ProcRead, nfsproto.ProcReaddirplus
	for _, c := range []struct {
		name           string
		fault          func(*lossyWay)
		findings, says string
	}{
		{"full packets to the server", func(w *lossyWay) { w.lose(null, paddedAbove(1000)) }, "mtu", "would be lost too"},
		{"any padding", func(w *lossyWay) { w.lose(null, paddedAbove(0)) }, "mtu", "512 bytes lost"},
		{"full packets", func(w *lossyWay) { w.lose(read, readsAbove(1000)) }, "mtu", "ping -c 3 -M do -s 8972 127.0.0.1"},
		{"bursts", func(w *lossyWay) { w.lose(read, readsAbove(64<<10)) }, "large-transfer-lost", "the MTU is right"},
		{"everything from then on", func(w *lossyWay) {
			w.lose(read, func(*oncrpc.Call) bool { w.lose(null, every); return true })
		}, "link-dead", "The MTU is not to blame"},
		{"a listing, by the server's MTU", func(w *lossyWay) { w.lose(list, every); w.TCPPort = portWithMTU(w.t, 1500) }, "mtu", "MTU of 1500"},

		{"FSINFO hangs", func(w *lossyWay) { w.lose(nfsproto.ProcFsinfo, every) }, "filesystem-slow", "no answer"},
		{"a listing hangs", func(w *lossyWay) { w.lose(list, every) }, "filesystem-slow", "no answer"},
		{"ACCESS hangs", func(w *lossyWay) { w.lose(nfsproto.ProcAccess, every) }, "filesystem-slow", "runs/large"},
		{"READ hangs", func(w *lossyWay) { w.lose(read, every) }, "filesystem-slow", "runs/large"},
		{"READ hangs past the cache", func(w *lossyWay) { w.lose(read, readsPast(64<<10)) }, "filesystem-slow", "runs/large"},
		{"the first READ is slow", func(w *lossyWay) { w.lose(read, onlyFirst()) }, "filesystem-slow?", "1 MiB, read from"},
		{"FSINFO is postponed", func(w *lossyWay) { w.postpone(nfsproto.ProcFsinfo, every) }, "filesystem-slow", "try again later"},
		{"a listing is postponed", func(w *lossyWay) { w.postpone(list, every) }, "filesystem-slow", "try again later"},
		{"large READs are postponed", func(w *lossyWay) { w.postpone(read, readsAbove(1000)) }, "filesystem-slow", "try again later"},
		{"READ is postponed on a new connection", func(w *lossyWay) {
			w.lose(read, func(*oncrpc.Call) bool { w.postpone(read, readsAbove(1000)); return true })
		}, "filesystem-slow", "try again later"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			w := newLossyWay(t)
			c.fault(w)
			expect(t, w.check(), c.findings, c.says)
		})
	}
}

func TestEachCallHasItsOwnDeadline(t *testing.T) {
	w := newLossyWay(t)
	for i := range 3 {
		servertest.Must(t, os.Mkdir(w.server.Path(fmt.Sprint("dir", i)), 0o755))
	}
	var last atomic.Pointer[context.CancelCauseFunc]
	for proc := range nfsproto.ProcCommit + 1 {
		w.server.Hook(proc, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
			if current := w.deadline.Load(); last.Swap(current) == current {
				t.Errorf("procedure %d has the deadline of the call before it", proc)
			}
			return next.ServeRPC(call, reply)
		})
	}
	expect(t, w.check(), "", "1 MiB, read from")
}
