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
	s.impersonates = has(capsToImpersonate) && p.run(&Cred{UID: 1, GID: 1}, func() error { return nil }) == nil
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

func (c *Cred) equal(o *Cred) bool {
	return c.UID == o.UID && c.GID == o.GID && slices.Equal(c.Groups, o.Groups)
}

func (c *Cred) set(o *Cred) {
	c.UID, c.GID, c.Groups = o.UID, o.GID, append(c.Groups[:0], o.Groups...)
}

// as runs f with the identity c. f must start no goroutine and take no lock.
func (fs *FS) as(c *Cred, f func() error) error {
	if fs.self.is(c) {
		return f()
	}
	return fs.threads.run(c, f)
}

// A threadPool holds the threads that take on callers' identities. It has as
// many as calls need at once, so that a hung disk takes none from another.
type threadPool struct {
	caps     capabilities // of the process
	count    atomic.Int64
	handoffs atomic.Uint64
	running  sync.WaitGroup

	mu   sync.Mutex
	idle []*thread // by the time of their last use
}

// A thread belongs to the call that took it from the pool.
type thread struct {
	jobs chan func() error
	done chan error
	used instant
	want *Cred
	has  Cred // UID is noID while the thread is in no known state

	// A write has a job and arguments of its own, so that it allocates nothing.
	write    writing
	writeJob func() error
}

func (p *threadPool) run(c *Cred, f func() error) error {
	t := p.take(c)
	defer p.put(t)
	return t.do(f)
}

func (p *threadPool) write(c *Cred, w *writing) error {
	t := p.take(c)
	defer p.put(t)
	t.write = *w
	err := t.do(t.writeJob)
	w.count, t.write = t.write.count, writing{}
	return err
}

// take prefers a thread that has c's identity already.
func (p *threadPool) take(c *Cred) *thread {
	p.handoffs.Add(1)
	var t *thread
	p.mu.Lock()
	if len(p.idle) > 0 {
		best := len(p.idle) - 1
		for i, candidate := range slices.Backward(p.idle) {
			if candidate.has.equal(c) {
				best = i
				break
			}
		}
		t = p.idle[best]
		p.idle = slices.Delete(p.idle, best, best+1)
	}
	p.mu.Unlock()
	if t == nil {
		t = p.start()
	}
	t.want = c
	return t
}

func (p *threadPool) put(t *thread) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t.want, t.used = nil, now()
	p.idle = append(p.idle, t)
}

func (p *threadPool) start() *thread {
	t := &thread{jobs: make(chan func() error, 1), done: make(chan error, 1), has: Cred{UID: noID}}
	t.writeJob = t.write.run
	p.count.Add(1)
	p.running.Add(1)
	onOwnThread(func() {
		defer p.running.Done()
		defer p.count.Add(-1)
		for job := range t.jobs {
			t.done <- t.work(p.caps, job)
		}
	})
	return t
}

// A jobPanic carries a panic to the call's own goroutine, where it is confined.
type jobPanic struct{ error }

func (t *thread) do(job func() error) error {
	t.jobs <- job
	err := <-t.done
	if p, ok := err.(jobPanic); ok { //nolint:errorlint // work does not wrap it
		panic(p)
	}
	return err
}

func (t *thread) work(caps capabilities, job func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = jobPanic{fmt.Errorf("%v, on the caller's thread:\n%s", cause, debug.Stack())}
		}
	}()
	if err := t.become(caps); err != nil {
		return err
	}
	return job()
}

// become changes the filesystem ids only, so callers cannot signal or trace the thread.
func (t *thread) become(caps capabilities) error {
	c := t.want
	if c.UID == noID || c.GID == noID {
		return unix.EACCES
	}
	if t.has.equal(c) {
		return nil
	}
	t.has.UID = noID
	_, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(c.Groups)), uintptr(unsafe.Pointer(unsafe.SliceData(c.Groups))), 0)
	if errno == unix.ENOMEM {
		return errno
	}
	if c.UID != 0 {
		caps.effective = capsToSwitch
	}
	if errno != 0 || !setID(unix.SYS_SETFSGID, c.GID) || !setID(unix.SYS_SETFSUID, c.UID) || caps.apply() != nil {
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
	p.retire(math.MaxInt64)
	p.running.Wait()
}
