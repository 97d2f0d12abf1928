package locks

import (
	"errors"
	"slices"
)

// Lock takes a lock, which replaces whatever its owner had in the range. If the
// range is not free it fails with ErrConflict, unless granted is set: then it
// fails with ErrQueued, and calls granted once it has taken the lock. granted
// must neither block nor use the table. Asking again keeps the place in the queue.
func (t *Table) Lock(target File, l Lock, granted func(*Grant)) error {
	f, err := t.open(target, l.Mode == Exclusive)
	if err != nil {
		return err
	}
	defer f.done()
	want := span{l.Range, l.Mode}
	blocker := f.conflict(l.Owner, want)
	if blocker != nil && granted == nil {
		return ErrConflict
	}
	h, err := f.hold(target, l.Owner, l.Mode == Exclusive)
	if err != nil {
		return err
	}
	defer f.dropIfEmpty(h)
	if err = ErrConflict; blocker == nil {
		wasGranted := f.settleOverlapping(h, want)
		if wasGranted || want.mode == Shared { // it may have been exclusive
			defer f.wake()
		}
		err = f.take(h, want, target.Reclaim, wasGranted) // what was granted is not refused
	}
	switch {
	case err == nil:
		f.dequeue(h.waitsFor(want))
	case errors.Is(err, ErrConflict) && granted != nil:
		return f.enqueue(h, want, blocker, granted)
	}
	return err
}

// Unlock frees what the owner has of a range, and ends its waits for just that
// range. It can fail with ErrLimit, since freeing the middle of a lock leaves two.
func (t *Table) Unlock(key Key, owner Owner, r Range) (err error) {
	t.with(key, owner, func(f *file, h *holding) {
		f.settleOverlapping(h, span{r, unlocked})
		f.dequeue(func(w *waiter) bool { return w.holding == h && w.want.Range == r })
		err = f.set(h, span{r, unlocked}, false)
		f.wake()
	})
	return err
}

// UnlockAll frees all that the owner has of a file, and ends its waits.
func (t *Table) UnlockAll(key Key, owner Owner) {
	t.with(key, owner, func(f *file, h *holding) {
		f.clear(h)
		f.wake()
	})
}

// HoldsAny reports whether the owner has a lock of the file.
func (t *Table) HoldsAny(key Key, owner Owner) (held bool) {
	t.with(key, owner, func(_ *file, h *holding) { held = len(h.spans) > 0 })
	return held
}

// Holds reports whether the owner has all of l, in its mode.
func (t *Table) Holds(key Key, l Lock) (held bool) {
	t.with(key, l.Owner, func(_ *file, h *holding) { held = h.spans.covers(span{l.Range, l.Mode}) })
	return held
}

// Test returns a lock that stands in the way of l, or nil.
func (t *Table) Test(target File, l Lock) (*Lock, error) {
	f, err := t.open(target, false)
	if err != nil {
		return nil, err
	}
	defer f.done()
	want := span{l.Range, l.Mode}
	if held := f.conflict(l.Owner, want); held != nil {
		return held, nil
	}
	h, err := f.hold(target, l.Owner, false)
	if err != nil {
		return nil, err
	}
	defer f.dropIfEmpty(h)
	return getLock(h.descriptor, want)
}

// conflict returns another owner's lock that stands in the way of want, or nil.
func (f *file) conflict(owner Owner, want span) *Lock {
	if held := f.lastConflict.conflict(owner, want); held != nil {
		return held
	}
	for _, h := range f.holdings {
		if held := h.conflict(owner, want); held != nil {
			f.lastConflict = h
			return held
		}
	}
	return nil
}

func (h *holding) conflict(owner Owner, want span) *Lock {
	if h == nil {
		return nil
	}
	if held, ok := h.spans.conflict(want); ok && h.owner != owner {
		return &Lock{h.owner, held.Range, held.mode}
	}
	return nil
}

// set changes a range in the kernel and in the table, or in neither.
func (f *file) set(h *holding, want span, pastLimit bool) error {
	from, to, with := h.spans.plan(want, make(spans, 0, 3))
	growth := len(with) - (to - from)
	if err := f.table.charge(h, growth, pastLimit); err != nil {
		return err
	}
	if err := setLock(h.descriptor, want); err != nil {
		f.table.refund(h, growth)
		return err
	}
	h.spans = slices.Replace(h.spans, from, to, with...)
	return nil
}
