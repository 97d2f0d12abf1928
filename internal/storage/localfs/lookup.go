package localfs

import (
	"bytes"
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// Lookup finds a name, "." and ".." included, and also returns the directory's attributes.
func (f File) Lookup(c *Call, name []byte) (Object, Attr, error) {
	// The attributes come first. A client that got newer ones with an older
	// answer would keep that answer.
	attr, err := f.firstStat(c)
	if err == nil {
		err = f.mustBe(Directory)
	}
	if err == nil {
		err = checkName(name)
	}
	if err == nil {
		err = f.require(c, &attr, unix.X_OK)
	}
	var o Object
	switch {
	case err != nil:
	case string(name) == ".":
		o = Object{f.handle, attr}
	case f.covered():
		err = unix.ENOENT
	case string(name) == "..":
		o, err = f.parent(c, &attr)
	default:
		o, err = f.child(c, name)
	}
	return o, attr, err
}

// Names reports whether name in the directory f leads to file. It checks no rights, so it is
// for a name that the caller has just looked up.
func (f File) Names(name []byte, file File) bool {
	var s unix.Stat_t
	return checkName(name) == nil && unix.Fstatat(f.fd, string(name), &s, unix.AT_SYMLINK_NOFOLLOW) == nil &&
		inodeKey{s.Dev, s.Ino} == file.inode.key
}

// reader returns who looks into the directory n for c, whose rights have been checked.
// nil is the server, which saves a change of threads.
func (n *node) reader(c *Call) *Cred {
	if n.vol.remote() {
		return &c.Cred
	}
	return nil
}

// openChild opens name in n for c. With mounting, it mounts an automount point.
func (n *node) openChild(c *Call, name []byte, mounting bool) (file, error) {
	return examine(openAs(n.vol.fs, n.reader(c), n.fd, name, mounting))
}

// plainChild describes name without opening it, which halves the system calls. It reports
// false for all but an ordinary entry of a local directory, or one that is missing.
func (n *node) plainChild(name []byte) (_ Object, ok bool, err error) {
	v := n.vol
	if !v.posixRights || v.subvolumes || v.best != kindKernel || v.fs.denyHandle != nil {
		return Object{}, false, nil
	}
	var path [maxName + 1]byte
	copy(path[:maxName], name)
	// If the name passes to another file between these two calls, the inode numbers differ.
	// If the number passes on too, the handle is rightly stale.
	var h kernelHandle
	if err := h.read(n.fd, &path[0], 0); err != nil {
		return Object{}, errors.Is(err, unix.ENOENT), err
	}
	s, filled, err := statx(n.fd, &path[0])
	ino := binary.NativeEndian.AppendUint32(make([]byte, 0, 4), uint32(s.FileID))
	if err != nil || filled&neededFields != neededFields || s.mount != v.top.mount || v.fs.secrets.has(s.key) ||
		int(h.size) > v.scope.room() || !bytes.Contains(h.b[:h.size], ino) {
		return Object{}, false, nil
	}
	id := fid{kind: kindKernel, kernelType: uint8(h.typ)}
	id.size = uint8(copy(id.raw[:], h.b[:h.size]))
	return n.found(name, v.object(n.handle.scope(), &file{status: s}, 0, &id)), true, nil
}

func (n *node) child(c *Call, name []byte) (Object, error) {
	if o, ok, err := n.plainChild(name); ok {
		return o, err
	}
	f, err := n.openChild(c, name, c.CrossMounts)
	if err != nil {
		return Object{}, err
	}
	defer f.close()
	if f.mount != n.vol.top.mount {
		return n.vol.fs.cross(c, n, name, &f)
	}
	if n.vol.subvolumes && f.FileID == btrfsPlaceholder {
		return n.cover(name, Directory), nil
	}
	return n.describeChild(name, &f)
}

// describeChild describes f, which is name in n.
func (n *node) describeChild(name []byte, f *file) (Object, error) {
	o, err := n.vol.describe(n.handle.scope(), f)
	if err != nil {
		return Object{}, err
	}
	return n.found(name, o), nil
}

// found remembers that o is name in n, if that is the only way to find it again.
func (n *node) found(name []byte, o Object) Object {
	if n.vol.needsHint(&o.Handle) {
		n.vol.noteName(o.Handle.number(), n.handle.number(), name)
	}
	return o
}

// parent returns the directory above n, whose attributes are attr, having proved
// that it lies within the export. n itself may have been moved out.
func (n *node) parent(c *Call, attr *Attr) (Object, error) {
	e, w := n.vol.export, walker{fs: n.vol.fs, caller: &c.Cred}
	root, err := e.root(false)
	if err != nil {
		return Object{}, err
	}
	defer root.release()
	if n.isRoot() {
		return Object{n.handle, *attr}, nil
	}
	parent, err := examine(w.step(n.fd, ".."))
	if err != nil {
		return Object{}, outside(err)
	}
	defer parent.close()
	within, err := w.climb(parent.fd, func(f *file) bool { return !f.sameSpot(&root.top.status) })
	if !within {
		return Object{}, outside(err)
	}
	v := n.vol
	switch parent.mount {
	case v.top.mount:
	case root.top.mount:
		v = root
	default:
		if v, err = e.volumeAround(w, &parent); err != nil {
			return Object{}, err
		}
		defer v.release()
	}
	return v.describe(v.scopeFrom(&n.handle), &parent)
}

func outside(err error) error {
	if transient(err) {
		return err
	}
	return unix.EACCES
}

// isRoot reports whether n is the root of its export.
func (n *node) isRoot() bool { return n.vol.scope.child == 0 && n.inode.key == n.vol.top.key }

// volumeAround returns the child volume that dir is on, for the caller to release.
func (e *export) volumeAround(w walker, dir *file) (v *volume, err error) {
	_, err = w.climbToMount(dir.fd, func(top *file) error {
		path, err := pathOf(top.fd)
		if err == nil {
			v, err = e.enter(top, path)
		}
		return err
	})
	return v, err
}
