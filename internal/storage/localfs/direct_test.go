package localfs

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/pagecache"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func directly(s *site) { s.exports[0].Direct = true }

// directFile returns an empty file on an export that bypasses the cache, and memory for one such transfer.
func directFile(t *testing.T) (*site, *Handle, []byte) {
	pagecache.MustBeAvoidable(t)
	s, data := newSite(t, directly), pagecache.Aligned(t, minDirect)
	copy(data, bytes.Repeat([]byte("data"), minDirect/4))
	return s, s.file("f", "", 0o666), data
}

func (s *site) reads(c *Call, h *Handle, off uint64, buf, want []byte, wantEOF bool) {
	s.t.Helper()
	n, eof, attr, err := s.Read(c, h, off, buf)
	if err != nil || !bytes.Equal(buf[:n], want) || eof != wantEOF || !attr.Valid() {
		s.t.Fatalf("a read of %d at %d gave %d bytes, eof %v and %v; want %d others, eof %v", len(buf), off, n, eof, err, len(want), wantEOF)
	}
}

func TestDirectTransfersLeaveTheCacheEmpty(t *testing.T) {
	s, h, data := directFile(t)
	c, buf := s.c, pagecache.Aligned(t, 2*minDirect)
	if s.Impersonates() {
		c = bob
	}
	for i, how := range []Stability{Unstable, DataSync, FileSync} {
		must(t, second(s.Write(c, h, uint64(i)*minDirect, data, how)))
	}
	s.reads(c, h, 0, buf[:minDirect], data, false)
	s.reads(c, h, 2*minDirect, buf[:minDirect], data, true)
	s.reads(c, h, 2*minDirect, buf, data, true)
	for _, off := range []uint64{3 * minDirect, 9 * minDirect, math.MaxInt64 + 1 - minDirect, math.MaxUint64 + 1 - minDirect} {
		s.reads(c, h, off, buf, nil, true)
	}
	equal(t, pagecache.Pages(t, s.path("f")), 0)

	must(t, os.Truncate(s.path("f"), minDirect+5))
	s.reads(c, h, minDirect, buf, data[:5], true)
}

func TestDirectExportsCacheOtherTransfers(t *testing.T) {
	s, _, _ := directFile(t)
	buf := pagecache.Aligned(t, 2*minDirect)
	for name, w := range map[string]struct {
		off  uint64
		data []byte
	}{"small": {0, buf[:minDirect/2]}, "offset": {512, buf}, "length": {0, buf[:minDirect+512]}, "memory": {0, buf[1:][:minDirect]}} {
		must(t, second(s.Write(s.c, s.file(name, "", 0o644), w.off, w.data, Unstable)))
		if pagecache.Pages(t, s.path(name)) == 0 {
			t.Errorf("%s: it went direct", name)
		}
	}
}

func TestDirectAgreesWithAModel(t *testing.T) {
	const limit = 8 * minDirect
	s, h, _ := directFile(t)
	local, err := os.OpenFile(s.path("f"), os.O_RDWR, 0)
	must(t, err)
	defer local.Close()
	source, memory := rand.NewChaCha8([32]byte{1}), pagecache.Aligned(t, 3*minDirect)
	random, page := rand.New(source), int(pageSize)
	var model []byte
	resize := func(size int) { model = append(model, make([]byte, max(0, size-len(model)))...)[:size] }
	for range 400 {
		off, buf := random.IntN(limit), memory[random.IntN(2):][:1+random.IntN(2*minDirect)]
		if random.IntN(2) == 0 {
			off, buf = off/page*page, memory[:minDirect+len(buf)/page*page]
		}
		end := off + len(buf)
		want := model[min(off, len(model)):min(end, len(model))]
		switch step := random.IntN(9); step {
		case 0, 1, 2, 3:
			_, _ = source.Read(buf)
			resize(max(end, len(model)))
			if copy(model[off:], buf); step == 0 {
				must(t, second(local.WriteAt(buf, int64(off))))
			} else {
				w, err := s.Write(s.c, h, uint64(off), buf, Unstable)
				must(t, err)
				equal(t, [2]int{w.Count, int(w.After.Size)}, [2]int{len(buf), len(model)})
			}
		case 4, 5, 6:
			s.reads(s.c, h, uint64(off), buf, want, end >= len(model))
		case 7:
			n, _ := local.ReadAt(buf, int64(off))
			equal(t, bytes.Equal(buf[:n], want), true)
		default:
			resize(off)
			must(t, local.Truncate(int64(off)))
		}
	}
	equal(t, s.Stats().Failures, 0)
}

// Each round extends the file, in any order, by direct pieces and by buffered ones that touch them.
func TestDirectAndBufferedWritesRunSideBySide(t *testing.T) {
	const pieces = 8
	s, h, _ := directFile(t)
	want := pagecache.Aligned(t, 4*pieces*minDirect)
	_, _ = rand.NewChaCha8([32]byte{2}).Read(want)
	for round := 0; round < len(want); round += pieces * minDirect {
		var calls sync.WaitGroup
		write := func(from, to int) {
			calls.Go(func() { fails(t, second(s.Write(s.c, h, uint64(from), want[from:to], Unstable)), nil) })
			calls.Go(func() { fails(t, second(os.ReadFile(s.path("f"))), nil) })
		}
		for off := round; off < round+pieces*minDirect; off += 2 * minDirect {
			write(off, off+minDirect)
			write(off+minDirect, off+minDirect+100)
			write(off+minDirect+100, off+2*minDirect)
		}
		calls.Wait()
	}
	must(t, third(s.Commit(s.c, h)))
	got, err := os.ReadFile(s.path("f"))
	equal(t, err == nil && bytes.Equal(got, want), true)
	s.reads(s.c, h, 0, pagecache.Aligned(t, len(want)), want, true)
}

func TestDirectWritesAreFlushedAndClosedLikeOthers(t *testing.T) {
	s, h, data := directFile(t)
	closes, flushes, failure := s.watchCloses(""), 0, error(nil)
	s.sync = func(int, Stability) error { flushes++; return failure }
	w, err := s.Write(s.c, h, 0, data, Unstable)
	must(t, errors.Join(err, s.write(s.c, h, "x")))
	s.pause(h)
	equal(t, [3]int{int(w.Committed), flushes, closes()}, [3]int{int(Unstable), 0, 0})
	must(t, second(s.Write(s.c, h, 0, data, DataSync)))
	equal(t, flushes, 1)

	failure = unix.EIO
	must(t, second(s.Write(s.c, h, 0, data, Unstable)))
	v, _, err := s.Commit(s.c, h)
	fails(t, err, unix.EIO)
	equal(t, v != w.Verifier, true)
	equal(t, closes(), 0)
	s.forget()
	equal(t, closes(), 1)
}

func TestDirectTransfersNeedTheSameRights(t *testing.T) {
	s, h, data := directFile(t)
	if !s.Impersonates() {
		t.Skip("the server has one identity only")
	}
	must(t, errors.Join(os.Chown(s.path("f"), int(ann.UID), int(ann.GID)), second(s.Write(ann, h, 0, data, Unstable))))
	for _, mode := range []uint32{0o666, 0, 0o004, 0o002, 0o001} {
		must(t, s.chmod(ann, h, mode))
		for _, c := range []*Call{ann, bob} {
			_, _, _, err := s.Read(c, h, 0, data)
			equal(t, err == nil, c == ann || mode&0o005 != 0)
			equal(t, second(s.Write(c, h, 0, data, Unstable)) == nil, c == ann || mode&0o002 != 0)
		}
	}
	equal(t, pagecache.Pages(t, s.path("f")), 0)
}

func TestDirectWritesOverlapAndNothingAllocates(t *testing.T) {
	s, h, data := directFile(t)
	must(t, second(s.Write(s.c, h, 0, data, Unstable)))
	equal(t, s.Go(s.c, h, UnstableWrite(0, len(data)), func() {}), false)
	f := s.open(h)
	defer f.Close()
	equal(t, testing.AllocsPerRun(20, func() {
		_, _, _, err := f.Read(s.c, 0, data)
		if err != nil || second(f.Write(s.c, 0, data, Unstable)) != nil {
			t.Error("a call failed")
		}
	}), 0)
}

// tmpfs takes O_DIRECT and ignores it, or refuses it, as ramfs always does.
func TestMountedMemoryTakesThePlainWay(t *testing.T) {
	for _, fstype := range []string{"tmpfs", "ramfs"} {
		s, data := mounter(t), pagecache.Aligned(t, minDirect)
		s.mountAt("m", "none", fstype, 0, "")
		s.exports = []Export{{Path: s.path("m"), Direct: true}}
		s.restart()
		s.root = s.mount(0)
		s.put("m/f", "", 0o644)
		h := s.find("f")
		wait.Eventually(t, "a large write is queued", func() bool {
			must(t, second(s.Write(s.c, h, 0, data, Unstable)))
			return s.Go(s.c, h, UnstableWrite(0, len(data)), func() {})
		})
		if fstype == "tmpfs" {
			continue
		}
		// As on a filesystem that is not known, only the kernel's refusal tells.
		f := s.open(h)
		f.vol.memory = false
		must(t, second(f.Write(s.c, 0, data, Unstable)))
		equal(t, f.alignment.Swap(0), noDirect)
		s.reads(s.c, h, 0, pagecache.Aligned(t, minDirect), data, true)
		equal(t, f.alignment.Load(), noDirect)
		equal(t, s.Stats().Failures, 0)
		f.Close()
	}
}
