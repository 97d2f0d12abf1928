package locks

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// kernelSpans returns what the kernel holds on a descriptor.
func kernelSpans(t failer, fd int) (all spans) {
	info, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", fd))
	is(t, err, nil)
	for line := range strings.Lines(string(info)) {
		// lock: 1: OFDLCK ADVISORY WRITE -1 08:01:1234 0 EOF
		if f := strings.Fields(line); len(f) == 9 && f[0] == "lock:" {
			s := span{Range{Last: MaxOffset}, map[string]Mode{"READ": Shared, "WRITE": Exclusive}[f[4]]}
			s.First, err = strconv.ParseInt(f[7], 10, 64)
			is(t, err, nil)
			if f[8] != "EOF" {
				s.Last, err = strconv.ParseInt(f[8], 10, 64)
				is(t, err, nil)
			}
			all = append(all, s)
		}
	}
	slices.SortFunc(all, func(a, b span) int { return cmp.Compare(a.First, b.First) })
	return all
}

// A twin does to a local file, by fcntl, what the table does to its own.
type twin struct {
	*site
	target File
	owners []Owner
	files  map[Owner]*os.File
	queue  []Lock   // waiting, oldest first
	got    []*Grant // that have had no answer
}

type request struct {
	Lock
	flock unix.Flock_t
}

func (w *twin) draw(t *rapid.T) request {
	offset := rapid.OneOf(rapid.Int64Range(0, 12), rapid.Int64Range(0, 12), rapid.Int64Range(MaxOffset-3, MaxOffset)).Draw(t, "offset")
	length := rapid.Int64Range(0, 6).Draw(t, "length")
	r := request{Lock{Owner: rapid.SampledFrom(w.owners).Draw(t, "owner"), Mode: Shared}, unix.Flock_t{Type: unix.F_RDLCK, Start: offset, Len: length}}
	if rapid.Bool().Draw(t, "exclusive") {
		r.Mode, r.flock.Type = Exclusive, unix.F_WRLCK
	}
	var ok bool
	if r.Range, ok = NewRange(uint64(offset), uint64(length)); !ok {
		is(t, w.fcntl(r.Owner, unix.F_OFD_GETLK, &r.flock), unix.EOVERFLOW)
		t.Skip("no such range")
	}
	return r
}

func (w *twin) fcntl(o Owner, command int, l *unix.Flock_t) error {
	return unix.FcntlFlock(w.files[o].Fd(), command, l)
}

func (w *twin) take(l Lock) error {
	return w.fcntl(l.Owner, unix.F_OFD_SETLK, new(span{l.Range, l.Mode}.flock()))
}

func (w *twin) receive(g *Grant) { w.got = append(w.got, g) }

func (w *twin) leave(l Lock) {
	w.queue = slices.DeleteFunc(w.queue, func(other Lock) bool { return other == l })
}

func (g *Grant) lock() Lock { return Lock{g.holding.owner, g.want.Range, g.want.mode} }

func (w *twin) lock(t *rapid.T) {
	r := w.draw(t)
	var granted func(*Grant)
	if rapid.Bool().Draw(t, "wait") {
		granted = w.receive
	}
	err, want := w.Lock(w.target, r.Lock, granted), w.fcntl(r.Owner, unix.F_OFD_SETLK, &r.flock)
	switch {
	case want == nil:
		is(t, err, nil)
	case granted == nil:
		is(t, want, unix.EAGAIN)
		is(t, err, ErrConflict)
	case errors.Is(err, ErrDeadlock):
		if len(w.queue) == 0 {
			t.Fatalf("a deadlock without a waiter")
		}
		w.leave(r.Lock)
	default:
		is(t, err, ErrQueued)
		if !slices.Contains(w.queue, r.Lock) {
			w.queue = append(w.queue, r.Lock)
		}
	}
}

func (w *twin) unlock(t *rapid.T) {
	r := w.draw(t)
	r.flock.Type = unix.F_UNLCK
	is(t, w.fcntl(r.Owner, unix.F_OFD_SETLK, &r.flock), nil)
	is(t, w.Unlock(w.target.Key, r.Owner, r.Range), nil)
	w.leave(Lock{r.Owner, r.Range, Shared})
	w.leave(Lock{r.Owner, r.Range, Exclusive})
}

func (w *twin) test(t *rapid.T) {
	r := w.draw(t)
	is(t, w.fcntl(r.Owner, unix.F_OFD_GETLK, &r.flock), nil)
	held, err := w.Test(w.target, r.Lock)
	is(t, err, nil)
	if (held == nil) != (r.flock.Type == unix.F_UNLCK) {
		t.Fatalf("the table finds %v, and the kernel %+v", held, r.flock)
	}
	if held != nil && (held.Owner == r.Owner || !held.overlaps(r.Range) || held.Mode == Shared && r.Mode == Shared ||
		!slices.Contains(kernelSpans(t, int(w.files[held.Owner].Fd())), span{held.Range, held.Mode})) {
		t.Fatalf("%v does not stand in the way", held)
	}
}

func (w *twin) cancel(t *rapid.T) {
	if len(w.queue) == 0 {
		t.Skip("nobody waits")
	}
	i := rapid.IntRange(0, len(w.queue)-1).Draw(t, "waiter")
	if w.Cancel(w.target.Key, w.queue[i]) {
		t.Fatalf("%v is held", w.queue[i])
	}
	w.queue = slices.Delete(w.queue, i, i+1)
}

func (w *twin) release(t *rapid.T) {
	addr := rapid.SampledFrom(w.owners).Draw(t, "owner").Addr
	w.Release(w.Clients(addr)...)
	w.queue = slices.DeleteFunc(w.queue, func(l Lock) bool { return l.Addr == addr })
	for _, o := range w.owners {
		if o.Addr == addr {
			is(t, w.fcntl(o, unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}), nil)
		}
	}
}

// next returns the oldest waiter that the kernel would accept.
func (w *twin) next(t *rapid.T) (Lock, bool) {
	for _, l := range w.queue {
		probe := span{l.Range, l.Mode}.flock()
		if is(t, w.fcntl(l.Owner, unix.F_OFD_GETLK, &probe), nil); probe.Type == unix.F_UNLCK {
			return l, true
		}
	}
	return Lock{}, false
}

// check accepts every grant, and then compares everything.
func (w *twin) check(t *rapid.T) {
	if oldest, _ := w.next(t); len(w.got) > 0 && w.got[0].lock() != oldest {
		t.Fatalf("%v goes before %v", w.got[0].lock(), oldest)
	}
	for ; len(w.got) > 0; w.got = w.got[1:] {
		l := w.got[0].lock()
		if !slices.Contains(w.queue, l) {
			t.Fatalf("%v is granted to nobody", l)
		}
		is(t, w.take(l), nil)
		w.leave(l)
		w.got[0].Keep()
	}
	if l, free := w.next(t); free {
		t.Fatalf("%v is not granted", l)
	}

	listed, items := make(map[Owner]spans), 0
	var waiting []Lock
	for _, e := range w.List() {
		if items++; e.Waiting {
			waiting = append(waiting, e.Lock)
		} else {
			listed[e.Owner] = append(listed[e.Owner], span{e.Range, e.Mode})
		}
	}
	if !slices.Equal(waiting, w.queue) {
		t.Fatalf("waiting: %v, want %v", waiting, w.queue)
	}
	for _, o := range w.owners {
		var backing spans
		if f := w.byKey[w.target.Key]; f != nil && f.holdings[o] != nil {
			backing = kernelSpans(t, f.holdings[o].descriptor.Fd())
		}
		if want := kernelSpans(t, int(w.files[o].Fd())); !slices.Equal(listed[o], want) || !slices.Equal(backing, want) {
			t.Fatalf("%v is listed with %v and has %v, want %v", o, listed[o], backing, want)
		}
	}
	for _, a := range w.accounts {
		items -= a.items
	}
	if items != 0 {
		t.Fatalf("the count is off by %d", items)
	}
}

func TestAgreesWithKernel(t *testing.T) {
	withTwins(t, func(t *rapid.T, w *twin) {
		t.Repeat(map[string]func(*rapid.T){
			"": w.check, "lock": w.lock, "lock more": w.lock, "lock still more": w.lock,
			"unlock": w.unlock, "test": w.test, "cancel": w.cancel, "release": w.release,
		})
	})
}

// Here grants stay unanswered while other calls go on, and the local file has what
// the clients believe. No two may believe in one lock, and in the end the table
// must have just what they believe.
func TestClientsBeliefsHold(t *testing.T) {
	withTwins(t, func(t *rapid.T, w *twin) {
		lock := func(t *rapid.T) {
			l := w.draw(t).Lock
			switch err := w.Lock(w.target, l, w.receive); {
			case err == nil:
				is(t, w.take(l), nil)
				w.leave(l)
			case errors.Is(err, ErrDeadlock):
				w.leave(l)
			case !slices.Contains(w.queue, l):
				w.queue = append(w.queue, l)
			}
		}
		answer := func(t *rapid.T) {
			if len(w.got) == 0 {
				t.Skip("nothing is granted")
			}
			g := rapid.SampledFrom(w.got).Draw(t, "grant")
			if w.got = slices.DeleteFunc(w.got, func(other *Grant) bool { return other == g }); !g.Offer() {
				return
			}
			if w.leave(g.lock()); rapid.Bool().Draw(t, "accept") {
				is(t, w.take(g.lock()), nil)
				g.Keep()
			} else {
				g.Revoke()
			}
		}
		t.Repeat(map[string]func(*rapid.T){"lock": lock, "lock more": lock, "unlock": w.unlock, "answer": answer, "release": w.release})
		for _, l := range w.queue {
			w.Cancel(w.target.Key, l)
		}
		w.queue, w.got = nil, nil
		w.check(t)
	})
}

func withTwins(t *testing.T, run func(*rapid.T, *twin)) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.steps": "60"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			is(t, f.Value.Set(value), nil)
		}
	}
	s := newSite(t, Config{})
	rapid.Check(t, func(t *rapid.T) {
		s.Table = New(Config{})
		w := &twin{site: s, target: s.file("served"), owners: []Owner{alice, process(1, 2), bob}, files: make(map[Owner]*os.File)}
		for _, o := range w.owners {
			f, err := os.OpenFile(s.path("local"), os.O_RDWR|os.O_CREATE, 0o600)
			is(t, err, nil)
			defer f.Close()
			w.files[o] = f
		}
		defer s.Close()
		run(t, w)
		for _, o := range w.owners {
			w.Release(w.Clients(o.Addr)...)
		}
		s.expectEmpty(t)
	})
}
