package caps

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"time"
)

// A Request describes a call.
type Request struct {
	Caller
	// VolumeName is what an administrator calls the volume.
	VolumeName string
	// Bytes is the data that it is expected to move.
	Bytes int
	// Window is how many calls its client can have outstanding on the connection.
	Window int
}

// room is how many calls may wait on a connection that is shared.
func (r *Request) room() int { return max(r.Window*3/4, 1) }

// A Conn is one connection's use of a limiter.
type Conn struct {
	limiter *Limiter
	addr    netip.Addr

	latest      atomic.Uint64 // a hash of the latest caller, or zero
	sharedUntil atomic.Int64  // a time of the limiter
	crowd       atomic.Int32  // len(waiting)

	waiting  []*Ticket // in the order of arrival
	byCaller map[Caller]int
	lost     bool
}

// Open starts a connection from addr.
func (l *Limiter) Open(addr netip.Addr) *Conn { return &Conn{limiter: l, addr: addr.WithZone("")} }

// Lose says that the client has left the connection. Its calls wait no longer.
func (c *Conn) Lose() {
	var decided outcomes
	c.limiter.mu.Lock()
	for c.lost = true; len(c.waiting) > 0; {
		c.waiting[len(c.waiting)-1].evict(&decided)
	}
	c.limiter.mu.Unlock()
	decided.resume()
}

// note learns who uses the connection, and makes room in the window once that is more than one caller.
func (c *Conn) note(r *Request) {
	hash := (uint64(r.Volume)<<1 ^ uint64(r.User)<<32) | 1
	if c.latest.Load() == hash || c.latest.Swap(hash) == 0 {
		return
	}
	now := c.limiter.now()
	if c.sharedUntil.Store(int64(now + sharedFor)); int(c.crowd.Load()) <= r.room() {
		return
	}
	var decided outcomes
	c.limiter.mu.Lock()
	for i := len(c.waiting) - 1; i >= 0 && len(c.waiting) > r.room(); i-- {
		if t := c.waiting[i]; c.byCaller[t.request.Caller] > c.part(r) {
			t.buckets[t.passed].expectReturn(now)
			t.evict(&decided)
		}
	}
	c.limiter.mu.Unlock()
	decided.resume()
}

// part is how many waiting calls a caller can keep, however many the others have.
func (c *Conn) part(r *Request) int { return max(r.room()/max(len(c.byCaller), 1), 1) }

// crowded reports whether a further waiting call would take another caller's room.
func (c *Conn) crowded(r *Request, now time.Duration) bool {
	return int64(now) < c.sharedUntil.Load() && len(c.waiting) >= r.room() && c.byCaller[r.Caller] >= c.part(r)
}

// A Ticket takes one call at a time through the limiter.
type Ticket struct {
	conn   *Conn
	resume func(error)

	request Request
	buckets []*bucket
	passed  int  // how many of them
	hasRun  bool // only its reply waits
}

// NewTicket returns a ticket for the connection's calls. resume is told when one that had
// to wait may go on, or gets [ErrComeBack]. It runs on any goroutine, and must not block.
func (c *Conn) NewTicket(resume func(error)) *Ticket { return &Ticket{conn: c, resume: resume} }

// Active reports whether there is any cap. If not, a call needs no other method.
func (t *Ticket) Active() bool { return t.conn.limiter.table.Load() != nil }

// Match starts a call, and reports whether a cap applies to it. If so, Enter follows, or
// Check and then EnterReply.
func (t *Ticket) Match(r Request) bool {
	tb := t.conn.limiter.table.Load()
	if tb == nil {
		return false
	}
	t.conn.note(&r)
	t.request, t.passed, t.hasRun = r, 0, false
	t.buckets = tb.appendBuckets(t.buckets[:0], t.conn.addr, &t.request)
	return len(t.buckets) > 0
}

// Enter lets a call pass, has it wait, or returns [ErrComeBack].
func (t *Ticket) Enter() (waits bool, err error) {
	l := t.conn.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.now()
	if err := t.check(now); err != nil {
		return false, err
	}
	return t.enter(now), nil
}

// Check returns what Enter would refuse the call with, and charges nothing.
func (t *Ticket) Check() error {
	l := t.conn.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	return t.check(l.now())
}

// EnterReply is Enter for a call that has run, which is charged whatever becomes of it.
func (t *Ticket) EnterReply() (waits bool) {
	l := t.conn.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	if t.hasRun = true; t.conn.lost {
		t.chargeRest(l.now())
		return false
	}
	return t.enter(l.now())
}

// Charge is EnterReply for a reply that cannot wait.
func (t *Ticket) Charge() {
	l := t.conn.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	t.chargeRest(l.now())
}

// Settle says how much data a call did move, which may be more or less than it was expected to.
func (t *Ticket) Settle(bytes int) {
	if bytes == t.request.Bytes {
		return
	}
	l := t.conn.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, b := range t.buckets[:t.passed] {
		if b.paidUntil -= b.cost(t.request.Bytes) - b.cost(bytes); len(b.lanes) > 0 {
			b.schedule(l.now())
		}
	}
	t.request.Bytes = bytes
}

func (t *Ticket) check(now time.Duration) error {
	if wait := t.wait(t.buckets, now); wait == 0 || wait <= maxWait && !t.conn.lost && !t.conn.crowded(&t.request, now) {
		return nil
	}
	for _, b := range t.buckets {
		if b.wait(t.request.User, now) > 0 {
			b.expectReturn(now)
		}
	}
	t.conn.limiter.stats.SentBack++
	return ErrComeBack
}

// wait estimates how long the call would take to pass some buckets.
func (t *Ticket) wait(buckets []*bucket, now time.Duration) (sum time.Duration) {
	for _, b := range buckets {
		sum += max(b.wait(t.request.User, now), 0)
	}
	return sum
}

func (t *Ticket) enter(now time.Duration) (waits bool) {
	if t.advance(now) {
		return false
	}
	c := t.conn
	if c.byCaller == nil {
		c.byCaller = map[Caller]int{}
	}
	c.waiting = append(c.waiting, t)
	c.byCaller[t.request.Caller]++
	c.crowd.Add(1)
	c.limiter.stats.Waiting++
	c.limiter.stats.Delayed++
	return true
}

// advance passes the remaining buckets, and reports false if the call now waits at one.
func (t *Ticket) advance(now time.Duration) bool {
	for ; t.passed < len(t.buckets); t.passed++ {
		if b := t.buckets[t.passed]; !b.take(t, now) {
			b.push(t, now)
			return false
		}
	}
	return true
}

// restart takes a call whose bucket is gone through the new caps, but for those that it has passed.
func (t *Ticket) restart(tb *table, decided *outcomes) {
	paid := t.buckets[:t.passed]
	due := slices.DeleteFunc(tb.appendBuckets(nil, t.conn.addr, &t.request), func(b *bucket) bool { return slices.Contains(paid, b) })
	t.buckets = slices.Concat(paid, due)
	switch now := t.conn.limiter.now(); {
	case t.wait(due, now) > maxWait:
		t.sendBack(decided)
	case t.advance(now):
		t.stopWaiting(nil, decided)
	}
}

// evict ends a call's wait before its time.
func (t *Ticket) evict(decided *outcomes) {
	t.buckets[t.passed].remove(t)
	t.sendBack(decided)
}

func (t *Ticket) sendBack(decided *outcomes) {
	if t.hasRun {
		t.chargeRest(t.conn.limiter.now())
		t.stopWaiting(nil, decided)
		return
	}
	t.conn.limiter.stats.SentBack++
	t.stopWaiting(ErrComeBack, decided)
}

// chargeRest leaves the cost of a call that does not wait to those that follow.
func (t *Ticket) chargeRest(now time.Duration) {
	for _, b := range t.buckets[t.passed:] {
		if !b.take(t, now) {
			b.paidUntil += b.cost(t.request.Bytes)
		}
	}
}

func (t *Ticket) stopWaiting(err error, decided *outcomes) {
	c := t.conn
	i := slices.Index(c.waiting, t)
	c.waiting = slices.Delete(c.waiting, i, i+1)
	if c.byCaller[t.request.Caller]--; c.byCaller[t.request.Caller] == 0 {
		delete(c.byCaller, t.request.Caller)
	}
	c.crowd.Add(-1)
	c.limiter.stats.Waiting--
	*decided = append(*decided, outcome{t, err})
}

// outcomes are the calls to resume once the limiter's lock is free.
type outcomes []outcome

type outcome struct {
	ticket *Ticket
	err    error
}

func (list outcomes) resume() {
	for _, o := range list {
		o.ticket.resume(o.err)
	}
}
