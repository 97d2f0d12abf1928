package oncrpc

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/lend"
	"github.com/nfsrdma/nfsrdma/internal/lograte"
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

// ServerConfig configures a [Server]. Zero selects a default.
type ServerConfig struct {
	// Logger receives refusals and broken connections, at a limited rate.
	Logger *slog.Logger
	// Admit is asked for each connection and datagram, and again whenever a call
	// needs bulk memory. It may block, but on UDP an ordered procedure's call then
	// holds up the socket. The default admits everyone.
	Admit func(Origin) Admission
	// MaxConns bounds the open connections, and MaxConnsPerAddress those of one
	// peer. Restricted peers get a quarter of MaxConns, and at most 64 each.
	// A peer that opens more than MaxConnsPerAddress, or 1024 if that is more,
	// in five seconds is slowed down.
	MaxConns, MaxConnsPerAddress int
	// MaxCalls bounds the calls that run at once for a connection or UDP socket.
	MaxCalls int
	// MaxRecord is the size of the largest call. A larger one ends its connection.
	// It cannot exceed 256 MiB.
	MaxRecord int
	// BulkMemory bounds the bytes lent to large calls. One address gets a quarter.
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

// A Server serves a [Mux] on TCP and UDP.
type Server struct {
	mux   *Mux
	cfg   ServerConfig
	log   *lograte.Logger
	door  *lend.Door
	pool  *lend.Pool[[]byte]
	pipes pipePool

	// closing ends when Shutdown starts, and aborting when it gives up waiting.
	closing, aborting context.Context
	startClose, abort context.CancelFunc
	running           sync.WaitGroup // Serve methods and connections

	accepted, refused atomic.Uint64
	otherCalls        atomic.Uint64 // on UDP, and on connections that have ended

	mu    sync.Mutex
	conns map[*tcpConn]struct{}
}

// NewServer returns a server that does not listen yet.
func NewServer(mux *Mux, cfg ServerConfig) *Server {
	cfg.MaxConns = positiveOr(cfg.MaxConns, DefaultMaxConns)
	cfg.MaxConnsPerAddress = positiveOr(cfg.MaxConnsPerAddress, DefaultMaxConnsPerAddress)
	cfg.MaxCalls = positiveOr(cfg.MaxCalls, DefaultMaxCalls)
	cfg.MaxRecord = min(positiveOr(cfg.MaxRecord, DefaultMaxRecord), maxRoom)
	cfg.BulkMemory = positiveOr(cfg.BulkMemory, DefaultBulkMemory)
	cfg.StallTimeout = positiveOr(cfg.StallTimeout, DefaultStallTimeout)
	cfg.IdleTimeout = positiveOr(cfg.IdleTimeout, DefaultIdleTimeout)
	if cfg.Admit == nil {
		cfg.Admit = func(Origin) Admission { return Admitted }
	}
	s := &Server{
		mux: mux, cfg: cfg, log: lograte.New(cfg.Logger),
		pool:  lend.NewPool[[]byte](cfg.BulkMemory, cfg.BulkMemory/4),
		pipes: pipePool{limit: pipeLimit()},
		conns: make(map[*tcpConn]struct{}),
	}
	s.pool.Waiting = func(peer netip.Addr) {
		s.log.Log(slog.LevelInfo, peer, "TCP calls wait: the limit of bulk memory, or the address's share of it, is reached")
	}
	s.door = lend.NewDoor(cfg.MaxConns, cfg.MaxConnsPerAddress, s.log)
	s.aborting, s.abort = context.WithCancel(context.Background())
	s.closing, s.startClose = context.WithCancel(s.aborting)
	return s
}

// Serve serves the connections of l, a TCP listener, and closes it. It returns
// ErrServerClosed after Shutdown, or else why l failed.
func (s *Server) Serve(l net.Listener) error {
	defer l.Close()
	if !s.enter() {
		return ErrServerClosed
	}
	defer s.running.Done()
	defer context.AfterFunc(s.closing, func() { l.Close() })()
	for {
		nc, err := l.Accept()
		switch {
		case err == nil:
			s.accept(nc)
		case s.closing.Err() != nil:
			return ErrServerClosed
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			s.log.Log(slog.LevelWarn, netip.Addr{}, "cannot accept a TCP connection", slog.String("error", err.Error()))
			time.Sleep(acceptPause)
		}
	}
}

// enter registers a Serve method, unless Shutdown has begun.
func (s *Server) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.Err() != nil {
		return false
	}
	s.running.Add(1)
	return true
}

func (s *Server) accept(nc net.Conn) {
	origin := Origin{Transport: TCP, Peer: addrPort(nc.RemoteAddr()), Local: addrPort(nc.LocalAddr())}
	peer := origin.Peer.Addr()
	refuse := func(err error) {
		s.refused.Add(1)
		s.log.Log(slog.LevelWarn, peer, "TCP connection refused", slog.String("reason", err.Error()))
		nc.Close()
	}
	if err := s.door.Take(peer); err != nil {
		refuse(err)
		return
	}
	s.running.Go(func() {
		c, err := s.host(nc, origin)
		// Whoever learns of the refusal, or of the end from Stats, finds the seat free.
		s.door.Leave(peer)
		if err != nil {
			refuse(err)
			return
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.conns, c)
		s.otherCalls.Add(c.calls.Load())
	})
}

// host serves a seated connection to its end, or says why it is to be refused.
func (s *Server) host(nc net.Conn, origin Origin) (*tcpConn, error) {
	admission := s.admit(origin)
	if admission != Admitted && admission != Restricted {
		return nil, errors.New("the address is not admitted")
	}
	exit, err := s.door.Enter(s.closing, origin.Peer.Addr(), admission == Restricted, func() bool { return hungUp(nc) })
	if err != nil {
		return nil, err
	}
	defer exit()
	s.accepted.Add(1)
	c := newTCPConn(s, nc, origin)
	s.mu.Lock()
	s.conns[c] = struct{}{}
	s.mu.Unlock()
	c.serve()
	return c, nil
}

// hungUp reports whether the peer is known to have closed nc, or its sending side.
func hungUp(nc net.Conn) (gone bool) {
	if socket, ok := nc.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
				gone = n > 0
			})
		}
	}
	return gone
}

// admit asks the configured function, whose panic refuses the peer.
func (s *Server) admit(origin Origin) (admission Admission) {
	defer func() {
		if cause := recover(); cause != nil {
			s.mux.panicked(origin.Peer.Addr(), "Admit", cause)
			admission = Refused
		}
	}()
	return s.cfg.Admit(origin)
}

// Shutdown stops accepting and reading, lets running calls send their replies,
// and closes the connections. If ctx ends first, it closes them at once and
// returns ctx's error, while handlers may still be running.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.startClose()
	s.mu.Unlock()
	defer s.abort()
	done := make(chan struct{})
	go func() {
		s.running.Wait()
		s.pipes.trim()
		close(done)
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Stats returns the current figures.
func (s *Server) Stats() ServerStats {
	pool := s.pool.Stats()
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := ServerStats{
		Open: len(s.conns), Accepted: s.accepted.Load(), Refused: s.refused.Load(),
		Calls: s.otherCalls.Load(), OnLoan: pool.OnLoan, MemoryWaits: pool.Waits,
	}
	for c := range s.conns {
		stats.Calls += c.calls.Load()
	}
	return stats
}

func addrPort(addr net.Addr) netip.AddrPort {
	ip, ok := addr.(interface{ AddrPort() netip.AddrPort })
	if !ok {
		return netip.AddrPort{}
	}
	return unmap(ip.AddrPort())
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// mapper makes bulk buffers outside the Go heap, where they neither delay
// garbage collection nor stay resident once they are freed.
type mapper struct{}

func (mapper) Alloc(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

func (mapper) Free(buf []byte) {
	if err := unix.Munmap(buf); err != nil {
		panic("oncrpc: freeing a buffer that was not mapped: " + err.Error())
	}
}
