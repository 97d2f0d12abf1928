package localfs

import (
	"bytes"
	"cmp"
	"errors"

	"golang.org/x/sys/unix"
)

// A creation says how to make a file.
type creation struct {
	typ  Type
	attr Change
	make maker
}

// A maker makes a file in dir as c. For a regular file it returns a descriptor that is open for reading.
type maker func(dir *node, c *Cred, name []byte, mode uint32) (fd int, err error)

// onThread returns a maker that runs f on a thread with the caller's identity.
func onThread(f func(dir int, name string, mode uint32) (int, error)) maker {
	return func(dir *node, c *Cred, name []byte, mode uint32) (fd int, err error) {
		err = dir.vol.fs.as(c, func() (err error) {
			fd, err = f(dir.fd, string(name), mode)
			return err
		})
		return fd, err
	}
}

// Create makes a regular file. The WCC is the directory's.
func (f File) Create(c *Call, name []byte, how *CreateHow) (Object, WCC, error) {
	cr := creation{typ: Regular, attr: how.Attr, make: (*node).makeFile}
	if how.Mode == Exclusive {
		cr.make = onThread(func(dir int, name string, mode uint32) (int, error) {
			return f.vol.fs.createExclusive(&c.Cred, dir, name, mode, how.Verifier)
		})
	}
	if cr.attr.Size == 0 {
		cr.attr.Set &^= SetSize
	}
	// Each further try needs someone to remove the file between two of our steps.
	for range 8 {
		o, wcc, err := f.create(c, name, &cr)
		if !errors.Is(err, unix.EEXIST) || how.Mode == Guarded || isDots(name) {
			return o, wcc, err
		}
		if o, err = f.reuse(c, name, how); !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE) {
			return o, wcc, err
		}
	}
	return Object{}, WCC{}, unix.EAGAIN
}

// createFlags do not open for writing. Programs that watch the directory would take
// the close for the end of the file, and the first WRITE may be long in coming.
const createFlags = unix.O_RDONLY | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC

func (n *node) makeFile(c *Cred, name []byte, mode uint32) (int, error) {
	return n.vol.changeEntry(c, &entryChange{op: opOpenat, dir: n.fd, name: name, flags: createFlags, mode: mode})
}

func (n *node) makeDirectory(c *Cred, name []byte, mode uint32) (int, error) {
	return n.vol.changeEntry(c, &entryChange{op: opMkdirat, dir: n.fd, name: name, mode: mode})
}

// reuse answers a Create whose name exists.
func (f File) reuse(c *Call, name []byte, how *CreateHow) (Object, error) {
	o, _, err := f.Lookup(c, name)
	if err != nil {
		return Object{}, err
	}
	if o.Attr.Type != Regular || how.Mode == Exclusive && !holdsVerifier(&o.Attr, how.Verifier) {
		return Object{}, unix.EEXIST
	}
	old, err := f.vol.fs.Open(c, &o.Handle)
	if err != nil {
		return Object{}, err
	}
	defer old.Close()
	if how.Mode != Exclusive && how.Attr.Set&SetSize != 0 {
		wcc, err := old.SetAttr(c, &Change{Set: SetSize, Size: how.Attr.Size}, nil)
		if err != nil {
			return Object{}, err
		}
		o.Attr = wcc.After
	}
	// This may repeat a call that was cut short before its flush.
	if err := cmp.Or(old.flush(c, old.inode.flusher.mark()), f.flush(c, f.inode.flusher.mark())); err != nil {
		return Object{}, err
	}
	return o, nil
}

// Mkdir makes a directory.
func (f File) Mkdir(c *Call, name []byte, attr *Change) (Object, WCC, error) {
	return f.create(c, name, &creation{typ: Directory, attr: *attr, make: (*node).makeDirectory})
}

// Symlink makes a symbolic link.
func (f File) Symlink(c *Call, name, target []byte, attr *Change) (Object, WCC, error) {
	return f.create(c, name, &creation{typ: Symlink, attr: *attr, make: onThread(func(dir int, name string, _ uint32) (int, error) {
		if len(target) == 0 || bytes.IndexByte(target, 0) >= 0 {
			return -1, unix.EINVAL
		}
		return -1, unix.Symlinkat(string(target), dir, name)
	})})
}

// Mknod makes a device, socket or FIFO. Other types give EINVAL.
func (f File) Mknod(c *Call, name []byte, t Type, dev Device, attr *Change) (Object, WCC, error) {
	if t == Socket || t == FIFO {
		dev = Device{}
	}
	return f.create(c, name, &creation{typ: t, attr: *attr, make: onThread(func(dir int, name string, mode uint32) (int, error) {
		// Linux has 12 bits for the major number and 20 for the minor.
		if t != Socket && t != FIFO && t != BlockDevice && t != CharDevice || dev.Major >= 1<<12 || dev.Minor >= 1<<20 {
			return -1, unix.EINVAL
		}
		return -1, unix.Mknodat(dir, name, typeBits[t]|mode, int(unix.Mkdev(dev.Major, dev.Minor)))
	})})
}

// split returns the mode to create with, and what remains to be set afterwards.
func (cr *creation) split(root bool) (mode uint32, rest Change) {
	mode, rest = 0o600, cr.attr
	if rest.Set&SetMode != 0 {
		mode = rest.Mode & modeBits
	} else if cr.typ == Directory {
		mode = 0o700
	}
	if !root {
		rest.Set &^= setOwners
	}
	// A chmod would override the directory's default ACL. Only setuid and setgid
	// bits need one, since giving the file away drops them.
	if rest.Set&setOwners == 0 || cr.typ == Directory || mode&setIDBits == 0 {
		rest.Set &^= SetMode
	}
	if cr.typ != Regular {
		rest.Set &^= SetSize
	}
	return mode, rest
}

func (f File) create(c *Call, name []byte, cr *creation) (Object, WCC, error) {
	mode, rest := cr.split(f.vol.fs.self.actor(&c.Cred) == 0)
	created := &f.inode.created
	since, createdSince, shared := f.inode.flusher.mark(), created.flusher.mark(), false
	var n *node
	var attr Attr
	wcc, err := f.alter(c, func(dir *Attr) (err error) {
		if err = cmp.Or(f.mayAlterEntry(c, name, unix.EEXIST), rest.check()); err == nil {
			n, attr, err = f.makeChild(c, dir, name, cr, mode)
		}
		if err == nil && rest.Set != 0 {
			err = n.complete(c, &rest)
		}
		if shared = err == nil && cr.typ == Regular && rest.Set == 0 && n.readable && f.vol.journal.ordered() && !f.vol.skipsSync(c); shared {
			created.add(n)
		}
		return err
	})
	if n != nil {
		defer n.release()
	}
	// The directory's flush takes along a link or a special file that is as it was made.
	// A journal records a file and its name as one change, so there the file's flush does for both.
	canFlush := cr.typ == Regular || cr.typ == Directory
	if shared {
		err = created.flush(c, n, createdSince)
	} else if err == nil && (canFlush || rest.Set != 0) {
		err = n.flush(c, n.inode.flusher.mark())
	}
	if err == nil && (!canFlush || f.vol.journal == noJournal) {
		err = f.flush(c, since)
	}
	if err != nil {
		return Object{}, wcc, err
	}
	if rest.Set != 0 || !f.vol.local {
		attr, _ = n.stat()
	}
	return Object{n.handle, attr}, wcc, nil
}

// makeChild makes a file in the directory n, whose attributes are dir and whose lock
// the caller holds. It returns the file's node, for the caller to release, and its attributes.
func (n *node) makeChild(c *Call, dir *Attr, name []byte, cr *creation, mode uint32) (child *node, attr Attr, err error) {
	fs, creator := n.vol.fs, &c.Cred
	if fs.mustRestoreSetID(creator) && mode&dir.Mode&unix.S_ISGID != 0 {
		creator = &Cred{GID: dir.GID} // the file gets that group anyway; see asModeSetter
	}
	fd, err := cr.make(n, creator, name, mode)
	if err != nil {
		return nil, Attr{}, err
	}
	if child, attr, err = n.adoptChild(c, name, cr.typ, fd); transient(err) && !n.unmake(&c.Cred, name, cr.typ) {
		return nil, Attr{}, unix.EIO
	}
	return child, attr, err
}

// complete sets what a new file could not be made with.
func (n *node) complete(c *Call, rest *Change) error {
	// A new directory's own lock would be out of order, and only a size needs it.
	if n.handle.Type() == Regular {
		n.inode.change.Lock()
		defer n.inode.change.Unlock()
	}
	if rest.Set&(setOwners|SetMode) != 0 {
		defer n.inode.epoch.Add(1)
	}
	return n.apply(c, rest)
}

// unmake removes a file that c has just made, and reports whether it could. The
// client is about to be told to call again, and must not then find the name taken.
func (n *node) unmake(c *Cred, name []byte, t Type) bool {
	var s unix.Stat_t
	stat := func() error { return unix.Fstatat(n.fd, string(name), &s, unix.AT_SYMLINK_NOFOLLOW) }
	if n.vol.fs.as(c, stat) != nil || typeOf(s.Mode) != t || t == Regular && s.Size != 0 {
		return false
	}
	flags := 0
	if t == Directory {
		flags = unix.AT_REMOVEDIR
	}
	return n.vol.fs.as(c, func() error { return unix.Unlinkat(n.fd, string(name), flags) }) == nil
}

// adoptChild returns the node of a file that c has just made, for the caller to
// release. It takes over reader, unless that is -1.
func (n *node) adoptChild(c *Call, name []byte, t Type, reader int) (*node, Attr, error) {
	var f file
	var err error
	if reader >= 0 {
		f, err = examine(reader, nil)
		f.readable = true
	} else {
		f, err = n.openChild(c, name, false)
	}
	if err != nil {
		return nil, Attr{}, err
	}
	o, err := Object{}, error(unix.EEXIST) // if a program on the server has put something else there
	if f.Type == t && f.mount == n.vol.top.mount {
		o, err = n.describeChild(name, &f)
	}
	if err != nil {
		f.close()
		return nil, Attr{}, err
	}
	return n.vol.adopt(&o.Handle, &f, o.Attr.FSID), o.Attr, nil
}
