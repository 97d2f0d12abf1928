package selftest

import (
	"context"
	"errors"
	"net/netip"
	"regexp"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func newJob(t *testing.T, step string) *job {
	return &job{Step: step, Addr: loopback, Timeout: 2 * wait.Patience, Ports: 1, Dir: t.TempDir()}
}

// A faulty provider lets fault change each request of the connections that it accepts.
type faulty struct {
	backend.Provider
	fault func(backend.QueuePair, *backend.WorkRequest)
}

type faultyListener struct {
	backend.Listener
	faulty
}

type faultyEndpoint struct {
	backend.Endpoint
	faulty
}

type faultyQueuePair struct {
	backend.QueuePair
	faulty
}

func (f faulty) Listen(addr netip.AddrPort) (backend.Listener, error) {
	l, err := f.Provider.Listen(addr)
	return faultyListener{l, f}, err
}

func (l faultyListener) Accept() (backend.Endpoint, error) {
	ep, err := l.Listener.Accept()
	return faultyEndpoint{ep, l.faulty}, err
}

func (e faultyEndpoint) Open(q backend.Queues) (backend.QueuePair, error) {
	qp, err := e.Endpoint.Open(q)
	return faultyQueuePair{qp, e.faulty}, err
}

func (q faultyQueuePair) PostSend(reqs []backend.WorkRequest) (int, error) {
	reqs = slices.Clone(reqs)
	for i := range reqs {
		q.fault(q.QueuePair, &reqs[i])
	}
	return q.QueuePair.PostSend(reqs)
}

// shorten loses the end of large transfers, and reports success.
func shorten(op backend.Opcode) func(backend.QueuePair, *backend.WorkRequest) {
	return func(_ backend.QueuePair, r *backend.WorkRequest) {
		if r.Op == op && r.Local.Length > 32<<10 {
			r.Local.Length -= 16
		}
	}
}

// breakOnce ends the connection that has the first large transfer.
func breakOnce() func(backend.QueuePair, *backend.WorkRequest) {
	var done atomic.Bool
	return func(qp backend.QueuePair, r *backend.WorkRequest) {
		if r.Local.Length > 32<<10 && !done.Swap(true) {
			qp.Disconnect()
		}
	}
}

func TestStepsNameAFault(t *testing.T) {
	for _, tc := range []struct {
		step  string
		fault func(backend.QueuePair, *backend.WorkRequest)
		says  string
	}{
		{"contract", shorten(backend.OpRead), `^Read: placed data: .* first at 65534; also .*Bundle`},
		{"sizes", shorten(backend.OpRead), `^WRITE of \d+ bytes: wrong data`},
		{"sizes", shorten(backend.OpWrite), `^READ of \d+ bytes: wrong data`},
		{"sizes", breakOnce(), `^1 connections broke`},
		{"connections", shorten(backend.OpWrite), `^READ of \d+ bytes: wrong data`},
		{"reconnects", shorten(backend.OpRead), `^WRITE of \d+ bytes: wrong data`},
	} {
		t.Run(tc.step, func(t *testing.T) {
			res := steps[slices.Index(Steps(), tc.step)].do(t.Context(), newJob(t, tc.step), faulty{soft.New(soft.Config{}), tc.fault})
			if res.Outcome != Failed || !regexp.MustCompile(tc.says).MatchString(res.Detail) {
				t.Errorf("got %+v, want a failure that matches %s", res, tc.says)
			}
		})
	}
}

// otherDevice dials through a device named rxe0.
type otherDevice struct {
	backend.Provider
	backend.Endpoint
}

func (d otherDevice) Dial(context.Context, netip.AddrPort) (backend.Endpoint, error) { return d, nil }
func (otherDevice) Info() backend.Info                                               { return backend.Info{Device: "rxe0"} }
func (otherDevice) Reject()                                                          {}

func TestADeviceDoesNotPassForAnother(t *testing.T) {
	j := newJob(t, "connect")
	j.Device = "siw0"
	var p PortReport
	p.add(steps[0], steps[0].do(t.Context(), j, otherDevice{}))
	if got, want := p.verdict(false), "not tested: connections to its address go through rxe0"; got != want {
		t.Errorf("the verdict is %q, want %q", got, want)
	}
}

func TestScratchRefusesOthers(t *testing.T) {
	_, err := onScratch(func(ctx context.Context, s *scratch) (string, error) {
		for _, stranger := range []backend.Provider{soft.New(soft.Config{}), newPrivateProvider(soft.New(soft.Config{}))} {
			if conn, err := rdma.Dial(ctx, stranger, s.addr, rdma.Config{}); !errors.Is(err, backend.ErrRejected) {
				t.Errorf("%T gets %v, %v", stranger, conn, err)
			}
		}
		_, err := s.dial(ctx, 1)
		return "", err
	})(t.Context(), newJob(t, ""), soft.New(soft.Config{}))
	if err != nil {
		t.Error(err)
	}
}
