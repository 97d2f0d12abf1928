package localfs

import (
	"cmp"
	"errors"
	"io"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// One call copies a bounded part of a range, so that a slow disk is not taken for a hung one.
const (
	// MaxCopy is the most data, where holes do not count.
	MaxCopy     = 16 << 20
	maxCopyTime = time.Second // after which no further step begins
	copyStep    = 1 << 20
	punchStep   = 64 << 20
)

// CopyFrom copies count bytes of src to offset off, or with a count of 0 all up to the end
// of src. Holes stay holes. The result is that of an unstable Write, and may be short.
//
// The range is cut at the end of src, where RFC 7862, 15.2.3 has an error. The kernel's server
// does the same, and a client that has a stale size relies on it. A count of 0 in the
// result means that srcOff is not before the end. Ranges that overlap in one file give EINVAL.
func (f File) CopyFrom(c *Call, off uint64, src File, srcCall *Call, srcOff, count uint64) (Written, error) {
	// The verifier is read before the copy, so that any later failure tells against it.
	w := Written{Committed: Unstable, Verifier: f.currentVerifier()}
	if c.Async {
		w.Committed = FileSync
	}
	var err error
	if w.Count, err = f.copyFrom(c, off, src, srcCall, srcOff, count); err == nil {
		w.After, err = f.statChanged()
	} else {
		w.After, err = f.failed(err)
	}
	return w, err
}

func (n *node) copyFrom(c *Call, off uint64, src File, srcCall *Call, srcOff, count uint64) (int, error) {
	source, err := src.stat()
	if err = cmp.Or(err, src.mustBe(Regular)); err != nil {
		return 0, err
	}
	if left := source.Size - min(srcOff, source.Size); count == 0 || count > left {
		count = left
	}
	if n.inode == src.inode && max(off, srcOff)-min(off, srcOff) < count {
		return 0, unix.EINVAL
	}
	k := copying{from: int64(srcOff), to: int64(off), count: int64(min(count, math.MaxInt))}
	if !src.covered() { // which reads as empty
		d, err := src.Reader(srcCall)
		if err != nil {
			return 0, err
		}
		defer d.Release()
		k.src = d.fd
	}
	l, err := n.rangeWriter(c, off, count)
	if err != nil {
		return 0, err
	}
	defer l.Release()
	if count == 0 {
		return 0, nil
	}
	k.dst = l.fd
	// Where space ran out after some progress, the client asks for the rest and gets the error then.
	if err := n.changeData(c, l, k.run); err != nil && (k.done == 0 || !lacksSpace(err)) {
		return 0, err
	}
	if !n.vol.skipsSync(c) {
		n.leaveUnstable(l.Descriptor)
	}
	return int(k.done), nil
}

// A copying is one call's part of a copy, which any thread can run.
type copying struct {
	src, dst int
	from, to int64 // where the range begins in each
	count    int64

	done    int64  // of count
	written int64  // the part of done that was not a hole
	size    int64  // of dst
	dataEnd int64  // where in src the data ends that is being copied
	buf     []byte // set once the kernel has declined to copy
}

func (k *copying) run() error {
	attr, err := attrOf(k.dst, 0)
	if err != nil {
		return err
	}
	k.size = int64(attr.Size)
	for deadline := now() + maxCopyTime; err == nil && k.done < k.count && k.written < MaxCopy; {
		if err = k.step(); k.done > 0 && now() > deadline {
			break
		}
	}
	if errors.Is(err, io.EOF) { // the source has shrunk
		err = nil
	}
	return cmp.Or(err, k.extend())
}

// step copies a piece of data or of a hole, or finds out which comes next.
func (k *copying) step() error {
	at, left := k.from+k.done, k.count-k.done
	if at < k.dataEnd {
		return k.copyData(min(k.dataEnd-at, left, copyStep))
	}
	data, err := unix.Seek(k.src, at, unix.SEEK_DATA)
	switch {
	case errors.Is(err, unix.ENXIO):
		return k.copyHole(left)
	case err == nil && data > at:
		return k.copyHole(min(data-at, left))
	case err == nil:
		k.dataEnd, err = unix.Seek(k.src, at, unix.SEEK_HOLE)
	}
	if err != nil || k.dataEnd <= at {
		k.dataEnd = math.MaxInt64 // reading is right even where seeking fails
	}
	return nil
}

func (k *copying) copyData(length int64) error {
	if k.buf == nil {
		from, to := k.from+k.done, k.to+k.done
		n, err := unix.CopyFileRange(k.src, &from, k.dst, &to, int(length), 0)
		switch errno, _ := errors.AsType[unix.Errno](err); {
		case n > 0:
			k.wrote(n)
			return nil
		case errno == unix.EINTR:
			return nil
		case err != nil && errno != unix.EXDEV && errno != unix.EOPNOTSUPP && errno != unix.ENOSYS && errno != unix.EINVAL:
			return err
		}
		k.buf = make([]byte, min(k.count, copyStep))
	}
	n, err := unix.Pread(k.src, k.buf[:length], k.from+k.done)
	switch {
	case n > 0:
		return k.write(k.buf[:n])
	case errors.Is(err, unix.EINTR):
		return nil
	}
	return cmp.Or(err, io.EOF)
}

// copyHole clears what the destination has in the place of a hole, and skips what lies beyond its end.
func (k *copying) copyHole(length int64) error {
	if at := k.to + k.done; at < k.size {
		length = min(length, punchStep)
		err := punchHole(k.dst, at, length)
		if errors.Is(err, unix.EOPNOTSUPP) {
			return k.write(make([]byte, min(length, k.size-at, copyStep)))
		} else if err != nil {
			return err
		}
	}
	k.done += length
	return nil
}

func (k *copying) write(data []byte) error {
	w := writing{fd: k.dst, data: data, off: k.to + k.done}
	err := w.run()
	if w.count > 0 {
		k.wrote(w.count)
	}
	return err
}

func (k *copying) wrote(n int) {
	k.done += int64(n)
	k.written += int64(n)
	k.size = max(k.size, k.to+k.done)
}

// extend makes the destination cover a hole that was skipped last. It writes the hole's
// last byte, because ftruncate would cut off what another program has just written further on.
func (k *copying) extend() error {
	end := k.to + k.done
	if k.done == 0 || end <= k.size {
		return nil
	}
	start := max(k.size, k.to)
	w := writing{fd: k.dst, data: []byte{0}, off: end - 1}
	if err := w.run(); err != nil {
		k.done = start - k.to
		return err
	}
	// This frees that byte's block, if the hole covers all of it.
	if err := punchHole(k.dst, start, end-start); !errors.Is(err, unix.EOPNOTSUPP) {
		return err
	}
	return nil
}

// CloneFrom makes count bytes at offset off share the blocks of src, stably. A count of 0
// means all up to the end of src. The errors are those of FICLONERANGE: EOPNOTSUPP, EXDEV, and
// EINVAL for ranges that are not aligned, overlap, or pass the end of src.
func (f File) CloneFrom(c *Call, off uint64, src File, srcCall *Call, srcOff, count uint64) error {
	d, err := src.Reader(srcCall)
	if err == nil {
		defer d.Release()
	}
	if _, err = src.failed(err); err != nil {
		return err
	}
	if count > math.MaxInt64 || srcOff > math.MaxInt64-count {
		return unix.EINVAL
	}
	since := src.inode.flusher.mark()
	err = f.changeSpace(c, off, count, func(fd int) error {
		err := unix.IoctlFileCloneRange(fd, &unix.FileCloneRange{Src_fd: int64(d.fd), Src_offset: srcOff, Src_length: count, Dest_offset: off})
		if errors.Is(err, unix.ENOTTY) {
			return unix.EOPNOTSUPP
		}
		return err
	})
	if err != nil || f.inode == src.inode {
		return err
	}
	// The source has changed too: it records that its blocks are shared.
	return src.flush(c, since)
}
