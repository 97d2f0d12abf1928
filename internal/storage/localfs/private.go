package localfs

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Private is an open file description that nothing else shares, as a lock needs.
// It outlasts the file's names and its export.
type Private struct {
	fd     int
	export *export
}

// Fd returns the descriptor, which is for locking only.
func (p *Private) Fd() int { return p.fd }

// Close must be called once, before the FS is closed.
func (p *Private) Close() error {
	t := &p.export.fs.nodes
	t.private.Add(-1)
	t.open.Add(-1)
	defer p.export.uses.Add(-1)
	return unix.Close(p.fd)
}

// MayLock fails unless f is a regular file that the caller may read, or with write, write.
func (f File) MayLock(c *Call, write bool) error {
	if _, err := f.stat(); err != nil {
		return err
	}
	a := forReading
	switch {
	case f.handle.Type() != Regular:
		return unix.EINVAL
	case write && c.ReadOnly:
		return unix.EROFS
	case write:
		a = forWriting
	}
	l, err := f.acquire(c, a)
	if err == nil {
		l.Release()
	}
	return err
}

// OpenPrivate checks as MayLock does, and opens the file anew: for reading, or
// with write for both, unless the server cannot read it. Private descriptors may
// take half of MaxDescriptors; beyond that the error is ENOLCK.
func (f File) OpenPrivate(c *Call, write bool) (*Private, error) {
	if err := f.MayLock(c, write); err != nil {
		return nil, err
	}
	t := &f.vol.fs.nodes
	fd, err := -1, error(unix.ENOLCK)
	if t.private.Add(1) <= t.limit/2 {
		fd, err = f.openPrivate(&c.Cred, write)
	}
	if err != nil {
		t.private.Add(-1)
		return nil, err
	}
	t.opened()
	f.vol.export.uses.Add(1)
	return &Private{fd, f.vol.export}, nil
}

func (n *node) openPrivate(c *Cred, write bool) (int, error) {
	flags := unix.O_RDONLY
	if write {
		flags = unix.O_RDWR
	}
	fd, err := n.reopenFor(c, flags)
	switch {
	case !errors.Is(err, unix.EACCES):
		return fd, err
	case !n.vol.fs.self.impersonates:
		n.inode.change.Lock()
		defer n.inode.change.Unlock()
		if fd, err = n.openWidened(c, flags); !errors.Is(err, unix.EPERM) {
			return fd, err
		}
	}
	if write {
		return n.reopenFor(c, unix.O_WRONLY)
	}
	return -1, err
}
