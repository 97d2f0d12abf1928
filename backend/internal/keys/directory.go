package keys

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
)

const (
	// maxKeys leaves most indexes unused, which keeps them hard to guess.
	maxKeys  = 1 << 22
	minSlots = 16
)

// A directory finds entries by index in one step, and without a lock. An entry's
// slot is the low bits of its index, which is drawn until that slot is free.
type directory[P any] struct {
	current atomic.Pointer[slots[P]] // at most half are taken

	mu    sync.Mutex // held to change it
	count int
}

// The length of slots is a power of two.
type slots[P any] []atomic.Pointer[entry[P]]

func (s slots[P]) at(index uint32) *atomic.Pointer[entry[P]] { return &s[int(index)&(len(s)-1)] }

// find may return an entry that is being removed.
func (d *directory[P]) find(index uint32) *entry[P] {
	if s := d.current.Load(); s != nil {
		if e := s.at(index).Load(); e != nil && e.index == index {
			return e
		}
	}
	return nil
}

// add gives e its key.
func (d *directory[P]) add(e *entry[P]) (backend.Key, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.count == maxKeys {
		return 0, fmt.Errorf("%w: all %d keys are in use", backend.ErrNoMemory, maxKeys)
	}
	d.count++
	for s := d.makeRoom(); ; {
		var b [4]byte
		rand.Read(b[:])
		key := backend.Key(binary.BigEndian.Uint32(b[:]))
		if slot := s.at(key.Index()); key.Index() != 0 && slot.Load() == nil {
			e.index, e.unpinned.L = key.Index(), &e.mu
			e.setKey(key)
			slot.Store(e)
			return key, nil
		}
	}
}

// makeRoom needs d.mu. Indexes that differ in their low bits also differ in more of them.
func (d *directory[P]) makeRoom() slots[P] {
	var old slots[P]
	if s := d.current.Load(); s != nil {
		old = *s
	}
	if 2*d.count <= len(old) {
		return old
	}
	grown := make(slots[P], max(minSlots, 2*len(old)))
	for i := range old {
		if e := old[i].Load(); e != nil {
			grown.at(e.index).Store(e)
		}
	}
	d.current.Store(&grown)
	return grown
}

// remove reports whether e was still there.
func (d *directory[P]) remove(e *entry[P]) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.current.Load().at(e.index).CompareAndSwap(e, nil) {
		return false
	}
	d.count--
	return true
}

func (d *directory[P]) all() (entries []*entry[P]) {
	if s := d.current.Load(); s != nil {
		for i := range *s {
			if e := (*s)[i].Load(); e != nil {
				entries = append(entries, e)
			}
		}
	}
	return entries
}
