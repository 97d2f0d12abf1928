// Package svcrdma serves ONC RPC programs over RPC-over-RDMA version 1
// (RFC 8166, RFC 8797). It knows nothing of the programs.
//
// Each connection has one goroutine that polls for completions. A call goes:
//
//	receive.go  check the transport header and the chunks, and start the RPC call
//	pull.go     borrow one region, and fetch each Read chunk into it with a bundle:
//	            the chain of work requests REG_MR → RDMA_READ → LOCAL_INV
//	reply.go    post the Writes and the Send as one chain
//
// Between these, package oncrpc plans the call, admits it and runs its handler.
//
// # Who owns the bytes
//
// A call owns its receive buffer until its reply is queued, its send buffer for
// good, and its region until the reply's Send has succeeded. From the moment
// that it queues a chain until that chain succeeds, the call is parked, and no
// goroutine touches it. After any failure, whether a post was refused or a
// request flushed, parked calls stay parked until Poll reports the end of the
// connection. Only then can the device no longer reach their memory.
package svcrdma

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// ErrServerClosed is what [Server.Serve] returns after [Server.Shutdown].
var ErrServerClosed = errors.New("svcrdma: server closed")

// A Server serves an [oncrpc.Mux] on any number of listeners.
type Server struct {
	mux    *oncrpc.Mux
	cfg    Config
	conns  *rpc.Server[*conn]
	pool   *frmr.Pool
	budget budget
	// readmits counts the calls to Readmit, which misses the connections that
	// are still being accepted.
	readmits atomic.Uint64
	past     Stats // the counters of connections that have ended; conns guards it
}

// NewServer returns a server that does not listen yet.
func NewServer(mux *oncrpc.Mux, cfg Config) *Server {
	cfg = cfg.withDefaults()
	s := &Server{mux: mux, cfg: cfg, pool: frmr.NewPool(cfg.Bulk)}
	s.budget.cfg, s.budget.by = &s.cfg, make(map[netip.Addr]int)
	msgs := rpc.Messages{Refused: "RDMA connection refused", Dropped: "RDMA connection dropped"}
	s.conns = rpc.NewServer(msgs, cfg.Logger, cfg.MaxConns, cfg.MaxConnsPerAddress, func(c *conn) { s.past.add(&c.count) })
	s.conns.Quota, s.conns.Descriptors = cfg.Descriptors, 2
	return s
}

// Serve serves the connections of l, and closes it. It returns ErrServerClosed
// after Shutdown, or else why l failed; l's connections then live on.
func (s *Server) Serve(l backend.Listener) error {
	closeListener := sync.OnceFunc(func() { _ = l.Close() })
	defer closeListener()
	return s.conns.Listen(ErrServerClosed, closeListener, func() error {
		defer closeListener()
		for {
			ep, err := l.Accept()
			if err != nil {
				return err
			}
			info := ep.Info()
			s.conns.Accept(&conn{server: s, endpoint: ep, origin: oncrpc.Origin{Transport: oncrpc.RDMA, Peer: info.Peer, Local: info.Local, Device: info.Device}})
		}
	})
}

// Shutdown stops accepting and starts no more calls. Each connection is closed
// once its running calls have sent their replies; the client sends the others
// again when it has reconnected, and waits for that no longer than
// [Config.StallTimeout]. If ctx ends first, Shutdown disconnects at once and
// returns ctx's error, while handlers may still be running.
func (s *Server) Shutdown(ctx context.Context) error { return s.conns.Shutdown(ctx) }

// Readmit asks [Config.Admit] about every open connection again. Where the answer
// has changed, the connection is closed as by Shutdown, and the client meets the
// new answer when it reconnects.
func (s *Server) Readmit() {
	s.readmits.Add(1)
	for _, c := range s.openConns() {
		c.readmit()
	}
}

func (s *Server) admit(origin oncrpc.Origin) rpc.Admission {
	return s.conns.Ask(origin.Peer.Addr(), func() rpc.Admission { return rpc.Admission(s.cfg.Admit(origin)) })
}

func (s *Server) openConns() (open []*conn) {
	s.conns.Inspect(func(conns []*conn, _ rpc.Counts) { open = conns })
	return open
}
