package localfs

import "slices"

// maxCallers is how many callers a node remembers.
const maxCallers = 32

// A callerState is what the kernel has allowed one caller to do with one node, whose
// mutex guards it.
type callerState struct {
	cred   Cred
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

// stateOf returns c's state, or nil. The caller holds n.mu.
func (n *node) stateOf(c *Cred) *callerState {
	for _, g := range n.callers {
		if !n.vol.fs.self.impersonates || g.cred.equal(c) {
			return g
		}
	}
	return nil
}

// updateState runs update on c's state, which it makes if need be.
func (n *node) updateState(c *Cred, update func(*callerState)) {
	var dropped []*Descriptor
	n.mu.Lock()
	g := n.stateOf(c)
	if g == nil {
		if len(n.callers) == maxCallers {
			oldest := slices.MinFunc(n.callers, func(a, b *callerState) int { return int(a.used - b.used) })
			dropped = oldest.takeDescriptors(nil, forever)
			n.callers = slices.DeleteFunc(n.callers, func(g *callerState) bool { return g == oldest })
		}
		g = new(callerState)
		g.cred.set(c)
		n.callers = append(n.callers, g)
	}
	g.used = now()
	update(g)
	n.mu.Unlock()
	n.closeDescriptors(dropped)
}

func (g *callerState) takeDescriptors(list []*Descriptor, before instant) []*Descriptor {
	for i := range g.opened {
		if o := &g.opened[i]; o.d != nil && o.used < before {
			list, *o = append(list, o.d), opened{}
		}
	}
	return list
}

// takeDescriptors removes and returns those that were last used before the given time.
func (n *node) takeDescriptors(before instant) (list []*Descriptor) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, g := range n.callers {
		list = g.takeDescriptors(list, before)
	}
	return list
}

func (n *node) descriptorCount() (count int64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, g := range n.callers {
		for i := range g.opened {
			if g.opened[i].d != nil {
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
	for _, d := range list {
		if d.orphan.Store(true); d.access == forWriting && n.inode.dirty.Load() && n.vol.fs.ctx.Err() == nil {
			_ = n.flushThrough(d.fd, DataSync, n.inode.flusher.mark()) // a failure changes the verifier
		}
		d.drop()
	}
}
