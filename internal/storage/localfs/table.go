package localfs

import (
	"math"
	"sync"
	"sync/atomic"
)

const (
	forever instant = math.MaxInt64

	// evictionSample is how many nodes are compared to find one to close.
	evictionSample = 8
)

// A nodeTable finds nodes by handle, and bounds their descriptors.
type nodeTable struct {
	shards  [shardCount]nodeShard
	limit   int64
	open    atomic.Int64  // descriptors, those of running calls' nodes included
	private atomic.Int64  // those of them that are Private
	hand    atomic.Uint32 // the shard that gives up a node next
}

type nodeShard struct {
	mu    sync.Mutex
	nodes map[Handle]*node
	_     [48]byte // a cache line each
}

func (t *nodeTable) lock(h *Handle) *nodeShard {
	s := &t.shards[h.b[max(h.size, 1)-1]%shardCount] // a byte of the MAC
	s.mu.Lock()
	return s
}

func (t *nodeTable) get(h *Handle, at instant) *node {
	s := t.lock(h)
	n := s.nodes[*h]
	if n != nil {
		n.refs.Add(1)
		n.used = at
	}
	s.mu.Unlock()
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
	s.nodes[n.handle], current.used = current, now()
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

// victim removes and returns a node that no call is using, or nil.
func (s *nodeShard) victim() (oldest *node) {
	s.mu.Lock()
	defer s.mu.Unlock()
	seen := 0
	for _, n := range s.nodes {
		if n.refs.Load() == 1 && (oldest == nil || n.closesBefore(oldest)) {
			oldest = n
		}
		if seen++; seen >= evictionSample && oldest != nil {
			break
		}
	}
	if oldest != nil {
		delete(s.nodes, oldest.handle)
	}
	return oldest
}

// closesBefore spares files with unsynced writes, since closing those takes a flush.
func (n *node) closesBefore(o *node) bool {
	if a, b := n.inode.dirty.Load(), o.inode.dirty.Load(); a != b {
		return b
	}
	return n.used < o.used
}

// trim closes nodes while too many descriptors are open. It runs in a call to
// the export own, and so must not wait for the disk of another.
func (fs *FS) trim(own *export) {
	t := &fs.nodes
	excess := t.open.Load() - t.limit
	for misses := 0; excess > 0 && misses < shardCount; {
		n := t.shards[t.hand.Add(1)%shardCount].victim()
		if n == nil {
			misses++
			continue
		}
		excess -= 1 + n.descriptorCount()
		if n.vol.export == own {
			n.drop()
		} else {
			n.release()
		}
	}
}

// sweep closes what was last used before the given time. Each volume has a
// goroutine for that, since closing may wait for its disk.
func (fs *FS) sweep(before instant) {
	type closing struct {
		node *node
		idle []*Descriptor
	}
	work := make(map[*volume][]closing)
	for i := range fs.nodes.shards {
		s := &fs.nodes.shards[i]
		s.mu.Lock()
		for h, n := range s.nodes {
			before := before
			if n.inode.dirty.Load() && !n.vol.outdated() {
				before -= commitTime
			}
			if n.used < before && n.refs.Load() == 1 {
				delete(s.nodes, h)
				work[n.vol] = append(work[n.vol], closing{node: n})
			} else if idle := n.takeDescriptors(before); idle != nil {
				n.refs.Add(1)
				work[n.vol] = append(work[n.vol], closing{n, idle})
			}
		}
		s.mu.Unlock()
	}
	for _, list := range work {
		fs.background.Go(func() {
			for _, c := range list {
				c.node.closeDescriptors(c.idle)
				c.node.drop()
			}
		})
	}
}
