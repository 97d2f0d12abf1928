package localfs

import (
	"errors"
	"math"

	"golang.org/x/sys/unix"
)

// A writing is one write, which any thread can run.
type writing struct {
	fd    int
	data  []byte
	off   int64
	count int

	direct bool // it bypasses the page cache
}

// run reports an error only if nothing was written. The client sends the rest
// again, and gets it then.
func (w *writing) run() error {
	for w.count < len(w.data) {
		n, err := unix.Pwrite(w.fd, w.data[w.count:], w.off+int64(w.count))
		switch {
		case errors.Is(err, unix.EINTR):
		case n > 0:
			w.count += n
		case w.count > 0:
			return nil
		case err == nil:
			return unix.EIO
		default:
			return err
		}
	}
	return nil
}

// Write stores data at offset off. There are never attributes from before.
func (f File) Write(c *Call, off uint64, data []byte, how Stability) (Written, error) {
	// It is read before the write, so that any later failure tells against it.
	w := Written{Committed: min(how, FileSync), Verifier: f.currentVerifier()}
	if c.Async {
		w.Committed = FileSync
	}
	var err error
	w.Count, err = f.write(c, off, data, w.Committed)
	if err == nil {
		w.After, err = f.statChanged()
	} else {
		w.After, err = f.failed(err)
	}
	if err == nil && w.Committed == Unstable && !f.vol.memory && off+uint64(w.Count) == w.After.Size {
		f.writeBehind(int64(w.After.Size))
	}
	return w, err
}

func (n *node) write(c *Call, off uint64, data []byte, how Stability) (int, error) {
	if err := n.mustBe(Regular); err != nil {
		return 0, err
	}
	switch {
	case c.ReadOnly:
		return 0, unix.EROFS
	case off > math.MaxInt64-uint64(len(data)):
		return 0, unix.EFBIG
	}
	l, err := n.writer(c)
	if err != nil {
		return 0, err
	}
	defer l.Release()
	since := n.inode.flusher.mark()
	w := writing{fd: l.fd, data: data, off: int64(off), direct: startsPage(data) && n.goesDirect(off, len(data))}
	if err = n.store(c, l, &w); w.direct && n.refusesDirect(err) {
		w.direct = false
		err = n.store(c, l, &w)
	}
	switch refused := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EFBIG); {
	case refused && !n.vol.remote():
		// A refusal loses nothing. A new verifier would have every client send its
		// uncommitted data again, for as long as one user is over quota. But on NFS
		// this may be the only report that earlier writes were not written back.
		return 0, err
	case err != nil:
		n.lostWrites()
		return 0, err
	case n.vol.skipsSync(c):
	case how != Unstable:
		return w.count, n.flushThrough(l.fd, how, since)
	default:
		n.leaveUnstable(l.Descriptor)
	}
	return w.count, nil
}

// leaveUnstable sees to it that a write through d is flushed before d closes. Where
// such flushes have fallen behind, the writer makes its own, and so slows down.
func (n *node) leaveUnstable(d *Descriptor) {
	if !n.inode.dirty.Load() {
		n.inode.dirty.Store(true)
	}
	if !n.vol.defersFlushes() && n.vol.fs.nodes.overrun() {
		_ = n.flushThrough(d.fd, DataSync, n.inode.flusher.mark()) // a failure changes the verifier
	}
}

// writesAsServer reports whether the server can write size bytes with the same effect as
// if c had, and counts them. The blocks that are reserved for root must stay out of reach.
func (v *volume) writesAsServer(c *Cred, setID bool, size int) bool {
	self := &v.fs.self
	return self.is(c) || self.plainWrites && v.local && !setID && (!v.reserve || v.headroom.Add(-int64(size)) > 0)
}

// store runs w beside the file's other writes, or alone if it must change the descriptor or the mode.
func (n *node) store(c *Call, l descriptorRef, w *writing) error {
	lock, restores := &n.inode.change, l.setID && n.vol.fs.mustRestoreSetID(&c.Cred)
	lock.RLock()
	if !restores && l.direct == w.direct {
		defer lock.RUnlock()
		return n.runAs(c, l, w)
	}
	lock.RUnlock()
	lock.Lock()
	defer lock.Unlock()
	if err := l.setDirect(w.direct); err != nil {
		return err
	}
	if restores {
		return n.keepingSetID(w.run)
	}
	return n.runAs(c, l, w)
}

func (n *node) runAs(c *Call, l descriptorRef, w *writing) error {
	if n.vol.writesAsServer(&c.Cred, l.setID, len(w.data)) {
		return w.run()
	}
	if t := c.ownThread(); t != nil {
		return t.as(w.run)
	}
	moved := *w // only this copy goes to the heap
	defer func() { w.count = moved.count }()
	return n.vol.fs.threads.run(&c.Cred, moved.run)
}

// FinishWriting closes a file's descriptors for writing now, and not once they are idle. Watchers
// then learn that it is complete, it can be leased, and a program in it can run. If some writes are
// uncommitted it does nothing, since their client is not done. It may wait for the file's disk.
func (fs *FS) FinishWriting(id Identity) {
	for _, listed := range fs.inodes.nodesOf(id.key) {
		if n := fs.nodes.hold(listed); n != nil {
			n.closeWriters()
			n.release()
		}
	}
}

func (n *node) closeWriters() {
	if n.inode.dirty.Load() {
		return
	}
	n.mu.Lock()
	writers := n.appendIdle(nil, forWriting, forever)
	n.mu.Unlock()
	c := closer{table: &n.vol.fs.nodes}
	n.closeDescriptors(&c, writers)
	c.close()
}
