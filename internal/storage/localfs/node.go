package localfs

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A node is a handle that was authenticated and opened.
type node struct {
	handle   Handle
	vol      *volume
	inode    *inode
	fd       int  // -1 for a covered mount point
	readable bool // fd is open for reading, and not O_PATH
	fsid     uint64

	alignment atomic.Uint32 // of direct I/O; 0 until that is asked for

	// The table has one reference, and each running call has one. New ones are
	// taken under the shard's lock, and whoever drops the last closes the node.
	refs    atomic.Int32
	retains atomic.Int32  // those of them that keep it usable without a name
	used    atomic.Int64  // an instant
	left    chan struct{} // guarded by the inode's shard

	mu      sync.RWMutex // never held during a system call
	shared  callerState
	callers map[string]*callerState // by their ids, unless the volume shares descriptors
}

// stillInPlace reports whether the export still leads to n's volume. An open
// file goes on working after its filesystem was detached, or another mounted over it.
func (n *node) stillInPlace() bool {
	if n.vol.outdated() {
		return false
	}
	v, err := n.vol.export.volumeOf(&n.handle)
	if err != nil {
		return false
	}
	defer v.release()
	return v == n.vol
}

func (fs *FS) resolve(c *Call, h *Handle, attr *Attr) (*node, error) {
	if !fs.signer.authentic(h) {
		return nil, unix.ESTALE
	}
	e, err := fs.export(h.Export())
	if err != nil {
		return nil, err
	}
	e.health.beginResolving()
	defer e.health.endResolving()
	v, err := e.volumeOf(h)
	if err != nil {
		return nil, err
	}
	defer v.release()
	if h.Covered() {
		return v.adopt(h, &file{fd: -1, status: status{key: inodeKey{ino: uint64(h.number())}}}, v.coveredAttr(h).FSID), nil
	}
	f, err := v.open(c, h)
	if err != nil {
		return nil, err
	}
	s, err := v.subvolumeOf(&f)
	if err == nil && fs.secrets.has(f.key) {
		err = unix.EACCES
	}
	if err != nil {
		f.close()
		return nil, err
	}
	fsid := v.fsid ^ uint64(s)
	if !v.needsHint(h) { // otherwise the file may have been found by a search that began before the call
		*attr = f.Attr
		attr.FSID, attr.FileID = fsid, h.fileID(fsid, f.FileID)
	}
	return v.adopt(h, &f, fsid), nil
}

// adopt takes over f, and returns h's node for the caller to release.
func (v *volume) adopt(h *Handle, f *file, fsid uint64) *node {
	fs := v.fs
	n := &node{handle: *h, vol: v.hold(), fd: f.fd, readable: f.readable, fsid: fsid}
	n.refs.Store(1)
	fs.inodes.join(f.key, n)
	n.inode.see(f.Ctime)
	fs.nodes.opened()
	n, spare := fs.nodes.put(n)
	if spare != nil {
		spare.drop()
	}
	return n
}

// release never waits. A call has the last reference only if the node was evicted
// meanwhile, and closing may flush the file or free its blocks.
func (n *node) release() {
	if n.refs.Add(-1) == 0 {
		n.vol.fs.background.Go(n.close)
	}
}

// drop is release for those who may wait, and want the file closed when they go on.
func (n *node) drop() {
	if n.refs.Add(-1) == 0 {
		n.close()
	}
}

func (n *node) close() {
	c := closer{table: &n.vol.fs.nodes}
	n.closeWith(&c)
	c.close()
	n.vol.release()
}

// closeWith leaves it to the caller to close c, and then to release the volume.
func (n *node) closeWith(c *closer) {
	n.closeDescriptors(c, n.takeDescriptors(forever))
	if !n.vol.local {
		c.close() // a removal may be waiting for that; see letGo
	}
	n.vol.fs.inodes.leave(n)
	if n.covered() {
		c.table.open.Add(-1)
	} else {
		c.add(n.fd)
	}
}

// evict makes the next call resolve the handle anew.
func (n *node) evict() {
	if n.vol.fs.nodes.remove(n) {
		n.drop()
	}
}

func (n *node) covered() bool { return n.fd < 0 }

// reopenFor opens the file as the server or, where the filesystem squashes root, as c.
func (n *node) reopenFor(c *Cred, flags int) (int, error) {
	fs := n.vol.fs
	fd, err := fs.proc.reopen(n.fd, flags)
	if errors.Is(err, unix.EACCES) && !fs.self.is(c) {
		err = fs.as(c, func() (err error) {
			fd, err = fs.proc.reopen(n.fd, flags)
			return err
		})
	}
	return fd, err
}

// fstat returns the file's attributes, or ESTALE if it was deleted.
func (n *node) fstat() (Attr, error) {
	attr, err := attrOf(n.fd, n.fsid)
	switch {
	case err != nil:
		return Attr{}, err
	case attr.Nlink == 0 && n.retains.Load() == 0:
		return Attr{}, unix.ESTALE
	}
	n.inode.see(attr.Ctime)
	attr.FileID = n.handle.fileID(n.fsid, attr.FileID)
	return attr, nil
}

// stat is fstat for a call that may wait. It closes a file that is gone.
func (n *node) stat() (Attr, error) {
	if n.covered() {
		return n.vol.coveredAttr(&n.handle), nil
	}
	attr, err := n.fstat()
	if errors.Is(err, unix.ESTALE) || errors.Is(err, unix.ENOENT) {
		n.inode.dirty.Store(false)
		n.vol.noteGone(&n.handle, forever)
		n.evict()
		err = unix.ESTALE
	}
	return attr, err
}

// firstStat is stat for an operation that has changed nothing yet, and needs no lock for it.
func (n *node) firstStat(c *Call) (Attr, error) {
	if c.opened != n {
		return n.stat()
	}
	// Rights that follow from the attributes are kept, so those must not be from before a change.
	if c.opened = nil; n.inode.epoch.Load() != 0 {
		return n.stat()
	}
	return c.openedAttr, nil
}

// failed returns the attributes that go with err. If the file is gone, that is the error.
func (n *node) failed(err error) (Attr, error) {
	attr, statErr := n.stat()
	if errors.Is(statErr, unix.ESTALE) {
		err = statErr
	}
	return attr, err
}

// mustBe returns the error for an operation that needs a file of type t.
func (n *node) mustBe(t Type) error {
	switch is := n.handle.Type(); {
	case is == t:
		return nil
	case t == Directory:
		return unix.ENOTDIR
	case t == Regular && is == Directory:
		return unix.EISDIR
	}
	return unix.EINVAL
}

// mayChange returns the error for a change that is refused whoever asks.
func (n *node) mayChange(c *Call) error {
	switch {
	case c.ReadOnly:
		return unix.EROFS
	case n.covered():
		return unix.EACCES
	}
	return nil
}
