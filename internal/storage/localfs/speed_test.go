//go:build !race

// The race detector allocates by itself.

package localfs

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func hotCalls(tb testing.TB) (*site, *Call, map[string]func()) {
	s := newSite(tb)
	c, buf, name := s.owner(), make([]byte, 4096), []byte("f")
	h := new(s.create(c, s.root, "f", 0o644).Handle)
	must(tb, second(s.Write(c, h, 0, buf, Unstable)))
	check := func(err error) {
		if err != nil {
			tb.Error(err)
		}
	}
	on := func(h *Handle, op func(File) error) func() {
		return func() {
			f, err := s.Open(c, h)
			check(err)
			check(op(f))
			f.Close()
		}
	}
	return s, c, map[string]func(){
		"GetAttr": on(h, func(f File) error { return second(f.GetAttr()) }),
		"Access":  on(h, func(f File) error { return third(f.Access(c, MayRead)) }),
		"Lookup":  on(s.root, func(f File) error { return third(f.Lookup(c, name)) }),
		"Write":   on(h, func(f File) error { return second(f.Write(c, 0, buf, Unstable)) }),
		"Read": on(h, func(f File) error {
			_, _, _, err := f.Read(c, 0, buf)
			return err
		}),
	}
}

func TestHotCallsNeitherAllocateNorChangeThreads(t *testing.T) {
	s, c, calls := hotCalls(t)
	const runs = 200
	for name, call := range calls {
		before, allocs := s.Stats().Handoffs, 0.0
		measure := func() { allocs = testing.AllocsPerRun(runs, call) }
		if name == "Write" && (!s.self.plainWrites || !s.traits().local) {
			s.onThread(c, measure) // where it must act as its caller
		} else {
			measure()
		}
		if allocs != 0 && (name != "Lookup" || s.root.kind() == kindKernel) {
			t.Errorf("%s: %v allocations", name, allocs)
		}
		if n := s.Stats().Handoffs - before; n > runs/4 {
			t.Errorf("%s: %d changes of thread", name, n)
		}
	}
}

// onThread runs f where a change by c would run.
func (s *site) onThread(c *Call, f func()) {
	done := make(chan struct{})
	if s.Go(c, s.root, Changing, func() { f(); close(done) }) {
		<-done
		c.home = nil
	} else {
		f()
	}
}

func TestACallChangesThreadsOnce(t *testing.T) {
	s := impersonating(t)
	var h Handle
	for _, step := range []struct {
		name string
		call func() error
	}{
		{"create", func() error {
			o, _, err := s.Create(ann, s.root, []byte("f"), &CreateHow{Mode: Exclusive})
			h = o.Handle
			return err
		}},
		{"setattr", func() error {
			return second(s.SetAttr(ann, &h, &Change{Set: SetMode | SetSize | SetGID | SetAtimeNow, Mode: 0o444, Size: 1, GID: ann.GID}, nil))
		}},
		{"first write", func() error { return s.write(ann, &h, "x") }},
		{"first read", func() error { return second(s.read(bob, &h)) }},
		{"list", func() error { s.list(bob, s.root); return nil }},
		{"remove", func() error { return second(s.Remove(ann, s.root, []byte("f"))) }},
	} {
		before := s.Stats().Handoffs
		must(t, step.call())
		if n := s.Stats().Handoffs - before; n > 1 || n == 0 && !s.volume().judges {
			t.Errorf("%s: %d changes of thread", step.name, n)
		}
	}
}

func TestUnstableWritesToAFileRunInTurn(t *testing.T) {
	s := newSite(t)
	if !s.traits().exclusiveWrites {
		t.Skip("writes can overlap on this filesystem")
	}
	h, proceed := s.file("f", "", 0o644), make(chan struct{})
	var order []int
	var writes sync.WaitGroup
	wait.Eventually(t, "a write is queued", func() bool {
		must(t, s.write(s.c, h, "x"))
		return s.Go(with(s.c, func(*Call) {}), h, WritingUnstable, func() { <-proceed })
	})
	equal(t, s.Go(s.c, h, Writing, nil), false) // stable ones overlap, to share a flush
	for i := range 10 {
		writes.Add(1)
		n := s.open(h)
		n.inode.writes.add(func() { order = append(order, i); writes.Done() })
		n.Close()
	}
	close(proceed)
	writes.Wait()
	equal(t, slices.IsSorted(order), true)
}

func BenchmarkHotCalls(b *testing.B) {
	_, _, calls := hotCalls(b)
	for name, call := range calls {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				call()
			}
		})
	}
}

func BenchmarkCreateAndRemove(b *testing.B) {
	s := newSite(b)
	c := with(s.owner(), func(c *Call) { c.Async = true })
	for b.Loop() {
		s.create(c, s.root, "f", 0o644)
		must(b, second(s.Remove(c, s.root, []byte("f"))))
	}
}

// BenchmarkListing reads whole directories in replies of 64 KiB. The entries are
// hard links, which are quicker to make than files.
func BenchmarkListing(b *testing.B) {
	s := newSite(b)
	made := 0
	for _, count := range []int{100_000, 1_000_000} {
		for ; made < count; made++ {
			if first := made - made%1000; made == first {
				s.put(fmt.Sprint(made), "", 0o644)
			} else {
				must(b, os.Link(s.path(fmt.Sprint(first)), s.path(fmt.Sprint(made))))
			}
		}
		for plus, perReply := range map[bool]int{false: 2000, true: 400} {
			b.Run(fmt.Sprintf("plus=%v/entries=%d", plus, count), func(b *testing.B) {
				b.ReportAllocs()
				before := cpuTime(b)
				for b.Loop() {
					equal(b, s.countEntries(plus, perReply), count+2)
				}
				b.ReportMetric(float64(cpuTime(b)-before)/float64(b.N*count), "cpu-ns/entry")
			})
		}
	}
}

func cpuTime(b *testing.B) int64 {
	var u unix.Rusage
	must(b, unix.Getrusage(unix.RUSAGE_SELF, &u))
	return u.Utime.Nano() + u.Stime.Nano()
}

func (s *site) countEntries(plus bool, perReply int) (total int) {
	var cookie uint64
	room := 0
	take := func(e *Entry) bool {
		if room--; room >= 0 {
			total, cookie = total+1, e.Cookie
		}
		return room >= 0
	}
	for eof := false; !eof; {
		var err error
		room = perReply
		eof, _, err = s.ReadDir(s.c, s.root, cookie, 64<<10, plus, take)
		must(s.t, err)
	}
	return total
}

func TestAnOpenForReadingLetsTheCachesAnswer(t *testing.T) {
	s := impersonating(t)
	if !s.volume().judges {
		t.Skip("the kernel judges each caller on this filesystem")
	}
	h := s.file("f", "data", 0o600)
	must(t, unix.Chown(s.path("f"), int(ann.UID), int(ann.GID)))
	s.forget()
	cached := func(c *Call) bool {
		must(t, s.call(c, h, Reading, func(c *Call, f File) error { return third(f.Access(c, MayRead)) }))
		_, _, _, ok := s.CachedRead(c, h, 0, make([]byte, 4))
		return ok
	}
	equal(t, cached(bob), false)
	wait.Eventually(t, "the owner's read is answered", func() bool { return cached(ann) })
	equal(t, cached(bob), false)
}

// A later change in the same tick must differ from what a client has learnt by name.
func TestALookupCountsAsSeeingTheCtime(t *testing.T) {
	s := newSite(t)
	f := s.open(s.file("f", "", 0o644))
	defer f.Close()
	f.inode.seen.Store(0)
	o, _, err := s.Lookup(s.c, s.root, []byte("f"))
	must(t, err)
	equal(t, f.inode.seen.Load(), o.Attr.Ctime.nanoseconds())
}
