package oncrpc

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/pages"
)

// ErrServerClosed is what the Serve methods return after [Server.Shutdown].
var ErrServerClosed = errors.New("oncrpc: server closed")

// The defaults of [ServerConfig].
const (
	DefaultMaxConns           = 4096
	DefaultMaxConnsPerAddress = 1024
	DefaultMaxCalls           = 64
	DefaultMaxRecord          = 1<<20 + 4096
	DefaultBulkMemory         = 1 << 30
	DefaultStallTimeout       = time.Minute
	// DefaultIdleTimeout is longer than the five minutes after which a Linux
	// client hangs up by itself.
	DefaultIdleTimeout = 10 * time.Minute
)

// acceptPause follows a failure to accept, such as running out of descriptors.
const acceptPause = 50 * time.Millisecond

// An Admission is what a transport grants to a peer.
type Admission uint8

const (
	// Admitted peers are served in full.
	Admitted = Admission(rpc.Admitted)
	// Restricted peers may connect and make small calls, so that a program can
	// tell them why it refuses. They are lent no bulk memory: a call that needs
	// some is denied with AUTH_TOOWEAK.
	Restricted = Admission(rpc.Restricted)
	// Refused peers are disconnected at once.
	Refused = Admission(rpc.Refused)
)

// A Quota is a number of descriptors, from which several servers take those of their
// connections. A Weighted of golang.org/x/sync/semaphore is one.
type Quota interface {
	TryAcquire(n int64) bool
	Release(n int64)
}

// ServerConfig configures a [Server]. Zero selects a default.
type ServerConfig struct {
	// Logger receives refusals and broken connections, at a limited rate.
	Logger *slog.Logger
	// Admit is asked for each connection and datagram, and again whenever a call
	// needs bulk memory. It must not block. The default admits everyone.
	Admit func(Origin) Admission
	// MaxConns bounds the open connections, and MaxConnsPerAddress those of one
	// peer. Restricted peers get a quarter of MaxConns, and at most 64 each.
	// A peer that opens more than MaxConnsPerAddress, or 1024 if that is more,
	// in five seconds is slowed down.
	MaxConns, MaxConnsPerAddress int
	// Descriptors, if set, is charged one for each connection, which is refused without it.
	Descriptors Quota
	// MaxCalls bounds the calls that run at once for a connection or UDP socket.
	MaxCalls int
	// MaxRecord is the size of the largest call. A larger one ends its connection.
	// It cannot exceed 256 MiB.
	MaxRecord int
	// BulkMemory bounds the bytes lent to large calls. One address gets a quarter.
	// Replies that wait for slow readers may take as much again.
	BulkMemory int
	// StallTimeout is the most that sending or receiving one record may take.
	StallTimeout time.Duration
	// IdleTimeout ends a connection that has had no call for that long.
	IdleTimeout time.Duration
}

// ServerStats describes a [Server].
type ServerStats struct {
	// Open is the number of connections now.
	Open int
	// Accepted and Refused count connections.
	Accepted, Refused uint64
	// Calls counts the messages received, on TCP and UDP.
	Calls uint64
	// OnLoan is the bulk memory in use, in bytes.
	OnLoan int
	// MemoryWaits counts the calls that had to wait for bulk memory.
	MemoryWaits uint64
}

// ConnStats describes an open connection of a [Server].
type ConnStats struct {
	Origin Origin
	// Calls counts the messages received.
	Calls uint64
}

// A Server serves a [Mux] on TCP and UDP.
type Server struct {
	mux   *Mux
	cfg   ServerConfig
	conns *rpc.Server[*tcpConn]
	pool  *bufpool.Pool[[]byte]
	pipes pipePool
	slow  slowReaders

	otherCalls atomic.Uint64 // on UDP, and on connections that have ended
}

// NewServer returns a server that does not listen yet.
func NewServer(mux *Mux, cfg ServerConfig) *Server {
	cfg.MaxCalls = rpc.PositiveOr(cfg.MaxCalls, DefaultMaxCalls)
	cfg.MaxRecord = min(rpc.PositiveOr(cfg.MaxRecord, DefaultMaxRecord), maxRoom)
	cfg.BulkMemory = rpc.PositiveOr(cfg.BulkMemory, DefaultBulkMemory)
	cfg.StallTimeout = rpc.PositiveOr(cfg.StallTimeout, DefaultStallTimeout)
	cfg.IdleTimeout = rpc.PositiveOr(cfg.IdleTimeout, DefaultIdleTimeout)
	if cfg.Admit == nil {
		cfg.Admit = func(Origin) Admission { return Admitted }
	}
	s := &Server{mux: mux, cfg: cfg, pool: bufpool.NewPool[[]byte](cfg.BulkMemory, cfg.BulkMemory/4), pipes: pipePool{limit: pipeLimit()}}
	s.slow.init(cfg.BulkMemory, s.pipes.limit)
	msgs := rpc.Messages{Refused: "TCP connection refused", Dropped: "TCP connection dropped"}
	s.conns = rpc.NewServer(msgs, cfg.Logger, rpc.PositiveOr(cfg.MaxConns, DefaultMaxConns), rpc.PositiveOr(cfg.MaxConnsPerAddress, DefaultMaxConnsPerAddress),
		func(c *tcpConn) { s.otherCalls.Add(c.received.Load()) })
	s.conns.Quota, s.conns.Descriptors = cfg.Descriptors, 1
	s.pool.Waiting = func(peer netip.Addr) {
		s.conns.Log.Log(slog.LevelInfo, peer, "TCP calls wait: the limit of bulk memory, or the address's share of it, is reached")
	}
	return s
}

// Serve serves the connections of l, a TCP listener, and closes it. It returns
// ErrServerClosed after Shutdown, or else why l failed.
func (s *Server) Serve(l net.Listener) error {
	defer l.Close()
	return s.conns.Listen(ErrServerClosed, func() { l.Close() }, func() error {
		for {
			switch socket, err := l.Accept(); {
			case err == nil:
				s.accept(socket)
			case errors.Is(err, net.ErrClosed), s.conns.Closing.Err() != nil:
				return err
			default:
				s.conns.Log.Log(slog.LevelWarn, netip.Addr{}, "cannot accept a TCP connection", slog.String("error", err.Error()))
				time.Sleep(acceptPause)
			}
		}
	})
}

func (s *Server) accept(socket net.Conn) {
	s.conns.Accept(&tcpConn{server: s, socket: socket, origin: Origin{Transport: TCP, Peer: addrPort(socket.RemoteAddr()), Local: addrPort(socket.LocalAddr())}})
}

func (s *Server) admit(origin Origin) rpc.Admission {
	return s.conns.Ask(origin.Peer.Addr(), func() rpc.Admission { return rpc.Admission(s.cfg.Admit(origin)) })
}

// Shutdown stops accepting and reading, lets running calls send their replies,
// and closes the connections. If ctx ends first, it closes them at once and
// returns ctx's error, while handlers may still be running.
func (s *Server) Shutdown(ctx context.Context) error {
	defer s.pipes.trim()
	return s.conns.Shutdown(ctx)
}

// Reset ends the connections for which match holds, at once and with a TCP reset. Unlike an
// orderly close, that leaves nothing in the kernel even if the peer is out of reach.
func (s *Server) Reset(match func(Origin) bool) {
	var open []*tcpConn
	s.conns.Inspect(func(conns []*tcpConn, _ rpc.Counts) { open = conns })
	for _, c := range open {
		if !match(c.origin) {
			continue
		}
		if socket, ok := c.socket.(*net.TCPConn); ok {
			_ = socket.SetLinger(0) // it fails if the connection has ended anyway
		}
		c.fail(net.ErrClosed)
	}
}

// Stats returns the current figures.
func (s *Server) Stats() (stats ServerStats) {
	pool := s.pool.Stats()
	s.conns.Inspect(func(open []*tcpConn, n rpc.Counts) {
		stats = ServerStats{Open: n.Open, Accepted: n.Accepted, Refused: n.Refused, Calls: s.otherCalls.Load(), OnLoan: pool.OnLoan, MemoryWaits: pool.Waits}
		for _, c := range open {
			stats.Calls += c.received.Load()
		}
	})
	return stats
}

// Conns lists the open connections, in no order.
func (s *Server) Conns() (list []ConnStats) {
	s.conns.Inspect(func(open []*tcpConn, _ rpc.Counts) {
		for _, c := range open {
			list = append(list, ConnStats{Origin: c.origin, Calls: c.received.Load()})
		}
	})
	return list
}

func addrPort(addr net.Addr) netip.AddrPort {
	ip, ok := addr.(interface{ AddrPort() netip.AddrPort })
	if !ok {
		return netip.AddrPort{}
	}
	return unmap(ip.AddrPort())
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// mapper makes bulk buffers.
type mapper struct{}

func (mapper) Alloc(size int) ([]byte, error) {
	return pages.MapHuge(size)
}

func (mapper) Free(buf []byte) {
	if err := pages.Unmap(buf); err != nil {
		panic("oncrpc: freeing a buffer that was not mapped: " + err.Error())
	}
}
