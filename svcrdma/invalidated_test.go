package svcrdma_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/faults"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// A Linux client invalidates the keys of a call that a signal has interrupted,
// whatever the server is doing with them.
func TestKeyInvalidatedUnderARead(t *testing.T) {
	const segment, segments = 16 << 10, 16
	lengths := slices.Repeat([]int{segment}, segments)
	for name, c := range map[string]call{
		"argument":  {proc: procWork, argument: segments * segment, read: lengths},
		"long call": {proc: procWork, filler: segments * segment, long: lengths},
	} {
		// The server cannot have asked for the last segment while the wire is held.
		for _, at := range []struct{ ird, pulled int }{{1, 0}, {1, segments - 2}, {4, 1}, {4, segments / 2}} {
			t.Run(fmt.Sprintf("%s, IRD %d, after %d segments", name, at.ird, at.pulled), func(t *testing.T) {
				r := newRig(t)
				program := r.program()
				program.Procedures[procWork].Cached = true // the cache must forget a call that never ran
				r.serve(program, svcrdma.Config{})
				other := r.dial(linux)
				other.do(call{})
				before := r.listener.Ledger()

				r.invalidateDuring(c, at.ird, at.pulled*segment+segment/2)

				wait.Eventually(r, "all is given back", func() bool {
					s, now := r.server.Stats(), r.listener.Ledger()
					return s.Open == 1 && s.Bulk.OnLoan == 0 && now.QueuePairs == before.QueuePairs
				})
				if s := r.server.Stats(); r.worked.Load() != 0 || s.ReadChunks != 0 || s.Bulk.Retired != 1 {
					t.Fatalf("the call ran %d times, and the counters are %+v", r.worked.Load(), s)
				}
				r.dial(linux).do(c) // with the same XID
				other.do(c)
			})
		}
	}
}

// invalidateDuring makes a call on a new connection, and invalidates the key of its
// Read chunk when the server has got that many bytes. It returns once the connection
// has ended.
func (r *rig) invalidateDuring(c call, ird, bytes int) {
	held, proceed := make(chan struct{}), make(chan struct{})
	resume := sync.OnceFunc(func() { close(proceed) })
	defer resume()
	p, err := r.holding(bytes, held, proceed).tryDial(linux.RecvSize, backend.Params{PrivateData: linux.Append(nil), IRD: ird})
	if err != nil {
		r.Fatal(err)
	}
	defer p.close()
	key, err := p.qp.Domain().AllocRegion()
	p.must(err)
	_, err = p.qp.PostSend([]backend.WorkRequest{{Op: backend.OpRegMR, Flags: backend.Signaled, Key: key, Access: backend.RemoteRead, Local: p.arena.Span(0, arenaSize)}})
	p.must(err)
	c.spoil = func(h *rpcrdma.Header, rpc []byte) []byte {
		for i := range h.Chunks.Reads[0].Segments {
			h.Chunks.Reads[0].Segments[i].Key = key
		}
		return rpc
	}
	p.start(c)
	go func() {
		select {
		case <-held:
			_, _ = p.qp.PostSend([]backend.WorkRequest{{Op: backend.OpLocalInv, Flags: backend.Signaled, Key: key}}) // or none completes
		case <-proceed:
		}
	}()

	invalidated := false
	for {
		var wc [1]backend.Completion
		switch _, err := p.qp.Poll(wc[:]); {
		case err != nil && (!invalidated || backend.Cause(err) == nil):
			r.Fatalf("the connection did not end over the invalidated key: %v", err)
		case err != nil:
			return
		case wc[0].Status != backend.StatusOK:
		case wc[0].Op == backend.OpRecv:
			r.Fatal("the call was answered")
		case wc[0].Op == backend.OpLocalInv:
			invalidated = true
			resume()
		}
	}
}

// holding returns a way to the server for one connection. After the client's first
// bytes it closes held, and delivers no more until proceed is closed.
func (r *rig) holding(bytes int, held chan<- struct{}, proceed <-chan struct{}) *rig {
	server, err := net.Dial("tcp", r.listener.Addr().String())
	if err != nil {
		r.Fatal(err)
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		r.Fatal(err)
	}
	var relaying sync.WaitGroup
	r.Cleanup(func() { l.Close(); relaying.Wait() })
	relaying.Go(func() {
		defer server.Close()
		client, err := l.Accept()
		if err != nil {
			return
		}
		defer client.Close()
		relaying.Go(func() { _, _ = io.Copy(client, server) })
		if _, err := io.CopyN(server, client, int64(bytes)); err == nil {
			close(held)
			<-proceed
			_, _ = io.Copy(server, client)
		}
	})
	return &rig{TB: r.TB, listener: faults.Wrap(addrListener{addr: l.Addr().(*net.TCPAddr).AddrPort()})}
}

// An addrListener is only an address to dial.
type addrListener struct {
	backend.Listener
	addr netip.AddrPort
}

func (l addrListener) Addr() netip.AddrPort { return l.addr }
