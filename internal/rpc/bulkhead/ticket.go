package bulkhead

import (
	"fmt"
	"sync/atomic"
	"time"
)

// A step is one of the limits that a call passes, in this order.
type step uint8

const (
	connCredit step = iota
	connSingle
	addressMemory
	volumeMemory
	addressCalls
	volumeCalls
	admitted
)

var refusals = [admitted]error{
	connCredit:    fmt.Errorf("%w, and its calls hold their part of the connection's credits", ErrHung),
	connSingle:    fmt.Errorf("%w, and the connection gets one large reply at a time", ErrHung),
	addressMemory: fmt.Errorf("%w, and this address's calls hold their part of the bulk memory", ErrHung),
	volumeMemory:  fmt.Errorf("%w, and its calls hold their part of the bulk memory", ErrHung),
	addressCalls:  fmt.Errorf("%w, and still runs too many calls of this address", ErrHung),
	volumeCalls:   fmt.Errorf("%w, and its calls hold their part of the threads and descriptors", ErrHung),
}

// A queue is what the calls of one account hold of one resource, and who waits for it.
type queue struct {
	held    int          // calls, or bytes
	holders int32        // calls
	running atomic.Int32 // those of them that are in their handler

	first, last *Ticket
	timer       *time.Timer // runs while anyone waits
	moved       bool        // a holder was admitted or has left, since the timer was set
	hungOn      int         // if not zero, a call of that size was turned away, and nobody may wait
}

// A Ticket takes one call at a time through the limiter.
type Ticket struct {
	conn   *Conn
	resume func(error)

	entering, leaving request

	route     *route
	claim     Claim
	next      step // those before it are held
	abandoned bool
	alone     bool
	queued    time.Time // zero unless the call had to wait
	outcome   error
	behind    *Ticket // in a queue, or among those to resume
}

// NewTicket returns a ticket for the connection's calls. resume is told when one
// that had to wait is admitted or turned away. It runs on any goroutine, and must not block.
func (c *Conn) NewTicket(resume func(error)) *Ticket {
	t := &Ticket{conn: c, resume: resume}
	t.entering.ticket, t.leaving.ticket = t, t
	c.limiter.mu.Lock()
	defer c.limiter.mu.Unlock()
	c.tickets = append(c.tickets, t)
	return t
}

// Enter admits a call, turns it away with an error that wraps ErrHung, or has it wait.
// Leave follows in each case.
func (t *Ticket) Enter(v Volume, claim Claim) (waits bool, err error) {
	if t.entering.volume, t.entering.claim = v, claim; !t.conn.limiter.lockOrQueue(&t.entering) {
		return true, nil
	}
	defer t.conn.limiter.mu.Unlock()
	return !t.enter(v, claim), t.outcome
}

func (t *Ticket) enter(v Volume, claim Claim) (decided bool) {
	t.route, t.claim, t.alone, t.queued, t.outcome = t.conn.routeTo(v), claim, false, time.Time{}, nil
	return t.advance()
}

// Alone reports whether no other call of the volume held such memory when this one got it.
func (t *Ticket) Alone() bool { return t.alone }

// Waited returns how long ago the call began to wait, or zero if it did not.
func (t *Ticket) Waited() time.Duration {
	if t.queued.IsZero() {
		return 0
	}
	return time.Since(t.queued)
}

// SetRunning brackets the handler of an admitted call.
func (t *Ticket) SetRunning(is bool) {
	change := int32(-1)
	if is {
		change = 1
	}
	for s := range admitted {
		if q, _, size := t.queue(s); size > 0 {
			q.running.Add(change)
		}
	}
}

// Abandon says that the client has sent the running call again, on another connection.
// After a link has failed, that may be the only sign that it has left this one.
func (t *Ticket) Abandon() {
	t.conn.limiter.mu.Lock()
	defer t.conn.limiter.mu.Unlock()
	t.setAbandoned(t.next > connCredit)
}

// ReleaseMemory gives back the memory of an admitted call that no longer runs, ahead of Leave.
func (t *Ticket) ReleaseMemory() {
	var decided queue
	t.conn.limiter.mu.Lock()
	t.count(addressMemory, -1)
	t.count(volumeMemory, -1)
	t.wake(volumeMemory, &decided)
	t.wake(addressMemory, &decided)
	t.claim.Bytes = 0
	t.conn.limiter.mu.Unlock()
	decided.resume()
}

// wake admits the calls that wait at a step which t has given back.
func (t *Ticket) wake(s step, decided *queue) {
	if q, _, size := t.queue(s); size > 0 {
		// A small call that slipped past the hung ones is no sign that they move.
		if q.hungOn > 0 && t.fits(s, q.hungOn) {
			q.hungOn = 0
		}
		q.moved = true
		q.admit(decided)
	}
}

// Leave gives back what the call holds, and resumes those for which that makes room.
func (t *Ticket) Leave() {
	if !t.conn.limiter.lockOrQueue(&t.leaving) {
		return
	}
	var decided queue
	t.leave(&decided)
	t.conn.limiter.mu.Unlock()
	decided.resume()
}

func (t *Ticket) leave(decided *queue) {
	t.setAbandoned(false)
	held := t.next
	for s := range held {
		t.count(s, -1)
	}
	for t.next = connCredit; held > connCredit; {
		held--
		t.wake(held, decided)
	}
}

// queue returns where a step counts for the volume and for all volumes, and the call's size there.
func (t *Ticket) queue(s step) (own, all *queue, size int) {
	r, resource, size := t.route, calls, 1
	if s == addressMemory || s == volumeMemory {
		resource, size = t.claim.Memory, t.claim.Bytes
	}
	if s == connSingle {
		if resource = singles; !t.claim.Single {
			size = 0
		}
	}
	switch s {
	case connCredit, connSingle:
		return &r.conn.queues[resource], &r.connTotal.queues[resource], size
	case addressMemory, addressCalls:
		return &r.address.queues[resource], &r.addressTotal.queues[resource], size
	}
	return &r.volume.queues[resource], &r.total.queues[resource], size
}

// fits is the rule of the package comment.
func (t *Ticket) fits(s step, size int) bool {
	cfg, r := &t.conn.limiter.cfg, t.route
	q, all, _ := t.queue(s)
	own, others, limit := q.held, all.held-q.held, cfg.MaxCalls
	if s == addressMemory || s == volumeMemory {
		limit = t.claim.Limit
	}
	switch abandoned := r.address.abandoned; {
	case own == 0:
		return true
	case s == connSingle:
		return false
	case s == connCredit:
		own, others, limit = own+abandoned, others+r.addressTotal.abandoned-abandoned, t.claim.Credits
	case s == addressCalls && abandoned > 0 && (abandoned >= t.claim.Credits/2 || r.volume.abandoned >= cfg.MaxAbandoned):
		return false
	case s == addressMemory, s == addressCalls:
		volume, _, _ := t.queue(s + 1)
		return own+size <= (limit/2-max(volume.held-own, 0))/2
	}
	return own+size <= limit/2-others*2/3
}

// count adds the call to a step's queues, or with sign -1 takes it out.
func (t *Ticket) count(s step, sign int) {
	if q, all, size := t.queue(s); size > 0 {
		q.held, all.held, q.holders = q.held+sign*size, all.held+sign*size, q.holders+int32(sign)
	}
}

func (t *Ticket) setAbandoned(is bool) {
	if is == t.abandoned {
		return
	}
	change := -1
	if t.abandoned = is; is {
		change = 1
	}
	for _, a := range [...]*account{t.route.address, t.route.addressTotal, t.route.volume, t.route.total} {
		a.abandoned += change
	}
}

// take passes the next step if there is room.
func (t *Ticket) take() bool {
	q, _, size := t.queue(t.next)
	if size > 0 && !t.fits(t.next, size) {
		return false
	}
	if t.next == volumeMemory {
		t.alone = size > 0 && q.held == 0
	}
	t.count(t.next, 1)
	t.next++
	return true
}

// advance passes the remaining steps, and reports false if the call now waits at one.
func (t *Ticket) advance() (decided bool) {
	for t.next < admitted {
		switch q, _, size := t.queue(t.next); {
		case (q.first == nil || size == 0) && t.take():
		case q.hungOn > 0:
			t.outcome = refusals[t.next]
			return true
		default:
			if q.first == nil {
				q.watch(t.conn.limiter)
			}
			if q.push(t); t.queued.IsZero() {
				t.queued = time.Now()
			}
			return false
		}
	}
	t.setAbandoned(t.abandoned || t.conn.lost)
	return true
}

// admit lets waiting calls go on while there is room, and adds those that need wait no more to decided.
func (q *queue) admit(decided *queue) {
	for q.first != nil && q.first.take() {
		t := q.pop()
		if !t.advance() {
			continue
		}
		for s := range t.next {
			if earlier, _, size := t.queue(s); size > 0 {
				earlier.moved = true // the call's time on the disk starts only now
			}
		}
		decided.push(t)
	}
}

func (q *queue) watch(l *Limiter) {
	if q.moved = false; q.timer == nil {
		q.timer = time.AfterFunc(l.cfg.Stall, func() { q.check(l) })
	} else {
		q.timer.Reset(l.cfg.Stall)
	}
}

// check turns the waiting calls away if the queue hangs. A holder that is not running
// waits in a later queue, which has its own check, or for its client, which has a timeout.
func (q *queue) check(l *Limiter) {
	var decided queue
	l.mu.Lock()
	hung := !q.moved && q.running.Load() == q.holders
	q.admit(&decided) // other volumes may have made room, which wakes nobody
	for hung && q.first != nil {
		t := q.pop()
		if _, _, size := t.queue(t.next); q.hungOn == 0 {
			q.hungOn = size
		}
		t.outcome = refusals[t.next]
		decided.push(t)
	}
	if q.first != nil {
		q.watch(l)
	}
	l.mu.Unlock()
	decided.resume()
}

func (q *queue) push(t *Ticket) {
	if q.first == nil {
		q.first = t
	} else {
		q.last.behind = t
	}
	q.last = t
}

func (q *queue) pop() *Ticket {
	t := q.first
	q.first, t.behind = t.behind, nil
	return t
}

func (q *queue) resume() {
	for q.first != nil {
		t := q.pop()
		t.resume(t.outcome)
	}
}
