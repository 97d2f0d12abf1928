package localfs

import (
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	threadIdleTime = 30 * time.Second
	noID           = math.MaxUint32
)

// self is what the process is and may do.
type self struct {
	Cred
	impersonates bool
	opensHandles bool // with open_by_handle_at, for any file
	keepsSetID   bool // it has CAP_FSETID
	plainWrites  bool // its writes clear setuid bits and obey quota
}

func (p *threadPool) examineSelf() self {
	p.caps, _ = threadCapabilities()
	has := func(c capSet) bool { return p.caps.effective&c == c }
	s := self{
		Cred:         Cred{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())},
		opensHandles: has(1<<unix.CAP_DAC_READ_SEARCH) && inFirstUserNamespace(),
		keepsSetID:   has(1 << unix.CAP_FSETID),
		plainWrites:  p.caps.effective&capsThatTaintWrites == 0,
	}
	// The root of a user namespace with one id has the capabilities, and nobody to become.
	p.uid = s.UID
	s.impersonates = has(capsToImpersonate) && p.run(&Cred{UID: 1, GID: 1}, func() error {
		left, err := threadCapabilities()
		p.setsCaps = left.effective&^capsOfNoFile != 0
		return err
	}) == nil
	return s
}

func inFirstUserNamespace() bool {
	ids, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || slices.Equal(strings.Fields(string(ids)), []string{"0", "0", "4294967295"})
}

// is reports whether any thread can act for c as it is. nil stands for the server.
func (s *self) is(c *Cred) bool {
	return c == nil || !s.impersonates || c.UID == 0 && s.UID == 0 && c.GID == s.GID
}

// actor returns the user as whom the kernel sees c.
func (s *self) actor(c *Cred) uint32 {
	if s.impersonates {
		return c.UID
	}
	return s.UID
}

func (c *Cred) set(o *Cred) {
	c.UID, c.GID, c.Groups = o.UID, o.GID, append(c.Groups[:0], o.Groups...)
}

// ownThread returns the thread that c's call is running on, or nil. A copy of c has none.
func (c *Cred) ownThread() *thread {
	if c.home == c {
		return c.thread
	}
	return nil
}

// as runs f with the identity c. f must start no goroutine and take no lock. A call
// that [FS.Go] has not put on a thread waits for one here.
func (fs *FS) as(c *Cred, f func() error) error {
	if fs.self.is(c) {
		return f()
	}
	if t := c.ownThread(); t != nil {
		return t.as(f)
	}
	return fs.threads.run(c, f)
}

// A threadPool holds the threads that take on callers' identities. It has as
// many as calls need at once, so that a hung disk takes none from another.
type threadPool struct {
	uid  uint32       // of the process
	caps capabilities // likewise
	// setsCaps says that a change of the user leaves capabilities that it must not have.
	setsCaps bool

	count    atomic.Int64
	handoffs atomic.Uint64
	running  sync.WaitGroup

	mu     sync.Mutex
	idle   []*thread // by the time of their last use
	closed bool
}

// A thread runs one job at a time for its caller. It keeps the last caller's groups,
// and is that user only within as.
type thread struct {
	pool   *threadPool
	jobs   chan func()
	used   instant
	caller *Cred
	has    Cred // only the groups; GID is noID while they are in no known state
	acting bool
}

// start has job run on a thread for c, and does not wait.
func (p *threadPool) start(c *Cred, job func()) {
	t := p.take(c)
	t.caller, c.thread, c.home = c, t, c
	t.jobs <- job
}

// run runs f as c, and waits. A panic is carried to the caller's goroutine, where it is confined.
func (p *threadPool) run(c *Cred, f func() error) (err error) {
	own, panicked := &Cred{UID: c.UID, GID: c.GID, Groups: c.Groups}, make(chan error)
	p.start(own, func() {
		defer func() {
			if cause := recover(); cause != nil {
				panicked <- fmt.Errorf("%v, on the caller's thread:\n%s", cause, debug.Stack())
			}
			close(panicked)
		}()
		err = own.thread.as(f)
	})
	if cause := <-panicked; cause != nil {
		panic(cause)
	}
	return err
}

// take prefers a thread that has c's groups already.
func (p *threadPool) take(c *Cred) *thread {
	p.handoffs.Add(1)
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return p.newThread()
	}
	best := len(p.idle) - 1
	for i, candidate := range slices.Backward(p.idle) {
		if candidate.hasGroupsOf(c) {
			best = i
			break
		}
	}
	t := p.idle[best]
	p.idle = slices.Delete(p.idle, best, best+1)
	return t
}

func (p *threadPool) newThread() *thread {
	t := &thread{pool: p, jobs: make(chan func(), 1), has: Cred{GID: noID}}
	p.count.Add(1)
	p.running.Add(1)
	go onOwnThread(func() {
		defer p.running.Done()
		defer p.count.Add(-1)
		for job := range t.jobs {
			job()
			if !p.put(t) {
				return
			}
		}
	})
	return t
}

// put reports false if the pool is closed.
func (p *threadPool) put(t *thread) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.caller, t.used = nil, now(); !p.closed {
		p.idle = append(p.idle, t)
	}
	return !p.closed
}

func (t *thread) hasGroupsOf(c *Cred) bool {
	return t.has.GID == c.GID && slices.Equal(t.has.Groups, c.Groups)
}

// as changes the filesystem ids only, so callers cannot signal or trace the thread.
// Between two runs the thread is the server, to open handles.
func (t *thread) as(f func() error) error {
	c, p := t.caller, t.pool
	if t.acting {
		return f()
	}
	if err := t.joinGroups(c); err != nil {
		return err
	}
	t.acting = true
	defer func() {
		_, _, _ = unix.RawSyscall(unix.SYS_SETFSUID, uintptr(p.uid), 0, 0)
		if t.acting = false; p.setsCaps {
			_ = p.caps.apply() // after a failure the thread has fewer rights, and never more
		}
	}()
	caps := p.caps
	if c.UID != 0 {
		caps.effective = capsToSwitch
	}
	if !setID(unix.SYS_SETFSUID, c.UID) || p.setsCaps && caps.apply() != nil {
		return unix.EACCES
	}
	return f()
}

func (t *thread) joinGroups(c *Cred) error {
	if c.UID == noID || c.GID == noID {
		return unix.EACCES
	}
	if t.hasGroupsOf(c) {
		return nil
	}
	t.has.GID = noID
	_, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(c.Groups)), uintptr(unsafe.Pointer(unsafe.SliceData(c.Groups))), 0)
	if errno == unix.ENOMEM {
		return errno
	}
	if errno != 0 || !setID(unix.SYS_SETFSGID, c.GID) {
		return unix.EACCES
	}
	t.has.set(c)
	return nil
}

// setID calls twice, because setfsuid and setfsgid report only the id from before.
func setID(call uintptr, id uint32) bool {
	_, _, _ = unix.RawSyscall(call, uintptr(id), 0, 0)
	got, _, errno := unix.RawSyscall(call, uintptr(id), 0, 0)
	return errno == 0 && uint32(got) == id
}

// retire ends the threads that were last used before the given time.
func (p *threadPool) retire(before instant) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.idle) > 0 && p.idle[0].used < before {
		close(p.idle[0].jobs)
		p.idle = slices.Delete(p.idle, 0, 1)
	}
}

func (p *threadPool) close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.retire(forever)
	p.running.Wait()
}
