package nfs3_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	home     = "192.0.2.1:700"
	patience = time.Minute
	largest  = nfsproto.MaxTransfer
)

var from = exporttest.From

var payload = make([]byte, largest)

type limits struct{ bulkMiB, credits, connections int }

// A hungServer is a real transport in front of two exports, of which one hangs.
type hungServer struct {
	t             *testing.T
	transport     oncrpc.Transport
	addr          netip.AddrPort
	hung, healthy nfsproto.Handle
	usage         func() (connections int, calls uint64)
	heal          func()
	mux           *oncrpc.Mux

	xid                                 atomic.Uint32
	stuck, abandoned, refused, answered atomic.Int32 // of the calls to the hung export
	sent                                sync.WaitGroup
}

func eachHungServer(t *testing.T, l limits, test func(w *hungServer)) {
	for _, transport := range []oncrpc.Transport{oncrpc.TCP, oncrpc.RDMA} {
		t.Run(fmt.Sprintf("%v%+v", transport, l), func(t *testing.T) { test(newHungServer(t, transport, l)) })
	}
}

func newHungServer(t *testing.T, transport oncrpc.Transport, l limits) *hungServer {
	t.Parallel()
	s := exporttest.NewSite(t, "$D/a *(rw,insecure)\n$D/b *(rw,insecure)", export.Config{})
	disk := make(chan struct{})
	w := &hungServer{t: t, transport: transport, hung: s.Mount(from(home), "a"), healthy: s.Mount(from(home), "b"), heal: sync.OnceFunc(func() { close(disk) })}
	w.xid.Store(1 << 20)
	// Only the status is answered, so that no transfer needs a real disk.
	program := nfs3.Program(s.Policy)
	for _, proc := range []oncrpc.ProcedureNumber{nfsproto.ProcRead, nfsproto.ProcWrite} {
		newTask := program.Procedures[proc].NewTask
		program.Procedures[proc].NewTask = func() oncrpc.Task { return diskless{newTask(), w, disk} }
	}
	w.mux = oncrpc.MuxConfig{HungAfter: 20 * time.Millisecond}.NewMux(program)
	stop := w.serve(w.mux, l)
	t.Cleanup(func() {
		w.heal()
		w.sent.Wait()
		if onLoan, err := stop(); err != nil || onLoan != 0 {
			t.Errorf("the server ended with %d bytes on loan: %v", onLoan, err)
		}
	})
	return w
}

// A diskless task is planned as the real one is, and then only hangs or not.
type diskless struct {
	oncrpc.Task
	hungServer *hungServer
	disk       chan struct{}
}

func (d diskless) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	plan, err := d.Task.Plan(call)
	plan.Cache, plan.Worker = nil, nil
	return plan, err
}

func (d diskless) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	if call.TurnedAway != nil {
		return d.Task.ServeRPC(call, reply)
	}
	if w := d.hungServer; string(nfsproto.FirstHandle(call.Args)) == string(w.hung) {
		w.stuck.Add(1)
		select {
		case <-call.Context().Done():
			w.abandoned.Add(1)
		case <-d.disk:
		}
		<-d.disk
	}
	reply.Results = binary.BigEndian.AppendUint32(reply.Results, uint32(nfsproto.OK))
	return nil
}

func (w *hungServer) serve(mux *oncrpc.Mux, l limits) (stop func() (onLoan int, err error)) {
	const anyPort = "127.0.0.1:0"
	if w.transport == oncrpc.TCP {
		listener, err := net.Listen("tcp", anyPort)
		exporttest.Must(w.t, err)
		s := oncrpc.NewServer(mux, oncrpc.ServerConfig{BulkMemory: l.bulkMiB << 20, MaxCalls: l.credits, MaxConnsPerAddress: l.connections})
		go func() { _ = s.Serve(listener) }()
		w.addr = netip.MustParseAddrPort(listener.Addr().String())
		w.usage = func() (int, uint64) { stats := s.Stats(); return stats.Open, stats.Calls }
		return func() (int, error) { err := s.Shutdown(context.Background()); return s.Stats().OnLoan, err }
	}
	listener, err := soft.New(soft.Config{}).Listen(netip.MustParseAddrPort(anyPort))
	exporttest.Must(w.t, err)
	s := svcrdma.NewServer(mux, svcrdma.Config{Bulk: frmr.Config{Limit: l.bulkMiB << 20}, Credits: l.credits, MaxConnsPerAddress: l.connections})
	go func() { _ = s.Serve(listener) }()
	w.addr = listener.Addr()
	w.usage = func() (int, uint64) { stats := s.Stats(); return stats.Open, stats.Calls }
	return func() (int, error) { err := s.Shutdown(context.Background()); return s.Stats().Bulk.OnLoan, err }
}

func (w *hungServer) await(what string, done func() bool) {
	w.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if wait.Until(ctx, time.Millisecond, done) != nil {
		w.t.Fatalf("waiting until %s: %d calls hang, and %d were told to try again", what, w.stuck.Load(), w.refused.Load())
	}
}

// settle waits until each of n calls hangs or has been told to try again.
func (w *hungServer) settle(n int) {
	w.t.Helper()
	w.await("the hung export's calls have settled", func() bool { return int(w.stuck.Load()+w.refused.Load()) >= n })
}

// A link is a client's connection.
type link struct {
	*hungServer
	do    func(context.Context, *oncrpc.Request, *oncrpc.Reply) error
	close func() error
}

// connect comes from 127.0.0.host on TCP, and always from 127.0.0.1 on RDMA.
// It returns once the connection has all its credits.
func (w *hungServer) connect(host byte) *link {
	w.t.Helper()
	l := w.dial(host)
	for range 2 * svcrdma.DefaultCredits { // replies raise the grant
		l.transfer(nfsproto.ProcRead, 0)
	}
	return l
}

func (w *hungServer) dial(host byte) *link {
	w.t.Helper()
	l := &link{hungServer: w}
	if w.transport == oncrpc.TCP {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, host)}}).Dial("tcp", w.addr.String())
		exporttest.Must(w.t, err)
		c := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
		l.do, l.close = c.Do, c.Close
	} else {
		c, err := rdma.Dial(w.t.Context(), soft.New(soft.Config{}), w.addr, rdma.Config{Credits: 64})
		exporttest.Must(w.t, err)
		l.do = func(ctx context.Context, req *oncrpc.Request, reply *oncrpc.Reply) error {
			return c.Do(ctx, req, reply, 256)
		}
		l.close = c.Close
	}
	w.t.Cleanup(func() { _ = l.close() })
	return l
}

func (l *link) call(xid uint32, proc oncrpc.ProcedureNumber, file nfsproto.Handle, size uint32) (nfsproto.Status, error) {
	req := oncrpc.Request{CallHeader: oncrpc.CallHeader{XID: oncrpc.XID(xid), Program: nfsproto.Program, Version: nfsproto.Version, Procedure: proc}}
	if req.Args = xdr.Append(nil, &nfsproto.RangeArgs{File: file, Count: size}); proc == nfsproto.ProcWrite {
		req.Args, req.Bulk = xdr.Append(nil, &nfsproto.WriteArgs{File: file, Count: size}), payload[:size]
	}
	ctx, cancel := context.WithTimeout(l.t.Context(), 2*patience)
	defer cancel()
	var reply oncrpc.Reply
	if err := l.do(ctx, &req, &reply); err != nil {
		return 0, err
	}
	return nfsproto.Status(binary.BigEndian.Uint32(reply.Results)), nil
}

// transfer makes a call to the healthy export, which must succeed.
func (l *link) transfer(proc oncrpc.ProcedureNumber, size uint32) {
	l.t.Helper()
	status, err := l.call(l.xid.Add(1), proc, l.healthy, size)
	exporttest.Must(l.t, errors.Join(err, status.Err()))
}

func (l *link) expectHealthy() {
	l.t.Helper()
	l.transfer(nfsproto.ProcRead, largest)
	l.transfer(nfsproto.ProcWrite, largest)
}

// hang starts n calls to the hung export, with XIDs from first on.
func (l *link) hang(first, n int, proc oncrpc.ProcedureNumber, size uint32) {
	for xid := first; xid < first+n; xid++ {
		l.sent.Go(func() {
			switch status, err := l.call(uint32(xid), proc, l.hung, size); {
			case err != nil: // the test has closed the connection
			case status == nfsproto.ErrJukebox:
				l.refused.Add(1)
			default:
				l.answered.Add(1)
			}
		})
	}
}

// abandon closes the only connection, and waits until the server knows.
func (l *link) abandon() {
	l.t.Helper()
	_ = l.close()
	l.await("the connection has ended", func() bool {
		open, _ := l.usage()
		return l.abandoned.Load() == l.stuck.Load() && open <= int(l.stuck.Load())
	})
}

// expectRecovery heals the disk, and checks that what hung is answered.
func (w *hungServer) expectRecovery() {
	w.t.Helper()
	stuck := w.stuck.Load()
	w.heal()
	w.await("the calls that hung are answered", func() bool { return w.answered.Load() >= stuck })
}

func TestHungExportLeavesItsClientMemory(t *testing.T) {
	t.Parallel()
	// 2 MiB is what an RLIMIT_MEMLOCK of 8 MiB leaves: one transfer.
	for _, bulkMiB := range []int{2, 4, 32} {
		eachHungServer(t, limits{bulkMiB: bulkMiB}, func(w *hungServer) {
			links := []*link{w.connect(1), w.connect(1), w.connect(1), w.connect(1)}
			for i, l := range links {
				l.hang(100*i+1, 6, nfsproto.ProcRead, largest)
				l.hang(100*i+51, 2, nfsproto.ProcWrite, largest)
			}
			w.settle(8 * len(links))
			for _, l := range links {
				l.expectHealthy()
			}
			w.expectRecovery()
		})
	}
}

func TestHungExportLeavesOtherClientsMemory(t *testing.T) {
	w := newHungServer(t, oncrpc.TCP, limits{bulkMiB: 16})
	const hosts = 20
	for host := range byte(hosts) {
		w.connect(2+host).hang(1, 4, nfsproto.ProcRead, largest)
	}
	w.settle(4 * hosts)
	w.connect(1).expectHealthy()
	w.expectRecovery()
}

func TestHungExportLeavesSomeOfFewCredits(t *testing.T) {
	t.Parallel()
	eachHungServer(t, limits{credits: 8}, func(w *hungServer) {
		l := w.connect(1)
		l.hang(1, 20, nfsproto.ProcRead, 0)
		w.settle(20)
		l.expectHealthy()
		w.expectRecovery()
	})
}

func TestHungExportLeavesSomeOfTheFirstCredits(t *testing.T) {
	t.Parallel()
	eachHungServer(t, limits{}, func(w *hungServer) {
		l := w.dial(1)
		l.transfer(nfsproto.ProcRead, 0)
		l.hang(1, 200, nfsproto.ProcRead, 0)
		w.settle(200)
		l.expectHealthy()
		w.expectRecovery()
	})
}

func TestHungExportLeavesItsClientConnections(t *testing.T) {
	t.Parallel()
	eachHungServer(t, limits{credits: 8, connections: 16}, func(w *hungServer) {
		for round := range 24 {
			l := w.connect(1)
			l.hang(round+1, 1, nfsproto.ProcRead, 0)
			w.settle(round + 1)
			l.abandon()
		}
		w.connect(1).expectHealthy()
	})
}

func TestRetransmissionsToHungExportLeaveMemoryAndCredits(t *testing.T) {
	t.Parallel()
	eachHungServer(t, limits{bulkMiB: 20, credits: 8}, func(w *hungServer) {
		const writes = 4
		old := w.connect(1)
		old.hang(1, writes, nfsproto.ProcWrite, largest)
		w.settle(writes)
		old.abandon()

		l := w.connect(1)
		_, before := w.usage()
		l.hang(1, writes, nfsproto.ProcWrite, largest)
		w.await("the retransmissions have arrived", func() bool { _, calls := w.usage(); return calls >= before+writes })
		l.hang(100, 8, nfsproto.ProcRead, 0)
		w.settle(writes + 8)
		l.expectHealthy()
		if w.expectRecovery(); w.stuck.Load() != writes {
			w.t.Errorf("%d calls ran", w.stuck.Load())
		}
	})
}

// When a link goes down, the server may never hear that the client has disconnected.
func TestRetransmissionsLeaveCreditsWhileTheOldConnectionLasts(t *testing.T) {
	t.Parallel()
	eachHungServer(t, limits{credits: 8}, func(w *hungServer) {
		const writes = 4
		old := w.connect(1)
		old.hang(1, writes, nfsproto.ProcWrite, 4096)
		w.settle(writes)

		for round := 1; round <= 3; round++ {
			l := w.connect(1)
			l.hang(1, writes, nfsproto.ProcWrite, 4096)
			w.await("the originals count as left behind", func() bool { return w.mux.Stats().Abandoned == writes })
			l.hang(100*round, 8, nfsproto.ProcRead, 0)
			w.settle(writes + 8*round)
			if stuck := w.stuck.Load(); stuck != writes {
				w.t.Fatalf("%d calls hang beside the %d retransmissions", stuck-writes, writes)
			}
			l.expectHealthy()
		}
		old.expectHealthy()
		w.heal()
		w.await("every copy is answered", func() bool { return w.answered.Load() == 4*writes })
		w.await("nothing is owed", func() bool { return w.mux.Stats().Abandoned == 0 })
	})
}
