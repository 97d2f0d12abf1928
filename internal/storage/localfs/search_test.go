package localfs

import (
	"fmt"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestKnownChangesStartNoScan(t *testing.T) {
	s := newSite(t, byHints)
	s.mkdirAll("a")
	a := s.find("a")
	made := func(name string) *Handle { return new(s.create(s.c, a, name, 0o644).Handle) }
	removed, replaced, moved, linked, unlinked := made("removed"), made("replaced"), made("moved"), made("tmp"), made("kept")
	must(t, second(s.Remove(s.c, a, []byte("removed"))))
	must(t, third(s.Rename(s.c, a, []byte("moved"), a, []byte("replaced"))))
	must(t, third(s.Link(s.c, linked, s.root, []byte("final"))))
	must(t, second(s.Remove(s.c, a, []byte("tmp"))))
	must(t, third(s.Link(s.c, unlinked, s.root, []byte("brief"))))
	must(t, second(s.Remove(s.c, s.root, []byte("brief"))))
	must(t, third(s.Rename(s.c, s.root, []byte("a"), s.root, []byte("b"))))
	s.forget()
	s.is(removed, unix.ESTALE)
	s.is(replaced, unix.ESTALE)
	for _, h := range []*Handle{a, moved, linked, unlinked} {
		s.is(h, nil)
	}
	equal(t, s.Stats().Scans, 0)
}

func (s *site) manyFiles(count int) []*Handle {
	handles := make([]*Handle, count)
	for i := range handles {
		handles[i] = s.file(fmt.Sprintf("d%d/e%d/f%d", i%7, i%3, i), fmt.Sprint(i), 0o644)
	}
	return handles
}

func TestMissesShareAScan(t *testing.T) {
	s := newSite(t, byHints)
	handles := s.manyFiles(100)
	s.restart()
	var calls sync.WaitGroup
	for _, h := range handles {
		calls.Go(func() { s.is(h, nil) })
	}
	calls.Wait()
	if scans := s.Stats().Scans; scans == 0 || scans > 5 {
		t.Errorf("%d scans", scans)
	}
}

func TestAFruitlessScanIsRemembered(t *testing.T) {
	s := newSite(t, byHints)
	h := s.file("f", "data", 0o644)
	must(t, os.Rename(s.path("f"), s.base+"/outside"))
	must(t, os.Symlink(s.base+"/outside", s.path("f")))
	must(t, os.Symlink(s.base, s.path("up")))
	for range 3 {
		s.is(h, unix.ESTALE)
	}
	equal(t, s.Stats().Scans, 1)
	s.move("../outside", "f")
	s.holds(h, "data")
}

func TestAWalkMakesNoHandleStale(t *testing.T) {
	s := newSite(t, byHints, func(s *site) { s.cfg.MaxHints, s.cfg.MaxDescriptors = hintShards, 8 })
	handles := s.manyFiles(200)
	for i := 0; i < len(handles); i += 25 {
		s.holds(handles[i], fmt.Sprint(i))
	}
	if got := s.Stats(); got.Hints > hintShards || got.Scans == 0 {
		t.Errorf("%+v", got)
	}
	wait.Eventually(t, "descriptors are within their limit", func() bool { return s.Stats().Descriptors <= 8 })
}

// The file moves from a directory that the scan has yet to read into one that it has read.
func TestScanLooksAgainAtWhatChanged(t *testing.T) {
	for name, move := range map[string][2]string{"file": {"late/sub/f", "early/f"}, "directory": {"late/sub", "early/sub"}} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, byHints)
			s.mkdirAll("early")
			h := s.file("late/sub/f", "data", 0o644)
			v, err := (*s.FS.exports.Load())[h.Export()].root(true)
			must(t, err)
			defer v.release()
			w := &query{handle: *h, done: make(chan struct{})}
			scan := newScan(v, &search{open: map[number][]*query{h.number(): {w}}})
			scan.seen = make(map[number]*scanned)
			top := new(scanned)
			scan.enter(top)
			scan.enter(&scanned{parent: top, name: "early"})
			s.move(move[0], move[1])
			scan.todo = nil
			scan.visit([]*scanned{{parent: top, name: "late"}})
			if w.answered != 0 {
				t.Fatal("the file was found in the first round")
			}
			scan.lookAgain()
			if w.answered == 0 || w.err != nil {
				t.Errorf("not found: %v", w.err)
			}
		})
	}
}

func TestABusyExportStillSaysStale(t *testing.T) {
	s := newSite(t, byHints)
	h := s.file("d/f", "", 0o644)
	s.put("busy/a", "", 0o644)
	must(t, os.Remove(s.path("d/f")))
	stop := make(chan struct{})
	var busy sync.WaitGroup
	defer busy.Wait()
	defer close(stop)
	busy.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				_, _ = os.Rename(s.path("busy/a"), s.path("busy/b")), os.Rename(s.path("busy/b"), s.path("busy/a"))
			}
		}
	})
	s.is(h, unix.ESTALE)
}

func TestAClosedDirectoryMakesNothingStale(t *testing.T) {
	s := newSite(t, byHints)
	if os.Geteuid() == 0 {
		t.Skip("no directory is closed to root")
	}
	h, dir := s.file("d/f", "data", 0o644), s.find("d")
	for _, mode := range []uint32{0o400, 0} {
		must(t, s.chmod(s.c, dir, mode))
		s.forget()
		s.is(h, unix.EACCES)
	}
	must(t, s.chmod(s.c, dir, 0o755))
	s.holds(h, "data")
}
