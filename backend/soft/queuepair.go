package soft

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/internal/keys"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
	"github.com/nfsrdma/nfsrdma/internal/rpc/spin"
)

// maxPollsUnread is how often Poll may return without reading the socket, so
// that a stream of send completions cannot starve the peer.
const maxPollsUnread = 16

// A queuePair is a connection. Two roles work on it outside its lock: the reader,
// which is the goroutine in Poll, and the writer, which is whoever set writing.
type queuePair struct {
	*endpoint
	domain *domain
	owner  keys.Owner
	depths backend.Queues
	terms  terms // fixed once established

	rx     receiver     // the reader's
	tx     transmitter  // the writer's
	served atomic.Int32 // the peer's Reads that are not fully answered

	// mu guards the rest. It is not held while payload moves.
	mu      sync.Mutex
	changed sync.Cond // writing was cleared, or ended set

	sq          sendQueue
	outbox      fifo[message] // started, and not yet taken by the writer
	receives    fifo[backend.RecvRequest]
	recvSlots   int            // in use
	recvStatus  backend.Status // of the oldest receive, if it ended the connection
	completions fifo[completion]
	rhythm      spin.Rhythm

	established bool
	writing     bool
	nudger      *time.Timer
	// sendBlocked holds back all FPDUs: at the responder until one has arrived
	// (RFC 5044, 7.1.2), and for good once the peer has closed its socket.
	sendBlocked   bool
	asleep, woken bool // the reader waits for the socket; its deadline is set

	// A connection ends in steps. Setting ended stops new work. Once there is no
	// writer, the stream is shut down. Once there is no reader either, the
	// requests are flushed and the socket is closed.
	ended           *backend.ClosedError
	finalBytes      []byte // the last bytes for the peer
	flushed, closed bool
}

type completion struct {
	backend.Completion
	slots int // of the send queue, which polling it frees
}

func newQueuePair(ep *endpoint, depths backend.Queues) *queuePair {
	p := ep.provider
	q := &queuePair{endpoint: ep, depths: depths, domain: p.joinDomain(ep.request != nil), owner: keys.Owner(p.owners.Add(1))}
	q.changed.L = &q.mu
	q.rx.init(q)
	q.tx.init(q)
	p.count.queuePairs.Add(1)
	return q
}

func (q *queuePair) Domain() backend.Domain { return q.domain }

func (q *queuePair) PostRecv(reqs []backend.RecvRequest) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ended != nil {
		return 0, q.ended
	}
	for i, r := range reqs {
		if q.recvSlots == q.depths.Recv {
			return i, backend.ErrQueueFull
		}
		if _, err := q.domain.local(r.Local, backend.LocalWrite); err != nil {
			return i, fmt.Errorf("%v: %w", backend.OpRecv, err)
		}
		q.recvSlots++
		q.receives.push(r)
	}
	return len(reqs), nil
}

func (q *queuePair) Poll(dst []backend.Completion) (int, error) {
	if len(dst) == 0 {
		return 0, fmt.Errorf("%w: no room for a completion", backend.ErrInvalid)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		ready := q.completions.len() > 0
		switch {
		case ready && (q.rx.pollsUnread < maxPollsUnread || q.ended != nil):
			q.rx.pollsUnread++
			return q.reap(dst), nil
		case q.flushed:
			return 0, q.ended
		case q.ended != nil:
			q.flush()
		case !q.established:
			q.changed.Wait()
		default:
			q.rx.pollsUnread = 0
			q.read()
		}
	}
}

func (q *queuePair) reap(dst []backend.Completion) int {
	n := min(len(dst), q.completions.len())
	for i := range n {
		c := q.completions.pop()
		dst[i] = c.Completion
		q.sq.slots -= c.slots
		if c.Op == backend.OpRecv {
			q.recvSlots--
		}
	}
	return n
}

// wakeReader gets Poll to look at the completions. q.mu is held.
func (q *queuePair) wakeReader() {
	if q.asleep && !q.woken {
		q.woken = true
		q.sock.wakeReader()
	}
}

func (q *queuePair) Disconnect() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.end(nil, nil)
}

func (q *queuePair) Close() error {
	q.mu.Lock()
	q.end(nil, nil)
	q.flush()
	first := !q.closed
	q.closed = true
	q.mu.Unlock()
	if first {
		q.domain.leave()
		q.provider.count.queuePairs.Add(-1)
	}
	return nil
}

// end starts the end of the connection, unless it has started. q.mu is held.
func (q *queuePair) end(cause error, finalBytes []byte) {
	if q.ended != nil {
		return
	}
	q.ended, q.finalBytes = &backend.ClosedError{Cause: cause}, finalBytes
	q.stopNudging()
	q.sock.wakeReader()
	q.sock.wakeWriter()
	q.changed.Broadcast()
	if q.writing {
		return
	}
	if !q.established {
		q.finalBytes = q.refusal()
	}
	q.shutdown()
}

// abort ends the connection for a failure on this side. q.mu is held.
func (q *queuePair) abort(cause error) {
	var finalBytes []byte
	if !q.sendBlocked {
		finalBytes = wire.AppendTerminate(nil, wire.ErrLocal, nil, q.terms.crc)
	}
	q.end(cause, finalBytes)
}

// fail ends the connection with an error of the reader or writer. One that holds
// a wire.Cause is the peer's fault; badFPDU starts the FPDU. q.mu is held.
func (q *queuePair) fail(err error, badFPDU []byte) {
	cause, ok := errors.AsType[wire.Cause](err)
	switch {
	case q.ended != nil:
	case !ok:
		q.end(err, nil)
	case cause == wire.ErrLocal:
		q.abort(err)
	default:
		q.end(q.provider.violation(err), wire.AppendTerminate(nil, cause, badFPDU, q.terms.crc))
	}
}

// violation wraps the error of a peer that broke the protocol.
func (p *Provider) violation(err error) error {
	if errors.Is(err, wire.ErrCRC) {
		p.count.badCRCs.Add(1)
	}
	return fmt.Errorf("the peer broke the iWARP protocol: %w", err)
}

// stopWriting gives up the writer's role. q.mu is held.
func (q *queuePair) stopWriting() {
	q.writing = false
	q.changed.Broadcast()
	if q.ended != nil {
		q.shutdown()
	}
}

// shutdown ends the outgoing stream, at the end of an FPDU if it can.
func (q *queuePair) shutdown() {
	last, ok := q.tx.restOfFrame()
	if ok {
		last = append(last, q.finalBytes...)
	}
	q.sock.shutdown(last)
}

// flush completes all that is outstanding. q.mu is held, the connection has
// ended, and there is no reader.
func (q *queuePair) flush() {
	for q.writing {
		q.changed.Wait()
	}
	if q.flushed {
		return
	}
	q.flushed = true
	q.sock.close(&q.provider.lingering)
	for r := q.sq.oldest; r != nil; r = r.next {
		q.completions.push(failure(r.ID, r.Op, r.status))
	}
	for q.receives.len() > 0 {
		q.completions.push(failure(q.receives.pop().ID, backend.OpRecv, q.recvStatus))
		q.recvStatus = backend.StatusFlushed
	}
}

// failure is the completion of a request that was outstanding when the connection
// ended, or that ended it.
func failure(id backend.RequestID, op backend.Opcode, status backend.Status) completion {
	if status == backend.StatusOK {
		status = backend.StatusFlushed
	}
	return completion{Completion: backend.Completion{ID: id, Op: op, Status: status}}
}
