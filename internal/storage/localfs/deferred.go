package localfs

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A file with uncommitted writes stays open, because the kernel may forget a failed
// write-back once it is closed. With more such files than descriptors, a flush before
// each close would slow their writers down to the disk's rate of small writes. So the
// volume takes over: it has been open since before the writes, and its syncfs reports
// every failure on the filesystem since then. That runs when one of the files is committed.

// deferredFlushes lists the files that were closed with uncommitted writes.
type deferredFlushes struct {
	mu    sync.Mutex
	files map[inodeKey]deferredFlush
}

type deferredFlush struct {
	vol   *volume
	round uint64 // how many of the volume's flushes had begun, which do not cover it
}

// volumeFlushes is a volume's part in that. deferredFlushes.mu guards round and due.
type volumeFlushes struct {
	flusher flusher
	syncing sync.Mutex // held from a syncfs until its failure has changed the verifiers
	round   uint64
	due     bool // a goroutine holds the volume, and will flush it
}

// defersFlushes reports whether syncfs tells of failures. It has since Linux 5.8, which also brought that flag.
func (v *volume) defersFlushes() bool {
	return v.local && v.top.readable && v.top.knownFlags&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// deferFlush lets n's descriptors close without a flush, if the volume can take over.
func (n *node) deferFlush() {
	v, key, d := n.vol, n.inode.key, &n.vol.fs.deferred
	d.mu.Lock()
	defer d.mu.Unlock()
	if other := d.files[key].vol; !v.defersFlushes() || other != nil && other != v || !n.inode.dirty.Swap(false) {
		return
	}
	if d.files == nil {
		d.files = make(map[inodeKey]deferredFlush)
	}
	if d.files[key] = (deferredFlush{v, v.deferred.round}); !v.deferred.due {
		v.deferred.due = true
		v.fs.background.Go(v.hold().flushWhenDue)
	}
}

// flushWhenDue ends the watch over files that nobody commits, and releases v.
func (v *volume) flushWhenDue() {
	defer v.release()
	for due := now() + commitTime; now() < due && !v.outdated(); {
		select {
		case <-time.After(sweepEvery):
		case <-v.fs.ctx.Done():
			return
		}
	}
	v.fs.deferred.mu.Lock()
	v.deferred.due = false
	v.fs.deferred.mu.Unlock()
	v.flushDeferred()
}

// flushDeferred changes the verifier if writes to n were lost while it was closed.
func (n *node) flushDeferred() {
	d := &n.vol.fs.deferred
	d.mu.Lock()
	v := d.files[n.inode.key].vol
	if v != nil {
		defer v.hold().release()
	}
	d.mu.Unlock()
	if v != nil {
		v.flushDeferred()
	}
}

// flushDeferred cannot tell which file a failure is about. So it fails no call, and has
// the clients of all of them send their writes again.
func (v *volume) flushDeferred() {
	fs, d := v.fs, &v.fs.deferred
	_ = v.deferred.flusher.flush(FileSync, 0, func(Stability) error {
		d.mu.Lock()
		v.deferred.round++
		d.mu.Unlock()
		fs.counts.syncs.Add(1)
		_ = v.syncEverything()
		d.mu.Lock()
		defer d.mu.Unlock()
		for key, f := range d.files {
			if f.vol == v && f.round < v.deferred.round {
				delete(d.files, key)
			}
		}
		return nil
	})
}

// loseDeferred changes the verifiers of v's closed files. Any failed syncfs of v calls
// it, since the kernel reports a failure only once.
func (v *volume) loseDeferred() {
	d := &v.fs.deferred
	d.mu.Lock()
	defer d.mu.Unlock()
	lost := false
	for key, f := range d.files {
		if f.vol == v {
			v.fs.verifierOf(key.dev).Add(1)
			lost = true
		}
	}
	if lost {
		v.fs.counts.failures.Add(1)
	}
}
