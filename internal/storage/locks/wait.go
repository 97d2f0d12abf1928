package locks

import (
	"slices"
	"time"
)

// pollInterval is how often a lock that is not the table's is tried again.
const pollInterval = 50 * time.Millisecond

type waiter struct {
	holding *holding
	want    span
	// Either granted is set, or freed for a waiter that is only told; see [Table.Watch].
	granted func(*Grant)
	freed   func()
	// blocker is the zero value unless a client stands in the way. Changing it
	// takes the table's mutex as well as the file's.
	blocker Owner
}

func ownerOf(l *Lock) Owner {
	if l == nil {
		return Owner{}
	}
	return l.Owner
}

func (f *file) enqueue(h *holding, want span, blocker *Lock, granted func(*Grant)) error {
	t := f.table
	if i := slices.IndexFunc(f.waiters, h.waitsFor(want)); i >= 0 {
		f.waiters[i].granted = granted
		// A cycle can also close when a third owner lets go.
		if t.deadlocks(h.owner, ownerOf(blocker)) {
			f.dequeue(h.waitsFor(want))
			return ErrDeadlock
		}
		return ErrQueued
	}
	if err := t.charge(h, 1, false); err != nil {
		return err
	}
	w := &waiter{holding: h, want: want, granted: granted, blocker: ownerOf(blocker)}
	if !t.startWaiting(w) {
		t.refund(h, 1)
		return ErrDeadlock
	}
	h.waiting++
	f.waiters = append(f.waiters, w)
	if blocker == nil {
		f.pollSoon()
	}
	return ErrQueued
}

// requeue puts a waiter whose grant is undone at the head of the queue.
func (f *file) requeue(w *waiter) {
	_ = f.table.charge(w.holding, 1, true)
	f.table.startWaiting(w) // it has no blocker
	w.holding.waiting++
	f.waiters = slices.Insert(f.waiters, 0, w)
}

func (h *holding) waitsFor(want span) func(*waiter) bool {
	return func(w *waiter) bool { return w.holding == h && w.want == want }
}

// startWaiting fails if that would deadlock.
func (t *Table) startWaiting(w *waiter) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	owner := w.holding.owner
	if w.freed == nil && t.leadsTo(w.blocker, owner) {
		return false
	}
	t.waits[owner] = append(t.waits[owner], w)
	return true
}

func (t *Table) deadlocks(owner, blocker Owner) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.leadsTo(blocker, owner)
}

// leadsTo reports whether blocker waits, directly or not, for owner. It needs t.mu.
func (t *Table) leadsTo(blocker, owner Owner) bool {
	seen := make(map[Owner]bool)
	for next := []Owner{blocker}; len(next) > 0; next = next[1:] {
		if next[0] == owner {
			return true
		}
		for _, other := range t.waits[next[0]] {
			if other.freed == nil && !seen[other.blocker] {
				seen[other.blocker], next = true, append(next, other.blocker)
			}
		}
	}
	return false
}

// dequeue removes waiters, and leaves it to the caller to drop their empty holdings.
func (f *file) dequeue(match func(*waiter) bool) {
	t := f.table
	f.waiters = slices.DeleteFunc(f.waiters, func(w *waiter) bool {
		if !match(w) {
			return false
		}
		w.holding.waiting--
		t.refund(w.holding, 1)
		t.mu.Lock()
		defer t.mu.Unlock()
		owner := w.holding.owner
		if t.waits[owner] = slices.DeleteFunc(t.waits[owner], func(other *waiter) bool { return other == w }); len(t.waits[owner]) == 0 {
			delete(t.waits, owner)
		}
		return true
	})
}

// wake grants what can be granted, oldest first. In a grace period it grants nothing.
func (f *file) wake() {
	for i := 0; i < len(f.waiters) && !f.table.grace.Active(); {
		if !f.grant(f.waiters[i]) {
			i++
		}
	}
}

func (f *file) pollSoon() {
	if f.poll != nil {
		return
	}
	t := f.table
	t.polls.Add(1)
	f.poll = time.AfterFunc(pollInterval, func() {
		defer t.polls.Done()
		if f.acquire() {
			f.poll = nil
			f.wake()
			f.done()
		}
	})
}

// Cancel ends a wait, and takes back its grant if the client has not accepted
// that. It reports whether the owner holds the lock all the same.
func (t *Table) Cancel(key Key, l Lock) (held bool) {
	want := span{l.Range, l.Mode}
	t.with(key, l.Owner, func(f *file, h *holding) {
		f.dequeue(h.waitsFor(want))
		if g := h.grantOf(want); g != nil {
			f.revoke(g)
		} else {
			held = h.spans.covers(want)
		}
	})
	return held
}

// StopWaiting ends a wait that has not been granted.
func (t *Table) StopWaiting(key Key, l Lock) {
	t.with(key, l.Owner, func(f *file, h *holding) { f.dequeue(h.waitsFor(span{l.Range, l.Mode})) })
}
