package localfs

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
)

const forever instant = math.MaxInt64

// A nodeTable finds nodes by handle, and bounds their descriptors.
type nodeTable struct {
	shards  [shardCount]nodeShard
	limit   int64
	open    atomic.Int64 // descriptors, those of running calls' nodes included
	private atomic.Int64 // those of them that are Private
	excess  atomic.Int64 // counts those that were opened near the limit
	full    chan struct{}
}

type nodeShard struct {
	mu    sync.RWMutex
	nodes map[Handle]*node
	_     [32]byte // a cache line each
}

func (t *nodeTable) shardOf(h *Handle) *nodeShard {
	return &t.shards[h.b[max(h.size, 1)-1]%shardCount] // a byte of the MAC
}

func (t *nodeTable) lock(h *Handle) *nodeShard {
	s := t.shardOf(h)
	s.mu.Lock()
	return s
}

func (t *nodeTable) get(h *Handle, at instant) *node {
	s := t.shardOf(h)
	s.mu.RLock()
	n := s.nodes[*h]
	if n != nil {
		n.refs.Add(1)
		n.used.Store(int64(at))
	}
	s.mu.RUnlock()
	return n
}

// put takes a reference to n, and returns one to the handle's node: n, or the equal
// that another call put there first. It may also return a node to be released.
func (t *nodeTable) put(n *node) (current, spare *node) {
	s := t.lock(&n.handle)
	defer s.mu.Unlock()
	if s.nodes == nil {
		s.nodes = make(map[Handle]*node)
	}
	current, spare = n, s.nodes[n.handle]
	if spare != nil && spare.inode == n.inode && !spare.vol.outdated() {
		current, spare = spare, n
	}
	current.refs.Add(1)
	current.used.Store(int64(now()))
	s.nodes[n.handle] = current
	return current, spare
}

// remove reports whether n was in the table, whose reference is then the caller's.
func (t *nodeTable) remove(n *node) bool {
	s := t.lock(&n.handle)
	defer s.mu.Unlock()
	if s.nodes[n.handle] != n {
		return false
	}
	delete(s.nodes, n.handle)
	return true
}

// opened counts a new descriptor. Near the limit it asks for [FS.shed], but not each
// time: the count stays high for as long as a slow disk holds up the closing.
func (t *nodeTable) opened() {
	if t.open.Add(1) > t.limit-t.limit/8 && t.excess.Add(1)%(t.limit/16+1) == 0 {
		select {
		case t.full <- struct{}{}:
		default:
		}
	}
}

// overrun reports whether files are being opened faster than they can be closed.
func (t *nodeTable) overrun() bool { return t.open.Load() > t.limit }

// spared returns how much longer than others n stays open.
func (n *node) spared() instant {
	if n.inode.dirty.Load() && !n.vol.outdated() {
		return commitTime
	}
	return 0
}

// shed closes the files that would be the next to close anyway, until a third of the limit is free.
func (fs *FS) shed() {
	t := &fs.nodes
	var lastUses []instant // one for each descriptor
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.RLock()
		for _, n := range s.nodes {
			for range 1 + n.descriptorCount() {
				lastUses = append(lastUses, instant(n.used.Load())+n.spared())
			}
		}
		s.mu.RUnlock()
	}
	if excess := len(lastUses) - int(t.limit-t.limit/3-t.private.Load()); excess > 0 && len(lastUses) > 0 {
		slices.Sort(lastUses)
		fs.sweep(lastUses[min(excess, len(lastUses))-1]+1, true)
	}
}

// sweep closes what was last used before the given time. Each volume has a
// goroutine for that, since closing may wait for its disk. In a hurry it flushes
// no file that [node.deferFlush] takes.
func (fs *FS) sweep(before instant, hurry bool) {
	work := make(map[*volume][]closing)
	for i := range fs.nodes.shards {
		fs.nodes.shards[i].takeIdle(before, work)
	}
	for v, list := range work {
		fs.background.Go(func() { v.closeIdle(list, hurry) })
	}
}

// A closing is a reference to a node, and descriptors that were taken from it.
type closing struct {
	node *node
	idle []*Descriptor
}

// takeIdle adds to work what was last used before the given time. Calls wait only if there is a whole node to take.
func (s *nodeShard) takeIdle(before instant, work map[*volume][]closing) {
	isIdle := func(n *node) bool { return instant(n.used.Load()) < before-n.spared() && n.refs.Load() == 1 }
	var nodes []*node
	s.mu.RLock()
	for _, n := range s.nodes {
		if isIdle(n) {
			nodes = append(nodes, n)
		} else if idle := n.takeDescriptors(before - n.spared()); idle != nil {
			n.refs.Add(1)
			work[n.vol] = append(work[n.vol], closing{n, idle})
		}
	}
	s.mu.RUnlock()
	if nodes == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range nodes {
		if s.nodes[n.handle] == n && isIdle(n) {
			delete(s.nodes, n.handle)
			work[n.vol] = append(work[n.vol], closing{node: n})
		}
	}
}

func (v *volume) closeIdle(list []closing, hurry bool) {
	defer v.hold().release()
	all := closer{table: &v.fs.nodes}
	defer all.close()
	slices.SortFunc(list, func(a, b closing) int { return a.node.fd - b.node.fd })
	for _, c := range list {
		if hurry {
			c.node.deferFlush()
		}
		c.node.closeDescriptors(&all, c.idle)
		if c.node.refs.Add(-1) == 0 {
			c.node.closeWith(&all)
			v.release()
		}
		if !v.local {
			all.close()
		}
	}
}
