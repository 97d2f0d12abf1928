// Package keys is the memory-key state machine of a protection domain.
//
// A key names either memory, which stays valid until it is removed, or a
// fast-registration region, which alternates between two states:
//
//	unmapped --Register--> mapped --Invalidate, InvalidateRemote--> unmapped
//
// The rules are the strictest that any Linux provider applies, so that a
// consumer which is right here is right everywhere. Only an unmapped region can
// be registered. Every use needs the whole key, variant included. Only regions
// can be invalidated, and by a peer only those that were exposed to that peer.
// A refused operation changes nothing.
//
// Indexes and first variants are random (RFC 5040, 8.1.1). Uses of
// different keys share no lock, and only adding a key allocates.
package keys

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
)

// A Fault is the reason for a refusal. It matches [backend.ErrInvalid].
type Fault uint8

// The reasons.
const (
	ErrKey       Fault = iota + 1 // unknown, unmapped, or of another variant
	ErrBounds                     // the range is not inside the key's
	ErrWrap                       // the range wraps around the address space
	ErrRights                     // the key lacks a right, or the rights make no sense
	ErrOwner                      // the key is exposed to another connection
	ErrMapped                     // the region is already mapped
	ErrNotRegion                  // the key names memory where a region is needed
	ErrNotMemory                  // the key names a region where memory is needed
)

func (f Fault) Error() string {
	return [...]string{
		ErrKey:       "key is not valid",
		ErrBounds:    "range is outside the key's memory",
		ErrWrap:      "range wraps around",
		ErrRights:    "key does not grant that access",
		ErrOwner:     "key belongs to another connection",
		ErrMapped:    "region is already mapped",
		ErrNotRegion: "key is not a region's",
		ErrNotMemory: "key is a region's",
	}[f]
}

// Is matches backend.ErrInvalid.
func (Fault) Is(target error) bool { return target == backend.ErrInvalid }

// An Owner tells apart the connections that share a table.
type Owner uint64

// maxKeys leaves most indexes unused, which keeps them hard to guess.
const maxKeys = 1 << 22

// A Table holds the keys of one domain. P is what the provider keeps for each
// piece of memory. The zero Table is empty, and safe for concurrent use.
type Table[P any] struct {
	entries sync.Map // of *entry[P], by index
	count   atomic.Int32

	mu     sync.Mutex // held to add an entry
	closed bool
}

// An entry is memory or a region.
type entry[P any] struct {
	index   uint32
	region  bool
	payload P           // memory only
	removed atomic.Bool // set under mu

	// mu guards the rest. Lock order: a region, then its memory. The mapping of
	// memory never changes, and is read without mu.
	mu sync.Mutex
	mapping[P]
	pins     int       // accesses by a peer that are in progress
	unpinned sync.Cond // pins reached zero
}

type mapping[P any] struct {
	memory     *entry[P]   // the entry itself for memory; nil while unmapped
	lkey, rkey backend.Key // rkey is lkey, or zero without remote rights
	addr, size uint64
	access     backend.Access
	owner      Owner
}

// AddMemory gives a key to the size bytes at addr. The key serves as the lkey
// and, if access has remote rights, as the rkey for every owner.
func (t *Table[P]) AddMemory(addr uint64, size int, access backend.Access, payload P) (backend.Key, error) {
	if err := CheckAccess(access); err != nil {
		return 0, err
	}
	if size <= 0 || addr+uint64(size) < addr {
		return 0, ErrBounds
	}
	e := &entry[P]{payload: payload}
	e.mapping = mapping[P]{memory: e, addr: addr, size: uint64(size), access: access}
	return t.add(e)
}

// AddRegion creates an unmapped region.
func (t *Table[P]) AddRegion() (backend.Key, error) {
	return t.add(&entry[P]{region: true})
}

// add gives e its key.
func (t *Table[P]) add(e *entry[P]) (backend.Key, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed:
		return 0, fmt.Errorf("protection domain is %w", backend.ErrClosed)
	case t.count.Load() == maxKeys:
		return 0, fmt.Errorf("%w: all %d keys are in use", backend.ErrNoMemory, maxKeys)
	}
	var key backend.Key
	for key.Index() == 0 || t.find(key) != nil {
		var b [4]byte
		rand.Read(b[:])
		key = backend.Key(binary.BigEndian.Uint32(b[:]))
	}
	e.index, e.unpinned.L = key.Index(), &e.mu
	e.setKey(key)
	t.entries.Store(e.index, e)
	t.count.Add(1)
	return key, nil
}

// RemoveMemory destroys a key from AddMemory and returns its payload, once no
// pin holds it. Regions that still map the memory refuse every access.
func (t *Table[P]) RemoveMemory(key backend.Key) (payload P, err error) {
	e := t.find(key)
	switch {
	case e != nil && e.region:
		return payload, ErrNotMemory
	case e == nil || e.lkey != key || !t.remove(e):
		return payload, ErrKey
	}
	return e.payload, nil
}

// RemoveRegion destroys a region in any state. It ignores the key's variant.
func (t *Table[P]) RemoveRegion(key backend.Key) error {
	e := t.find(key)
	switch {
	case e != nil && !e.region:
		return ErrNotRegion
	case e == nil || !t.remove(e):
		return ErrKey
	}
	return nil
}

// Close destroys every key, and returns the payloads of the memory. No key can be
// added afterwards.
func (t *Table[P]) Close() []P {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	var payloads []P
	for _, v := range t.entries.Range {
		if e := v.(*entry[P]); t.remove(e) && !e.region {
			payloads = append(payloads, e.payload)
		}
	}
	return payloads
}

// remove reports whether e was still there.
func (t *Table[P]) remove(e *entry[P]) bool {
	if !t.entries.CompareAndDelete(e.index, e) {
		return false
	}
	t.count.Add(-1)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.removed.Store(true)
	if e.region {
		e.memory = nil
	}
	e.awaitUnpinned()
	return true
}

// find may return an entry that is being removed.
func (t *Table[P]) find(key backend.Key) *entry[P] {
	v, _ := t.entries.Load(key.Index())
	e, _ := v.(*entry[P])
	return e
}

// CheckAccess refuses unknown rights, and RemoteWrite without LocalWrite.
func CheckAccess(access backend.Access) error {
	const all = backend.LocalWrite | backend.RemoteRead | backend.RemoteWrite
	if access&^all != 0 || access&(backend.RemoteWrite|backend.LocalWrite) == backend.RemoteWrite {
		return ErrRights
	}
	return nil
}

func (m *mapping[P]) setKey(key backend.Key) {
	m.lkey, m.rkey = key, 0
	if m.access.Remote() {
		m.rkey = key
	}
}
