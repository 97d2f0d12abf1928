package svcrdma_test

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// A lobby is a listener whose connections get no further than Open.
type lobby struct {
	backend.Listener
	requests chan backend.Endpoint
}

func (l lobby) Accept() (backend.Endpoint, error) {
	if ep, ok := <-l.requests; ok {
		return ep, nil
	}
	return nil, backend.ErrClosed
}

func (l lobby) Close() error {
	close(l.requests)
	return nil
}

// A visitor stays in Open until it may leave, and so keeps what it was given.
type visitor struct {
	host     int
	receives atomic.Int32 // zero unless it was let in
	leave    chan struct{}
}

func (v *visitor) Info() backend.Info {
	addr := netip.AddrFrom4([4]byte{10, 0, byte(v.host >> 8), byte(v.host)})
	return backend.Info{Peer: netip.AddrPortFrom(addr, 1), PeerIRD: 1, MaxQueues: backend.Queues{Send: 1024, Recv: 1024}}
}

func (v *visitor) Open(q backend.Queues) (backend.QueuePair, error) {
	v.receives.Store(int32(q.Recv))
	<-v.leave
	return nil, errors.New("the visitor left")
}

func (*visitor) Reject() {}

// withLobby runs test on a clock that stands still. visit connects from a host,
// and returns the depth of the receive queue that it got, or zero.
func withLobby(t *testing.T, cfg svcrdma.Config, test func(t *testing.T, visit func(host int) int)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		server, l, leave := svcrdma.NewServer(oncrpc.NewMux(), cfg), lobby{requests: make(chan backend.Endpoint)}, make(chan struct{})
		go func() { _ = server.Serve(l) }()
		defer func() {
			close(leave)
			if err := server.Shutdown(t.Context()); err != nil || server.Stats().ReceiveMemory != 0 {
				t.Errorf("Shutdown returned %v, and left %+v", err, server.Stats())
			}
		}()
		test(t, func(host int) int {
			v := &visitor{host: host, leave: leave}
			l.requests <- v
			synctest.Wait()
			return int(v.receives.Load())
		})
	})
}

func TestStrangersThatConnectInALoopKeepNobodyOut(t *testing.T) {
	for _, stranger := range []oncrpc.Admission{oncrpc.Restricted, oncrpc.Refused} {
		admit := func(o oncrpc.Origin) oncrpc.Admission {
			if o.Peer.Addr().As4()[3] == 0 {
				return oncrpc.Admitted
			}
			return stranger
		}
		withLobby(t, svcrdma.Config{MaxConns: 64, MaxConnsPerAddress: 32, Admit: admit}, func(t *testing.T, visit func(int) int) {
			for i := range 1000 {
				visit(1 + i%2)
			}
			// Addresses share their pace with few others, chosen at random. One that shares
			// it with a stranger is delayed, but three hardly all do.
			if visit(0)+visit(256)+visit(512) == 0 {
				t.Errorf("peers of admission %d keep admitted ones out", stranger)
			}
		})
	}
}

func TestOneAddressCannotTakeAllReceiveMemory(t *testing.T) {
	withLobby(t, svcrdma.Config{ReceiveMemory: 2 * mebibyte}, func(t *testing.T, visit func(int) int) {
		for range 200 {
			visit(1)
		}
		if receives := visit(2); receives < 8 {
			t.Errorf("another address gets %d receives", receives)
		}
	})
}

func TestDefaultReceiveMemoryHoldsTheDefaultConnections(t *testing.T) {
	withLobby(t, svcrdma.Config{}, func(t *testing.T, visit func(int) int) {
		for i := range oncrpc.DefaultMaxConns {
			if receives := visit(i / 16); receives == 0 || i < 1024 && receives < 2*svcrdma.DefaultCredits {
				t.Fatalf("connection %d gets %d receives", i, receives)
			}
		}
	})
}
