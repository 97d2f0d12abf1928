package localfs

import "golang.org/x/sys/unix"

// A File is an open file, directory or other object. It lasts until Close, however
// long its user takes: one call, or an open of a client's. Each method takes the call
// that it acts for, and checks that caller's rights. It is safe for concurrent use.
type File struct {
	*node
	retained bool
}

// Open returns the file of a handle.
func (fs *FS) Open(c *Call, h *Handle) (File, error) {
	return fs.open(c, h, new(Attr))
}

// OpenOnce is Open for a single operation, which follows at once and takes c. If the file
// was not open yet, that operation can use the attributes that opening it has read.
func (fs *FS) OpenOnce(c *Call, h *Handle) (File, error) {
	c.opened, c.openedAttr = nil, Attr{}
	f, err := fs.open(c, h, &c.openedAttr)
	if c.openedAttr.Valid() {
		c.opened = f.node
	}
	return f, err
}

// open fills in attr if it has read the attributes.
func (fs *FS) open(c *Call, h *Handle, attr *Attr) (File, error) {
	if err := c.check(h); err != nil {
		return File{}, err
	}
	at := now()
	if n := fs.nodes.get(h, at); n != nil {
		if n.vol.current(at) || n.stillInPlace() {
			return File{node: n}, nil
		}
		n.evict()
		n.drop()
	}
	n, err := fs.resolve(c, h, attr)
	return File{node: n}, err
}

func (c *Call) check(h *Handle) error {
	switch {
	case c.UID == noID || c.GID == noID:
		return unix.EACCES
	case h.child() != 0 && !c.CrossMounts:
		return unix.ESTALE
	}
	return nil
}

// Retain returns the same file, to be closed by itself. Until then the file and its
// handle stay usable after its last name is removed, as a program's open file does.
func (f File) Retain() File {
	f.refs.Add(1)
	f.retains.Add(1)
	return File{f.node, true}
}

// Close never waits. What the file has opened stays cached for a moment.
func (f File) Close() {
	if f.retained {
		f.retains.Add(-1)
	}
	f.release()
}
