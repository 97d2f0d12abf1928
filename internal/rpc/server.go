package rpc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

// restrictedPerAddress bounds the connections of a peer that is not admitted.
const restrictedPerAddress = 64

// An Admission is what a transport grants to a peer. Package oncrpc describes the values.
type Admission uint8

// The admissions.
const (
	Admitted Admission = iota
	Restricted
	Refused
)

// A Conn is a connection that a peer has asked for.
type Conn interface {
	comparable
	Peer() netip.Addr
	// Admit says what the peer is granted, and may block.
	Admit() Admission
	// HungUp reports whether the peer is known to have left.
	HungUp() bool
	// Open sets the connection up. Reject follows if it fails, or is never called.
	Open() error
	Reject()
	// Serve returns once the connection has ended and is freed, with the cause if it failed.
	Serve() error
}

// Counts are a server's connections: open now, and since its start.
type Counts struct {
	Open                      int
	Accepted, Refused, Failed uint64
}

// Messages are what the log says of a transport's connections.
type Messages struct{ Refused, Dropped string }

// A Quota is a number of descriptors that servers share.
type Quota interface {
	TryAcquire(n int64) bool
	Release(n int64)
}

// A Server accepts a transport's connections within their limits, and shuts them down.
type Server[C Conn] struct {
	// Closing ends when Shutdown starts, and Aborting when it gives up waiting.
	Closing, Aborting context.Context
	Log               *lograte.Logger
	// Quota, if set before first use, is charged Descriptors for each connection.
	Quota       Quota
	Descriptors int64

	msgs              Messages
	retire            func(C)
	all, restricted   *connLimit
	startClose, abort context.CancelFunc
	running           sync.WaitGroup // listeners and connections

	mu     sync.Mutex
	conns  map[C]struct{}
	counts Counts
}

// NewServer returns a server for one transport. Restricted peers get
// a quarter of maxConns, so that they cannot keep the others out. retire is told of
// each connection that has ended, and never runs beside the function of [Server.Inspect].
func NewServer[C Conn](msgs Messages, log *slog.Logger, maxConns, perAddress int, retire func(C)) *Server[C] {
	s := &Server[C]{
		Log: lograte.New(log), msgs: msgs, retire: retire, conns: make(map[C]struct{}),
		all: newConnLimit(maxConns, perAddress), restricted: newConnLimit(max(maxConns/4, 1), restrictedPerAddress),
	}
	s.Aborting, s.abort = context.WithCancel(context.Background())
	s.Closing, s.startClose = context.WithCancel(s.Aborting)
	return s
}

// Listen runs a listener's loop, and calls interrupt to end it when Shutdown starts.
// It returns the loop's error, or closed after Shutdown.
func (s *Server[C]) Listen(closed error, interrupt func(), loop func() error) error {
	s.mu.Lock()
	if s.Closing.Err() != nil {
		s.mu.Unlock()
		return closed
	}
	s.running.Add(1)
	s.mu.Unlock()
	defer s.running.Done()
	defer context.AfterFunc(s.Closing, interrupt)()
	if err := loop(); s.Closing.Err() == nil {
		return err
	}
	return closed
}

// Accept takes over c, and does not block.
func (s *Server[C]) Accept(c C) {
	if err := s.take(c.Peer()); err != nil {
		s.refuse(c, err)
		return
	}
	s.running.Go(func() {
		served, err := s.serve(c)
		// A peer may connect again the moment that it learns of the end.
		s.release(c.Peer())
		if served {
			s.remove(c, err)
		} else {
			s.refuse(c, err)
		}
	})
}

func (s *Server[C]) take(peer netip.Addr) error {
	if err := s.all.take(peer); err != nil {
		return err
	}
	if s.Quota != nil && !s.Quota.TryAcquire(s.Descriptors) {
		s.all.release(peer)
		return errors.New("the connections of all transports have used up their descriptors")
	}
	return nil
}

func (s *Server[C]) release(peer netip.Addr) {
	if s.all.release(peer); s.Quota != nil {
		s.Quota.Release(s.Descriptors)
	}
}

func (s *Server[C]) serve(c C) (served bool, err error) {
	switch c.Admit() {
	case Admitted:
	case Restricted:
		if err := s.restricted.take(c.Peer()); err != nil {
			return false, fmt.Errorf("among restricted peers, %w", err)
		}
		defer s.restricted.release(c.Peer())
	default:
		return false, errors.New("the address is not admitted")
	}
	if s.all.pace(s.Closing, c.Peer()) {
		s.Log.Log(slog.LevelWarn, c.Peer(), "connection delayed: the limit of new connections per address is reached")
		if c.HungUp() { // as most of a reconnect loop has by its turn
			return false, errors.New("it was closed while it was delayed")
		}
	}
	if err := c.Open(); err != nil {
		return false, err
	}
	s.mu.Lock()
	s.conns[c] = struct{}{}
	s.counts.Accepted++
	s.mu.Unlock()
	return true, c.Serve()
}

func (s *Server[C]) refuse(c C, cause error) {
	s.mu.Lock()
	s.counts.Refused++
	s.mu.Unlock()
	s.Log.Log(slog.LevelWarn, c.Peer(), s.msgs.Refused, slog.String("reason", cause.Error()))
	c.Reject()
}

func (s *Server[C]) remove(c C, cause error) {
	s.mu.Lock()
	delete(s.conns, c)
	if s.retire(c); cause != nil {
		s.counts.Failed++
	}
	s.mu.Unlock()
	if cause != nil {
		s.Log.Log(slog.LevelWarn, c.Peer(), s.msgs.Dropped, slog.String("reason", cause.Error()))
	}
}

// Ask returns what a configured function says of a peer. Its panic refuses the peer.
func (s *Server[C]) Ask(peer netip.Addr, admit func() Admission) (admission Admission) {
	defer func() {
		if cause := recover(); cause != nil {
			LogPanic(s.Log, peer, "Admit", cause)
			admission = Refused
		}
	}()
	return admit()
}

// Inspect shows f the open connections, in no order. None joins or leaves meanwhile.
func (s *Server[C]) Inspect(f func([]C, Counts)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts.Open = len(s.conns)
	f(slices.Collect(maps.Keys(s.conns)), s.counts)
}

// Shutdown ends Closing, and waits for the listeners and connections. If ctx ends
// first, it ends Aborting and returns ctx's error.
func (s *Server[C]) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.startClose()
	s.mu.Unlock()
	defer s.abort()
	done := make(chan struct{})
	go func() {
		s.running.Wait()
		close(done)
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// LogPanic logs a panic that is being recovered from.
func LogPanic(log *lograte.Logger, peer netip.Addr, where string, cause any) {
	log.Log(slog.LevelError, peer, "call panicked", slog.String("in", where),
		slog.String("panic", fmt.Sprint(cause)), slog.String("stack", string(debug.Stack())))
}

// PositiveOr returns value, or fallback if value is no usable limit.
func PositiveOr[T int | time.Duration](value, fallback T) T {
	if value <= 0 {
		return fallback
	}
	return value
}
