package locks

import "sync/atomic"

// A holding is all that one owner has of one file. The file's mutex guards it.
type holding struct {
	owner      Owner
	file       *file
	descriptor Descriptor
	writable   bool
	privileged bool // see File
	spans      spans
	share      *Share
	waiting    int
	grants     []*Grant // that the client has yet to accept
	// keys are those by which the owner has come to the file. Changing them takes Table.mu too.
	keys []Key
	// freed is set once it is released, and counts its items. Table.mu guards the pointer.
	freed *atomic.Int64
}

// with runs do if the owner has anything of the file.
func (t *Table) with(key Key, owner Owner, do func(*file, *holding)) {
	if f := t.find(key); f != nil {
		defer f.done()
		if h := f.holdings[owner]; h != nil {
			do(f, h)
			f.dropIfEmpty(h)
		}
	}
}

// hold returns the owner's holding, with a descriptor that allows an exclusive
// lock if write is set. The caller ends with dropIfEmpty.
func (f *file) hold(target File, owner Owner, write bool) (*holding, error) {
	h := f.holdings[owner]
	if h != nil {
		h.privileged = h.privileged || target.Privileged
		h.noteKey(target.Key)
		if h.writable || !write {
			return h, nil
		}
	}
	d, writable, err := f.openDescriptor(target, write)
	if err != nil {
		return nil, err
	}
	if h != nil {
		return h, f.move(h, d)
	}
	h = &holding{owner: owner, file: f, descriptor: d, writable: writable, privileged: target.Privileged, keys: []Key{target.Key}}
	if !f.table.addHolding(h) {
		f.toClose = append(f.toClose, d)
		return nil, ErrLimit
	}
	f.holdings[owner] = h
	return h, nil
}

// move takes a reader's locks over to a descriptor that can write. They are all
// shared, so both can have them, and they are never let go. Opening for writing
// from the start would make a program that is merely read "text file busy".
func (f *file) move(h *holding, to Descriptor) error {
	for _, held := range h.spans {
		if err := setLock(to, held); err != nil {
			f.discard(to)
			return err
		}
	}
	f.discard(h.descriptor)
	h.descriptor, h.writable = to, true
	return nil
}

// discard unlocks d now, and closes it once the mutex is free, which is also the remedy if
// unlocking fails.
func (f *file) discard(d Descriptor) {
	_ = setLock(d, everything)
	f.toClose = append(f.toClose, d)
}

// dropIfEmpty ends a holding that has nothing left.
func (f *file) dropIfEmpty(h *holding) {
	if len(h.spans) > 0 || h.waiting > 0 || h.share != nil || f.holdings[h.owner] != h {
		return
	}
	for len(h.grants) > 0 {
		h.grants[0].settle()
	}
	delete(f.holdings, h.owner)
	f.toClose = append(f.toClose, h.descriptor)
	f.table.removeHolding(h)
}

// clear drops all that h has, and returns the number of items.
func (f *file) clear(h *holding) (items int) {
	if f.holdings[h.owner] != h {
		return 0
	}
	held := len(h.spans)
	if h.share != nil {
		held++
	}
	items = held + h.waiting
	f.dequeue(func(w *waiter) bool { return w.holding == h })
	_ = setLock(h.descriptor, everything) // closing it is the remedy
	f.table.refund(h, held)
	h.spans, h.share = nil, nil
	f.dropIfEmpty(h)
	return items
}
