package gate

import (
	"sync/atomic"
	"time"
)

// A tally is one export's part of a count.
type tally struct {
	own atomic.Int64
	all *atomic.Int64
}

func (t *tally) add(n int64) {
	t.own.Add(n)
	t.all.Add(n)
}

func (t *tally) read() (own, others int64) {
	own = t.own.Load()
	return own, max(t.all.Load()-own, 0)
}

// A quota caps what the calls of one export hold of something that all exports
// need. It takes no lock while there is room.
//
// Alone, an export gets half. Several may be on the same hung disk, so each gets
// less as the others hold more, and together they get three quarters. Past that,
// each still runs one call.
type quota struct {
	held tally
	// owed, if set, is held elsewhere, and counts against the cap too.
	owed *tally

	crowded atomic.Bool // set while the line has waiters or is stuck; changes under line.mu
	line    line
}

func (q *quota) init(all *atomic.Int64, stall time.Duration) {
	q.held.all, q.line.stall, q.line.take = all, stall, q.take
}

// enter waits for room, and meanwhile counts in queued, if that is set. If it
// returns true the caller must leave.
func (q *quota) enter(c claim, queued *atomic.Int32) bool {
	if !q.crowded.Load() && q.take(c) {
		return true
	}
	if queued != nil {
		queued.Add(1)
		defer queued.Add(-1)
	}
	q.line.mu.Lock()
	defer q.unlock()
	// This comes before the next try, so a call that leaves after that sees it.
	q.crowded.Store(true)
	return q.line.enter(c)
}

func (q *quota) leave(c claim) {
	if q.held.add(-c.size); !q.crowded.Load() {
		return
	}
	q.line.mu.Lock()
	defer q.unlock()
	// A small call that slipped past the hung ones is no sign that they move. The
	// limit is this call's, since a connection's credits may have grown meanwhile.
	if _, fits := q.fits(claim{q.line.stuckOn.size, c.limit}); fits || !q.line.stuck {
		q.line.move()
	}
}

func (q *quota) unlock() {
	q.crowded.Store(q.line.first != nil || q.line.stuck)
	q.line.mu.Unlock()
}

func (q *quota) fits(c claim) (held int64, ok bool) {
	held, others := q.held.read()
	own := held
	if q.owed != nil {
		ownOwed, othersOwed := q.owed.read()
		own, others = own+ownOwed, others+othersOwed
	}
	return held, held == 0 || own+c.size <= c.limit/2-others*2/3
}

func (q *quota) take(c claim) bool {
	for {
		held, ok := q.fits(c)
		if !ok {
			return false
		}
		if q.held.own.CompareAndSwap(held, held+c.size) {
			q.held.all.Add(c.size)
			return true
		}
	}
}
