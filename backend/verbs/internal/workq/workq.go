// Package workq tracks the work requests of a queue pair whose transfers run on a device.
//
// Userspace verbs has no REG_MR, and its LOCAL_INV does not apply to ordinary
// registrations. So both run here, in the key table, and the device gets only
// the transfers, with the keys of the memory beneath the regions.
//
// Every request has a slot in a ring, and the device knows it by its position.
// Completions are delivered in ring order, whatever order the device reports
// them in. Flushes are made up from the ring once the device's queue pair is
// destroyed, since not every device flushes everything.
package workq

import (
	"fmt"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/internal/keys"
	"github.com/nfsrdma/nfsrdma/internal/rpc/spin"
)

// MaxBatch is the most transfers in one post to the device.
const MaxBatch = 64

// A DeviceKey is the device's lkey for a piece of memory.
type DeviceKey uint32

// A Tag names a request to the device: its position, and its queue.
type Tag uint64

const recvTag Tag = 1 << 63

// A Transfer is a request as the device gets it. C code reads this layout.
type Transfer struct {
	Tag        Tag
	Addr       uint64
	RemoteAddr uint64
	Length     uint32
	LKey       DeviceKey
	RKey       backend.Key
	Op         backend.Opcode
	Flags      backend.Flags
}

// A Result is a completion from the device.
type Result struct {
	Tag    Tag
	Length uint32
	Status backend.Status
	// Err describes any status but StatusOK and StatusFlushed.
	Err error
}

// A Sink is a registration that lasts for a few Reads.
type Sink struct {
	Key   DeviceKey
	Close func() error
}

// A Device is the device's half of a queue pair. No method but Wake is called
// after Destroy. Results are valid until the next call that returns any.
type Device interface {
	// PostSend and PostRecv may have queued any part of a batch that fails.
	PostSend([]Transfer) error
	PostRecv([]Transfer) error
	// OpenSink registers a range for remote writing.
	OpenSink(addr, length uint64) (Sink, error)
	// Wait blocks until there are results, or until Wake.
	Wait() ([]Result, error)
	// Wake interrupts the current Wait, or else the next.
	Wake()
	// Stop disconnects and fails the queue pair. It is called once.
	Stop()
	// Drain returns some results without waiting, or none if none are left.
	Drain() []Result
	// Destroy returns once the device can no longer touch posted memory.
	Destroy()
}

// Config describes a queue pair.
type Config struct {
	Device Device
	Keys   *keys.Table[DeviceKey]
	Depth  backend.Queues
	// SendWithInv says that the device has that operation.
	SendWithInv bool
	// OpenSinks says that a Read needs a sink from [Device.OpenSink].
	OpenSinks bool
	// SignalAll says that one result implies nothing about earlier requests.
	SignalAll bool
	// CheckReadLength says that the device takes a short response for a success.
	CheckReadLength bool
}

// Queues implements the posting and polling of [backend.QueuePair].
type Queues struct {
	cfg   Config
	ended chan struct{}
	stop  sync.Once

	// Only Poll uses these.
	waiter spin.Waiter
	polled []Result
	ready  func() bool // made once, since it would allocate

	mu        sync.Mutex // guards the rest; not held while the device may block
	send      sendQueue
	recv      recvQueue
	rhythm    spin.Rhythm
	submitted sync.Cond // send.submitting has become false
	ending    bool      // ended is closed, and nothing more is accepted
	final     bool      // cause can no longer change
	destroyed bool
	cause     error
}

// New returns empty queues.
func New(cfg Config) *Queues {
	q := &Queues{cfg: cfg, ended: make(chan struct{})}
	q.send.ring = newRing[sendSlot](cfg.Depth.Send)
	q.recv.ring = newRing[recvSlot](cfg.Depth.Recv)
	q.submitted.L = &q.mu
	q.ready = func() bool {
		q.polled = cfg.Device.Drain()
		return len(q.polled) > 0
	}
	return q
}

// Poll implements [backend.QueuePair].
func (q *Queues) Poll(dst []backend.Completion) (int, error) {
	if len(dst) == 0 {
		return 0, fmt.Errorf("%w: no room for a completion", backend.ErrInvalid)
	}
	var results []Result
	for {
		q.mu.Lock()
		q.record(results)
		// Sends come first: they free what new calls will need.
		n := q.deliverSends(dst)
		n += q.deliverRecvs(dst[n:])
		ending, destroyed, lone := q.ending, q.destroyed, q.rhythm.Lone()
		q.mu.Unlock()

		results = nil
		switch {
		case n > 0:
			return n, nil
		case destroyed:
			return 0, q.Err()
		case ending:
			q.Destroy()
		case q.waiter.Wait(lone, q.ready):
			results = q.polled
		default:
			var err error
			if results, err = q.cfg.Device.Wait(); err != nil {
				q.End(err)
			}
		}
	}
}

func (q *Queues) record(results []Result) {
	for i := range results {
		if r := &results[i]; r.Tag&recvTag != 0 {
			q.recordRecv(r)
		} else {
			q.recordSend(r)
		}
	}
	q.advance()
}

// End ends the connection. The cause is nil if the peer hung up. A device may
// report the end before its reason, so a later call can still supply one.
func (q *Queues) End(cause error) {
	q.mu.Lock()
	q.fail(cause)
	q.mu.Unlock()
	q.stop.Do(q.cfg.Device.Stop)
}

// Disconnect implements [backend.QueuePair].
func (q *Queues) Disconnect() {
	q.mu.Lock()
	q.final = q.final || !q.ending // what fails from now on is our own doing
	q.mu.Unlock()
	q.End(nil)
}

// fail is the part of End that needs the lock. Poll sees to the rest.
func (q *Queues) fail(cause error) {
	if q.cause == nil && !q.final {
		q.cause = cause
	}
	if !q.ending {
		q.ending = true
		close(q.ended)
		q.cfg.Device.Wake()
	}
}

// Ended is closed once the connection has ended.
func (q *Queues) Ended() <-chan struct{} { return q.ended }

// Err says why the connection has ended.
func (q *Queues) Err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.closedError()
}

func (q *Queues) closedError() error { return &backend.ClosedError{Cause: q.cause} }

// Destroy ends the connection and takes all memory back from the device. It
// must not run beside Poll or itself.
func (q *Queues) Destroy() {
	q.End(nil)
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.destroyed {
		return
	}
	for q.send.submitting {
		q.submitted.Wait()
	}
	// What succeeded before the end still counts.
	for results := q.cfg.Device.Drain(); len(results) > 0; results = q.cfg.Device.Drain() {
		q.record(results)
	}
	q.unlocked(q.cfg.Device.Destroy)
	for pos := q.send.head; pos < q.send.tail; pos++ {
		q.closeSink(q.send.at(pos))
	}
	q.destroyed, q.final = true, true
}

func (q *Queues) unlocked(f func()) {
	q.mu.Unlock()
	defer q.mu.Lock()
	f()
}

// A ring holds the requests at positions head to tail-1. Positions never wrap.
type ring[T any] struct {
	slots      []T // a power of two
	depth      uint64
	head, tail uint64
}

func newRing[T any](depth int) ring[T] {
	size := 1
	for size < depth {
		size *= 2
	}
	return ring[T]{slots: make([]T, size), depth: uint64(depth)}
}

func (r *ring[T]) at(pos uint64) *T { return &r.slots[pos&uint64(len(r.slots)-1)] }

func (r *ring[T]) full() bool { return r.tail-r.head == r.depth }

// locate fills in the device's view of a local span.
func (q *Queues) locate(t *Transfer, span backend.Span, need backend.Access) error {
	if span.Length == 0 {
		return nil
	}
	key, _, err := q.cfg.Keys.Lookup(span, need)
	t.LKey, t.Addr, t.Length = key, span.Addr, span.Length
	return err
}
