package localfs

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// mayAlterEntry refuses what no caller may do to name in n. dots is the error for "." and "..".
func (n *node) mayAlterEntry(c *Call, name []byte, dots error) error {
	if !isDots(name) {
		dots = nil
	}
	return cmp.Or(n.mustBe(Directory), n.mayChange(c), checkName(name), dots)
}

// alterEntry runs change, which concerns name, under the directory's lock.
func (n *node) alterEntry(c *Call, name []byte, dots error, change func() error) (WCC, error) {
	return n.alter(c, func(*Attr) error {
		if err := n.mayAlterEntry(c, name, dots); err != nil {
			return err
		}
		return change()
	})
}

// An entry is a name that is about to be removed, replaced or moved. Holding it
// open also keeps the freeing of its blocks out of the directory's lock.
type entry struct {
	dir *node // nil if the name does not exist
	file
	handle Handle // only where it is found by name
	held   *node  // if set, the descriptor is that node's, and the entry has a reference to it
	plain  bool   // nothing holds it open, so its inode number may pass to a new file at once
}

// smallEntry is the most storage that a file may give back under its directory's lock.
const smallEntry = 64 << 10

// plainEntry examines name without opening it. It reports false if the server has anything
// to remember of the file, or if that is neither small nor open already.
func (n *node) plainEntry(name []byte) (entry, bool) {
	v := n.vol
	if !v.posixRights || !v.byHandle || v.best != kindKernel {
		return entry{}, false
	}
	var path [maxName + 1]byte
	copy(path[:maxName], name)
	s, filled, err := statx(n.fd, &path[0])
	if errors.Is(err, unix.ENOENT) {
		return entry{}, true
	}
	if err != nil || filled&neededFields != neededFields || v.fs.secrets.needs(s.key) {
		return entry{}, false
	}
	nodes := v.fs.inodes.nodesOf(s.key)
	if nodes == nil {
		return entry{dir: n, file: file{fd: -1, status: s}, plain: true}, s.Used <= smallEntry
	}
	held := v.fs.nodes.hold(nodes[0])
	if held == nil {
		return entry{}, false
	}
	return entry{dir: n, file: file{fd: held.fd, status: s}, held: held}, true
}

// openEntry returns once no lease is in the way of a change to the name.
func (n *node) openEntry(c *Call, name []byte) (entry, error) {
	e, err := n.findEntry(c, name)
	if err == nil {
		err = n.vol.fs.leases.makeWay(e.key, &e.Attr)
	}
	return e, err
}

func (n *node) findEntry(c *Call, name []byte) (entry, error) {
	if e, ok := n.plainEntry(name); ok {
		return e, nil
	}
	f, err := n.openChild(c, name, false)
	if transient(err) {
		return entry{}, err
	} else if err != nil {
		return entry{}, nil // the change itself says what is wrong
	}
	v, e := n.vol, entry{dir: n, file: f}
	if v.fs.secrets.needs(f.key) {
		f.close()
		return entry{}, unix.EACCES
	}
	if (!v.byHandle || v.best != kindKernel) && f.mount == v.top.mount {
		if o, _ := v.describe(n.handle.scope(), &f); v.needsHint(&o.Handle) {
			e.handle = o.Handle
		}
	}
	return e, nil
}

func (e *entry) close() {
	if e.held != nil {
		e.held.drop()
	} else if e.dir != nil && e.fd >= 0 {
		e.file.close()
	}
	e.fd, e.held = -1, nil
}

// letGo closes the server's descriptors of a file that is about to lose this name. NFS
// and FUSE would keep an open file under a hidden name, and its directory could not be
// removed. Calls that still use the file get a moment to end. They may be waiting for
// the directory's lock, which the caller holds.
func (e *entry) letGo() {
	const patience = time.Second
	if e.dir == nil || !e.dir.vol.remote() || e.Type == Directory {
		return
	}
	e.close()
	inodes := &e.dir.vol.fs.inodes
	timeout := time.After(patience)
	for _, n := range inodes.nodesOf(e.key) {
		if n.retains.Load() > 0 {
			continue
		}
		n.evict()
		select {
		case <-inodes.left(n):
		case <-timeout:
			timeout = time.After(0)
		}
	}
}

// unlinked drops what is cached of a file that has lost this name.
func (e *entry) unlinked() {
	if e.dir == nil || e.plain {
		return
	}
	v := e.dir.vol
	if !e.handle.Valid() && v.fs.inodes.nodesOf(e.key) == nil {
		return
	}
	attr, err := Attr{}, error(unix.EBADF)
	if e.fd >= 0 {
		attr, err = attrOf(e.fd, 0)
	}
	// Overlayfs does not count down the links of a file in a lower layer, and a remote
	// filesystem cannot be asked any more. Its count may have been out of date.
	gone := err == nil && attr.Nlink == 0 || !v.local && (e.Nlink == 1 || e.Type == Directory)
	if gone && e.handle.Valid() {
		until := forever
		if v.remote() {
			until = now() + missTime
		}
		v.noteGone(&e.handle, until)
	}
	for _, n := range v.fs.inodes.nodesOf(e.key) {
		if n.inode.epoch.Add(1); n.retains.Load() > 0 {
			continue
		}
		if gone && (err == nil || !v.remote()) {
			n.inode.dirty.Store(false)
		}
		if gone || err != nil {
			n.evict()
		}
	}
}

// Remove unlinks anything but a directory.
func (f File) Remove(c *Call, name []byte) (WCC, error) { return f.unlink(c, name, 0) }

// Rmdir removes an empty directory.
func (f File) Rmdir(c *Call, name []byte) (WCC, error) { return f.unlink(c, name, unix.AT_REMOVEDIR) }

func (f File) unlink(c *Call, name []byte, flags int) (WCC, error) {
	dir := f.node
	since := dir.inode.flusher.mark()
	var victim entry
	defer victim.close()
	wcc, err := dir.alterEntry(c, name, unix.EACCES, func() (err error) {
		if victim, err = dir.openEntry(c, name); err != nil {
			return err
		}
		victim.letGo()
		_, err = dir.vol.changeEntry(&c.Cred, &entryChange{op: opUnlinkat, dir: dir.fd, name: name, flags: flags})
		return err
	})
	if err != nil {
		return wcc, busyAsAccess(err)
	}
	victim.unlinked()
	return wcc, dir.flush(c, since)
}

// busyAsAccess gives the refusal to touch a mount point a status that NFS has.
func busyAsAccess(err error) error {
	if errors.Is(err, unix.EBUSY) {
		return unix.EACCES
	}
	return err
}

// errSameFile keeps a rename between two names of one file, which does nothing, from counting as a change.
var errSameFile = errors.New("both names are of one file")

// Rename moves a name of f to a directory of the same export.
func (f File) Rename(c *Call, fromName []byte, toDir File, toName []byte) (from, to WCC, err error) {
	src, dst := f.node, toDir.node
	if src.vol.export != dst.vol.export {
		return from, to, unix.EXDEV
	}
	srcSince, dstSince := src.inode.flusher.mark(), dst.inode.flusher.mark()
	var moved, replaced entry
	defer moved.close()
	defer replaced.close()
	from, to, err = alterBoth(c, src, dst, func() (err error) {
		if err := cmp.Or(src.mayAlterEntry(c, fromName, unix.EPERM), dst.mayAlterEntry(c, toName, unix.EPERM)); err != nil {
			return err
		}
		if moved, err = src.openEntry(c, fromName); err != nil {
			return err
		}
		if replaced, err = dst.openEntry(c, toName); err != nil {
			return err
		}
		if replaced.key != moved.key {
			replaced.letGo()
		}
		_, err = src.vol.changeEntry(&c.Cred, &entryChange{op: opRenameat, dir: src.fd, name: fromName, toDir: dst.fd, toName: toName})
		if err == nil && moved.handle.Valid() {
			dst.vol.noteName(moved.handle.number(), dst.handle.number(), toName)
		}
		if err == nil && moved.dir != nil && replaced.key == moved.key {
			return errSameFile
		}
		return err
	})
	if err != nil && !errors.Is(err, errSameFile) {
		return from, to, busyAsAccess(err)
	}
	if replaced.key != moved.key {
		replaced.unlinked()
	}
	if err = dst.flush(c, dstSince); err == nil && src.inode != dst.inode {
		err = src.flush(c, srcSince)
	}
	return from, to, err
}

// alterBoth is alter for two directories, which may be the same.
func alterBoth(c *Call, a, b *node, change func() error) (ofA, ofB WCC, err error) {
	ka, kb := a.inode.key, b.inode.key
	switch order := cmp.Or(cmp.Compare(ka.dev, kb.dev), cmp.Compare(ka.ino, kb.ino)); {
	case a.mustBe(Directory) != nil || b.mustBe(Directory) != nil:
		return ofA, ofB, unix.ENOTDIR
	case order > 0:
		ofB, ofA, err = alterBoth(c, b, a, change)
	case order == 0:
		ofA, err = a.alter(c, func(*Attr) error { return change() })
		ofB = ofA
	default:
		ofA, err = a.alter(c, func(*Attr) (err error) {
			ofB, err = b.alter(c, func(*Attr) error { return change() })
			return err
		})
	}
	return ofA, ofB, err
}

// Link gives file, of the same export, a name in f. It also returns file's attributes.
func (f File) Link(c *Call, file File, name []byte) (Attr, WCC, error) {
	fs, dir, n, h := f.vol.fs, f.node, file.node, &file.handle
	if n.vol.export != dir.vol.export {
		return Attr{}, WCC{}, unix.EXDEV
	}
	since := dir.inode.flusher.mark()
	wcc, err := dir.alterEntry(c, name, unix.EEXIST, func() error {
		if h.Type() == Directory {
			return unix.EISDIR
		} else if n.covered() {
			return unix.EXDEV
		}
		attr, err := n.stat()
		if err == nil {
			err = fs.leases.makeWay(n.inode.key, &attr)
		}
		if err == nil {
			err = fs.as(&c.Cred, func() error { return fs.proc.link(n.fd, dir.fd, name) })
		}
		if err == nil && n.vol.needsHint(h) {
			n.vol.noteName(h.number(), dir.handle.number(), name)
		}
		return err
	})
	if err == nil && h.Type() == Regular {
		err = n.flush(c, n.inode.flusher.mark())
	}
	if err == nil {
		err = dir.flush(c, since)
	}
	if err != nil {
		attr, err := n.failed(err)
		return attr, wcc, err
	}
	attr, _ := n.statChanged()
	return attr, wcc, nil
}
