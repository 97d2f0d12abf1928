package localfs

import (
	"slices"
	"sync"
	"sync/atomic"
)

const shardCount = 64

// An inode is what the nodes of one file share, whichever export they are in.
type inode struct {
	key inodeKey

	// change is held across a change and the attributes on both sides of it.
	// Writes share it. A directory's comes before a file's, and those of two
	// directories are taken in the order of their keys.
	change sync.RWMutex

	// epoch advances after every change that may alter who is allowed what.
	epoch atomic.Uint64

	// seen is the highest ctime that was read, in nanoseconds.
	seen atomic.Uint64

	// dirty says that a client still counts on a flush to report on its writes.
	dirty   atomic.Bool
	flusher flusher
	writes  serialQueue
	created newFiles // of a directory

	writtenBehind atomic.Int64 // the size up to which write-back was started

	nodes []*node // guarded by the shard
}

// An inodeTable holds the inodes that have a node.
type inodeTable [shardCount]inodeShard

type inodeShard struct {
	mu     sync.Mutex
	inodes map[inodeKey]*inode
}

func (t *inodeTable) lock(key inodeKey) *inodeShard {
	s := &t[key.ino%shardCount]
	s.mu.Lock()
	return s
}

func (t *inodeTable) join(key inodeKey, n *node) {
	s := t.lock(key)
	defer s.mu.Unlock()
	if n.inode = s.inodes[key]; n.inode == nil {
		if s.inodes == nil {
			s.inodes = make(map[inodeKey]*inode)
		}
		n.inode = &inode{key: key}
		s.inodes[key] = n.inode
	}
	n.inode.nodes = append(n.inode.nodes, n)
}

func (t *inodeTable) leave(n *node) {
	in := n.inode
	s := t.lock(in.key)
	defer s.mu.Unlock()
	if n.left != nil {
		close(n.left)
	}
	if in.nodes = slices.DeleteFunc(in.nodes, func(o *node) bool { return o == n }); len(in.nodes) == 0 {
		delete(s.inodes, in.key)
	}
}

// left returns a channel that is closed once n has closed its descriptors.
func (t *inodeTable) left(n *node) <-chan struct{} {
	s := t.lock(n.inode.key)
	defer s.mu.Unlock()
	if n.left == nil {
		if n.left = make(chan struct{}); !slices.Contains(n.inode.nodes, n) {
			close(n.left)
		}
	}
	return n.left
}

// nodesOf returns a file's nodes, without references to them.
func (t *inodeTable) nodesOf(key inodeKey) []*node {
	s := t.lock(key)
	defer s.mu.Unlock()
	if in := s.inodes[key]; in != nil {
		return slices.Clone(in.nodes)
	}
	return nil
}

// hold takes a reference to a node from [inodeTable.nodesOf] and returns it, or nil if it has left the table.
func (t *nodeTable) hold(listed *node) *node {
	n := t.get(&listed.handle, now())
	if n != nil && n != listed {
		n.release()
		return nil
	}
	return n
}
