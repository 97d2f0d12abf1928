package localfs

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// onItsOwnDisk exports the tmpfs disk beside the directory kept, and returns the disk's root.
func (s *site) onItsOwnDisk(spec Export) *Handle {
	s.mkdirAll("kept")
	s.tmpfs("disk")
	spec.Path = s.path("disk")
	s.exports = []Export{{Path: s.path("kept")}, spec}
	must(s.t, s.SetExports(s.exports))
	return s.mount(1)
}

func TestMountedDiskIsFreeOnceVacated(t *testing.T) {
	s := mounter(t)
	root := s.onItsOwnDisk(Export{})
	for i := range 2 * manyFiles {
		must(t, s.write(s.c, new(s.create(s.c, root, fmt.Sprint(i), 0o666).Handle), "uncommitted"))
	}
	s.put("disk/f", "", 0o666)
	s.root = root
	h, kept := s.find("f"), s.mount(0)
	f := s.open(h)
	_, err := f.Lease(func() {})
	must(t, err)
	pin := f.Pin(true)
	private, err := f.OpenPrivate(s.c, false)
	must(t, err)

	// f stands for a call that is still running, and takes a lock after the first round.
	must(t, s.SetExports(s.exports[:1]))
	rounds := 0
	busy := s.Vacate(t.Context(), func(withdrawn Withdrawn) {
		equal(t, withdrawn(h)+withdrawn(kept), s.path("disk"))
		equal(t, s.reloading.TryLock(), false) // or the answer could change between a client's opens and its locks
		switch rounds++; rounds {
		case 1:
			pin.Release()
			must(t, private.Close())
			private, err = f.OpenPrivate(s.c, false)
			must(t, err)
			f.Close()
		case 5:
			must(t, private.Close())
		}
	})
	equal(t, len(busy), 0)
	must(t, unix.Unmount(s.path("disk"), 0))
	s.is(h, unix.ESTALE)
	s.is(kept, nil)
}

func TestOnlyAnotherDirectoryWithdrawsAnFSID(t *testing.T) {
	s := newSite(t, func(s *site) {
		s.mkdirAll("a")
		s.mkdirAll("c")
		s.exports = []Export{{Path: s.path("a"), FSID: "1"}}
	})
	withdrawnBy := func(next Export) (path string) {
		must(t, s.SetExports([]Export{next}))
		s.Vacate(t.Context(), func(withdrawn Withdrawn) { path = withdrawn(s.root) })
		return path
	}
	equal(t, withdrawnBy(Export{Path: s.path("a"), FSID: "1", Direct: true}), "")
	s.move("a", "b")
	equal(t, withdrawnBy(Export{Path: s.path("b"), FSID: "1"}), "")
	equal(t, withdrawnBy(Export{Path: s.path("c"), FSID: "1"}), s.path("b"))
}

func TestVacateGivesUpOnACallThatHangs(t *testing.T) {
	s := newSite(t)
	f := s.open(s.root)
	must(t, s.SetExports(nil))
	s.withdrawals.list[0].deadline = time.Now()
	if busy := s.Vacate(t.Context(), func(Withdrawn) {}); len(busy) != 1 || len(s.BusyExports()) != 1 {
		t.Errorf("got %v", busy)
	}
	f.drop()
	wait.Eventually(t, "the export is free", func() bool { return s.BusyExports() == nil })
}
