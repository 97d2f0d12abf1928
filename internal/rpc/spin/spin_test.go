package spin

import (
	"testing"
	"time"
)

// A world has a clock that moves only while someone polls.
type world struct {
	pool
	polled time.Duration
}

func newWorld(spare uint64) *world {
	w := &world{}
	w.spare, w.now = spare, func() time.Duration { return w.polled }
	return w
}

// calls lets each waiter in turn wait n times, for a call that comes after gap.
// It returns how many calls were caught by polling.
func (w *world) calls(waiters []Waiter, n int, lone bool, gap time.Duration) (caught int) {
	for i := range n * len(waiters) {
		arrival := w.polled + gap
		if waiters[i%len(waiters)].wait(&w.pool, lone, func() bool {
			w.polled += time.Microsecond
			return w.polled >= arrival
		}) {
			caught++
		}
	}
	return caught
}

func TestWhoPolls(t *testing.T) {
	const n = 100
	for _, c := range []struct {
		name        string
		spare       uint64
		connections int
		lone, polls bool
	}{
		{"a client that waits for each reply", 1, 1, true, true},
		{"as many of them as spare processors", 4, 4, true, true},
		{"more of them", 4, 5, true, false},
		{"calls that overlap", 4, 1, false, false},
		{"one processor", 0, 1, true, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			w, want := newWorld(c.spare), 0
			if c.polls {
				want = (n - streak) * c.connections
			}
			if got := w.calls(make([]Waiter, c.connections), n, c.lone, budget/2); got != want || !c.polls && w.polled > 0 {
				t.Errorf("caught %d calls in %v of polling, want %d", got, w.polled, want)
			}
		})
	}
}

func TestSlowClientCostsLittleAndIsForgiven(t *testing.T) {
	const n = 100 * maxPenalty
	w, waiter := newWorld(1), make([]Waiter, 1)
	if caught := w.calls(waiter, n, true, time.Second); caught != 0 || w.polled > n*budget/500 {
		t.Errorf("caught %d slow calls in %v of polling", caught, w.polled)
	}
	w.calls(waiter, maxPenalty, true, budget/2)
	if caught := w.calls(waiter, 100, true, budget/2); caught != 100 {
		t.Errorf("caught %d of 100 calls once the client was quick", caught)
	}
}

func TestRhythm(t *testing.T) {
	for messages, want := range map[string]bool{
		"rs": true, "rsrs": true, "rrssrs": true, "rrsrs": true,
		"r": false, "rsr": false, "rrs": false, "rrss": false, "rss": false,
	} {
		var r Rhythm
		for _, m := range messages {
			if m == 'r' {
				r.Received()
			} else {
				r.Sent()
			}
		}
		if r.Lone() != want {
			t.Errorf("after %s, Lone is %v", messages, !want)
		}
	}
}
