package locks

import "errors"

// When a server of a cluster filesystem dies, its clients' locks fall free before any other
// server can know. So asking first would not do. The table takes each new lock in the
// kernel, then asks whether any client of the cluster may reclaim, and if so gives it back.

// ErrGrace reports that a lock must wait, since it may be what a client has yet to reclaim.
var ErrGrace = errors.New("clients of the cluster may reclaim their locks")

// ErrLeftover reports a reclaim that has met a lock of none of the table's clients. In a
// cluster that may pass: a dead server's is about to be dropped, or a live one's given back.
var ErrLeftover = errors.New("locked by another server, or by a program")

// WaitForOthers says whether the clients of other servers may reclaim. While they may, the
// period is active. [Config.OthersMayReclaim] has the last word on each lock.
func (g *Grace) WaitForOthers(wait bool) {
	if g.others.Swap(wait) && !wait {
		g.table.each((*file).wake)
	}
}

// Own reports whether the period is active for this server's own clients.
func (g *Grace) Own() bool { return g.active.Load() }

// confirm follows the taking of a new lock.
func (t *Table) confirm() error {
	switch {
	case t.othersMayReclaim == nil:
	case t.othersMayReclaim():
		t.grace.others.Store(true)
		return ErrGrace
	case t.grace.Own(): // it may just have adopted them
		return ErrGrace
	}
	return nil
}

// raise gives the owner at least want's mode in all of its range, or changes nothing.
// It returns the parts that it has changed, in the modes that they had.
func (f *file) raise(h *holding, want span, pastLimit bool) (added []span, err error) {
	for _, part := range h.spans.within(want.Range) {
		if part.mode >= want.mode {
			continue
		}
		if err = f.set(h, span{part.Range, want.mode}, pastLimit); err != nil {
			break
		}
		added = append(added, part)
	}
	if err == nil && len(added) > 0 {
		err = f.table.confirm()
	}
	if err != nil {
		f.lower(h, added)
		return nil, err
	}
	return added, nil
}

// lower undoes raise.
func (f *file) lower(h *holding, added []span) {
	for _, part := range added {
		_ = f.set(h, part, true) // giving up meets no conflict
	}
}

// take is set for a lock that no client of the table stands in the way of.
func (f *file) take(h *holding, want span, reclaim, pastLimit bool) error {
	if f.table.othersMayReclaim == nil {
		return f.set(h, want, pastLimit)
	}
	if reclaim {
		err := f.set(h, want, pastLimit)
		if errors.Is(err, ErrConflict) {
			return ErrLeftover
		}
		return err
	}
	if _, err := f.raise(h, want, pastLimit); err != nil || h.spans.covers(want) {
		return err
	}
	return f.set(h, want, true) // a part was exclusive
}

// ReleaseOwners drops the locks, waiters and shares of some owners.
func (t *Table) ReleaseOwners(match func(Owner) bool) {
	t.each(func(f *file) {
		for owner, h := range f.holdings {
			if match(owner) {
				f.clear(h)
			}
		}
		f.wake()
	})
}
