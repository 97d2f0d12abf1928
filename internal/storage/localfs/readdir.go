package localfs

import (
	"bytes"
	"encoding/binary"
	"io"
	"math"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	minListBuffer = 1 << 10
	maxListBuffer = 64 << 10
)

// A listing is a directory that is open for one reader, and so has a position of its own.
type listing struct {
	fs     *FS
	fd     int
	reader *Cred // nil for the server
}

func (fs *FS) openListing(reader *Cred, dir int) (listing, error) {
	d := listing{fs: fs, reader: reader}
	err := fs.as(reader, func() (err error) {
		d.fd, err = fs.proc.reopen(dir, unix.O_RDONLY|unix.O_DIRECTORY)
		return err
	})
	return d, err
}

func (d listing) read(buf []byte) (n int, err error) {
	err = d.fs.as(d.reader, func() (err error) {
		n, err = unix.Getdents(d.fd, buf)
		return err
	})
	return n, err
}

// A lister reads a directory.
type lister struct {
	buf   [maxListBuffer]byte
	entry Entry
}

var listers = sync.Pool{New: func() any { return new(lister) }}

// each shows visit the entries from d's position on, with their d_type, until it
// returns false. size is about how many bytes of them will be wanted.
func (l *lister) each(d listing, size int, visit func(e *Entry, dtype uint8) bool) (eof bool, err error) {
	// The layout of struct linux_dirent64.
	const offIno, offNext, offSize, offType, offName = 0, 8, 16, 18, 19
	for {
		n, err := d.read(l.buf[:min(max(size, minListBuffer), maxListBuffer)])
		if err != nil || n == 0 {
			return err == nil, err
		}
		size -= n
		for b := l.buf[:n]; len(b) > 0; b = b[binary.NativeEndian.Uint16(b[offSize:]):] {
			name := b[offName:]
			l.entry = Entry{
				Name:   name[:bytes.IndexByte(name, 0)],
				FileID: binary.NativeEndian.Uint64(b[offIno:]), Cookie: binary.NativeEndian.Uint64(b[offNext:]),
			}
			if l.entry.Kind = typeOf(uint32(b[offType]) << 12); !visit(&l.entry, b[offType]) {
				return false, nil
			}
		}
	}
}

// ReadDir passes the entries after cookie to emit, until emit returns false, which means
// that it did not take the entry. sizeHint is the reply's size. The Entry lasts only until emit returns.
// With plus, entries have their Object. A cookie that the filesystem refuses gives EINVAL.
func (f File) ReadDir(c *Call, cookie uint64, sizeHint int, plus bool, emit func(*Entry) bool) (eof bool, attr Attr, err error) {
	return f.readDir(c, cookie, sizeHint, plus, true, emit)
}

// ReadChildren is ReadDir without "." and "..". Describing the parent takes a walk up to the export's root.
func (f File) ReadChildren(c *Call, cookie uint64, sizeHint int, plus bool, emit func(*Entry) bool) (eof bool, attr Attr, err error) {
	return f.readDir(c, cookie, sizeHint, plus, false, emit)
}

func (f File) readDir(c *Call, cookie uint64, sizeHint int, plus, dots bool, emit func(*Entry) bool) (eof bool, attr Attr, err error) {
	// The attributes come first, as in Lookup.
	if attr, err = f.firstStat(c); err != nil {
		return false, attr, err
	}
	if err := f.mustBe(Directory); err != nil {
		return false, attr, err
	}
	allowed, err := f.permitted(c, &attr, false)
	switch {
	case err != nil:
		return false, attr, err
	case allowed&unix.R_OK == 0:
		return false, attr, unix.EACCES
	case cookie > math.MaxInt64:
		return false, attr, unix.EINVAL
	case f.covered():
		return !dots || listCovered(&attr, cookie, plus, emit), attr, nil
	}
	if plus {
		sizeHint /= 5 // an entry with handle and attributes is that much larger than the kernel's
	}
	eof, err = f.list(c, &attr, int64(cookie), sizeHint, plus && allowed&unix.X_OK != 0, dots, emit)
	if err != nil {
		attr, err = f.failed(err)
	}
	return eof, attr, err
}

func (n *node) list(c *Call, attr *Attr, cookie int64, size int, plus, dots bool, emit func(*Entry) bool) (eof bool, err error) {
	d, err := n.vol.fs.openListing(n.reader(c), n.fd)
	if err != nil {
		return false, err
	}
	defer unix.Close(d.fd)
	if cookie != 0 {
		if _, err := unix.Seek(d.fd, cookie, io.SeekStart); err != nil {
			return false, err
		}
	}
	l := listers.Get().(*lister)
	defer listers.Put(l)
	return l.each(d, size, func(e *Entry, _ uint8) bool {
		var o Object
		switch {
		case !dots && isDots(e.Name):
			return true
		case string(e.Name) == ".", string(e.Name) == ".." && n.isRoot():
			o = Object{n.handle, *attr}
		case string(e.Name) == "..":
			o, _ = n.parent(c, attr)
		case plus:
			o = n.listed(c, e)
		}
		if o.Attr.Valid() {
			e.FileID = o.Attr.FileID
		}
		if plus {
			e.Object = o
		}
		return emit(e)
	})
}

// listed returns the Object of an entry, or none if the client has to look it up.
func (n *node) listed(c *Call, e *Entry) Object {
	if o, ok, _ := n.plainChild(e.Name); ok && o.Attr.FileID == e.FileID {
		return o
	}
	f, err := n.openChild(c, e.Name, false)
	if err != nil {
		return Object{}
	}
	defer f.close()
	if f.mount != n.vol.top.mount || f.FileID != e.FileID && !n.vol.looseEntries {
		return Object{}
	}
	if c.CrossMounts && n.mayAutomount(&f) {
		return Object{} // a listing mounts nothing, and the client would keep the handle of the empty directory
	}
	o, _ := n.describeChild(e.Name, &f)
	return o
}
