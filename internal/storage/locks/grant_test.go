package locks

import (
	"testing"

	"golang.org/x/sys/unix"
)

// Until Bob accepts the shared lock, he believes that his exclusive one stands.
func TestGrantDowngradesOnlyOnceAccepted(t *testing.T) {
	had, wanted, next := exclusive(bob, 0, 4), shared(bob, 0, 9), shared(carol, 0, 0)
	for _, accepts := range []bool{false, true} {
		s := newSite(t, Config{})
		f := s.file("f")
		is(t, s.Lock(f, had, nil), nil)
		is(t, s.Lock(f, exclusive(alice, 9, 9), nil), nil)
		grants := s.wait(f, wanted)
		s.wait(f, next)
		is(t, s.Unlock(f.Key, alice, Range{9, 9}), nil)
		g := receive(t, grants)
		is(t, hold(s.local(), unix.F_RDLCK, 0, 1), unix.EAGAIN)
		is(t, hold(s.local(), unix.F_WRLCK, 9, 1), unix.EAGAIN)
		if accepts {
			g.Keep()
			s.expect([]Lock{wanted, next})
		} else {
			s.Cancel(f.Key, wanted)
			s.expect([]Lock{had}, next)
		}
	}
}

func TestGrantInPartsIsAllOrNothing(t *testing.T) {
	s := newSite(t, Config{})
	f, local := s.file("f"), s.local()
	had, wanted := exclusive(bob, 4, 5), shared(bob, 0, 9)
	is(t, s.Lock(f, had, nil), nil)
	is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
	is(t, hold(local, unix.F_WRLCK, 9, 1), nil)
	grants := s.wait(f, wanted)
	is(t, s.Unlock(f.Key, alice, Range{0, 0}), nil)
	s.expect([]Lock{had}, wanted)
	local.Close()
	receive(t, grants).Keep()
	s.expect([]Lock{wanted})
}

// Another thread of Bob's acts on part of a range that he does not know he has.
func TestOwnerActsBeforeItHearsOfItsGrant(t *testing.T) {
	wanted := exclusive(bob, 0, 9)
	for name, c := range map[string]struct {
		act  func(*site, File) error
		left []Lock
	}{
		"unlocks": {func(s *site, f File) error { return s.Unlock(f.Key, bob, Range{2, 3}) }, nil},
		"locks":   {func(s *site, f File) error { return s.Lock(f, shared(bob, 2, 5), nil) }, []Lock{shared(bob, 2, 5)}},
	} {
		for _, cancels := range []bool{true, false} {
			t.Run(name, func(t *testing.T) {
				s := newSite(t, Config{})
				f := s.file("f")
				is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
				is(t, s.Lock(f, shared(bob, 2, 3), nil), nil)
				grants := s.wait(f, wanted)
				is(t, s.Unlock(f.Key, alice, Range{0, 0}), nil)
				first := receive(t, grants)
				is(t, c.act(s, f), nil)
				<-first.Settled()
				if cancels {
					s.Cancel(f.Key, wanted)
					s.expect(c.left)
					return
				}
				s.expect([]Lock{wanted})
				receive(t, grants).Keep()
			})
		}
	}
}

func TestOverlappingWaitsOfOneOwner(t *testing.T) {
	s := newSite(t, Config{})
	f, one, other := s.file("f"), exclusive(bob, 0, 5), exclusive(bob, 5, 9)
	is(t, s.Lock(f, exclusive(alice, 5, 5), nil), nil)
	s.wait(f, one)
	grants := s.wait(f, other)
	is(t, s.Unlock(f.Key, alice, Range{5, 5}), nil)
	s.Cancel(f.Key, one)
	receive(t, grants).Keep()
	s.expect([]Lock{other})
}

// Linux ends a wait with UNLOCK if it is interrupted after a DENIED_GRACE_PERIOD.
func TestUnlockEndsTheWaitForItsRange(t *testing.T) {
	s := newSite(t, Config{})
	f, held := s.file("f"), exclusive(alice, 0, 9)
	is(t, s.Lock(f, held, nil), nil)
	s.wait(f, exclusive(bob, 0, 9))
	s.wait(f, exclusive(bob, 0, 4))
	is(t, s.Unlock(f.Key, bob, Range{0, 9}), nil)
	s.expect([]Lock{held}, exclusive(bob, 0, 4))
}

// Two readers want to upgrade, and at first both wait for a third.
func TestDeadlockThatFormsLater(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, s.Lock(f, shared(carol, 0, 0), nil), nil)
	s.wait(f, exclusive(alice, 0, 0))
	s.wait(f, exclusive(bob, 0, 0))
	is(t, s.Lock(f, shared(alice, 0, 0), nil), nil)
	is(t, s.Lock(f, shared(bob, 0, 0), nil), nil)
	is(t, s.Unlock(f.Key, carol, Range{0, 0}), nil)
	is(t, s.Lock(f, exclusive(bob, 0, 0), func(*Grant) {}), ErrDeadlock)
	s.expect([]Lock{shared(alice, 0, 0), shared(bob, 0, 0)}, exclusive(alice, 0, 0))
}

// Bob may have accepted the lock, although no answer has said so.
func TestOfferedGrantIsNotTakenBack(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
	grants := s.wait(f, exclusive(bob, 0, 9))
	is(t, s.Unlock(f.Key, alice, Range{0, 0}), nil)
	g := receive(t, grants)
	if !g.Offer() {
		t.Fatal("the grant is settled")
	}
	is(t, s.Unlock(f.Key, bob, Range{0, 4}), nil)
	if s.expect([]Lock{exclusive(bob, 5, 9)}); g.Offer() {
		t.Error("a lock with a hole is offered")
	}
}
