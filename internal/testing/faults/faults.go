// Package faults wraps a provider's listener so that its connections fail at a
// step that a seed chooses, and keeps a ledger of what the consumer owes. It is
// for tests.
package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"unsafe"

	"github.com/nfsrdma/nfsrdma/backend"
)

// ErrInjected is the error of a call that a schedule made fail.
var ErrInjected = errors.New("injected fault")

// A Kind is a way to fail.
type Kind uint8

// The kinds. Every schedule also delays completions and splits their batches.
const (
	None Kind = iota
	// FailSetup fails Open or Establish.
	FailSetup
	// FailSend accepts the send requests before the step, and ends the connection.
	FailSend
	// RefuseSend is like FailSend, but leaves the connection up.
	RefuseSend
	// FailRecv is FailSend for receives.
	FailRecv
	// Flush disconnects after a completion, so that all that is posted is flushed.
	Flush
	// NoMemory fails two registrations in a row.
	NoMemory
	// Kinds is the number of kinds.
	Kinds
)

// A Schedule says how one connection fails. Step counts the events that its Kind
// is about: requests, completions or registrations.
type Schedule struct {
	Kind Kind
	Step int
	Seed uint64
}

// A Ledger is what a listener's connections hold, and what they did wrong.
type Ledger struct {
	QueuePairs, Memory, Regions int
	// Injected counts the faults, by kind.
	Injected [Kinds]int
	// Misuse lists the requests that the real provider found invalid.
	Misuse []string
}

// A Listener applies a schedule to each connection that it accepts.
type Listener struct {
	backend.Listener

	mu     sync.Mutex // also guards the connections' scripts
	next   *script
	ledger Ledger
	memory map[backend.Key][]byte
}

// Wrap returns l, with no fault scheduled.
func Wrap(l backend.Listener) *Listener {
	w := &Listener{Listener: l, memory: make(map[backend.Key][]byte)}
	w.Schedule(Schedule{})
	return w
}

// Schedule sets how the next connections fail. Connections share their domain,
// so NoMemory applies to all of them, until the next call.
func (l *Listener) Schedule(s Schedule) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.next = &script{Schedule: s, random: rand.New(rand.NewPCG(s.Seed, 0))}
}

// Ledger returns the current figures.
func (l *Listener) Ledger() Ledger {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ledger
}

// Registered reports whether b, which is not empty, starts in registered memory.
func (l *Listener) Registered(b []byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, m := range l.memory {
		if uintptr(unsafe.Pointer(&b[0]))-uintptr(unsafe.Pointer(&m[0])) < uintptr(len(m)) {
			return true
		}
	}
	return false
}

func (l *Listener) update(f func(*Ledger)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f(&l.ledger)
}

func (l *Listener) current() *script {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.next
}

// Accept returns an endpoint that follows the current schedule.
func (l *Listener) Accept() (backend.Endpoint, error) {
	ep, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return endpoint{ep, l, l.current()}, nil
}

// A script is a schedule under way.
type script struct {
	Schedule
	random *rand.Rand
	seen   int
}

// advance counts n events of a kind. If the fault is among them, it returns the
// number of those before it.
func (l *Listener) advance(s *script, kind Kind, n int) (before int, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.Kind != kind {
		return n, false
	}
	before = s.Step - s.seen
	s.seen += n
	if kind == NoMemory && before == -1 {
		return 0, true // the pool's second try
	}
	if before < 0 || before >= n {
		return n, false
	}
	l.ledger.Injected[kind]++
	return before, true
}

func (l *Listener) draw(s *script, n int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return s.random.IntN(n)
}

func (l *Listener) blame(format string, args ...any) {
	l.update(func(g *Ledger) { g.Misuse = append(g.Misuse, fmt.Sprintf(format, args...)) })
}

type endpoint struct {
	backend.Endpoint
	listener *Listener
	script   *script
}

func (e endpoint) Open(q backend.Queues) (backend.QueuePair, error) {
	if _, due := e.listener.advance(e.script, FailSetup, 1); due {
		e.Reject()
		return nil, ErrInjected
	}
	qp, err := e.Endpoint.Open(q)
	if err != nil {
		return nil, err
	}
	e.listener.update(func(g *Ledger) { g.QueuePairs++ })
	return queuePair{qp, e.listener, e.script}, nil
}

type queuePair struct {
	backend.QueuePair
	listener *Listener
	script   *script
}

func (q queuePair) Domain() backend.Domain { return domain{q.QueuePair.Domain(), q.listener} }

func (q queuePair) Establish(ctx context.Context, p backend.Params) (backend.Info, error) {
	if _, due := q.listener.advance(q.script, FailSetup, 1); due {
		q.Disconnect()
		return backend.Info{}, ErrInjected
	}
	return q.QueuePair.Establish(ctx, p)
}

func (q queuePair) PostSend(reqs []backend.WorkRequest) (int, error) {
	if q.script.Kind == RefuseSend {
		return post(q, RefuseSend, reqs, q.QueuePair.PostSend)
	}
	return post(q, FailSend, reqs, q.QueuePair.PostSend)
}

func (q queuePair) PostRecv(reqs []backend.RecvRequest) (int, error) {
	return post(q, FailRecv, reqs, q.QueuePair.PostRecv)
}

func post[R any](q queuePair, kind Kind, reqs []R, forward func([]R) (int, error)) (int, error) {
	before, due := q.listener.advance(q.script, kind, len(reqs))
	accepted, err := forward(reqs[:before])
	if errors.Is(err, backend.ErrInvalid) || errors.Is(err, backend.ErrQueueFull) {
		q.listener.blame("post of %+v: %v", reqs[accepted], err)
	}
	switch {
	case err != nil || !due:
		return accepted, err
	case kind == RefuseSend:
		return accepted, fmt.Errorf("%w: %w", ErrInjected, backend.ErrQueueFull)
	}
	q.Disconnect()
	return accepted, ErrInjected
}

func (q queuePair) Poll(dst []backend.Completion) (int, error) {
	n, err := q.QueuePair.Poll(dst[:1+q.listener.draw(q.script, len(dst))%4])
	for _, wc := range dst[:n] {
		if wc.Status == backend.StatusLocalProtection {
			q.listener.blame("%v: %v", wc.Op, wc.Status)
		}
	}
	if _, due := q.listener.advance(q.script, Flush, n); due {
		q.Disconnect()
	}
	for range q.listener.draw(q.script, 3) {
		runtime.Gosched()
	}
	return n, err
}

func (q queuePair) Close() error {
	defer q.listener.update(func(g *Ledger) { g.QueuePairs-- })
	return q.QueuePair.Close()
}

type domain struct {
	backend.Domain
	listener *Listener
}

func (d domain) scarce() error {
	if _, due := d.listener.advance(d.listener.current(), NoMemory, 1); due {
		return fmt.Errorf("%w: %w", ErrInjected, backend.ErrNoMemory)
	}
	return nil
}

func (d domain) Alloc(size int, access backend.Access) (m backend.Memory, err error) {
	if err = d.scarce(); err != nil {
		return m, err
	}
	if m, err = d.Domain.Alloc(size, access); err == nil {
		d.listener.update(func(g *Ledger) {
			g.Memory++
			d.listener.memory[m.LKey] = m.Bytes
		})
	}
	return m, err
}

func (d domain) Free(m backend.Memory) error {
	err := d.Domain.Free(m)
	if err == nil {
		d.listener.update(func(g *Ledger) {
			g.Memory--
			delete(d.listener.memory, m.LKey)
		})
	}
	return err
}

func (d domain) AllocRegion() (k backend.Key, err error) {
	if err = d.scarce(); err != nil {
		return 0, err
	}
	if k, err = d.Domain.AllocRegion(); err == nil {
		d.listener.update(func(g *Ledger) { g.Regions++ })
	}
	return k, err
}

func (d domain) FreeRegion(k backend.Key) error {
	err := d.Domain.FreeRegion(k)
	if err == nil {
		d.listener.update(func(g *Ledger) { g.Regions-- })
	}
	return err
}
