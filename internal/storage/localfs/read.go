package localfs

import (
	"cmp"
	"math"

	"golang.org/x/sys/unix"
)

// Read fills buf from offset off.
func (f File) Read(c *Call, off uint64, buf []byte) (n int, eof bool, attr Attr, err error) {
	if f.covered() && f.handle.Type() == Regular {
		attr, err = f.stat()
		return 0, err == nil, attr, err
	}
	n, direct := f.readDirect(c, off, buf)
	if direct {
		// A short read ends the file, unless that has grown since. Then the rest is not aligned.
		attr, err = f.stat()
		if eof = off+uint64(n) >= attr.Size; err == nil && (eof || n == len(buf)) {
			return n, eof, attr, nil
		}
	}
	d, err := f.Reader(c)
	if err != nil {
		attr, err = f.failed(err)
		return 0, false, attr, err
	}
	defer d.Release()
	off = min(off, math.MaxInt64)
	buf = buf[:min(uint64(len(buf)), math.MaxInt64-off)]
	for {
		got, err := unix.Pread(d.fd, buf[n:], int64(off)+int64(n))
		if attr, err = f.failed(err); err != nil || !attr.Valid() {
			return 0, false, attr, cmp.Or(err, error(unix.EIO))
		}
		n += got
		// A client takes no bytes without eof for an error, even if the file has grown since.
		eof = off+uint64(n) >= attr.Size || got == 0 && n < len(buf)
		if eof || n == len(buf) {
			return n, eof, attr, nil
		}
	}
}

// Reader authorises a read, and returns the descriptor for the caller to release.
func (f File) Reader(c *Call) (*Descriptor, error) {
	if err := f.mustBe(Regular); err != nil {
		return nil, err
	}
	l, err := f.acquire(c, forReading)
	return l.Descriptor, err
}

// Readlink copies a link's target into buf, which should hold 4096 bytes.
func (f File) Readlink(buf []byte) (int, Attr, error) {
	size, err := 0, f.mustBe(Symlink)
	if err == nil {
		size, err = unix.Readlinkat(f.fd, "", buf)
	}
	attr, err := f.failed(err)
	if err == nil && size == len(buf) && attr.Size > uint64(size) {
		err = unix.ENAMETOOLONG
	}
	return max(size, 0), attr, err
}
