package localfs

import "golang.org/x/sys/unix"

// A File is an open file, directory or other object. It lasts until Close. Each method takes the call
// that it acts for, and checks that caller's rights. It is safe for concurrent use.
type File struct{ *node }

// Open returns the file of a handle.
func (fs *FS) Open(c *Call, h *Handle) (File, error) {
	return fs.open(c, h, new(Attr))
}

// OpenOnce is Open for an operation that follows at once and takes c. If the file
// was not open yet, that one operation can use the attributes that opening it has read.
func (fs *FS) OpenOnce(c *Call, h *Handle) (File, error) {
	c.opened, c.openedAttr = nil, Attr{}
	f, err := fs.open(c, h, &c.openedAttr)
	if c.openedAttr.Valid() {
		c.opened = f.node
	}
	return f, err
}

// NextOperation comes before each further operation on a file from [FS.OpenOnce].
func (c *Call) NextOperation() { c.opened = nil }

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

// Close never waits. What the file has opened stays cached for a moment.
func (f File) Close() { f.release() }

// Handle returns the file's handle, which must not be changed.
func (f File) Handle() *Handle { return &f.handle }

// An Identity is equal for the handles of one file in all exports. Once the file is
// deleted and closed, it can pass to another.
type Identity struct{ key inodeKey }

// Number returns the inode number.
func (id Identity) Number() uint64 { return id.key.ino }

// Identity returns the file's identity.
func (f File) Identity() Identity { return Identity{f.inode.key} }

// Path returns the absolute path of a directory.
func (f File) Path() (string, error) { return pathOf(f.fd) }

// IsRoot reports whether a handle that has just been used names the root of its export. It never waits.
func (fs *FS) IsRoot(h *Handle) bool {
	n := fs.nodes.get(h, now())
	if n == nil {
		return false
	}
	defer n.release()
	return n.isRoot()
}
