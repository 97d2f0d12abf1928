package localfs

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"
)

// onDisk returns a site whose flushes call sync with the file's path in the export.
func onDisk(t *testing.T, sync func(path string) error) *site {
	s := newSite(t)
	if s.traits().memory {
		t.Skip("this filesystem is never flushed")
	}
	s.sync = func(fd int, _ Stability) error {
		path, _ := pathOf(fd)
		path, _ = filepath.Rel(s.path(""), path)
		return sync(path)
	}
	return s
}

func TestChangesAreStableBeforeTheReply(t *testing.T) {
	for _, async := range []bool{false, true} {
		var synced []string
		s := onDisk(t, func(path string) error { synced = append(synced, path); return nil })
		s.c.Async = async
		s.mkdirAll("b")
		f, a, b, c := s.file("a/f", "", 0o644), s.find("a"), s.find("b"), s.c
		parent := "a " // of a new file, unless a journal takes it along
		if s.volume().journal != noJournal {
			parent = ""
		}
		for _, step := range []struct {
			want string
			do   func() error
		}{
			{"", func() error { return s.write(c, f, "x") }},
			{"a/f", func() error { return third(s.Commit(c, f)) }},
			{"a/f", func() error { return second(s.Write(c, f, 0, []byte("x"), DataSync)) }},
			{"a/f", func() error { return second(s.Write(c, f, 0, []byte("x"), FileSync)) }},
			{"a/f", func() error { return s.chmod(c, f, 0o600) }},
			{parent + "a/g", func() error { return third(s.Create(c, a, []byte("g"), &CreateHow{Mode: Exclusive})) }},
			{"a a/g", func() error { return third(s.Create(c, a, []byte("g"), &CreateHow{Mode: Exclusive})) }},
			{parent + "a/d", func() error { return third(s.Mkdir(c, a, []byte("d"), &Change{})) }},
			{"a", func() error { return third(s.Symlink(c, a, []byte("l"), []byte("f"), &Change{})) }},
			{"a", func() error { return third(s.Mknod(c, a, []byte("p"), FIFO, Device{}, &Change{})) }},
			{"a/f b", func() error { return third(s.Link(c, f, b, []byte("h"))) }},
			{"a b", func() error { return third(s.Rename(c, a, []byte("g"), b, []byte("g"))) }},
			{"b", func() error { return second(s.Remove(c, b, []byte("g"))) }},
			{"a", func() error { return second(s.Rmdir(c, a, []byte("d"))) }},
		} {
			synced = nil
			must(t, step.do())
			if slices.Sort(synced); async {
				step.want = ""
			}
			equal(t, strings.Join(synced, " "), step.want)
		}
	}
}

func TestAFailedSyncChangesTheVerifier(t *testing.T) {
	var next error
	tries := 0
	s := onDisk(t, func(string) (err error) {
		tries++
		err, next = next, nil
		return err
	})
	h := s.file("f", "", 0o644)
	// ENOMEM would have the client call again, and be told that all is well.
	for cause, want := range map[error]error{unix.EIO: unix.EIO, unix.ENOSPC: unix.ENOSPC, unix.EDQUOT: unix.EDQUOT, unix.ENOMEM: unix.EIO} {
		for _, flush := range []func() error{
			func() error { return third(s.Commit(s.c, h)) },
			func() error { return second(s.Write(s.c, h, 0, []byte("x"), FileSync)) },
			func() error { return s.chmod(s.c, h, 0o644) },
		} {
			w, err := s.Write(s.c, h, 0, []byte("x"), Unstable)
			must(t, err)
			next, tries = cause, 0
			fails(t, flush(), want)
			equal(t, tries, 1)
			if verifier, _, err := s.Commit(s.c, h); err != nil || verifier == w.Verifier {
				t.Errorf("the next COMMIT vouches for the lost write: %v", err)
			}
		}
	}
}

func TestAFailureAtCloseIsNotLost(t *testing.T) {
	var failed atomic.Bool
	s := onDisk(t, func(string) error {
		if failed.Swap(true) {
			return nil
		}
		return unix.EIO
	})
	h := s.file("f", "", 0o644)
	w, err := s.Write(s.c, h, 0, []byte("x"), Unstable)
	must(t, err)
	s.forget()
	if verifier, _, err := s.Commit(s.c, h); err != nil || verifier == w.Verifier {
		t.Errorf("COMMIT vouches for the lost write: %v", err)
	}
}

func TestARefusedWriteChangesTheVerifierOnlyOnARemoteFilesystem(t *testing.T) {
	for _, remote := range []bool{false, true} {
		s := onDisk(t, func(string) error { return nil })
		f := s.open(s.file("f", "", 0o644))
		defer f.Close()
		f.vol.local, f.vol.layered = !remote, false
		w, err := f.Write(s.c, 0, []byte("x"), Unstable)
		must(t, err)
		if _, err := f.Write(s.c, 1<<62, []byte("x"), Unstable); !errors.Is(err, unix.EFBIG) {
			t.Skipf("this filesystem does not refuse so large a file: %v", err)
		}
		verifier, _, err := f.Commit(s.c)
		must(t, err)
		equal(t, verifier != w.Verifier, remote)
	}
}

func TestVerifierLastsOneRun(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "", 0o644)
	w, err := s.Write(s.c, h, 0, []byte("x"), Unstable)
	must(t, err)
	s.forget()
	same, _, err := s.Commit(s.c, h)
	must(t, err)
	s.restart()
	s.is(h, nil)
	other, _, err := s.Commit(s.c, h)
	if err != nil || same != w.Verifier || other == same {
		t.Errorf("%x, %x, %x: %v", w.Verifier, same, other, err)
	}
}

func TestWaitersShareTheNextFlush(t *testing.T) {
	for _, first := range []error{nil, unix.EIO} {
		synctest.Test(t, func(t *testing.T) {
			var f flusher
			var runs []Stability
			results := make(chan error)
			disk := func(how Stability) error {
				runs = append(runs, how)
				return <-results
			}
			var calls sync.WaitGroup
			var returned atomic.Int32
			for _, how := range []Stability{DataSync, DataSync, FileSync, DataSync} {
				calls.Go(func() {
					// The first flush may have taken the report of any of their writes.
					fails(t, f.flush(how, f.mark(), disk), first)
					returned.Add(1)
				})
				synctest.Wait()
			}
			results <- first
			synctest.Wait()
			equal(t, returned.Load(), 1)
			results <- nil
			calls.Wait()
			if !slices.Equal(runs, []Stability{DataSync, FileSync}) {
				t.Errorf("flushes: %v", runs)
			}
		})
	}
}

func TestFilesThatCannotBeOpenedAreSyncedToo(t *testing.T) {
	s := onDisk(t, func(string) error { return nil })
	link, _, err := s.Symlink(s.c, s.root, []byte("l"), []byte("nowhere"), &Change{})
	before := s.Stats().Syncs
	must(t, errors.Join(err, second(s.SetAttr(s.c, &link.Handle, &Change{Set: SetMtime | SetMode, Mtime: Time{5, 6}}, nil))))
	equal(t, s.Stats().Syncs, before+1)
	equal(t, s.stat("l").Mtim, unix.Timespec{Sec: 5, Nsec: 6})
}
