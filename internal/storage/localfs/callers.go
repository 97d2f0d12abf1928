package localfs

import (
	"encoding/binary"
	"iter"
	"maps"

	"golang.org/x/sys/unix"
)

// A callerState is what a node remembers of one caller, or of all where they share
// descriptors. The node's mutex guards it.
type callerState struct {
	used   instant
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

// stateOf returns c's state, which it makes if need be. The caller holds n.mu.
func (n *node) stateOf(c *Cred, at instant) *callerState {
	if n.vol.sharesDescriptors() {
		return &n.shared
	}
	key := make([]byte, 0, 256)
	for _, ids := range [...][]uint32{{c.UID, c.GID}, c.Groups} {
		for _, id := range ids {
			key = binary.NativeEndian.AppendUint32(key, id)
		}
	}
	s := n.callers[string(key)]
	if s == nil {
		if s = new(callerState); n.callers == nil {
			n.callers = make(map[string]*callerState)
		}
		n.callers[string(key)] = s
	}
	s.used = at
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
	n.mu.Lock()
	defer n.mu.Unlock()
	for a := range accessCount {
		for o := range n.descriptors(a) {
			if o.used < before && o.d.users.Load() == 0 {
				list, *o = append(list, o.d), opened{}
			}
		}
	}
	maps.DeleteFunc(n.callers, func(_ string, s *callerState) bool { return s.used < before && s.opened == [accessCount]opened{} })
	return list
}

func (n *node) descriptorCount() (count int) {
	n.mu.Lock()
	defer n.mu.Unlock()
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
func (n *node) closeDescriptors(list []*Descriptor) {
	fs := n.vol.fs
	for _, d := range list {
		if d.access == forWriting && n.inode.dirty.Load() && fs.ctx.Err() == nil {
			_ = n.flushThrough(d.fd, DataSync, n.inode.flusher.mark()) // a failure changes the verifier
		}
		if d.fd != n.fd {
			unix.Close(d.fd)
			fs.nodes.open.Add(-1)
		}
	}
}
