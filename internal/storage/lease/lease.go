// Package lease tells when a program on this host is about to change a file, or has changed it.
//
// A [Lease] has two parts. The kernel's read lease holds up an open for writing or a
// truncate until the Lease is released, or for fs.lease-break-time (45 s by default).
// An inotify watch reports what that misses, just after it has happened: a change of the
// mode, the owners, the mtime, the extended attributes or the file's names. Neither
// notices a read, a new atime, or the renaming of a directory above the file.
//
// The package needs /proc.
package lease

import (
	"errors"
	"os"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// watchedEvents includes IN_MODIFY for a new mtime that comes without a new atime. A
// watch ends with its first event, so that one busy file cannot fill the queue.
const watchedEvents = unix.IN_ATTRIB | unix.IN_MODIFY | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF | unix.IN_ONESHOT | unix.IN_MASK_CREATE

// A Watcher holds leases. It takes one thread and one inotify instance, and is safe for concurrent use.
type Watcher struct {
	inotify, signals, stop int // descriptors
	thread                 int // which gets the signals
	stopped                chan struct{}
	closing                sync.Once

	// mu is held while a lease is set or removed, so that no event finds it
	// half made, and while one is broken, so that Release waits for that.
	mu      sync.Mutex
	byFD    map[int]*Lease
	byWatch map[int]*Lease
	err     error // why no more leases can be taken
}

// A Lease watches one file.
type Lease struct {
	w         *Watcher
	fd, watch int
	broken    func() // nil once it was called
}

// Take watches the regular file of fd, on a filesystem where that [Works]. fd is a read-only open file
// description which nothing else uses, and which the caller closes after Release. A file has at most one
// Lease in a Watcher. Only later changes are seen, so read the attributes after Take.
//
// broken is called at most once, possibly before Take returns, and never after Release
// has. It must not block, call the Watcher or a Lease, or wait for a lock that is held around such a call.
//
// The error is EAGAIN if the file is open for writing, EACCES if the thread neither owns it
// nor has CAP_LEASE or if it may not read it, and ENOSPC at the limit of inotify watches.
func (w *Watcher) Take(fd int, broken func()) (*Lease, error) {
	if err := w.directSignal(fd); err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil {
		return nil, w.err
	}
	if err := setLease(fd, unix.F_RDLCK); err != nil {
		return nil, err
	}
	watch, err := unix.InotifyAddWatch(w.inotify, "/proc/self/fd/"+strconv.Itoa(fd), watchedEvents)
	if err != nil {
		_ = setLease(fd, unix.F_UNLCK)
		return nil, err
	}
	l := &Lease{w: w, fd: fd, watch: watch, broken: broken}
	w.byFD[fd], w.byWatch[watch] = l, l
	return l, nil
}

// Works reports whether a filesystem is known to be local. Some others accept a lease, and miss what other hosts do.
func Works(s *unix.Statfs_t) bool {
	switch uint32(s.Type) {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC:
		return true
	}
	return false
}

// directSignal has a break of fd's lease reported to the Watcher's thread, with fd's number.
func (w *Watcher) directSignal(fd int) error {
	const ownerIsThread = 0 // F_OWNER_TID
	owner := struct{ kind, id int32 }{ownerIsThread, int32(w.thread)}
	if _, _, errno := unix.Syscall(unix.SYS_FCNTL, uintptr(fd), unix.F_SETOWN_EX, uintptr(unsafe.Pointer(&owner))); errno != 0 {
		return errno
	}
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETSIG, int(breakSignal))
	return err
}

func setLease(fd, kind int) error {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, kind)
	return err
}

// Release ends the lease, and lets a program that waits for it go on. It may be called again.
// Without CAP_LEASE, a file that has got another owner stays leased until its descriptor is closed.
func (l *Lease) Release() {
	l.w.mu.Lock()
	defer l.w.mu.Unlock()
	if l.w.byFD[l.fd] == l {
		l.remove()
	}
}

// remove ignores errors, because the kernel may have ended either part already. The caller holds mu.
func (l *Lease) remove() {
	delete(l.w.byFD, l.fd)
	delete(l.w.byWatch, l.watch)
	_, _ = unix.InotifyRmWatch(l.w.inotify, uint32(l.watch))
	_ = setLease(l.fd, unix.F_UNLCK)
}

// notify reports the break, unless that was done before. The caller holds mu.
func (l *Lease) notify() {
	if broken := l.broken; broken != nil {
		l.broken = nil
		broken()
	}
}

// notifyIfContested reports a break only if the kernel has begun one. A signal may be
// about an earlier lease whose descriptor had the same number. The caller holds mu.
func (l *Lease) notifyIfContested() {
	if kind, err := unix.FcntlInt(uintptr(l.fd), unix.F_GETLEASE, 0); err != nil || kind != unix.F_RDLCK {
		l.notify()
	}
}

// NewWatcher returns a Watcher, which the caller closes.
func NewWatcher() (*Watcher, error) {
	w := &Watcher{stopped: make(chan struct{}), byFD: make(map[int]*Lease), byWatch: make(map[int]*Lease)}
	var errs [3]error
	w.inotify, errs[0] = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	w.signals, errs[1] = unix.Signalfd(-1, watchedSignals(), unix.SFD_NONBLOCK|unix.SFD_CLOEXEC)
	w.stop, errs[2] = unix.Eventfd(0, unix.EFD_CLOEXEC)
	err := errors.Join(os.NewSyscallError("inotify_init1", errs[0]), os.NewSyscallError("signalfd", errs[1]), os.NewSyscallError("eventfd", errs[2]))
	if err == nil {
		started := make(chan error)
		go w.run(started)
		err = <-started
	}
	if err != nil {
		return nil, errors.Join(err, w.closeDescriptors())
	}
	return w, nil
}

// Close breaks and ends the leases that are left. After it, Take fails with [os.ErrClosed].
func (w *Watcher) Close() (err error) {
	w.closing.Do(func() {
		w.mu.Lock()
		w.err = os.ErrClosed
		for _, l := range w.byFD {
			l.notify()
			l.remove()
		}
		w.mu.Unlock()
		if _, err = unix.Write(w.stop, []byte{0: 1, 7: 0}); err == nil { // any count but 0 will do
			<-w.stopped
			err = w.closeDescriptors()
		}
	})
	return err
}

func (w *Watcher) closeDescriptors() (err error) {
	for _, fd := range [...]int{w.inotify, w.signals, w.stop} {
		if fd >= 0 {
			err = errors.Join(err, unix.Close(fd))
		}
	}
	return err
}
