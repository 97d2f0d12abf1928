package localfs

import (
	"errors"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// On an export with Direct, large transfers of whole pages use O_DIRECT. The kernel keeps
// them coherent with the page cache: it writes a range's dirty pages back first, and drops
// its pages around a write. Whole pages leave none to be shared with a neighbouring
// buffered write, which could put stale bytes back.
//
// Reads have a descriptor of their own, so that small ones need not wait for the disk.
// Writes switch the mode of the only one, since watchers would see a second one close. That
// also keeps the file's direct and buffered writes apart, and their errors in one place.
//
// btrfs takes a checksum of the caller's memory, so that must not change during a call.

const (
	// minDirect is the size below which a trip to the disk costs more than a copy.
	minDirect = 64 << 10
	// noDirect is the alignment of a file that takes no direct I/O.
	noDirect = math.MaxUint32
)

var pageSize = uint32(os.Getpagesize())

func isLarge(off uint64, size int, alignment uint32) bool {
	return size >= minDirect && off <= math.MaxInt64-uint64(size) && (off|uint64(size))%uint64(alignment) == 0
}

func startsPage(b []byte) bool {
	return uintptr(unsafe.Pointer(unsafe.SliceData(b)))%uintptr(pageSize) == 0
}

// UnstableWrite returns the use of an unstable write of size bytes at off.
func UnstableWrite(off uint64, size int) Use {
	if isLarge(off, size, pageSize) {
		return writingPages
	}
	return WritingUnstable
}

// mayGoDirect never waits, so it may not know yet that the file refuses.
func (n *node) mayGoDirect() bool {
	return n.vol.export.Direct && !n.vol.memory && n.alignment.Load() != noDirect
}

// goesDirect reports whether a range of a regular file bypasses the page cache, given memory that starts a page.
func (n *node) goesDirect(off uint64, size int) bool {
	if !n.mayGoDirect() || !isLarge(off, size, pageSize) || n.covered() {
		return false
	}
	if n.alignment.Load() == 0 {
		n.alignment.CompareAndSwap(0, directAlignment(n.fd))
	}
	alignment := n.alignment.Load()
	return alignment != noDirect && isLarge(off, size, alignment)
}

// directAlignment returns what offsets and lengths must be multiples of. Where the kernel does not say, pages are tried.
func directAlignment(fd int) uint32 {
	var x unix.Statx_t
	switch err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_DIOALIGN, &x); {
	case err != nil || x.Mask&unix.STATX_DIOALIGN == 0:
		return pageSize
	case x.Dio_offset_align == 0 || x.Dio_mem_align > pageSize:
		return noDirect
	}
	return max(x.Dio_offset_align, pageSize)
}

// refusesDirect reports whether err is the kernel's no to direct I/O, and remembers that while n is open.
func (n *node) refusesDirect(err error) bool {
	if !errors.Is(err, unix.EINVAL) {
		return false
	}
	n.alignment.Store(noDirect)
	return true
}

// DirectReader is [File.Reader] for a range that bypasses the page cache, if it is
// spliced or read to the start of a page. It returns nil for any other, and for every failure.
func (f File) DirectReader(c *Call, off uint64, size int) *Descriptor {
	if f.mustBe(Regular) != nil || !f.goesDirect(off, size) {
		return nil
	}
	l, err := f.acquire(c, forDirectReading)
	f.refusesDirect(err)
	return l.Descriptor
}

// readDirect returns how much of buf it has filled. It leaves every failure to the plain way.
func (f File) readDirect(c *Call, off uint64, buf []byte) (n int, ok bool) {
	if !startsPage(buf) {
		return 0, false
	}
	d := f.DirectReader(c, off, len(buf))
	if d == nil {
		return 0, false
	}
	defer d.Release()
	n, err := unix.Pread(d.fd, buf, int64(off))
	f.refusesDirect(err)
	return max(n, 0), err == nil
}

// setDirect switches a descriptor for writing. The caller holds the inode's lock.
func (d *Descriptor) setDirect(direct bool) error {
	if d.direct == direct {
		return nil
	}
	flags := unix.O_NONBLOCK // as it was opened
	if direct {
		flags |= unix.O_DIRECT
	}
	_, err := unix.FcntlInt(uintptr(d.fd), unix.F_SETFL, flags)
	if err == nil {
		d.direct = direct
	}
	return err
}
