// Package pages maps buffers outside the Go heap, where they neither delay garbage
// collection nor stay resident once they are freed.
package pages

import (
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// hugePage is the size of a transparent huge page where base pages have 4 KiB.
	hugePage = 2 << 20
	// minHuge keeps small buffers from holding on to a huge page each.
	minHuge = 256 << 10
	// extentSize is how much address space is set aside at a time.
	extentSize = 16 * hugePage
)

// Map returns size bytes that start a page and are zero. A page is resident once it is touched.
func Map(size int) ([]byte, error) {
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	return unsafe.Slice((*byte)(start), size), nil
}

// extent is the address space that MapHuge has yet to hand out. Buffers are cut from its
// start, back to back, because rounding each up to a huge page would double the usual one.
var extent struct {
	sync.Mutex
	rest []byte
}

// MapHuge is Map for a buffer that is used whole, and lies in huge pages if the system
// grants them. Direct I/O then pins a few pages for a transfer instead of hundreds, and
// gives the disk as few segments.
func MapHuge(size int) ([]byte, error) {
	if size < minHuge || size > extentSize/2 {
		return Map(size)
	}
	extent.Lock()
	defer extent.Unlock()
	whole := size + -size&(os.Getpagesize()-1)
	if len(extent.rest) < whole {
		dropExtent()
		var err error
		if extent.rest, err = newExtent(); err != nil {
			return Map(size)
		}
	}
	buf := extent.rest[:size:size]
	extent.rest = extent.rest[whole:]
	return buf, nil
}

func newExtent() ([]byte, error) {
	space, err := Map(extentSize + hugePage)
	if err != nil {
		return nil, err
	}
	skip := -uintptr(unsafe.Pointer(&space[0])) % hugePage
	_ = unmap(space[:skip]) // at worst, untouched address space stays mapped
	space = space[skip:]
	// Small pages serve if this fails. Memory for a device is advised MADV_DONTFORK, and
	// that would split a huge page if it came for one buffer at a time.
	_ = unix.Madvise(space, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(space, unix.MADV_DONTFORK)
	return space, nil
}

func dropExtent() {
	_ = unmap(extent.rest) // as in newExtent
	extent.rest = nil
}

// Unmap frees a buffer from Map or MapHuge.
func Unmap(buf []byte) error {
	if len(buf) >= minHuge {
		// The newest buffer's last huge page reaches into the extent, and would stay resident.
		extent.Lock()
		dropExtent()
		extent.Unlock()
	}
	return unmap(buf)
}

func unmap(buf []byte) error {
	if len(buf) == 0 {
		return nil
	}
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(&buf[0]), uintptr(len(buf))))
}
