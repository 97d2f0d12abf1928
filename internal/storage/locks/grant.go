package locks

import (
	"errors"
	"slices"
)

// A Grant is a lock that was taken for a waiter, who does not know it yet. Until
// it is kept it only adds to what the owner had, so it can always be undone. The
// grants of one owner do not overlap.
type Grant struct {
	*waiter
	added   []span // the parts that it changed, in the modes that they had
	offered bool
	settled chan struct{}
}

func (f *file) grant(w *waiter) bool {
	h := w.holding
	blocker := f.conflict(h.owner, w.want)
	if owner := ownerOf(blocker); owner != w.blocker {
		f.table.mu.Lock()
		w.blocker = owner
		f.table.mu.Unlock()
	}
	if blocker == nil && w.freed != nil {
		return f.tell(w)
	}
	if blocker != nil || slices.ContainsFunc(h.grants, func(g *Grant) bool { return g.want.overlaps(w.want.Range) }) {
		return false
	}
	added, err := f.raise(h, w.want, true) // it was counted as it began to wait, and there is no way to refuse it now
	if err != nil {
		// The end of a grace period wakes it. Of any other failure, the client learns when it asks again.
		if errors.Is(err, ErrConflict) {
			f.pollSoon()
		}
		return false
	}
	g := &Grant{waiter: w, added: added, settled: make(chan struct{})}
	f.dequeue(func(other *waiter) bool { return other == w })
	h.grants = append(h.grants, g)
	w.granted(g)
	return true
}

// Settled is closed once there is nothing more to tell the client. That is also
// so if it has cancelled, or has since locked or unlocked part of the range.
func (g *Grant) Settled() <-chan struct{} { return g.settled }

// Offer must come before the client is told, and fails if the grant is settled.
// From then on the client may believe that it has the lock.
func (g *Grant) Offer() (ok bool) {
	g.act(func(*file) { g.offered, ok = true, true })
	return ok
}

// Keep makes the lock final, unless the grant is settled.
func (g *Grant) Keep() {
	g.act(func(f *file) {
		g.settle()
		if !g.holding.spans.covers(g.want) {
			_ = f.set(g.holding, g.want, true) // if it fails, a part stays exclusive
		}
		f.wake()
	})
}

// Revoke puts back what the owner had before, unless the grant is settled.
func (g *Grant) Revoke() { g.act(func(f *file) { f.revoke(g) }) }

func (g *Grant) act(how func(*file)) {
	if f := g.holding.file; f.acquire() {
		defer f.done()
		if slices.Contains(g.holding.grants, g) {
			how(f)
		}
	}
}

func (g *Grant) settle() {
	g.holding.grants = slices.DeleteFunc(g.holding.grants, func(other *Grant) bool { return other == g })
	close(g.settled)
}

func (f *file) revoke(g *Grant) {
	g.settle()
	f.lower(g.holding, g.added)
	f.dropIfEmpty(g.holding)
	f.wake()
}

func (h *holding) grantOf(want span) *Grant {
	if i := slices.IndexFunc(h.grants, func(g *Grant) bool { return g.want == want }); i >= 0 {
		return h.grants[i]
	}
	return nil
}

// settleOverlapping settles the grants in the way of an owner that is about to set a range.
// One that it cannot know of becomes a wait again, or the rest of it would be a
// lock that nobody frees. If it finds any, the caller ends with wake.
func (f *file) settleOverlapping(h *holding, next span) (found bool) {
	for _, g := range slices.Clone(h.grants) {
		if !g.want.overlaps(next.Range) {
			continue
		}
		found = true
		if g.settle(); !g.offered && g.want != next {
			f.lower(g.holding, g.added)
			f.requeue(g.waiter)
		}
	}
	return found
}
