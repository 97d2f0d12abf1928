package localfs

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestOnlyAGrowingFileIsWrittenBehind(t *testing.T) {
	s := newSite(t)
	if v := s.volume(); v.memory || !v.local {
		t.Skip("this filesystem has no write-back of its own")
	}
	h, block := s.file("f", "", 0o644), make([]byte, behindWindow/8)
	file, err := os.Open(s.path("f"))
	must(t, err)
	defer file.Close()
	dirtyAfterWrites := func() uint64 {
		for off := 0; off < behindWindow; off += len(block) {
			must(t, second(s.Write(s.c, h, uint64(off), block, Unstable)))
		}
		f := s.open(h)
		defer f.Close()
		wait.Eventually(t, "the write-back has started", func() bool { return !f.vol.writingBehind.Load() })
		equal(t, f.inode.writtenBehind.Load(), behindWindow)
		equal(t, f.inode.dirty.Load(), true)
		var pages unix.Cachestat_t
		if err := unix.Cachestat(uint(file.Fd()), &unix.CachestatRange{}, &pages, 0); err != nil {
			t.Skip("no cachestat:", err)
		}
		return pages.Dirty * uint64(pageSize)
	}
	if dirty := dirtyAfterWrites(); dirty > behindWindow/2 {
		t.Errorf("%d bytes of a new file wait for the COMMIT", dirty)
	}
	f := s.open(h)
	defer f.Close()
	if f.writeBehind(behindWindow); f.vol.writingBehind.Load() {
		t.Error("an overwrite is written behind")
	}
	equal(t, s.Stats().Syncs, 0)
}
