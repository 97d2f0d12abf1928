package caps

import (
	"slices"
	"time"
)

const (
	// burst is how much of its rate an idle bucket saves up.
	burst = 100 * time.Millisecond
	// retryPause is a little more than a Linux client waits after NFSv3's JUKEBOX. A bucket
	// that has sent a call back saves up for that long, or the caller would fall short of its cap.
	retryPause = 6 * time.Second
)

// A bucket is one limit. It counts in time: a call costs the time that its size takes at the
// rate, and passes once all calls before it are paid for. So a call of any size passes in the end.
type bucket struct {
	limiter     *Limiter
	rate        uint64
	countsBytes bool // or else calls

	paidUntil time.Duration
	savesTill time.Duration // see retryPause
	lanes     []*lane       // in the order of their turns
	timer     *time.Timer   // runs while there are lanes
	retired   bool          // it is no longer in the table, and holds no call back
}

// A lane is the calls of one user that wait at a bucket.
type lane struct {
	user    UID
	tickets []*Ticket
	cost    time.Duration
}

func (b *bucket) cost(bytes int) time.Duration {
	if !b.countsBytes {
		bytes = 1
	}
	return time.Duration(float64(bytes) / float64(b.rate) * float64(time.Second))
}

// take charges a call that need not wait.
func (b *bucket) take(t *Ticket, now time.Duration) bool {
	if !b.retired && (len(b.lanes) > 0 || b.paidUntil > now) {
		return false
	}
	saved := burst
	if now < b.savesTill {
		saved = retryPause
	}
	b.paidUntil = max(b.paidUntil, now-saved) + b.cost(t.request.Bytes)
	return true
}

// expectReturn notes that a call was sent back. What the bucket has not used until now is not saved.
func (b *bucket) expectReturn(now time.Duration) {
	if now >= b.savesTill {
		b.paidUntil = max(b.paidUntil, now-burst)
	}
	b.savesTill = now + retryPause
}

func (b *bucket) laneOf(user UID) int {
	return slices.IndexFunc(b.lanes, func(l *lane) bool { return l.user == user })
}

// wait estimates how long a further call of the user would wait.
func (b *bucket) wait(user UID, now time.Duration) time.Duration {
	turns, wait := 0, b.paidUntil-now
	if i := b.laneOf(user); i >= 0 {
		turns = len(b.lanes[i].tickets)
	}
	for _, l := range b.lanes {
		wait += l.cost / time.Duration(len(l.tickets)) * time.Duration(min(len(l.tickets), turns+1))
	}
	return wait
}

func (b *bucket) push(t *Ticket, now time.Duration) {
	if len(b.lanes) == 0 {
		b.schedule(now)
	}
	i := b.laneOf(t.request.User)
	if i < 0 {
		i, b.lanes = len(b.lanes), append(b.lanes, &lane{user: t.request.User})
	}
	l := b.lanes[i]
	l.tickets, l.cost = append(l.tickets, t), l.cost+b.cost(t.request.Bytes)
}

func (b *bucket) remove(t *Ticket) {
	i := b.laneOf(t.request.User)
	l := b.lanes[i]
	at := slices.Index(l.tickets, t)
	l.tickets, l.cost = slices.Delete(l.tickets, at, at+1), l.cost-b.cost(t.request.Bytes)
	if len(l.tickets) == 0 {
		b.lanes = slices.Delete(b.lanes, i, i+1)
	}
}

func (b *bucket) schedule(now time.Duration) {
	if b.timer == nil {
		b.timer = time.AfterFunc(b.paidUntil-now, b.release)
	} else {
		b.timer.Reset(b.paidUntil - now)
	}
}

// release lets the calls pass whose time has come. A timer that is late loses no tokens.
func (b *bucket) release() {
	var decided outcomes
	b.limiter.mu.Lock()
	now := b.limiter.now()
	for len(b.lanes) > 0 && b.paidUntil <= now {
		first := b.lanes[0]
		b.lanes = append(slices.Delete(b.lanes, 0, 1), first)
		t := first.tickets[0]
		b.remove(t)
		b.paidUntil += b.cost(t.request.Bytes)
		if t.passed++; t.advance(now) {
			t.stopWaiting(nil, &decided)
		}
	}
	if len(b.lanes) > 0 {
		b.schedule(now)
	}
	b.limiter.mu.Unlock()
	decided.resume()
}

// retireUnless empties a bucket that is not its own successor, and returns who waited there.
func (b *bucket) retireUnless(successor *bucket) (waiting []*Ticket) {
	if b == nil || b == successor {
		return nil
	}
	for _, l := range b.lanes {
		waiting = append(waiting, l.tickets...)
	}
	b.lanes, b.retired = nil, true
	return waiting
}
