package soft

import (
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
)

// A request is an entry of the send queue. It is posted, started, done when its
// own work is, and settled when the requests that it is tied to are too. It
// leaves the queue when the signalled request of its chain settles.
type request struct {
	backend.WorkRequest
	prev, next *request
	// tied says that prev is of the same post or chain, and so settles first.
	tied, done, settled bool
	internal            bool           // a ready-to-receive Read, which nobody posted
	status              backend.Status // set if it ended the connection
	fence               uint64         // the value of readsDone that a LOCAL_INV awaits
}

func (r *request) signaled() bool { return r.Flags&backend.Signaled != 0 }

// A sendQueue decides when requests start and complete. queuePair.mu guards it,
// and is held throughout this file.
type sendQueue struct {
	oldest, newest *request
	waiting        *request // the first that has not started
	spare          *request // a list, through next
	slots          int      // in use

	reads       fifo[*request] // started, and not fully answered
	readsDone   uint64
	invalidates fifo[*request] // started, and held by a fence

	sendMSN, readMSN uint32 // the last ones used
}

func (q *queuePair) PostSend(reqs []backend.WorkRequest) (accepted int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ended != nil {
		return 0, q.ended
	}
	for ; accepted < len(reqs); accepted++ {
		if err = q.admit(&reqs[accepted]); err != nil {
			break
		}
		q.sq.add(&reqs[accepted], accepted > 0)
	}
	q.advance()
	return accepted, err
}

func (q *queuePair) admit(w *backend.WorkRequest) error {
	switch {
	case !q.established:
		return fmt.Errorf("%w: %v before Establish", backend.ErrInvalid, w.Op)
	case w.Op < backend.OpSend || w.Op > backend.OpLocalInv:
		return fmt.Errorf("%w: %v on the send queue", backend.ErrInvalid, w.Op)
	case w.Flags&backend.Fence != 0 && (w.Op == backend.OpRead || w.Op == backend.OpRegMR):
		return fmt.Errorf("%w: %v with a fence", backend.ErrInvalid, w.Op)
	case w.Op == backend.OpRead && q.terms.ord == 0:
		return fmt.Errorf("%w: %v on a connection whose ORD is 0", backend.ErrInvalid, w.Op)
	case q.sq.slots == q.depths.Send:
		return backend.ErrQueueFull
	}
	return nil
}

func (s *sendQueue) add(w *backend.WorkRequest, samePost bool) {
	r := s.spare
	if r == nil {
		r = new(request)
	}
	s.spare = r.next
	*r = request{WorkRequest: *w, prev: s.newest}
	if r.prev == nil {
		s.oldest = r
	} else {
		r.prev.next, r.tied = r, samePost || !r.prev.signaled()
	}
	s.newest = r
	if s.waiting == nil {
		s.waiting = r
	}
	s.slots++
}

// advance starts all that may start, and writes unless somebody else does.
func (q *queuePair) advance() {
	s := &q.sq
	for q.ended == nil && s.invalidates.len() > 0 && (*s.invalidates.at(0)).fence <= s.readsDone {
		r := s.invalidates.pop()
		q.finishLocal(r, q.domain.keys.Invalidate(r.Key))
	}
	for q.ended == nil && s.waiting != nil && !q.mustWait(s.waiting) {
		r := s.waiting
		s.waiting = r.next
		q.start(r)
	}
	q.transmit()
	if q.completions.len() > 0 {
		q.wakeReader()
	}
}

// mustWait reports whether r, and so all behind it, has to wait for a Read.
func (q *queuePair) mustWait(r *request) bool {
	if r.Op == backend.OpRead {
		return q.sq.reads.len() >= q.terms.ord
	}
	return r.Flags&backend.Fence != 0 && r.Op != backend.OpLocalInv && q.sq.reads.len() > 0
}

func (q *queuePair) start(r *request) {
	s := &q.sq
	switch r.Op {
	case backend.OpRegMR:
		q.finishLocal(r, q.domain.keys.Register(r.Key, r.Local, r.Access, q.owner))
	case backend.OpLocalInv:
		if r.Flags&backend.Fence != 0 {
			r.fence = s.readsDone + uint64(s.reads.len())
		}
		if r.fence > s.readsDone || s.invalidates.len() > 0 {
			s.invalidates.push(r)
		} else {
			q.finishLocal(r, q.domain.keys.Invalidate(r.Key))
		}
	case backend.OpRead:
		q.startRead(r)
	default:
		q.startPush(r)
	}
}

func (q *queuePair) startRead(r *request) {
	if _, err := q.domain.local(r.Local, backend.LocalWrite); err != nil {
		q.finishLocal(r, err)
		return
	}
	q.sq.readMSN++
	q.sq.reads.push(r)
	q.outbox.push(message{
		header: wire.Header{Op: wire.ReadRequest, MSN: q.sq.readMSN},
		read:   wire.Read{SinkKey: r.Local.Key, SinkAddr: r.Local.Addr, Length: r.Local.Length, SourceKey: r.Key, SourceAddr: r.RemoteAddr},
	})
}

// startPush starts a Write or Send.
func (q *queuePair) startPush(r *request) {
	data, err := q.domain.local(r.Local, 0)
	if err != nil {
		q.finishLocal(r, err)
		return
	}
	h := wire.Header{Op: wire.Write, STag: r.Key, Offset: r.RemoteAddr}
	if r.Op != backend.OpWrite {
		q.sq.sendMSN++
		q.rhythm.Sent()
		h = wire.Header{Op: wire.Send, MSN: q.sq.sendMSN}
	}
	if r.Op == backend.OpSendWithInv {
		h.Op, h.STag = wire.SendInvalidate, r.Key
	}
	q.outbox.push(message{header: h, data: data, request: r})
}

// finishLocal ends a request with the verdict of the key table.
func (q *queuePair) finishLocal(r *request, err error) {
	if err == nil {
		q.finish(r)
		return
	}
	r.status = backend.StatusLocalProtection
	q.abort(fmt.Errorf("%v: %w", r.Op, err))
}

// finishRead notes the end of the oldest Read's response.
func (q *queuePair) finishRead() {
	q.sq.readsDone++
	if r := q.sq.reads.pop(); !r.internal {
		q.finish(r)
	}
}

// finish notes that r's work is done, and completes whatever waited for that.
func (q *queuePair) finish(r *request) {
	r.done = true
	for r != nil && r.done && (!r.tied || r.prev.settled) {
		r.settled = true
		follower := r.next
		if follower != nil && !follower.tied {
			follower = nil
		}
		if r.signaled() {
			c := backend.Completion{ID: r.ID, Op: r.Op}
			q.completions.push(completion{c, q.sq.retire(r)})
		}
		r = follower
	}
}

// retire removes the chain that ends with last, and returns its length.
func (s *sendQueue) retire(last *request) int {
	first, n := last, 1
	for ; first.tied; n++ {
		first = first.prev
	}
	if first.prev == nil {
		s.oldest = last.next
	} else {
		first.prev.next = last.next
	}
	if last.next == nil {
		s.newest = first.prev
	} else {
		last.next.prev, last.next.tied = first.prev, false
	}
	last.next, s.spare = s.spare, first
	return n
}
