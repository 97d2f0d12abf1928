package localfs

import (
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// overflow writes to many more files than stay open, and returns the first with its verifier.
func overflow(t *testing.T, syncAll func(int) error) (s *site, first *Handle, v Verifier) {
	s = newSite(t, func(s *site) { s.cfg.MaxDescriptors = 32 })
	if v := s.volume(); !v.defersFlushes() || v.memory {
		t.Skip("this filesystem flushes each file before it closes, or none")
	}
	s.syncAll = syncAll
	handles := s.manyFiles(200)
	for _, h := range handles {
		w, err := s.Write(s.c, h, 0, []byte("x"), Unstable)
		must(t, err)
		v = w.Verifier
	}
	wait.Eventually(t, "the first file is closed", func() bool {
		s.shed()
		path, _ := s.Describe(handles[0])
		return path == "" && s.Stats().Descriptors <= 32
	})
	return s, handles[0], v
}

func TestMoreUncommittedFilesThanDescriptorsCostNoFlush(t *testing.T) {
	var flushes atomic.Int32
	s, h, written := overflow(t, func(int) error { flushes.Add(1); return nil })
	equal(t, s.Stats().Syncs, 0)
	for range 2 {
		committed, _, err := s.Commit(s.c, h)
		must(t, err)
		equal(t, committed, written)
		equal(t, flushes.Load(), 1)
	}
	before := s.Stats().Syncs
	s.stop()
	equal(t, s.Stats().Syncs, before)
}

func TestAFailureWhileAFileWasClosedIsNotLost(t *testing.T) {
	for name, other := range map[string]func(*volume){
		"reported to the COMMIT":   func(*volume) {},
		"reported to another call": func(v *volume) { fails(t, v.syncEverything(), unix.EIO) },
	} {
		t.Run(name, func(t *testing.T) {
			var reported atomic.Bool
			s, h, written := overflow(t, func(int) error {
				if reported.Swap(true) {
					return nil
				}
				return unix.EIO
			})
			root := s.open(s.root)
			other(root.vol)
			root.Close()
			if committed, _, err := s.Commit(s.c, h); err != nil || committed == written {
				t.Errorf("COMMIT vouches for the lost write: %v", err)
			}
		})
	}
}
