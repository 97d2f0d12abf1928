package localfs

import (
	"math"

	"golang.org/x/sys/unix"
)

// Read fills buf from offset off.
func (fs *FS) Read(c *Call, h *Handle, off uint64, buf []byte) (n int, eof bool, attr Attr, err error) {
	if h.kind() == kindCovered && h.fileType() == Regular {
		attr, err = fs.GetAttr(c, h)
		return 0, err == nil, attr, err
	}
	file, d, attr, err := fs.openForRead(c, h)
	if err != nil {
		return 0, false, attr, err
	}
	defer file.release()
	defer d.Release()
	off = min(off, math.MaxInt64)
	buf = buf[:min(uint64(len(buf)), math.MaxInt64-off)]
	for {
		got, err := file.pread(c, d.fd, buf[n:], int64(off)+int64(n))
		if err != nil {
			attr, err = file.failed(c, err)
			return 0, false, attr, err
		}
		if attr, err = file.stat(c); err != nil {
			return 0, false, attr, err
		}
		n += got
		// A client takes no bytes without eof for an error, even if the file has grown since.
		eof = off+uint64(n) >= attr.Size || got == 0 && n < len(buf)
		if eof || n == len(buf) {
			return n, eof, attr, nil
		}
	}
}

func (n *node) pread(c *Call, fd int, buf []byte, off int64) (int, error) {
	switch {
	case len(buf) == 0:
		return 0, nil
	case !c.NoWait || n.vol.memory:
		return unix.Pread(fd, buf, off)
	}
	// Linux 5.9 and 5.10 return 0 for data that is not cached.
	got, err := preadCached(fd, buf, off)
	if err != nil || got == 0 {
		return 0, ErrWouldBlock
	}
	return got, nil
}

// openForRead has attributes only if it fails.
func (fs *FS) openForRead(c *Call, h *Handle) (*node, *Descriptor, Attr, error) {
	n, err := fs.acquire(c, h)
	if err != nil {
		return nil, nil, Attr{}, err
	}
	var l loan
	if err = n.mustBe(Regular); err == nil {
		l, err = n.borrow(c, forReading, 0)
	}
	if err != nil {
		defer n.release()
		attr, err := n.failed(c, err)
		return nil, nil, attr, err
	}
	return n, l.Descriptor, Attr{}, nil
}

// Borrow authorises a read and lends the descriptor, for splice or sendfile.
func (fs *FS) Borrow(c *Call, h *Handle) (*Descriptor, Attr, error) {
	if c.NoWait {
		return nil, Attr{}, ErrWouldBlock
	}
	n, d, attr, err := fs.openForRead(c, h)
	if err != nil {
		return nil, attr, err
	}
	defer n.release()
	if attr, err = n.stat(c); err != nil {
		d.Release()
		return nil, attr, err
	}
	return d, attr, nil
}

// Readlink copies a link's target into buf, which should hold 4096 bytes.
func (fs *FS) Readlink(c *Call, h *Handle, buf []byte) (int, Attr, error) {
	n, err := fs.acquireWaiting(c, h)
	if err != nil {
		return 0, Attr{}, err
	}
	defer n.release()
	size := 0
	if err = n.mustBe(Symlink); err == nil {
		size, err = unix.Readlinkat(n.fd, "", buf)
	}
	attr, err := n.failed(c, err)
	if err == nil && size == len(buf) && attr.Size > uint64(size) {
		err = unix.ENAMETOOLONG
	}
	return max(size, 0), attr, err
}
