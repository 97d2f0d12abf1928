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

// A stubListener is a listener whose connections get no further than Open.
type stubListener struct {
	backend.Listener
	requests chan backend.Endpoint
}

func (l stubListener) Accept() (backend.Endpoint, error) {
	if ep, ok := <-l.requests; ok {
		return ep, nil
	}
	return nil, backend.ErrClosed
}

func (l stubListener) Close() error {
	close(l.requests)
	return nil
}

// A stubEndpoint stays in Open until release is closed, and so keeps what it was given.
type stubEndpoint struct {
	host     int
	receives atomic.Int32 // zero unless it was let in
	release  chan struct{}
}

func (e *stubEndpoint) Info() backend.Info {
	addr := netip.AddrFrom4([4]byte{10, 0, byte(e.host >> 8), byte(e.host)})
	return backend.Info{Peer: netip.AddrPortFrom(addr, 1), PeerIRD: 1, MaxQueues: backend.Queues{Send: 1024, Recv: 1024}}
}

func (e *stubEndpoint) Open(q backend.Queues) (backend.QueuePair, error) {
	e.receives.Store(int32(q.Recv))
	<-e.release
	return nil, errors.New("the test has ended")
}

func (*stubEndpoint) Reject() {}

// withStubListener runs test on a clock that stands still. connect connects from a host,
// and returns the depth of the receive queue that it got, or zero.
func withStubListener(t *testing.T, cfg svcrdma.Config, test func(t *testing.T, connect func(host int) int)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		server, l, release := svcrdma.NewServer(oncrpc.NewMux(), cfg), stubListener{requests: make(chan backend.Endpoint)}, make(chan struct{})
		go func() { _ = server.Serve(l) }()
		defer func() {
			close(release)
			if err := server.Shutdown(t.Context()); err != nil || server.Stats().ReceiveMemory != 0 {
				t.Errorf("Shutdown returned %v, and left %+v", err, server.Stats())
			}
		}()
		test(t, func(host int) int {
			e := &stubEndpoint{host: host, release: release}
			l.requests <- e
			synctest.Wait()
			return int(e.receives.Load())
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
		withStubListener(t, svcrdma.Config{MaxConns: 64, MaxConnsPerAddress: 32, Admit: admit}, func(t *testing.T, connect func(int) int) {
			for i := range 1000 {
				connect(1 + i%2)
			}
			// Addresses share their pace with few others, chosen at random. One that shares
			// it with a stranger is delayed, but three hardly all do.
			if connect(0)+connect(256)+connect(512) == 0 {
				t.Errorf("peers of admission %d keep admitted ones out", stranger)
			}
		})
	}
}

func TestOneAddressCannotTakeAllReceiveMemory(t *testing.T) {
	withStubListener(t, svcrdma.Config{ReceiveMemory: 2 * mebibyte}, func(t *testing.T, connect func(int) int) {
		for range 200 {
			connect(1)
		}
		if receives := connect(2); receives < 8 {
			t.Errorf("another address gets %d receives", receives)
		}
	})
}

func TestDefaultReceiveMemoryHoldsTheDefaultConnections(t *testing.T) {
	withStubListener(t, svcrdma.Config{}, func(t *testing.T, connect func(int) int) {
		for i := range oncrpc.DefaultMaxConns {
			if receives := connect(i / 16); receives == 0 || i < 1024 && receives < 2*svcrdma.DefaultCredits {
				t.Fatalf("connection %d gets %d receives", i, receives)
			}
		}
	})
}
