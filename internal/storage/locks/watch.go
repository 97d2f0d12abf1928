package locks

import "slices"

// Watch calls freed, once, when l could be taken, and takes nothing. freed must neither
// block nor use the table. [Table.StopWaiting] ends the wait, and so does taking the lock.
//
// It is for owners that do not say when they give up. So their waits count for no deadlock.
func (t *Table) Watch(target File, l Lock, freed func()) error {
	f, err := t.open(target, false)
	if err != nil {
		return err
	}
	defer f.done()
	h, err := f.hold(target, l.Owner, false)
	if err != nil {
		return err
	}
	defer f.dropIfEmpty(h)
	w := &waiter{holding: h, want: span{l.Range, l.Mode}, freed: freed}
	if slices.ContainsFunc(f.waiters, h.waitsFor(w.want)) {
		return nil
	}
	if err := t.charge(h, 1, false); err != nil {
		return err
	}
	t.startWaiting(w)
	h.waiting++
	f.waiters = append(f.waiters, w)
	f.grant(w) // the holder may have left
	return nil
}

// tell ends the wait of a watcher that no client is in the way of, unless a program of this host is.
func (f *file) tell(w *waiter) bool {
	if held, _ := getLock(w.holding.descriptor, w.want); held != nil {
		f.pollSoon()
		return false
	}
	f.dequeue(func(other *waiter) bool { return other == w })
	f.dropIfEmpty(w.holding)
	w.freed()
	return true
}
