package localfs

import (
	"encoding/binary"
	"iter"
	"maps"
	"slices"
	"sync/atomic"
)

// A callerState is what a node remembers of one caller, or of all where they share
// descriptors. The node's mutex guards it.
type callerState struct {
	used   atomic.Int64 // an instant
	rights cachedRights
	opened [accessCount]opened
}

// A stamp tells when the kernel was asked. It is taken before asking, so that a
// change which races with the answer also outdates it.
type stamp struct {
	until instant
	epoch uint64
}

func (n *node) stamp() stamp { return stamp{now() + trustTime, n.inode.epoch.Load()} }

func (n *node) trusts(s stamp, at instant) bool {
	return at < s.until && s.epoch == n.inode.epoch.Load()
}

// sharesDescriptors reports whether the server opens files as itself, for all callers.
func (v *volume) sharesDescriptors() bool { return v.judges || !v.fs.self.impersonates }

// keyRoom takes the key of most callers.
const keyRoom = 256

// key appends what tells c from other callers.
func (c *Cred) key(key []byte) []byte {
	for _, ids := range [...][]uint32{{c.UID, c.GID}, c.Groups} {
		for _, id := range ids {
			key = binary.NativeEndian.AppendUint32(key, id)
		}
	}
	return key
}

// unknownCaller is the state of a caller who has none. It is never changed.
var unknownCaller callerState

// peekState returns c's state, for reading only. The caller holds n.mu, perhaps shared.
func (n *node) peekState(c *Cred, at instant) *callerState {
	if n.vol.sharesDescriptors() {
		return &n.shared
	}
	s := n.callers[string(c.key(make([]byte, 0, keyRoom)))]
	if s == nil {
		return &unknownCaller
	}
	s.used.Store(int64(at))
	return s
}

// stateOf returns c's state, which it makes if need be. The caller holds n.mu alone.
func (n *node) stateOf(c *Cred, at instant) *callerState {
	s := n.peekState(c, at)
	if s == &unknownCaller {
		if s = new(callerState); n.callers == nil {
			n.callers = make(map[string]*callerState)
		}
		s.used.Store(int64(at))
		n.callers[string(c.key(nil))] = s
	}
	return s
}

// descriptors yields those that n keeps for a. The caller holds n.mu.
func (n *node) descriptors(a access) iter.Seq[*opened] {
	return func(yield func(*opened) bool) {
		if o := &n.shared.opened[a]; o.d != nil && !yield(o) {
			return
		}
		for _, s := range n.callers {
			if o := &s.opened[a]; o.d != nil && !yield(o) {
				return
			}
		}
	}
}

// takeDescriptors removes and returns those that were last used before the given time,
// and are not in use. It also forgets the callers that have nothing left.
func (n *node) takeDescriptors(before instant) (list []*Descriptor) {
	if !n.hasIdle(before) {
		return nil // and the calls to a busy file need not wait
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for a := range accessCount {
		list = n.appendIdle(list, a, before)
	}
	maps.DeleteFunc(n.callers, func(_ string, s *callerState) bool {
		return instant(s.used.Load()) < before && s.opened == [accessCount]opened{}
	})
	return list
}

// appendIdle moves to list the descriptors for a that takeDescriptors would. The caller holds n.mu alone.
func (n *node) appendIdle(list []*Descriptor, a access, before instant) []*Descriptor {
	for o := range n.descriptors(a) {
		if o.d.idleSince(before) {
			list, *o = append(list, o.d), opened{}
		}
	}
	return list
}

// hasIdle reports whether takeDescriptors may find anything to do.
func (n *node) hasIdle(before instant) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return len(n.callers) > 0 || slices.ContainsFunc(n.shared.opened[:], func(o opened) bool { return o.d != nil && o.d.idleSince(before) })
}

func (n *node) descriptorCount() (count int) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for a := range accessCount {
		for o := range n.descriptors(a) {
			if o.d.fd != n.fd {
				count++
			}
		}
	}
	return count
}

// closeDescriptors first flushes writes that no client has committed. The kernel
// may forget a failed write-back once the file is closed, and a later COMMIT
// would then vouch for data that is lost.
func (n *node) closeDescriptors(c *closer, list []*Descriptor) {
	fs := n.vol.fs
	for _, d := range list {
		if d.access == forWriting && n.inode.dirty.Load() && fs.ctx.Err() == nil {
			c.close()                                                  // the others need not wait for the disk
			_ = n.flushThrough(d.fd, DataSync, n.inode.flusher.mark()) // a failure changes the verifier
		}
		if d.fd != n.fd {
			c.add(d.fd)
		}
	}
}
