package localfs

import (
	"cmp"
	"errors"
	"math"

	"golang.org/x/sys/unix"
)

const (
	setOwners = SetUID | SetGID
	setTimes  = SetAtime | SetMtime | SetAtimeNow | SetMtimeNow
)

// GetAttr returns a file's attributes.
func (f File) GetAttr() (Attr, error) { return f.stat() }

// AttrFor is GetAttr as the operation that follows [FS.OpenOnce].
func (f File) AttrFor(c *Call) (Attr, error) { return f.firstStat(c) }

// SetAttr changes attributes, if guard is nil or equals the ctime (seconds compared as uint32).
func (f File) SetAttr(c *Call, ch *Change, guard *Time) (WCC, error) {
	since := f.inode.flusher.mark()
	wcc, err := f.alter(c, func(before *Attr) error {
		if guard != nil && (uint32(guard.Sec) != uint32(before.Ctime.Sec) || guard.Nsec != before.Ctime.Nsec) {
			return ErrNotSync
		}
		defer f.inode.epoch.Add(1)
		return f.apply(c, ch)
	})
	if err == nil && ch.Set != 0 {
		err = f.flush(c, since)
	}
	return wcc, err
}

// alter runs change under the inode's lock, between two readings of the attributes.
func (n *node) alter(c *Call, change func(before *Attr) error) (wcc WCC, err error) {
	n.inode.change.Lock()
	defer n.inode.change.Unlock()
	if wcc.Before, err = n.stat(); err != nil {
		return wcc, err
	}
	if err = n.mayChange(c); err == nil {
		err = n.vol.fs.leases.makeWay(n.inode.key, &wcc.Before)
	}
	if err == nil {
		err = change(&wcc.Before)
	}
	if err == nil {
		wcc.After, _ = n.statChanged()
	} else {
		wcc.After, _ = n.stat()
	}
	return wcc, err
}

func (ch *Change) check() error {
	switch {
	case ch.Set&(SetAtime|SetAtimeNow) == SetAtime && ch.Atime.Nsec >= 1e9,
		ch.Set&(SetMtime|SetMtimeNow) == SetMtime && ch.Mtime.Nsec >= 1e9:
		return unix.EINVAL
	case ch.Set&SetSize != 0 && ch.Size > math.MaxInt64:
		return unix.EFBIG
	}
	return nil
}

// apply makes a change in the order in which no step undoes another: a new size
// or owner clears setuid, and a new size sets the mtime. The caller holds the inode's lock.
func (n *node) apply(c *Call, ch *Change) error {
	if err := ch.check(); err != nil {
		return err
	}
	set := ch.Set
	if n.handle.Type() == Symlink {
		set &^= SetMode
	}
	if set&SetSize != 0 {
		if err := n.truncate(c, int64(ch.Size)); err != nil {
			return err
		}
		if set&SetMtime == 0 {
			set |= SetMtimeNow // as with the kernel's server, even if the size is the same
		}
	}
	if set&setOwners != 0 {
		if err := n.chown(&c.Cred, ch); err != nil {
			return err
		}
	}
	if set&SetMode != 0 {
		if err := n.asModeSetter(&c.Cred, func() error { return n.vol.fs.proc.chmod(n.fd, ch.Mode&modeBits) }); err != nil {
			return err
		}
	}
	if set&setTimes != 0 {
		return n.touch(&c.Cred, &Change{Set: set, Atime: ch.Atime, Mtime: ch.Mtime})
	}
	return nil
}

// truncate does without opening the file where it can. Programs that watch the directory
// would take the close for the end of the file, before any data came.
func (n *node) truncate(c *Call, size int64) error {
	fs := n.vol.fs
	attr, err := attrOf(n.fd, 0)
	if err = cmp.Or(n.mustBe(Regular), err); err != nil {
		return err
	}
	// By path, XFS leaves an empty file's set-id bits, and the owner gets no exception.
	if attr.Mode&setIDBits == 0 {
		if err := fs.as(&c.Cred, func() error { return unix.Truncate(procPath(n.fd), size) }); !errors.Is(err, unix.EACCES) {
			return err
		}
	}
	l, err := n.authorize(c, forWriting, true)
	if err != nil {
		return err
	}
	defer l.Release()
	truncate := func() error { return unix.Ftruncate(l.fd, size) }
	if fs.mustRestoreSetID(&c.Cred) {
		return n.keepingSetID(truncate)
	}
	return fs.as(&c.Cred, truncate)
}

func (n *node) chown(c *Cred, ch *Change) error {
	uid, gid := -1, -1
	if ch.Set&SetUID != 0 {
		uid = int(ch.UID)
	}
	if ch.Set&SetGID != 0 {
		gid = int(ch.GID)
	}
	fs, chown := n.vol.fs, func() error { return unix.Fchownat(n.fd, "", uid, gid, unix.AT_EMPTY_PATH) }
	if fs.mustRestoreSetID(c) {
		attr, err := attrOf(n.fd, 0)
		if err != nil {
			return err
		}
		if attr.Mode&unix.S_ISGID != 0 {
			// As in asModeSetter, and the kernel asks about the new group too.
			root := Cred{GID: attr.GID}
			if ch.Set&SetGID != 0 {
				root.Groups = []uint32{ch.GID}
			}
			return fs.threads.run(&root, chown)
		}
	}
	return fs.as(c, chown)
}

func (n *node) touch(c *Cred, ch *Change) error {
	pick := func(given, current Field, t Time) unix.Timespec {
		switch {
		case ch.Set&current != 0:
			return unix.Timespec{Nsec: unix.UTIME_NOW}
		case ch.Set&given != 0:
			return unix.Timespec{Sec: t.Sec, Nsec: int64(t.Nsec)}
		}
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	fs := n.vol.fs
	atime, mtime := pick(SetAtime, SetAtimeNow, ch.Atime), pick(SetMtime, SetMtimeNow, ch.Mtime)
	err := fs.as(c, func() error { return fs.proc.setTimes(n.fd, atime, mtime) })
	if !errors.Is(err, unix.EPERM) || atime.Nsec != unix.UTIME_OMIT && mtime.Nsec != unix.UTIME_OMIT ||
		atime.Nsec != unix.UTIME_NOW && mtime.Nsec != unix.UTIME_NOW {
		return err
	}
	// The kernel lets who may write set both times to the present, but not just one.
	// A client asks for just one when it truncates a file that is empty already.
	if err := fs.as(c, func() error { return mayAccess(n.fd, unix.W_OK) }); err != nil {
		return err
	}
	if !fs.self.impersonates {
		atime.Nsec, mtime.Nsec = unix.UTIME_NOW, unix.UTIME_NOW
	}
	return fs.proc.setTimes(n.fd, atime, mtime)
}

// mustRestoreSetID reports whether c is a root whose writes would leave setuid
// and setgid alone, if only the server had kept CAP_FSETID.
func (fs *FS) mustRestoreSetID(c *Cred) bool {
	return fs.self.impersonates && !fs.self.keepsSetID && c.UID == 0
}

// keepingSetID runs change as the server, and puts back the bits that it clears.
// The caller holds the inode's lock.
func (n *node) keepingSetID(change func() error) error {
	before, err := attrOf(n.fd, 0)
	if err != nil {
		return err
	}
	if err := change(); err != nil || before.Mode&setIDBits == 0 {
		return err
	}
	return n.asModeSetter(&Cred{}, func() error { return n.vol.fs.proc.chmod(n.fd, before.Mode) })
}

// asModeSetter runs a change of mode as c. Root joins the file's group for it,
// or the kernel would drop setgid for want of CAP_FSETID.
func (n *node) asModeSetter(c *Cred, change func() error) error {
	fs := n.vol.fs
	if fs.mustRestoreSetID(c) {
		attr, err := attrOf(n.fd, 0)
		if err != nil {
			return err
		}
		c = &Cred{GID: attr.GID}
	}
	return fs.as(c, change)
}
