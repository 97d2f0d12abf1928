package localfs

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A flusher runs one flush at a time. All calls that come during one share the next.
type flusher struct {
	failures atomic.Uint64

	mu                sync.Mutex
	turn              sync.Cond
	started, finished uint64
	next              Stability // the most that a waiting call needs
	err               error     // of the last failure
}

// A flushMark is taken before a change. The kernel reports a lost write once, so
// a flush that fails after the mark, whoever asked for it, may have lost that change.
type flushMark uint64

func (f *flusher) mark() flushMark { return flushMark(f.failures.Load()) }

// flush returns once a run of sync that began after the call has ended.
func (f *flusher) flush(how Stability, since flushMark, sync func(Stability) error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.turn.L == nil {
		f.turn.L = &f.mu
	}
	f.next = max(f.next, how)
	for mine := f.started + 1; f.finished < mine; {
		if f.started > f.finished {
			f.turn.Wait()
			continue
		}
		how, f.next = f.next, Unstable
		f.started++
		f.mu.Unlock()
		err := sync(how)
		f.mu.Lock()
		if f.finished++; err != nil {
			f.err = err
			f.failures.Add(1)
		}
		f.turn.Broadcast()
	}
	if f.mark() != since {
		return f.err
	}
	return nil
}

func syncFile(fd int, how Stability) error {
	for {
		var err error
		if how == DataSync {
			err = unix.Fdatasync(fd)
		} else {
			err = unix.Fsync(fd)
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// A verifier is the write verifier of one filesystem. It lasts as long as the FS,
// since a client may commit long after it wrote.
type verifier struct{ atomic.Uint64 }

func (fs *FS) verifierOf(dev uint64) *verifier {
	known, ok := fs.verifiers.Load(dev)
	if !ok {
		fresh := new(verifier)
		fresh.Store(rand.Uint64())
		known, _ = fs.verifiers.LoadOrStore(dev, fresh)
	}
	return known.(*verifier)
}

func (n *node) currentVerifier() Verifier {
	return Verifier(n.vol.fs.verifierOf(n.inode.key.dev).Load())
}

// lostWrites makes clients send again whatever they have not seen committed on n's filesystem.
func (n *node) lostWrites() {
	n.vol.fs.verifierOf(n.inode.key.dev).Add(1)
	n.vol.fs.counts.failures.Add(1)
}

// synced accounts for a flush. Its error never invites the client to try again,
// because the change was made, and a second flush would pass.
func (n *node) synced(err error) error {
	n.vol.fs.counts.syncs.Add(1)
	if err == nil {
		return nil
	}
	n.lostWrites()
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.ESTALE) {
		return err
	}
	return unix.EIO
}

func (v *volume) skipsSync(c *Call) bool { return c.Async || v.memory }

func (n *node) flushThrough(fd int, how Stability, since flushMark) error {
	return n.inode.flusher.flush(how, since, func(how Stability) error { return n.syncThrough(fd, how) })
}

func (n *node) syncThrough(fd int, how Stability) error {
	n.inode.dirty.Store(false)
	err := n.vol.fs.sync(fd, how)
	if errors.Is(err, unix.EINVAL) && n.handle.Type() == Directory {
		err = nil // a filesystem that has no such thing as syncing a directory
	}
	return n.synced(err)
}

// flush makes the file's data and attributes stable.
func (n *node) flush(c *Call, since flushMark) error {
	if n.vol.skipsSync(c) {
		return nil
	}
	return n.inode.flusher.flush(FileSync, since, func(how Stability) error { return n.sync(&c.Cred, how) })
}

func (n *node) sync(c *Cred, how Stability) error {
	if d := n.anyDescriptor(); d != nil {
		defer d.Release()
		return n.syncThrough(d.fd, how)
	}
	if n.readable {
		return n.syncThrough(n.fd, how)
	}
	if t := n.handle.Type(); t == Regular || t == Directory {
		if fd, err := n.reopenFor(c, unix.O_RDONLY); err == nil {
			defer unix.Close(fd)
			return n.syncThrough(fd, how)
		}
	}
	v := n.vol
	if n.handle.Type() == Regular {
		return n.synced(v.syncEverything())
	}
	return v.flusher.flush(FileSync, v.flusher.mark(), func(Stability) error { return n.synced(v.syncMetadata()) })
}

// anyDescriptor returns a descriptor for the caller to release, or nil. One that was
// written to comes first, since it is owed the errors of those writes.
func (n *node) anyDescriptor() *Descriptor {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, a := range [...]access{forWriting, forReading, forDirectReading} {
		for o := range n.descriptors(a) {
			o.d.users.Add(1)
			return o.d
		}
	}
	return nil
}

// Commit makes all of a file's writes stable.
func (f File) Commit(c *Call) (Verifier, Attr, error) {
	err := cmp.Or(f.mustBe(Regular), f.mayChange(c))
	if err == nil {
		err = f.flush(c, f.inode.flusher.mark())
		f.flushDeferred()
	}
	var attr Attr
	if err == nil && f.vol.posixRights { // elsewhere a flush may change the attributes
		attr, err = f.firstStat(c)
	} else {
		attr, err = f.failed(err)
	}
	// It is read after the flush, so that it tells of any failure up to then.
	return f.currentVerifier(), attr, err
}
