package locks

import "errors"

// Lock takes a lock, which replaces whatever its owner had in the range. If the
// range is not free it fails with ErrConflict, unless granted is set: then it
// fails with ErrQueued, and calls granted once it has taken the lock. granted
// must neither block nor use the table. Asking again keeps the place in the queue.
func (t *Table) Lock(target File, l Lock, granted func(*Grant)) error {
	v, err := t.open(target, l.Mode == Exclusive)
	if err != nil {
		return err
	}
	defer v.leave()
	want := span{l.Range, l.Mode}
	blocker := v.conflict(l.Owner, want)
	if blocker != nil && granted == nil {
		return ErrConflict
	}
	h, err := v.hold(target, l.Owner, l.Mode == Exclusive)
	if err != nil {
		return err
	}
	defer v.tidy(h)
	if err = ErrConflict; blocker == nil {
		recalled := v.recall(h, want)
		if recalled || want.mode == Shared { // it may have been exclusive
			defer v.wake()
		}
		err = v.set(h, want, recalled) // what was granted is not refused
	}
	switch {
	case err == nil:
		v.dequeue(h.waitsFor(want))
	case errors.Is(err, ErrConflict) && granted != nil:
		return v.enqueue(h, want, blocker, granted)
	}
	return err
}

// Unlock frees what the owner has of a range, and ends its waits for just that
// range. It can fail with ErrLimit, since freeing the middle of a lock leaves two.
func (t *Table) Unlock(key Key, owner Owner, r Range) (err error) {
	t.with(key, owner, func(v *visit, h *holding) {
		v.recall(h, span{r, unlocked})
		v.dequeue(func(w *waiter) bool { return w.holding == h && w.want.Range == r })
		err = v.set(h, span{r, unlocked}, false)
		v.wake()
	})
	return err
}

// Holds reports whether the owner has all of l, in its mode.
func (t *Table) Holds(key Key, l Lock) (held bool) {
	t.with(key, l.Owner, func(_ *visit, h *holding) { held = h.spans.covers(span{l.Range, l.Mode}) })
	return held
}

// Test returns a lock that stands in the way of l, or nil.
func (t *Table) Test(target File, l Lock) (*Lock, error) {
	v, err := t.open(target, false)
	if err != nil {
		return nil, err
	}
	defer v.leave()
	want := span{l.Range, l.Mode}
	if held := v.conflict(l.Owner, want); held != nil {
		return held, nil
	}
	h, err := v.hold(target, l.Owner, false)
	if err != nil {
		return nil, err
	}
	defer v.tidy(h)
	return getLock(h.descriptor, want)
}

// conflict returns another owner's lock that stands in the way of want, or nil.
func (v *visit) conflict(owner Owner, want span) *Lock {
	if held := v.culprit.conflict(owner, want); held != nil {
		return held
	}
	for _, h := range v.holdings {
		if held := h.conflict(owner, want); held != nil {
			v.culprit = h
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
func (v *visit) set(h *holding, want span, pastLimit bool) error {
	e := h.spans.plan(want)
	if err := v.table.charge(h, e.growth(), pastLimit); err != nil {
		return err
	}
	if err := setLock(h.descriptor, want); err != nil {
		v.table.refund(h, e.growth())
		return err
	}
	h.spans = h.spans.apply(&e)
	return nil
}
