package locks

import (
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// The answer must be given while the lock is held, or a death right after it would go unseen.
func TestOthersAreAskedAfterTheLockIsTaken(t *testing.T) {
	var s *site
	asked := 0
	s = newSite(t, Config{OthersMayReclaim: func() bool {
		asked++
		is(t, hold(s.local(), unix.F_RDLCK, 0, 1), unix.EAGAIN)
		return false
	}})
	f := s.file("f")
	is(t, s.Lock(f, exclusive(alice, 0, 9), nil), nil)
	is(t, s.Lock(f, shared(alice, 0, 4), nil), nil) // it gains nothing
	s.expect([]Lock{shared(alice, 0, 4), exclusive(alice, 5, 9)})
	if asked != 1 {
		t.Errorf("asked %d times", asked)
	}
}

func TestALockIsGivenBackWhileOthersMayReclaim(t *testing.T) {
	var others atomic.Bool
	s := newSite(t, Config{OthersMayReclaim: others.Load})
	f, local := s.file("f"), s.local()
	had := []Lock{shared(alice, 0, 4), exclusive(alice, 10, 14)}
	for _, l := range had {
		is(t, s.Lock(f, l, nil), nil)
	}
	others.Store(true)
	is(t, s.Lock(f, shared(alice, 0, 20), nil), ErrGrace)
	is(t, s.Lock(f, exclusive(alice, 0, 20), nil), ErrGrace)
	s.expect(had)
	is(t, hold(local, unix.F_RDLCK, 0, 10), nil)
	is(t, hold(local, unix.F_RDLCK, 10, 1), unix.EAGAIN)
	if !s.Grace().Active() || s.Grace().Own() {
		t.Error("the grace period is not that of the others")
	}

	f.Reclaim = true
	is(t, s.Lock(f, exclusive(bob, 30, 39), nil), nil)
	is(t, s.Lock(f, exclusive(bob, 7, 7), nil), ErrLeftover)
	is(t, s.Lock(f, exclusive(bob, 10, 10), nil), ErrConflict)
}

func TestAWaiterDoesNotGetADeadServersLock(t *testing.T) {
	var others atomic.Bool
	s := newSite(t, Config{OthersMayReclaim: others.Load})
	f, dead := s.file("f"), s.local()
	is(t, hold(dead, unix.F_WRLCK, 0, 0), nil)
	grants := s.wait(f, exclusive(alice, 0, 9))
	others.Store(true)
	dead.Close()
	wait.Eventually(t, "the waiter has tried", s.Grace().Active)
	s.expect(nil, exclusive(alice, 0, 9))

	others.Store(false)
	s.Grace().WaitForOthers(false)
	receive(t, grants).Keep()
	s.expect([]Lock{exclusive(alice, 0, 9)})
}
