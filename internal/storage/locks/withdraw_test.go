package locks

import (
	"slices"
	"testing"
)

func TestWithdrawEndsOnlyWhatCameByItsKeys(t *testing.T) {
	s := newSite(t, Config{})
	f, other := s.file("f"), s.file("g")
	alias := File{Key: "f, by another export", Open: f.Open}
	is(t, s.Lock(f, exclusive(alice, 0, 9), nil), nil)
	is(t, s.Lock(f, exclusive(alice, 20, 29), nil), nil)
	is(t, s.Lock(other, exclusive(alice, 0, 1), nil), nil)
	is(t, s.Lock(f, exclusive(bob, 40, 49), nil), nil)
	is(t, s.Lock(alias, exclusive(bob, 60, 69), nil), nil)
	grants := s.wait(alias, exclusive(carol, 0, 0))

	gone := func(k Key) bool { return k == f.Key }
	if losses := s.Withdraw(gone); !slices.Equal(losses, []Loss{{alice.Client, f.Key, 2}}) {
		t.Errorf("got %v", losses)
	}
	receive(t, grants).Keep()
	s.expect([]Lock{exclusive(carol, 0, 0), exclusive(bob, 40, 49), exclusive(bob, 60, 69), exclusive(alice, 0, 1)})
	if losses, open := s.Withdraw(gone), s.descriptors.Load(); losses != nil || open != 3 {
		t.Errorf("the second time: %v, with %d descriptors", losses, open)
	}
}
