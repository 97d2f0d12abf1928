package keys

import "github.com/nfsrdma/nfsrdma/backend"

// Register is REG_MR. It maps span, a range of memory, into the unmapped region
// with key's index. Any remote rights go to owner's peer alone.
func (t *Table[P]) Register(key backend.Key, span backend.Span, access backend.Access, owner Owner) error {
	if err := CheckAccess(access); err != nil {
		return err
	}
	memory := t.find(span.Key)
	switch {
	case memory == nil:
		return ErrKey
	case memory.region:
		return ErrNotMemory
	}
	if err := memory.allows(span, access&backend.LocalWrite); err != nil {
		return err
	}
	e, err := t.lockRegion(key)
	if err != nil {
		return err
	}
	defer e.mu.Unlock()
	if e.memory != nil {
		return ErrMapped
	}
	e.mapping = mapping[P]{memory: memory, addr: span.Addr, size: uint64(span.Length), access: access, owner: owner}
	e.setKey(key)
	return nil
}

// Invalidate is LOCAL_INV. It unmaps the region whose current key is key, and
// returns once no pin holds it. Invalidating twice is allowed, as it is on every
// Linux provider: the peer may have been first.
func (t *Table[P]) Invalidate(key backend.Key) error {
	e, err := t.lockCurrent(key)
	if err != nil {
		return err
	}
	defer e.mu.Unlock()
	e.unmap()
	return nil
}

// CheckInvalidate says whether Invalidate would succeed now.
func (t *Table[P]) CheckInvalidate(key backend.Key) error {
	e, err := t.lockCurrent(key)
	if err != nil {
		return err
	}
	e.mu.Unlock()
	return nil
}

// InvalidateRemote is Invalidate on behalf of owner's peer, which may unmap only
// what was exposed to it.
func (t *Table[P]) InvalidateRemote(key backend.Key, owner Owner) error {
	e, err := t.lockCurrent(key)
	if err != nil {
		return err
	}
	defer e.mu.Unlock()
	switch {
	case e.rkey == 0:
		return ErrRights
	case e.owner != owner:
		return ErrOwner
	}
	e.unmap()
	return nil
}

// lockRegion locks the region with key's index.
func (t *Table[P]) lockRegion(key backend.Key) (*entry[P], error) {
	e := t.find(key)
	switch {
	case e == nil:
		return nil, ErrKey
	case !e.region:
		return nil, ErrNotRegion
	}
	e.mu.Lock()
	if e.removed.Load() {
		e.mu.Unlock()
		return nil, ErrKey
	}
	return e, nil
}

// lockCurrent locks the region whose current key, variant included, is key.
func (t *Table[P]) lockCurrent(key backend.Key) (*entry[P], error) {
	e, err := t.lockRegion(key)
	if err != nil {
		return nil, err
	}
	if key != e.lkey {
		e.mu.Unlock()
		return nil, ErrKey
	}
	return e, nil
}

func (e *entry[P]) unmap() {
	e.memory = nil
	e.awaitUnpinned()
}
