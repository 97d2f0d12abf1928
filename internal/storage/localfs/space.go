package localfs

import (
	"cmp"
	"errors"
	"math"

	"golang.org/x/sys/unix"
)

// Seek returns where the next data or the next hole begins, at off or after it. The end of
// the file counts as a hole, and eof says that this is the one that was found. As with
// lseek, the error is ENXIO if off is not before the end, or if no data follows it.
func (f File) Seek(c *Call, off uint64, hole bool) (found uint64, eof bool, err error) {
	if f.covered() && f.handle.Type() == Regular {
		return 0, false, unix.ENXIO
	}
	d, err := f.Reader(c)
	if err != nil {
		_, err = f.failed(err)
		return 0, false, err
	}
	defer d.Release()
	whence := unix.SEEK_DATA
	if hole {
		whence = unix.SEEK_HOLE
	}
	// This moves the shared descriptor's position, which nothing uses.
	at, err := unix.Seek(d.fd, int64(min(off, math.MaxInt64)), whence)
	attr, err := f.failed(err)
	if err != nil || !attr.Valid() {
		return 0, false, cmp.Or(err, error(unix.EIO))
	}
	return uint64(at), hole && uint64(at) >= attr.Size, nil
}

// Allocate reserves space for a range, stably. A file that ends before the range does grows.
func (f File) Allocate(c *Call, off, length uint64) error {
	return f.changeSpace(c, off, length, func(fd int) error { return fallocate(fd, 0, int64(off), int64(length)) })
}

// Deallocate turns a range into a hole, stably. The file keeps its size.
func (f File) Deallocate(c *Call, off, length uint64) error {
	return f.changeSpace(c, off, length, func(fd int) error { return punchHole(fd, int64(off), int64(length)) })
}

func punchHole(fd int, off, length int64) error {
	return fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, length)
}

func fallocate(fd int, mode uint32, off, length int64) error {
	for {
		if err := unix.Fallocate(fd, mode, off, length); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// changeSpace runs change on a descriptor for writing, and flushes the file.
func (n *node) changeSpace(c *Call, off, length uint64, change func(fd int) error) error {
	l, err := n.rangeWriter(c, off, length)
	if err != nil {
		return err
	}
	defer l.Release()
	since := n.inode.flusher.mark()
	if err := n.changeData(c, l, func() error { return change(l.fd) }); err != nil {
		_, err = n.failed(err)
		return err
	}
	if _, _ = n.statChanged(); n.vol.skipsSync(c) {
		return nil
	}
	return n.flushThrough(l.fd, FileSync, since)
}

// rangeWriter authorises a change to a range, and returns the descriptor for the caller to release.
func (n *node) rangeWriter(c *Call, off, length uint64) (descriptorRef, error) {
	_, err := n.failed(cmp.Or(n.mustBe(Regular), n.mayChange(c)))
	switch {
	case err != nil:
		return descriptorRef{}, err
	case length > math.MaxInt64 || off > math.MaxInt64-length:
		return descriptorRef{}, unix.EFBIG
	}
	return n.writer(c)
}

// changeData runs change, which writes through l, with the effects that a buffered
// write by c has on set-id bits, quota and the verifier. change must take no lock.
func (n *node) changeData(c *Call, l descriptorRef, change func() error) error {
	if n.vol.reserve {
		defer n.countGrowth()()
	}
	err := n.besideWrites(c, l, change)
	if err != nil && n.mayHaveLostWrites(err) {
		n.lostWrites()
	}
	return err
}

// besideWrites shares the inode's lock with the file's writes, unless it must change the descriptor or the mode.
func (n *node) besideWrites(c *Call, l descriptorRef, change func() error) error {
	fs, lock := n.vol.fs, &n.inode.change
	restores := l.setID && fs.mustRestoreSetID(&c.Cred)
	lock.RLock()
	if !restores && !l.direct {
		defer lock.RUnlock()
		return fs.as(&c.Cred, change)
	}
	lock.RUnlock()
	lock.Lock()
	defer lock.Unlock()
	if err := l.setDirect(false); err != nil {
		return err
	}
	if restores {
		return n.keepingSetID(change)
	}
	return fs.as(&c.Cred, change)
}

// countGrowth returns a function that takes the space that the file has gained meanwhile
// from the volume's headroom. Otherwise later writes could reach root's reserved blocks.
func (n *node) countGrowth() func() {
	before, _ := n.fstat()
	return func() {
		if after, _ := n.fstat(); after.Used > before.Used {
			n.vol.headroom.Add(-int64(after.Used - before.Used))
		}
	}
}

// mayHaveLostWrites reports whether err could be the kernel's only report of a failed write-back.
func (n *node) mayHaveLostWrites(err error) bool {
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.EOPNOTSUPP, unix.EXDEV, unix.EINVAL, unix.EPERM, unix.EACCES, unix.ETXTBSY:
		return false
	}
	return !lacksSpace(err) || n.vol.remote()
}

func lacksSpace(err error) bool {
	return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EFBIG)
}
