package locks

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

func TestNewRange(t *testing.T) {
	for _, c := range []struct {
		offset, length uint64
		want           Range
		ok             bool
	}{
		{0, 0, Range{0, MaxOffset}, true},
		{5, 1, Range{5, 5}, true},
		{MaxOffset, 1, Range{MaxOffset, MaxOffset}, true},
		{0, MaxOffset + 1, Range{0, MaxOffset}, true},
		{MaxOffset, 2, Range{}, false},
		{MaxOffset + 1, 0, Range{}, false},
		{2, math.MaxUint64, Range{}, false},
	} {
		if got, ok := NewRange(c.offset, c.length); got != c.want || ok != c.ok {
			t.Errorf("NewRange(%d, %d) = %v, %v", c.offset, c.length, got, ok)
		}
	}
}

func TestLocalPrograms(t *testing.T) {
	s := newSite(t, Config{})
	f, local := s.file("f"), s.local()
	is(t, s.Lock(f, exclusive(alice, 0, 9), nil), nil)
	s.local().Close() // which would drop a traditional lock
	is(t, hold(local, unix.F_RDLCK, 9, 1), unix.EAGAIN)

	is(t, unix.FcntlFlock(local.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 10, Len: 5}), nil)
	held, err := s.Test(f, shared(alice, 0, 20))
	is(t, err, nil)
	if want := exclusive(Owner{OwnerID: localProcess(os.Getpid())}, 10, 14); held == nil || *held != want {
		t.Fatalf("found %v, want %v", held, want)
	}
	s.local().Close()
	is(t, hold(local, unix.F_WRLCK, 10, 5), nil)
	is(t, s.Lock(f, shared(bob, 12, 20), nil), ErrConflict)
	grants := s.wait(f, shared(bob, 12, 20))
	is(t, hold(local, unix.F_UNLCK, 0, 0), nil)
	receive(t, grants).Keep()
	s.expect([]Lock{exclusive(alice, 0, 9), shared(bob, 12, 20)})
}

func TestLocalLockBehindAClients(t *testing.T) {
	s := newSite(t, Config{})
	f, local := s.file("f"), s.local()
	is(t, s.Lock(f, shared(alice, 0, 0), nil), nil)
	is(t, hold(local, unix.F_RDLCK, 0, 1), nil)
	grants := s.wait(f, exclusive(bob, 0, 0))
	is(t, s.Unlock(f.Key, alice, Range{0, 0}), nil)
	s.expect(nil, exclusive(bob, 0, 0))
	is(t, hold(local, unix.F_UNLCK, 0, 0), nil)
	receive(t, grants)
}

func TestTwoTablesExcludeEachOther(t *testing.T) {
	s := newSite(t, Config{})
	f, second := s.file("f"), New(Config{})
	is(t, second.Lock(f, exclusive(alice, 0, 0), nil), nil)
	grants := s.wait(f, exclusive(bob, 0, 0))
	second.Close()
	receive(t, grants)
}

func TestOneFileUnderTwoKeys(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, os.Link(s.path("f"), s.path("g")), nil)
	g := s.file("g")
	is(t, s.Lock(f, exclusive(alice, 0, 4), nil), nil)
	is(t, s.Lock(g, exclusive(alice, 3, 9), nil), nil)
	s.expect([]Lock{exclusive(alice, 0, 9)})
}

func TestLockOutlivesName(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
	is(t, os.Rename(s.path("f"), s.path("g")), nil)
	if got := s.List()[0].Path; got != s.path("g") {
		t.Errorf("listed as %s", got)
	}
	is(t, os.Remove(s.path("g")), nil)
	is(t, s.Lock(f, exclusive(bob, 1, 1), nil), unix.ENOENT)
	is(t, s.Unlock(f.Key, alice, Range{0, MaxOffset}), nil)
	s.expectEmpty(t)
}

func TestFailedUpgradeKeepsLock(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, s.Lock(f, shared(alice, 0, 9), nil), nil)
	refusing := File{Key: f.Key, Open: func(bool) (Descriptor, error) { return nil, unix.EMFILE }}
	is(t, s.Lock(refusing, exclusive(alice, 0, 9), nil), unix.EMFILE)
	is(t, hold(s.local(), unix.F_WRLCK, 0, 1), unix.EAGAIN)
	s.expect([]Lock{shared(alice, 0, 9)})
}

func TestGrants(t *testing.T) {
	// Bob has a shared lock, and is granted a wider, exclusive one. Carol is next.
	had, wanted, next := shared(bob, 2, 3), exclusive(bob, 0, 9), exclusive(carol, 0, 0)
	for name, c := range map[string]struct {
		act   func(*site, File, *Grant)
		keeps bool
	}{
		"revoked":   {func(_ *site, _ File, g *Grant) { g.Revoke() }, false},
		"cancelled": {func(s *site, f File, g *Grant) { s.Cancel(f.Key, wanted); g.Keep() }, false},
		"kept":      {func(_ *site, _ File, g *Grant) { g.Keep(); g.Revoke() }, true},
		"asked for again": {func(s *site, f File, g *Grant) {
			is(s.tb, s.Lock(f, wanted, nil), nil)
			g.Revoke()
		}, true},
		"cancelled too late": {func(s *site, f File, g *Grant) {
			if g.Keep(); !s.Cancel(f.Key, wanted) {
				s.tb.Error("Cancel does not say that the lock is held")
			}
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, Config{})
			f := s.file("f")
			is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
			is(t, s.Lock(f, had, nil), nil)
			grants := s.wait(f, wanted)
			s.wait(f, next)
			is(t, s.Unlock(f.Key, alice, Range{0, 0}), nil)
			g := receive(t, grants)
			c.act(s, f, g)
			<-g.Settled()
			if c.keeps {
				s.expect([]Lock{wanted}, next)
			} else {
				s.expect([]Lock{next, had})
			}
		})
	}
}

func TestDeadlock(t *testing.T) {
	s := newSite(t, Config{})
	a, b, c := s.file("a"), s.file("b"), s.file("c")
	is(t, s.Lock(a, exclusive(alice, 0, 0), nil), nil)
	is(t, s.Lock(b, exclusive(bob, 0, 0), nil), nil)
	is(t, s.Lock(c, exclusive(carol, 0, 0), nil), nil)
	s.wait(b, exclusive(alice, 0, 0))
	s.wait(c, exclusive(bob, 0, 0))
	is(t, s.Lock(a, exclusive(carol, 0, 0), func(*Grant) {}), ErrDeadlock)
	s.Cancel(c.Key, exclusive(bob, 0, 0))
	s.wait(a, exclusive(carol, 0, 0))
}

func TestNoGrantInGracePeriod(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
	s.wait(f, exclusive(bob, 0, 0))
	s.Grace().Hold()
	is(t, s.Unlock(f.Key, alice, Range{0, 0}), nil)
	s.expect(nil, exclusive(bob, 0, 0))
	s.Grace().Start() // nobody is awaited, so it ends
	s.expect([]Lock{exclusive(bob, 0, 0)})
}

func TestLimit(t *testing.T) {
	s := newSite(t, Config{Limit: 3})
	f, g, sibling := s.file("f"), s.file("g"), process(1, 9)
	is(t, s.Lock(f, exclusive(bob, 100, 100), nil), nil)
	is(t, s.Lock(f, exclusive(alice, 0, 9), nil), nil)
	is(t, s.Share(g, alice, Share{Access: Read}), nil)
	s.wait(f, shared(sibling, 100, 100))
	if got, want := s.Stats(), (Stats{Held: 3, Waiting: 1, Clients: 2, Descriptors: 4}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}

	is(t, s.Lock(g, shared(sibling, 0, 0), nil), ErrLimit)
	is(t, s.Lock(f, shared(alice, 100, 100), func(*Grant) {}), ErrLimit)
	is(t, s.Share(f, alice, Share{}), ErrLimit)
	is(t, s.Unlock(f.Key, alice, Range{5, 5}), ErrLimit)
	is(t, hold(s.local(), unix.F_RDLCK, 5, 1), unix.EAGAIN)

	is(t, s.Lock(f, exclusive(alice, 10, 19), nil), nil) // it merges
	s.wait(f, shared(sibling, 100, 100))                 // the same again
	is(t, s.Lock(g, shared(bob, 0, 0), nil), nil)
	s.Unshare(g.Key, alice)
	is(t, s.Unlock(f.Key, alice, Range{5, 5}), nil)
}

func TestDescriptorLimit(t *testing.T) {
	s := newSite(t, Config{Descriptors: 1})
	f := s.file("f")
	is(t, s.Lock(f, shared(alice, 0, 0), nil), nil)
	is(t, s.Lock(s.file("g"), shared(alice, 0, 0), nil), ErrLimit)
	is(t, s.Lock(f, shared(process(1, 9), 0, 0), nil), ErrLimit)
	is(t, s.Lock(f, exclusive(alice, 5, 5), nil), nil)
	is(t, s.Lock(f, shared(bob, 0, 0), nil), nil)
}

func TestShares(t *testing.T) {
	s := newSite(t, Config{})
	f := s.file("f")
	is(t, s.Share(f, alice, Share{Access: Read, Deny: Write}), nil)
	is(t, s.Share(f, bob, Share{Access: Write}), ErrConflict)
	is(t, s.Share(f, bob, Share{Deny: Read}), ErrConflict)
	is(t, s.Share(f, bob, Share{Access: Read, Deny: Write}), nil)
	s.Unshare(f.Key, bob)
	is(t, s.Share(f, alice, Share{Access: Write, Deny: Read | Write}), nil)
	if n := s.Release(s.Clients(alice.Addr)...); n != 1 {
		t.Errorf("released %d", n)
	}
	s.expectEmpty(t)
}

func TestReleaseByName(t *testing.T) {
	s := newSite(t, Config{})
	f, neighbour := s.file("f"), alice
	neighbour.ClientID = hostname("behind the same router")
	is(t, s.Lock(f, exclusive(alice, 0, 0), nil), nil)
	is(t, s.Lock(f, exclusive(neighbour, 1, 1), nil), nil)
	s.Release(alice.Client)
	s.expect([]Lock{exclusive(neighbour, 1, 1)})
	if len(s.Clients(alice.Addr)) == 0 || len(s.Clients(bob.Addr)) != 0 {
		t.Error("Uses is wrong")
	}
}

// The race detector is a second judge of whether the counter was guarded.
func TestMutualExclusion(t *testing.T) {
	const workers, rounds = 8, 300
	s := newSite(t, Config{})
	f, counter := s.file("f"), 0
	var all sync.WaitGroup
	for i := range byte(workers) {
		all.Go(func() {
			l, grants := exclusive(process(i/2, uint32(i)), 0, MaxOffset), make(chan *Grant, 1)
			for range rounds {
				err := s.Lock(f, l, func(g *Grant) { grants <- g })
				if errors.Is(err, ErrQueued) {
					(<-grants).Keep()
					err = nil
				}
				counter++
				if err := errors.Join(err, s.Unlock(f.Key, l.Owner, l.Range)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
	if counter != workers*rounds {
		t.Errorf("counted %d", counter)
	}
	s.expectEmpty(t)
}

// BenchmarkOneMore takes and frees a lock, in a table that has 20 on each file.
func BenchmarkOneMore(b *testing.B) {
	const perFile = 20
	for _, held := range []int{1000, 100_000} {
		s := newSite(b, Config{Limit: math.MaxInt})
		files := make([]File, held/perFile)
		for i := range files {
			files[i] = s.file(fmt.Sprint(i))
			for j := range int64(perFile) {
				is(b, s.Lock(files[i], exclusive(alice, 2*j, 2*j), nil), nil)
			}
		}
		for _, owner := range []Owner{alice, bob} {
			b.Run(fmt.Sprintf("held=%d/opens=%v", held, owner != alice), func(b *testing.B) {
				l := exclusive(owner, 100, 100)
				for i := 0; b.Loop(); i++ {
					f := files[i%len(files)]
					if err := errors.Join(s.Lock(f, l, nil), s.Unlock(f.Key, owner, l.Range)); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
		b.Run(fmt.Sprintf("held=%d/fcntl", held), func(b *testing.B) { // the kernel's share
			descriptors := make([]Descriptor, len(files))
			for i, f := range files {
				descriptors[i] = s.byKey[f.Key].holdings[alice].descriptor
			}
			for i := 0; b.Loop(); i++ {
				d, r := descriptors[i%len(files)], Range{100, 100}
				if err := errors.Join(setLock(d, span{r, Exclusive}), setLock(d, span{r, unlocked})); err != nil {
					b.Fatal(err)
				}
			}
		})
		if n := s.Stats().Held; n != held {
			b.Fatalf("%d locks are held", n)
		}
		s.Close()
	}
}

// BenchmarkHandOver passes a lock on, with many in the queue for it.
func BenchmarkHandOver(b *testing.B) {
	for _, waiters := range []uint32{10, 1000} {
		b.Run(fmt.Sprint("waiters=", waiters), func(b *testing.B) {
			s := newSite(b, Config{})
			f, holder := s.file("f"), alice
			wait := func(o Owner) {
				is(b, s.Lock(f, exclusive(o, 0, 0), func(*Grant) { holder = o }), ErrQueued)
			}
			is(b, s.Lock(f, exclusive(holder, 0, 0), nil), nil)
			for pid := range waiters {
				wait(process(2, pid))
			}
			for b.Loop() {
				last := holder
				is(b, s.Unlock(f.Key, last, Range{}), nil)
				wait(last)
			}
		})
	}
}

type otherProtocol struct{ hostname }

func TestProtocolsShareAnAddressButNoClient(t *testing.T) {
	s := newSite(t, Config{Limit: 2})
	f, namesake := s.file("f"), alice
	namesake.ClientID = otherProtocol{hostname(alice.Name())}
	is(t, s.Lock(f, exclusive(alice, 0, 9), nil), nil)
	is(t, s.Lock(f, exclusive(namesake, 0, 9), nil), ErrConflict)
	is(t, s.Lock(f, exclusive(namesake, 20, 29), nil), nil)
	is(t, s.Lock(f, exclusive(namesake, 40, 49), nil), ErrLimit)
	s.Release(alice.Client)
	s.expect([]Lock{exclusive(namesake, 20, 29)})
}
