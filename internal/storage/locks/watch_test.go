package locks

import (
	"testing"
)

func TestWatcherIsToldOnceAndGetsNothing(t *testing.T) {
	s := newSite(t, Config{})
	f, holder, watcher := s.file("f"), exclusive(process(1, 1), 0, 9), exclusive(process(2, 1), 5, 5)
	is(t, s.Lock(f, holder, nil), nil)
	told := 0
	for range 2 {
		is(t, s.Watch(f, watcher, func() { told++ }), nil)
	}
	s.expect([]Lock{holder}, watcher)
	if !s.Blocking()[holder.Client] || told != 0 {
		t.Fatalf("told %d times; in the way: %v", told, s.Blocking())
	}
	s.UnlockAll(f.Key, holder.Owner)
	if s.expect(nil); told != 1 {
		t.Errorf("told %d times", told)
	}
}

// A watcher may have given up long ago.
func TestWatcherCausesNoDeadlock(t *testing.T) {
	s := newSite(t, Config{})
	f, one, two := s.file("f"), process(1, 1), process(2, 1)
	is(t, s.Lock(f, exclusive(one, 0, 0), nil), nil)
	is(t, s.Lock(f, exclusive(two, 1, 1), nil), nil)
	is(t, s.Watch(f, exclusive(one, 1, 1), func() {}), nil)
	s.wait(f, exclusive(two, 0, 0))
}
