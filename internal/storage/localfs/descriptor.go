package localfs

import (
	"cmp"
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// An access is what a regular file is opened for.
type access uint8

const (
	forReading access = iota
	forWriting
	forDirectReading
	accessCount
)

// A Descriptor is an open file, which its node closes once it is idle.
type Descriptor struct {
	fd     int // may be the node's own
	access access
	direct bool         // one for writing has O_DIRECT now; guarded by the inode's lock
	users  atomic.Int32 // rises only under the node's mutex
	used   atomic.Int64 // an instant
}

func (d *Descriptor) idleSince(at instant) bool {
	return instant(d.used.Load()) < at && d.users.Load() == 0
}

// Fd returns the descriptor, for calls that take an offset.
func (d *Descriptor) Fd() int { return d.fd }

// Release ends its use. That must come before the file is closed.
func (d *Descriptor) Release() { d.users.Add(-1) }

// opened is a descriptor that a node keeps, and the file as it was when that was last authorised.
type opened struct {
	d *Descriptor
	stamp
	file ownership
}

func (o *opened) setID() bool { return o.file.mode&setIDBits != 0 }

// A descriptorRef is a descriptor in use.
type descriptorRef struct {
	*Descriptor
	setID bool
}

func (o *opened) ref(at instant) descriptorRef {
	o.d.users.Add(1)
	o.d.used.Store(int64(at))
	return descriptorRef{o.d, o.setID()}
}

// sufficient lists the permissions of which any one gives an access. Who may
// execute may read, and the owner needs none (RFC 1813, 4.4).
var sufficient = [accessCount]permission{forReading: unix.R_OK | unix.X_OK, forWriting: unix.W_OK, forDirectReading: unix.R_OK | unix.X_OK}

// acquire returns a descriptor of a regular file for c, which the caller releases.
func (n *node) acquire(c *Call, a access) (descriptorRef, error) {
	if l := n.acquireCached(&c.Cred, a); l.Descriptor != nil {
		return l, nil
	}
	return n.authorize(c, a, false)
}

func (n *node) acquireCached(c *Cred, a access) descriptorRef {
	at := now()
	n.mu.RLock()
	defer n.mu.RUnlock()
	s := n.peekState(c, at)
	o := &s.opened[a]
	if o.d == nil || !n.trusts(o.stamp, at) {
		return descriptorRef{}
	}
	if n.vol.judges && c.UID != o.file.uid {
		// The rights may follow from attributes that are older than their stamp.
		if allowed, ok := n.rightsIn(&s.rights, c, at); !ok || s.rights.ownership != o.file || allowed&sufficient[a] == 0 {
			return descriptorRef{}
		}
	}
	return o.ref(at)
}

// authorize checks c's rights anew. locked says that the caller holds the inode's lock.
//
// A descriptor for writing is opened only once, because programs that watch the
// directory take each close of one for the end of the file.
func (n *node) authorize(c *Call, a access, locked bool) (descriptorRef, error) {
	if n.covered() {
		return descriptorRef{}, unix.EACCES
	}
	if a == forWriting && !locked && !n.isOpen(&c.Cred, a) {
		n.inode.change.Lock()
		defer n.inode.change.Unlock()
		locked = true
	}
	fs, opener, asked := n.vol.fs, &c.Cred, n.stamp()
	attr, err := n.firstStat(c)
	if err == nil && n.vol.judges {
		opener, err = &fs.self.Cred, n.judge(c, a, &attr)
	}
	if err != nil {
		return descriptorRef{}, err
	}
	terms := opened{stamp: asked, file: ownershipOf(&attr)}
	if a == forReading && n.readable && n.vol.sharesDescriptors() {
		return n.keep(opener, a, n.fd, terms), nil
	}
	if a == forWriting && n.isOpen(opener, a) {
		if err := n.mayStillWrite(opener, &attr); err != nil {
			return descriptorRef{}, err
		}
		if l := n.keep(opener, a, -1, terms); l.Descriptor != nil {
			return l, nil
		}
	}
	fd, err := n.open(opener, a, &attr)
	if errors.Is(err, unix.EACCES) && attr.UID == fs.self.actor(opener) {
		if l := n.keep(opener, a, -1, terms); l.Descriptor != nil {
			return l, nil
		}
		if !locked {
			n.inode.change.Lock()
			defer n.inode.change.Unlock()
		}
		fd, err = n.openWidened(opener, openFlags[a])
	}
	if err != nil {
		return descriptorRef{}, err
	}
	return n.keep(opener, a, fd, terms), nil
}

// judge gives the refusal that c would get from the kernel, before the server opens the file as itself.
func (n *node) judge(c *Call, a access, attr *Attr) error {
	if c.UID == attr.UID {
		return nil
	}
	allowed, err := n.permitted(c, attr, false)
	switch {
	case err != nil || allowed&sufficient[a] != 0:
		return err
	case a == forWriting:
		err = mayAccess(n.fd, unix.W_OK) // EROFS and EPERM come first
	}
	return cmp.Or(err, error(unix.EACCES))
}

func (n *node) isOpen(c *Cred, a access) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.peekState(c, now()).opened[a].d != nil
}

// mayStillWrite gives the answer that opening the file again would.
func (n *node) mayStillWrite(c *Cred, attr *Attr) error {
	fs := n.vol.fs
	return fs.as(c, func() error {
		var x unix.Statx_t
		if unix.Statx(n.fd, "", unix.AT_EMPTY_PATH, 0, &x) == nil && x.Attributes&unix.STATX_ATTR_APPEND != 0 {
			return unix.EPERM
		}
		err := mayAccess(n.fd, unix.W_OK)
		if errors.Is(err, unix.EACCES) && attr.UID == fs.self.actor(c) {
			return nil // see open
		}
		return err
	})
}

// keep trusts c's descriptor on new terms, and returns it. If c has none, fd takes that
// place, unless it is -1. An earlier one stays, since it is owed the errors of its writes.
func (n *node) keep(c *Cred, a access, fd int, terms opened) (l descriptorRef) {
	at := now()
	n.mu.Lock()
	o := &n.stateOf(c, at).opened[a]
	if terms.d = o.d; terms.d == nil && fd >= 0 {
		terms.d = &Descriptor{fd: fd, access: a}
	}
	if terms.d != nil {
		*o = terms
		l = o.ref(at)
	}
	n.mu.Unlock()
	switch {
	case fd < 0 || fd == n.fd:
	case fd == l.fd:
		n.vol.fs.nodes.opened()
	default:
		unix.Close(fd)
	}
	return l
}

var openFlags = [accessCount]int{forReading: unix.O_RDONLY, forWriting: unix.O_WRONLY, forDirectReading: unix.O_RDONLY | unix.O_DIRECT}

// open returns a new descriptor of a regular file, opened as c. It makes the two
// exceptions of RFC 1813, 4.4: the owner may do anything, and who may execute may read.
func (n *node) open(c *Cred, a access, attr *Attr) (fd int, err error) {
	fs := n.vol.fs
	excepted := attr.UID == c.UID
	err = fs.as(c, func() (err error) {
		if fd, err = fs.proc.reopen(n.fd, openFlags[a]); errors.Is(err, unix.EACCES) && a != forWriting {
			excepted = excepted || n.mayExecute(c, ownershipOf(attr)) == nil
		}
		return err
	})
	if errors.Is(err, unix.EACCES) && excepted && fs.self.impersonates {
		return fs.proc.reopen(n.fd, openFlags[a])
	}
	return fd, err
}

// openWidened lets the owner c open a file whatever its mode, where the server has no
// privileges or the filesystem squashes them. The caller holds the inode's lock.
func (n *node) openWidened(c *Cred, flags int) (fd int, err error) {
	proc := n.vol.fs.proc
	err = n.vol.fs.as(c, func() error {
		attr, err := attrOf(n.fd, 0)
		if err != nil {
			return err
		}
		if err := proc.chmod(n.fd, attr.Mode|unix.S_IRUSR|unix.S_IWUSR); err != nil {
			return err
		}
		fd, err = proc.reopen(n.fd, flags)
		if restored := proc.chmod(n.fd, attr.Mode); restored != nil && err == nil {
			unix.Close(fd)
			return restored
		}
		return err
	})
	return fd, err
}
