package locks

import (
	"errors"
	"slices"
)

// A Grant is a lock that was taken for a waiter, who does not know it yet. Until
// it is kept it only adds to what the owner had, so it can always be undone. The
// grants of one owner do not overlap.
type Grant struct {
	table *Table
	*waiter
	added   []span // the parts that it changed, in the modes that they had
	offered bool
	settled chan struct{}
}

func (v *visit) grant(w *waiter) bool {
	h := w.holding
	blocker := v.conflict(h.owner, w.want)
	if owner := ownerOf(blocker); owner != w.blocker {
		v.table.mu.Lock()
		w.blocker = owner
		v.table.mu.Unlock()
	}
	if blocker != nil || slices.ContainsFunc(h.grants, func(g *Grant) bool { return g.want.overlaps(w.want.Range) }) {
		return false
	}
	g := &Grant{table: v.table, waiter: w, settled: make(chan struct{})}
	for _, part := range h.spans.within(w.want.Range) {
		if part.mode >= w.want.mode {
			continue
		}
		// It was counted as it began to wait, and there is no way to refuse it now.
		if err := v.set(h, span{part.Range, w.want.mode}, true); err != nil {
			v.undo(g)
			// After any other failure, the client learns of it when it asks again.
			if errors.Is(err, ErrConflict) {
				v.pollSoon()
			}
			return false
		}
		g.added = append(g.added, part)
	}
	v.dequeue(func(other *waiter) bool { return other == w })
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
	g.act(func(*visit) { g.offered, ok = true, true })
	return ok
}

// Keep makes the lock final, unless the grant is settled.
func (g *Grant) Keep() {
	g.act(func(v *visit) {
		g.settle()
		if !g.holding.spans.covers(g.want) {
			_ = v.set(g.holding, g.want, true) // if it fails, a part stays exclusive
		}
		v.wake()
	})
}

// Revoke puts back what the owner had before, unless the grant is settled.
func (g *Grant) Revoke() { g.act(func(v *visit) { v.revoke(g) }) }

func (g *Grant) act(how func(*visit)) {
	if v, ok := g.table.enter(g.holding.file); ok {
		defer v.leave()
		if slices.Contains(g.holding.grants, g) {
			how(&v)
		}
	}
}

func (g *Grant) settle() {
	g.holding.grants = slices.DeleteFunc(g.holding.grants, func(other *Grant) bool { return other == g })
	close(g.settled)
}

func (v *visit) undo(g *Grant) {
	for _, part := range g.added {
		_ = v.set(g.holding, part, true) // giving up meets no conflict
	}
}

func (v *visit) revoke(g *Grant) {
	g.settle()
	v.undo(g)
	v.tidy(g.holding)
	v.wake()
}

func (h *holding) grantOf(want span) *Grant {
	if i := slices.IndexFunc(h.grants, func(g *Grant) bool { return g.want == want }); i >= 0 {
		return h.grants[i]
	}
	return nil
}

// recall settles the grants in the way of an owner that is about to set a range.
// One that it cannot know of becomes a wait again, or the rest of it would be a
// lock that nobody frees. If it finds any, the caller ends with wake.
func (v *visit) recall(h *holding, next span) (found bool) {
	for _, g := range slices.Clone(h.grants) {
		if !g.want.overlaps(next.Range) {
			continue
		}
		found = true
		if g.settle(); !g.offered && g.want != next {
			v.undo(g)
			v.requeue(g.waiter)
		}
	}
	return found
}
