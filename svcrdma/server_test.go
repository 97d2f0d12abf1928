package svcrdma_test

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/testing/faults"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds every wait.
const patience = wait.Patience

const testProgram oncrpc.ProgramNumber = 0x20000099

const (
	procNull oncrpc.ProcedureNumber = iota
	// procWork takes the sizes of its two results, a filler and a bulk item. It
	// returns the arguments' checksums, and two patterns.
	procWork
	// procSlowWork is procWork, not declared Inline.
	procSlowWork
	// procMiss is procWork on a worker, after its cache has had no answer.
	procMiss
	// procWait returns once the test lets it.
	procWait
	procOneWay
	procPanic
	// procCount is cached, and returns how often it has run.
	procCount
)

// workResults is the size of procWork's results without the patterns.
const workResults = 4 * xdr.Unit

// pattern fills b with bytes that depend on seed and on their place.
func pattern(b []byte, seed uint32) []byte {
	for i := range b {
		b[i] = byte(uint32(i)*131 + uint32(i>>8)*17 + seed*29 + 1)
	}
	return b
}

// A rig is a server of the test program on loopback.
type rig struct {
	testing.TB
	server   *svcrdma.Server
	listener *faults.Listener
	served   chan error

	worked, waiting, counted atomic.Int32
	proceed                  chan struct{}
	release                  func() // lets procWait return
}

func start(t testing.TB, cfg svcrdma.Config) *rig {
	t.Helper()
	r := newRig(t)
	r.serve(r.program(), cfg)
	return r
}

func newRig(t testing.TB) *rig {
	t.Helper()
	l, err := soft.New(soft.Config{}).Listen(netip.MustParseAddrPort("127.0.0.1:0"))
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{TB: t, listener: faults.Wrap(l), served: make(chan error, 1), proceed: make(chan struct{})}
	r.release = sync.OnceFunc(func() { close(r.proceed) })
	return r
}

func (r *rig) serve(program oncrpc.Program, cfg svcrdma.Config) {
	r.serveMux(oncrpc.NewMux(program), cfg)
}

func (r *rig) serveMux(mux *oncrpc.Mux, cfg svcrdma.Config) {
	cfg.StallTimeout = cmp.Or(cfg.StallTimeout, time.Hour) // the default would drop a peer within wait.Patience
	r.server = svcrdma.NewServer(mux, cfg)
	go func() { r.served <- r.server.Serve(r.listener) }()
	r.Cleanup(r.stop)
}

// stop checks that the server gives everything back.
func (r *rig) stop() {
	if r.Failed() {
		r.Logf("the server at the end: %+v", r.server.Stats())
	}
	r.release()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := r.server.Shutdown(ctx); err != nil {
		r.Fatalf("Shutdown: %v", err)
	}
	if err := <-r.served; !errors.Is(err, svcrdma.ErrServerClosed) {
		r.Errorf("Serve returned %v", err)
	}
	if s := r.server.Stats(); s.Open != 0 || s.ReceiveMemory != 0 || s.Bulk.OnLoan != 0 || s.Bulk.Registered != 0 {
		r.Errorf("left after Shutdown: %+v", s)
	}
	if g := r.listener.Ledger(); g.QueuePairs != 0 || g.Memory != 0 || g.Regions != 0 || len(g.Misuse) > 0 {
		r.Errorf("the provider's ledger after Shutdown: %+v", g)
	}
}

func (r *rig) program() oncrpc.Program {
	type handler = oncrpc.HandlerFunc
	work := func(h handler, inline bool) oncrpc.Procedure {
		return oncrpc.Procedure{Handler: h, Room: workRoom, BulkArg: workBulk, Inline: inline}
	}
	return oncrpc.Program{Name: "test", Number: testProgram, Version: 1, Procedures: []oncrpc.Procedure{
		procNull:     oncrpc.Null(),
		procWork:     work(r.work, true),
		procSlowWork: work(r.work, false),
		procMiss:     {NewTask: func() oncrpc.Task { return missTask{work(r.work, false).Tasks()()} }},
		procWait: work(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
			r.waiting.Add(1)
			<-r.proceed
			return r.work(call, reply)
		}, false),
		procOneWay: {Handler: handler(func(*oncrpc.Call, *oncrpc.Reply) error { return oncrpc.ErrNoReply })},
		procPanic:  {Inline: true, Handler: handler(func(*oncrpc.Call, *oncrpc.Reply) error { panic("on purpose") })},
		procCount: {Cached: true, MaxResults: xdr.Unit, Handler: handler(func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
			reply.Results = xdr.AppendUint32(reply.Results, uint32(r.counted.Add(1)))
			return nil
		})},
	}}
}

type missTask struct{ oncrpc.Task }

func (t missTask) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	plan, err := t.Task.Plan(call)
	plan.Cache, plan.Worker, plan.Volume = t, t, 1
	return plan, err
}

func (missTask) Answer(*oncrpc.Call, *oncrpc.Reply) bool { return false }
func (missTask) Go(run func()) bool                      { go run(); return true }

func workRoom(args []byte) oncrpc.Room {
	d := xdr.NewDecoder(args)
	const most = 1 << 20
	return oncrpc.Room{Results: workResults + xdr.Roundup(int(min(d.Uint32(), most))), Bulk: int(min(d.Uint32(), most))}
}

func workBulk(args []byte) (int, bool) {
	d := xdr.NewDecoder(args)
	d.Uint64()
	d.Opaque(1 << 20)
	return len(args) - len(d.Rest()), d.Err() == nil
}

func (r *rig) work(call *oncrpc.Call, reply *oncrpc.Reply) error {
	r.worked.Add(1)
	d := xdr.NewDecoder(call.Args)
	small, bulk, filler := int(d.Uint32()), int(d.Uint32()), d.Opaque(1<<20)
	if d.Err() != nil || workResults+small > cap(reply.Results) || bulk > cap(reply.Bulk) {
		return oncrpc.GarbageArgs
	}
	out := reply.Results
	for _, word := range [...]uint32{crc32.ChecksumIEEE(filler), crc32.ChecksumIEEE(call.Bulk), uint32(small)} {
		out = binary.BigEndian.AppendUint32(out, word)
	}
	pattern(out[len(out):len(out)+small], uint32(call.XID))
	reply.Results = xdr.AppendUint32(xdr.AppendPad(out[:len(out)+small], small), uint32(bulk))
	reply.Bulk = pattern(reply.Bulk[:bulk], ^uint32(call.XID))
	return nil
}
