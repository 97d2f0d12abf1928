package localfs

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func withRings(t *testing.T) *site {
	s := impersonating(t)
	if !s.volume().usesRings() {
		t.Skip("changes of a directory take a thread here")
	}
	return s
}

func TestRingStructuresAreTheKernels(t *testing.T) {
	var s submission
	equal(t, [...]uintptr{unsafe.Sizeof(ringParams{}), unsafe.Sizeof(completion{}), unsafe.Sizeof(s), unsafe.Offsetof(s.as)},
		[...]uintptr{120, 16, 64, 42})
}

// changeEntries makes each kind of change as c, and checks whose the new files are.
func (s *site) changeEntries(c *Call, name string) {
	file, _, err := s.Create(c, s.root, []byte(name), &CreateHow{Mode: Guarded, Attr: Change{Set: SetMode, Mode: 0o640}})
	fails(s.t, err, nil)
	dir, _, err := s.Mkdir(c, s.root, []byte(name+".d"), &Change{Set: SetMode, Mode: 0o640 | 0o100})
	fails(s.t, err, nil)
	for _, a := range []Attr{file.Attr, dir.Attr} {
		equal(s.t, [3]uint32{a.UID, a.GID, a.Mode &^ 0o100}, [3]uint32{c.UID, c.GID, 0o640})
	}
	fails(s.t, third(s.Rename(c, s.root, []byte(name), &dir.Handle, []byte("moved"))), nil)
	fails(s.t, second(s.Rmdir(c, s.root, []byte(name+".d"))), unix.ENOTEMPTY)
	fails(s.t, second(s.Remove(c, &dir.Handle, []byte("moved"))), nil)
	fails(s.t, second(s.Rmdir(c, s.root, []byte(name+".d"))), nil)
}

func TestARingNeedsAThreadOnlyForANewCaller(t *testing.T) {
	s := withRings(t)
	before := s.Stats().Handoffs
	for _, c := range []*Call{ann, bob, ann, bob} {
		s.changeEntries(c, "f")
	}
	equal(t, s.Stats().Handoffs-before, 2)
}

func TestARingTellsCallersByAllTheirGroups(t *testing.T) {
	s := withRings(t)
	s.mkdirAll("d")
	must(t, os.Chown(s.path("d"), 0, 3000))
	must(t, os.Chmod(s.path("d"), 0o775))
	d := s.find("d")
	s.create(user(1001, 2001, 3000), d, "f", 0o600)
	fails(t, second(s.Remove(user(1001, 2001), d, []byte("f"))), unix.EACCES)
	fails(t, second(s.Remove(user(1001, 2001, 3001), d, []byte("f"))), unix.EACCES)
	must(t, second(s.Remove(user(1001, 3000), d, []byte("f"))))
}

func TestChangesGoOnWithFewRingsOrNone(t *testing.T) {
	for _, limit := range []int{0, 1, 8} {
		s := withRings(t)
		s.rings.limit = limit
		var calls sync.WaitGroup
		for i := range uint32(16) {
			calls.Go(func() { s.changeEntries(user(1000+i, 2000+i), fmt.Sprint(i)) })
		}
		calls.Wait()
		s.rings.retire(forever)
		equal(t, s.rings.count, 0)
	}
}

func TestAChangeOutlivesItsRing(t *testing.T) {
	s := withRings(t)
	s.changeEntries(ann, "f")
	// The kernel now refuses to take a request.
	must(t, unix.Dup3(int(s.proc), s.rings.idle[0].fd, unix.O_CLOEXEC))
	s.changeEntries(ann, "f")
	equal(t, s.rings.count, 1)
}

func TestAFullRingIsReplaced(t *testing.T) {
	s := withRings(t)
	for i := range uint32(maxPersonalities + 1) {
		fails(t, second(s.Remove(user(1+i, 1), s.root, []byte("none"))), unix.ENOENT)
	}
	equal(t, len(s.rings.idle[0].known), 1)
}

func TestARingWaitsThroughSignals(t *testing.T) {
	s := withRings(t)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, done := unix.Gettid(), make(chan struct{})
	var signals sync.WaitGroup
	defer signals.Wait()
	defer close(done)
	signals.Go(func() {
		for {
			select {
			case <-done:
				return
			default:
				_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
				runtime.Gosched()
			}
		}
	})
	for range 10 {
		s.changeEntries(ann, "f")
	}
}
