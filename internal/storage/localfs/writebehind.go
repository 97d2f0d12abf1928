package localfs

import "golang.org/x/sys/unix"

// The kernel leaves a growing file's data in the cache until the COMMIT, so the disk would
// idle while the data arrives, and the network while it is flushed. Starting the write-back
// early lets them work together. That makes nothing stable, and takes no error away from the
// flush. Overwrites are left alone, since the same pages may soon be written again.

// behindWindow is how much a file grows before its write-back starts.
const behindWindow = 8 << 20

// writeBehind follows an unstable write that ended at the end of the file, and never waits.
// A volume runs one at a time: several streams already overlap with each other's flushes.
func (n *node) writeBehind(size int64) {
	from := n.inode.writtenBehind.Load()
	if size < from {
		n.inode.writtenBehind.Store(0) // the file was cut short
	}
	if size-from < behindWindow || !n.vol.local || !n.vol.writingBehind.CompareAndSwap(false, true) {
		return
	}
	n.inode.writtenBehind.Store(size)
	n.refs.Add(1)
	n.vol.fs.background.Go(func() {
		defer n.drop()
		defer n.vol.writingBehind.Store(false)
		if d := n.anyDescriptor(); d != nil {
			defer d.Release()
			// The call waits while the disk's queue is full, and a shutdown waits for the call.
			start := max(from, size-4*behindWindow)
			_ = unix.SyncFileRange(d.fd, start, size-start, unix.SYNC_FILE_RANGE_WRITE)
		}
	})
}
