package localfs

import (
	"errors"
	"math"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// An access is what a regular file is opened for.
type access uint8

const (
	forReading access = iota
	forWriting
	accessCount
)

// A Descriptor is an open file with a count of references.
type Descriptor struct {
	fd     int
	access access
	refs   atomic.Int32
	orphan atomic.Bool // no node holds it, so a write still running has to flush for itself
	fs     *FS
}

// Fd returns the descriptor, for calls that take an offset.
func (d *Descriptor) Fd() int { return d.fd }

// Release gives up a reference. It never waits.
func (d *Descriptor) Release() {
	if d.refs.Add(-1) == 0 {
		d.fs.background.Go(d.close)
	}
}

// drop is Release for those who may wait, and want the file closed when they go on.
func (d *Descriptor) drop() {
	if d.refs.Add(-1) == 0 {
		d.close()
	}
}

func (d *Descriptor) close() {
	unix.Close(d.fd)
	d.fs.nodes.open.Add(-1)
}

// opened is a descriptor that a node keeps for one caller.
type opened struct {
	d *Descriptor
	stamp
	used instant
	// allowance is how many bytes may still be written without changing threads.
	allowance int64
	setID     bool
}

// A descriptorRef is a reference to a descriptor, and how to write to it.
type descriptorRef struct {
	*Descriptor
	anyThread bool
	setID     bool // the file has a setuid or setgid bit
}

// acquire returns c's descriptor of a regular file, for the caller to release.
// size is how much is about to be written.
func (n *node) acquire(c *Call, a access, size int) (descriptorRef, error) {
	if l := n.acquireCached(&c.Cred, a, size); l.Descriptor != nil {
		return l, nil
	}
	return n.authorize(c, a, size, false)
}

func (n *node) acquireCached(c *Cred, a access, size int) (l descriptorRef) {
	at := now()
	n.mu.Lock()
	if g := n.stateOf(c); g != nil && g.opened[a].d != nil && n.trusts(g.opened[a].stamp, at) {
		g.used = at
		l = g.opened[a].ref(size, at)
	}
	n.mu.Unlock()
	return l
}

func (o *opened) ref(size int, at instant) descriptorRef {
	o.d.refs.Add(1)
	o.used, o.allowance = at, o.allowance-int64(size)
	return descriptorRef{o.d, o.allowance > 0, o.setID}
}

// authorize asks the kernel. locked says that the caller holds the inode's lock.
//
// A caller's descriptor for writing is opened only once, because programs that watch
// the directory take each close of one for the end of the file.
func (n *node) authorize(c *Call, a access, size int, locked bool) (descriptorRef, error) {
	if n.covered() {
		return descriptorRef{}, unix.EACCES
	}
	asked := n.stamp()
	attr, err := n.stat()
	if err != nil {
		return descriptorRef{}, err
	}
	if a == forWriting && n.isOpen(&c.Cred, a) {
		if err := n.mayStillWrite(&c.Cred, &attr); err != nil {
			return descriptorRef{}, err
		}
		if l := n.renew(&c.Cred, a, size, &attr, asked); l.Descriptor != nil {
			return l, nil
		}
	}
	if a == forWriting && !locked {
		n.inode.change.Lock()
		defer n.inode.change.Unlock()
		return n.authorize(c, a, size, true)
	}
	fd, err := n.open(&c.Cred, a, &attr)
	if errors.Is(err, unix.EACCES) && attr.UID == n.vol.fs.self.actor(&c.Cred) {
		if l := n.renew(&c.Cred, a, size, &attr, asked); l.Descriptor != nil {
			return l, nil
		}
		if !locked {
			n.inode.change.Lock()
			defer n.inode.change.Unlock()
		}
		fd, err = n.openWidened(&c.Cred, openFlags[a])
	}
	if err != nil {
		return descriptorRef{}, err
	}
	return n.keep(&c.Cred, a, size, fd, &attr, asked), nil
}

func (n *node) isOpen(c *Cred, a access) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	g := n.stateOf(c)
	return g != nil && g.opened[a].d != nil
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

// renew trusts the descriptor that c has for another while, if there is one.
func (n *node) renew(c *Cred, a access, size int, attr *Attr, asked stamp) descriptorRef {
	next := n.terms(c, a, attr, asked)
	n.mu.Lock()
	defer n.mu.Unlock()
	g := n.stateOf(c)
	if g == nil || g.opened[a].d == nil {
		return descriptorRef{}
	}
	next.d, g.used = g.opened[a].d, now()
	g.opened[a] = next
	return g.opened[a].ref(size, g.used)
}

// terms returns how c may use a descriptor, which the caller adds.
func (n *node) terms(c *Cred, a access, attr *Attr, asked stamp) opened {
	o := opened{stamp: asked, setID: attr.Mode&setIDBits != 0}
	if a == forWriting {
		o.allowance = n.allowance(c, o.setID)
	}
	return o
}

// keep takes over fd, which proves that c has the access. A descriptor that c has
// already stays in its place, since it is owed the errors of its earlier writes.
func (n *node) keep(c *Cred, a access, size, fd int, attr *Attr, asked stamp) (l descriptorRef) {
	fs := n.vol.fs
	next := n.terms(c, a, attr, asked)
	next.d = &Descriptor{fd: fd, access: a, fs: fs}
	next.d.refs.Store(1)
	fs.nodes.opened()
	var spare *Descriptor
	n.updateState(c, func(g *callerState) {
		if old := g.opened[a].d; old != nil {
			spare, next.d = next.d, old
		}
		g.opened[a] = next
		l = g.opened[a].ref(size, g.used)
	})
	if spare != nil {
		spare.drop()
	}
	return l
}

// allowance returns how much a thread of the server may write for c, in the next
// second, with the same effect as if c had.
func (n *node) allowance(c *Cred, setID bool) int64 {
	switch self := &n.vol.fs.self; {
	case self.is(c):
		return math.MaxInt64
	case !self.plainWrites || !n.vol.local || setID:
		return 0
	case !n.vol.reserve:
		return math.MaxInt64
	}
	// Root's blocks must stay out of reach, also of many such writers at once.
	const writers = 16
	var s unix.Statfs_t
	if unix.Fstatfs(n.fd, &s) != nil {
		return 0
	}
	return int64(s.Bavail) * s.Bsize / writers
}

var openFlags = [accessCount]int{forReading: unix.O_RDONLY, forWriting: unix.O_WRONLY}

// open returns a new descriptor of a regular file, opened as c. It makes the two
// exceptions of RFC 1813, 4.4: the owner may do anything, and who may execute may read.
func (n *node) open(c *Cred, a access, attr *Attr) (fd int, err error) {
	fs := n.vol.fs
	excepted := attr.UID == c.UID
	err = fs.as(c, func() (err error) {
		if fd, err = fs.proc.reopen(n.fd, openFlags[a]); errors.Is(err, unix.EACCES) && a == forReading {
			excepted = excepted || n.mayExecute(c, attr) == nil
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
