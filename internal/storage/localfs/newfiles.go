package localfs

import "sync"

// The journals of ext4 and XFS make changes stable in their order. So the flush of a
// directory's newest file does for all that were made there before it, and calls that
// create files at the same time share it. Flushing the directory would not do: XFS
// records the ACL that a file inherits after its name.

// newFiles is a directory's part in that.
type newFiles struct {
	flusher flusher

	mu     sync.Mutex
	newest *node // whose creator still has a reference; nil once that has had its flush
}

func (j journal) ordered() bool { return j == xfsJournal || j == ext4Journal }

// add notes a regular file that is complete. The caller holds the directory's lock, and calls flush next.
func (f *newFiles) add(n *node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.newest = n
}

// flush makes n stable, with its name. since is from before n was made.
func (f *newFiles) flush(c *Call, n *node, since flushMark) error {
	defer f.remove(n)
	return f.flusher.flush(FileSync, since, func(Stability) error {
		// Without a newest one, all that wait have been through a flush already.
		through := f.holdNewest(n)
		defer through.release()
		return through.flush(c, 0)
	})
}

func (f *newFiles) holdNewest(otherwise *node) *node {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := f.newest
	if n == nil {
		n = otherwise
	}
	n.refs.Add(1)
	return n
}

func (f *newFiles) remove(n *node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.newest == n {
		f.newest = nil
	}
}
