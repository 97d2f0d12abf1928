package workq

import (
	"errors"
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
)

// A sendQueue has these marks between head and tail, which only move forward.
type sendQueue struct {
	ring[sendSlot]
	reported  uint64 // no signalled request before this is still to be delivered
	succeeded uint64 // every request before this has succeeded
	fence     uint64 // the oldest Read that has not succeeded, or tail
	next      uint64 // every transfer before this has gone to the device

	held       int  // invalidates that wait behind fence
	started    bool // the handshake has begun
	ord        int
	submitting bool // a poster owns batch, and will also submit what others add
	batch      [MaxBatch]Transfer
}

type sendSlot struct {
	Transfer // RKey is also the key of a LOCAL_INV
	id       backend.RequestID
	status   backend.Status // StatusFlushed until the outcome is known
	sink     func() error   // closes the sink whose last Read this is
}

func (s *sendSlot) local() bool { return s.Op == backend.OpRegMR || s.Op == backend.OpLocalInv }

var (
	errNotEstablished = fmt.Errorf("%w: the connection is not established", backend.ErrInvalid)
	errOpcode         = fmt.Errorf("%w: the device has no such operation", backend.ErrInvalid)
	errFlags          = fmt.Errorf("%w: flags are not allowed", backend.ErrInvalid)
	errNoReads        = fmt.Errorf("%w: ORD is 0", backend.ErrInvalid)
	errRemoteRegion   = fmt.Errorf("%w: regions cannot have remote rights", backend.ErrInvalid)
	errShortRead      = errors.New("the peer's response is too short")
)

// Start allows PostSend, and Reads too if ord is positive.
func (q *Queues) Start(ord int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.send.started, q.send.ord = true, ord
}

// PostSend implements [backend.QueuePair].
func (q *Queues) PostSend(reqs []backend.WorkRequest) (accepted int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	sq := &q.send
	switch {
	case q.ending:
		return 0, q.closedError()
	case !sq.started:
		return 0, errNotEstablished
	}
	for ; accepted < len(reqs); accepted++ {
		if sq.full() {
			err = backend.ErrQueueFull
			break
		}
		if err = q.admitSend(&reqs[accepted]); err != nil {
			err = fmt.Errorf("%v: %w", reqs[accepted].Op, err)
			break
		}
	}

	// Local requests with nothing before them succeed without the device.
	from := sq.succeeded
	q.advance()
	for pos := from; pos < sq.succeeded; pos++ {
		if sq.at(pos).Flags&backend.Signaled != 0 {
			q.cfg.Device.Wake()
			break
		}
	}

	if !sq.submitting {
		if err := q.submit(); err != nil {
			q.fail(err)
			return accepted, q.closedError()
		}
	}
	return accepted, err
}

// admitSend checks r and queues it. If it fails it has changed nothing.
func (q *Queues) admitSend(r *backend.WorkRequest) (err error) {
	sq := &q.send
	fenced := r.Flags&backend.Fence != 0
	if r.Flags&^(backend.Signaled|backend.Fence) != 0 || fenced && (r.Op == backend.OpRead || r.Op == backend.OpRegMR) {
		return errFlags
	}
	s := sq.at(sq.tail)
	*s = sendSlot{
		Transfer: Transfer{Tag: Tag(sq.tail), Op: r.Op, Flags: r.Flags, RKey: r.Key, RemoteAddr: r.RemoteAddr},
		id:       r.ID,
		status:   backend.StatusFlushed,
	}
	switch r.Op {
	case backend.OpSend, backend.OpWrite, backend.OpSendWithInv:
		if r.Op == backend.OpSendWithInv && !q.cfg.SendWithInv {
			return errOpcode
		}
		err = q.locate(&s.Transfer, r.Local, 0)
	case backend.OpRead:
		if sq.ord <= 0 {
			return errNoReads // it would stall the queue for ever
		}
		err = q.locate(&s.Transfer, r.Local, backend.LocalWrite)
	case backend.OpRegMR:
		if r.Access.Remote() {
			return errRemoteRegion
		}
		s.status = backend.StatusOK
		err = q.cfg.Keys.Register(r.Key, r.Local, r.Access, 0)
	case backend.OpLocalInv:
		if sq.held > 0 || fenced && sq.fence < sq.tail {
			if err = q.cfg.Keys.CheckInvalidate(r.Key); err == nil {
				sq.held++
			}
		} else {
			s.status = backend.StatusOK
			err = q.cfg.Keys.Invalidate(r.Key)
		}
	default:
		return errOpcode
	}
	if err != nil {
		return err
	}
	if sq.fence == sq.tail && r.Op != backend.OpRead {
		sq.fence++
	}
	if r.Op == backend.OpSend || r.Op == backend.OpSendWithInv {
		q.rhythm.Sent()
	}
	sq.tail++
	return nil
}

// submit hands queued transfers to the device. On software devices a post is a
// slow system call; requests that arrive meanwhile share the next one.
func (q *Queues) submit() (err error) {
	sq := &q.send
	sq.submitting = true
	for err == nil && !q.ending {
		batch := sq.nextBatch()
		if len(batch) == 0 {
			break
		}
		q.mu.Unlock()
		if q.cfg.OpenSinks {
			err = q.openSinks(batch)
		}
		if err == nil {
			q.signal(batch)
			err = q.cfg.Device.PostSend(batch)
		}
		q.mu.Lock()
	}
	sq.submitting = false
	q.submitted.Broadcast()
	return err
}

func (sq *sendQueue) nextBatch() []Transfer {
	n := 0
	for sq.next = max(sq.next, sq.head); sq.next < sq.tail && n < MaxBatch; sq.next++ {
		if s := sq.at(sq.next); !s.local() {
			sq.batch[n] = s.Transfer
			n++
		}
	}
	return sq.batch[:n]
}

// signal asks for the results that this package needs beyond the consumer's own:
// that of each transfer which a local request follows, or may yet follow.
func (q *Queues) signal(batch []Transfer) {
	for i := range batch {
		if q.cfg.SignalAll || i == len(batch)-1 || batch[i+1].Tag != batch[i].Tag+1 {
			batch[i].Flags |= backend.Signaled
		}
	}
}

// openSinks registers exactly the memory that the Reads in batch will fill.
// Those of one bundle share a sink if each begins where the last one ends.
func (q *Queues) openSinks(batch []Transfer) error {
	for len(batch) > 0 {
		first, n := &batch[0], 1
		if first.Op == backend.OpRead && first.Length > 0 {
			for n < len(batch) && continues(&batch[n-1], &batch[n]) {
				n++
			}
			last := &batch[n-1]
			sink, err := q.cfg.Device.OpenSink(first.Addr, last.Addr+uint64(last.Length)-first.Addr)
			if err != nil {
				return err
			}
			for i := range n {
				batch[i].LKey = sink.Key
			}
			last.Flags |= backend.Signaled
			q.mu.Lock()
			q.send.at(uint64(last.Tag)).sink = sink.Close
			q.mu.Unlock()
		}
		batch = batch[n:]
	}
	return nil
}

func continues(a, b *Transfer) bool {
	return a.Flags&backend.Signaled == 0 && b.Op == backend.OpRead && b.Tag == a.Tag+1 &&
		b.LKey == a.LKey && b.Addr == a.Addr+uint64(a.Length)
}

// closeSink reports whether the peer has lost its access to the sink of s.
func (q *Queues) closeSink(s *sendSlot) bool {
	closeSink := s.sink
	if closeSink == nil {
		return true
	}
	s.sink = nil
	q.mu.Unlock()
	err := closeSink()
	q.mu.Lock()
	if err != nil {
		q.fail(err)
	}
	return err == nil
}

func (q *Queues) recordSend(r *Result) {
	sq, pos := &q.send, uint64(r.Tag)
	if pos < sq.succeeded || pos >= sq.next || sq.at(pos).status != backend.StatusFlushed {
		if r.Status != backend.StatusOK {
			q.fail(r.Err)
		}
		return
	}
	s := sq.at(pos)
	switch {
	case r.Status != backend.StatusOK:
		s.status = r.Status
		q.failRequest(s.Op, r.Err)
		return
	case q.cfg.CheckReadLength && s.Op == backend.OpRead && r.Length != s.Length:
		s.status = backend.StatusTransport
		q.failRequest(s.Op, errShortRead)
		return
	case !q.closeSink(s):
		s.status = backend.StatusTransport
		return
	}
	s.status = backend.StatusOK
	// The result vouches for the transfers before it that asked for none.
	for ; !q.cfg.SignalAll && pos > sq.succeeded; pos-- {
		before := sq.at(pos - 1)
		if before.local() || before.status != backend.StatusFlushed {
			break
		}
		before.status = backend.StatusOK
	}
}

// failRequest ends the connection. err is nil for a flush, which is no cause.
func (q *Queues) failRequest(op backend.Opcode, err error) {
	if err != nil {
		err = fmt.Errorf("%v: %w", op, err)
	}
	q.fail(err)
}

// advance runs the invalidates whose Reads have landed, and moves the marks.
func (q *Queues) advance() {
	sq := &q.send
	for ; sq.fence < sq.tail; sq.fence++ {
		s := sq.at(sq.fence)
		if s.Op == backend.OpRead && s.status != backend.StatusOK {
			break
		}
		if s.Op == backend.OpLocalInv && s.status == backend.StatusFlushed {
			sq.held--
			s.status = backend.StatusOK
			if err := q.cfg.Keys.Invalidate(s.RKey); err != nil {
				s.status = backend.StatusLocalProtection
				q.failRequest(s.Op, err)
			}
		}
	}
	for sq.succeeded < sq.tail && sq.at(sq.succeeded).status == backend.StatusOK {
		sq.succeeded++
	}
}

func (q *Queues) deliverSends(dst []backend.Completion) (n int) {
	sq := &q.send
	for ; n < len(dst) && sq.reported < sq.succeeded; sq.reported++ {
		if s := sq.at(sq.reported); s.Flags&backend.Signaled != 0 {
			dst[n] = backend.Completion{ID: s.id, Op: s.Op}
			n++
			sq.head = sq.reported + 1
		}
	}
	// What is left belongs to chains that did not succeed.
	for ; q.destroyed && n < len(dst) && sq.head < sq.tail; n++ {
		s := sq.at(sq.head)
		dst[n] = backend.Completion{ID: s.id, Op: s.Op, Status: max(s.status, backend.StatusFlushed)}
		sq.head++
	}
	return n
}
