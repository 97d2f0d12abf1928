package localfs

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/lease"
)

// LeasePatience is how long a change waits for leases to be released. Then it fails with
// EAGAIN, before its export would count as hung.
const LeasePatience = 3 * time.Second

// A Lease is a promise to tell its holder of any change to a file. A call's change waits
// until the lease is released, and so does a local program that opens the file for writing.
// A local program's other changes are told just after they have happened.
type Lease struct {
	file   *leasedFile
	broken func()
}

// A leasedFile is what the leases of one file share. The table's mutex guards it.
type leasedFile struct {
	table   *leaseTable
	key     inodeKey
	export  *export
	fd      int
	kernel  *lease.Lease // nil while it is being taken, or given up
	holders map[*Lease]struct{}
	broken  bool          // it gets no more holders
	free    chan struct{} // closed once the kernel's lease is given up
}

type leaseTable struct {
	nodes   *nodeTable
	watcher func() (*lease.Watcher, error) // starts it on first use
	embargo atomic.Pointer[Embargo]

	mu      sync.Mutex // never held while the watcher is called
	started bool
	files   map[inodeKey]*leasedFile
}

func (t *leaseTable) init(nodes *nodeTable) {
	t.nodes, t.watcher, t.files = nodes, sync.OnceValues(lease.NewWatcher), make(map[inodeKey]*leasedFile)
}

func (t *leaseTable) close() {
	if t.started {
		if w, err := t.watcher(); err == nil {
			_ = w.Close() // it has no leases left
		}
	}
}

// Lease fails if the file is changing or is open for writing, if a change to it could go
// unseen, or if leases have a quarter of MaxDescriptors. broken is called at most once,
// perhaps before Lease returns. It must neither block, nor use the FS.
func (f File) Lease(broken func()) (*Lease, error) {
	if !f.vol.leasable || f.mustBe(Regular) != nil || f.covered() {
		return nil, unix.EOPNOTSUPP
	}
	if !f.inode.change.TryRLock() {
		return nil, unix.EAGAIN
	}
	defer f.inode.change.RUnlock()
	t := &f.vol.fs.leases
	l, first, err := t.join(f.node, broken)
	if first {
		if err = l.file.take(f.node); err != nil {
			l.Release()
			return nil, err
		}
	}
	return l, err
}

func (t *leaseTable) join(n *node, broken func()) (l *Lease, first bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	file := t.files[n.inode.key]
	switch first = file == nil; {
	case first && t.nodes.leases.Load() >= t.nodes.limit/4:
		return nil, false, unix.EMFILE
	case first:
		file = &leasedFile{table: t, key: n.inode.key, export: n.vol.export, fd: -1, holders: make(map[*Lease]struct{}), free: make(chan struct{})}
		t.files[file.key], t.started = file, true
		t.nodes.leases.Add(1)
		t.nodes.opened()
	case file.broken || file.kernel == nil:
		return nil, false, unix.EAGAIN
	}
	l = &Lease{file, broken}
	file.holders[l] = struct{}{}
	return l, first, nil
}

func (file *leasedFile) take(n *node) error {
	t := file.table
	w, err := t.watcher()
	if err != nil {
		return err
	}
	fd, err := n.vol.fs.proc.reopen(n.fd, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	kernel, err := w.Take(fd, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		file.breakAll()
	})
	t.mu.Lock()
	file.fd, file.kernel = fd, kernel
	t.mu.Unlock()
	if err != nil {
		return err
	}
	// Nothing would tell of a removal that came before the watch.
	if attr, err := attrOf(fd, 0); err != nil || attr.Nlink == 0 {
		return unix.ESTALE
	}
	return nil
}

func (file *leasedFile) breakAll() {
	if !file.broken {
		file.broken = true
		for l := range file.holders {
			l.broken()
		}
	}
}

// Release ends the lease. It may be called more than once.
func (l *Lease) Release() {
	file := l.file
	file.table.mu.Lock()
	delete(file.holders, l)
	last := len(file.holders) == 0
	file.broken = file.broken || last
	file.table.mu.Unlock()
	if last {
		file.giveUp()
	}
}

// giveUp lets go of a file that is broken.
func (file *leasedFile) giveUp() {
	t := file.table
	t.mu.Lock()
	fd, kernel, mine := file.fd, file.kernel, file.export != nil
	file.fd, file.kernel, file.export = -1, nil, nil
	t.mu.Unlock()
	if !mine {
		return
	}
	if kernel != nil {
		kernel.Release()
	}
	if fd >= 0 {
		unix.Close(fd)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.files, file.key)
	t.nodes.leases.Add(-1)
	t.nodes.open.Add(-1)
	close(file.free)
}

// Path returns the file's name, or "" if the kernel knows none.
func (l *Lease) Path() string {
	l.file.table.mu.Lock()
	defer l.file.table.mu.Unlock()
	if path, _ := pathOf(l.file.fd); path != "/" {
		return path
	}
	return ""
}

// BreakOutdatedLeases breaks the leases of exports that have been removed, and closes their
// files without waiting for the holders, so that their disks can be unmounted.
func (fs *FS) BreakOutdatedLeases() {
	var outdated []*leasedFile
	t := &fs.leases
	t.mu.Lock()
	for _, file := range t.files {
		if file.kernel != nil && file.export.removed.Load() {
			file.breakAll()
			outdated = append(outdated, file)
		}
	}
	t.mu.Unlock()
	for _, file := range outdated {
		file.giveUp()
	}
}

// An Embargo stands in for the leases of the run before this one.
type Embargo interface {
	// Active reports whether it may hold any file. It is asked before each write.
	Active() bool
	// Holds reports whether a regular file with that ctime must not change yet.
	Holds(file Identity, ctime Time) bool
}

// SetEmbargo makes the changes that e holds back fail with EAGAIN. Locks are no changes.
func (fs *FS) SetEmbargo(e Embargo) { fs.leases.embargo.Store(&e) }

func (t *leaseTable) activeEmbargo() Embargo {
	if e := t.embargo.Load(); e != nil && (*e).Active() {
		return *e
	}
	return nil
}

// writer is acquire for a change of the file's data.
func (n *node) writer(c *Call) (descriptorRef, error) {
	if e := n.vol.fs.leases.activeEmbargo(); e != nil {
		if attr, err := n.stat(); err == nil && e.Holds(Identity{n.inode.key}, attr.Ctime) {
			return descriptorRef{}, unix.EAGAIN
		}
	}
	return n.acquire(c, forWriting)
}

// makeWay comes before any other change to a file.
func (t *leaseTable) makeWay(key inodeKey, attr *Attr) error {
	if attr.Type != Regular {
		return nil
	}
	if e := t.activeEmbargo(); e != nil && e.Holds(Identity{key}, attr.Ctime) {
		return unix.EAGAIN
	}
	return t.breakLeases(key)
}

// breakLeases returns once a file has none.
func (t *leaseTable) breakLeases(key inodeKey) error {
	if t.nodes.leases.Load() == 0 {
		return nil
	}
	t.mu.Lock()
	file := t.files[key]
	if file != nil {
		file.breakAll()
	}
	t.mu.Unlock()
	if file == nil {
		return nil
	}
	select {
	case <-file.free:
		return nil
	case <-time.After(LeasePatience):
		return unix.EAGAIN
	}
}
