// Package spin lets the reader of a connection poll for a moment before it sleeps.
//
// A client that waits for each reply before its next call is limited by the round
// trip, and waking a thread is a third of that. Nothing else gains: calls that
// overlap hide the wake-up, and a busy server has better uses for the processor.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// budget covers a nearby client's wake-up and its next call.
	budget = 50 * time.Microsecond
	// streak is how many lone calls in a row show that the client waits for each.
	streak = 8
	// maxPenalty is the most waits without polling that a miss can earn.
	maxPenalty = 1024
)

// A pool is the processors that all readers share.
type pool struct {
	spare uint64 // how many may poll
	waits atomic.Uint64
	now   func() time.Duration
}

var (
	start   = time.Now()
	process = pool{spare: uint64(runtime.GOMAXPROCS(0) / 2), now: func() time.Duration { return time.Since(start) }}
)

// A Waiter learns whether polling pays for one connection. It belongs to the reader.
type Waiter struct {
	ticket        uint64 // its latest wait, among those of the pool
	lone          int    // waits in a row that followed a lone call, up to streak
	penalty, rest int
}

// Wait is called before each sleep. lone says that exactly one call has come since
// the last, and has been answered. Wait may call ready until that is true, and
// reports whether it was.
func (w *Waiter) Wait(lone bool, ready func() bool) bool { return w.wait(&process, lone, ready) }

func (w *Waiter) wait(p *pool, lone bool, ready func() bool) bool {
	if !w.mayPoll(p, lone) {
		return false
	}
	for end := p.now() + budget; p.now() < end; {
		if ready() {
			w.penalty -= min(w.penalty, 1+w.penalty/8)
			return true
		}
	}
	w.penalty = min(2*w.penalty+1, maxPenalty)
	w.rest = w.penalty
	return false
}

func (w *Waiter) mayPoll(p *pool, lone bool) bool {
	if p.spare == 0 {
		return false
	}
	// Each active connection waits about once in the time that this one does.
	last := w.ticket
	w.ticket = p.waits.Add(1)
	switch active := w.ticket - last; {
	case !lone || active > p.spare:
		w.lone = 0
	case w.lone < streak:
		w.lone++
	case w.rest > 0:
		w.rest--
	default:
		return true
	}
	return false
}

// A Rhythm tells lone calls from the messages of a connection, for a reader that
// does not know calls.
type Rhythm struct{ unanswered, overlapped bool }

// Received notes a message from the peer.
func (r *Rhythm) Received() { r.overlapped, r.unanswered = r.unanswered, true }

// Sent notes a message to the peer.
func (r *Rhythm) Sent() { r.overlapped, r.unanswered = r.overlapped || !r.unanswered, false }

// Lone reports whether the last two messages took turns, and the peer is next.
func (r *Rhythm) Lone() bool { return !r.unanswered && !r.overlapped }
