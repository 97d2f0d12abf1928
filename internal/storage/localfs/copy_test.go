package localfs

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// copyAll asks as cp does, and returns how many calls made progress.
func (s *site) copyAll(dst File, off uint64, src File, srcOff uint64) (calls int) {
	s.t.Helper()
	for ; ; calls++ {
		w, err := dst.CopyFrom(s.c, off, src, s.c, srcOff, math.MaxInt64)
		must(s.t, err)
		if w.Count == 0 {
			return calls
		}
		off, srcOff = off+uint64(w.Count), srcOff+uint64(w.Count)
		equal(s.t, w.After.Size >= off, true)
	}
}

func (s *site) content(name string) []byte {
	b, err := os.ReadFile(s.path(name))
	must(s.t, err)
	return b
}

// copiesMatchAModel copies random ranges of sparse files over others in dir.
func (s *site) copiesMatchAModel(dir string) {
	const span = 200 << 10
	random := rand.New(rand.NewPCG(1, 2))
	sparse := func(name string) File {
		f := s.held(s.file(name, "", 0o644))
		for range random.IntN(4) {
			data := bytes.Repeat([]byte{byte(1 + random.IntN(255))}, random.IntN(span/8))
			must(s.t, second(f.Write(s.c, random.Uint64N(span), data, Unstable)))
		}
		must(s.t, os.Truncate(s.path(name), random.Int64N(span)))
		return f
	}
	for range 60 {
		src, dst := sparse("src"), sparse(dir+"dst")
		from, to, count := random.IntN(span/2), random.IntN(span), random.IntN(2)*random.IntN(span)
		data, want := s.content("src"), s.content(dir+"dst")
		if data = data[min(from, len(data)):]; count > 0 {
			data = data[:min(count, len(data))]
		}
		w, err := dst.CopyFrom(s.c, uint64(to), src, s.c, uint64(from), uint64(count))
		must(s.t, err)
		equal(s.t, w.Count > 0, len(data) > 0)
		if w.Count > 0 {
			want = append(want, make([]byte, max(0, to+w.Count-len(want)))...)
			copy(want[to:], data[:w.Count])
		}
		equal(s.t, bytes.Equal(s.content(dir+"dst"), want), true)
	}
}

func TestCopiesMatchAModel(t *testing.T) { newSite(t).copiesMatchAModel("") }

// ramfs cannot punch holes.
func TestMountedCopiesCrossFilesystems(t *testing.T) {
	for _, fstype := range []string{"tmpfs", "ramfs"} {
		s := mounter(t)
		s.c.CrossMounts = true
		s.mountAt("other", "none", fstype, 0, "")
		s.copiesMatchAModel("other/")
	}
}

func TestCopyKeepsHoles(t *testing.T) {
	const size = 64 << 30
	s := withHoles(t, newSite(t))
	src, dst := s.held(s.file("src", "", 0o644)), s.held(s.file("dst", strings.Repeat("x", 8<<20), 0o644))
	must(t, second(src.Write(s.c, size/2, []byte("data"), Unstable)))
	must(t, os.Truncate(s.path("src"), size))
	s.copyAll(dst, 0, src, 0)
	st := s.stat("dst")
	equal(t, st.Size, size)
	equal(t, st.Blocks*512 <= 4<<20, true)
	found, _, err := dst.Seek(s.c, 0, false)
	must(t, err)
	equal(t, found, size/2)
}

func TestCopyIsBounded(t *testing.T) {
	s := newSite(t)
	data := strings.Repeat("0123456", MaxCopy/6)
	src, dst := s.held(s.file("src", data, 0o644)), s.held(s.file("dst", "", 0o644))
	equal(t, s.copyAll(dst, 0, src, 0) > 1, true)
	equal(t, string(s.content("dst")) == data, true)
}

func TestCopyWithinAFile(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "abcdef", 0o644)
	f := s.held(h)
	fails(t, second(f.CopyFrom(s.c, 2, f, s.c, 0, 3)), unix.EINVAL)
	fails(t, second(f.CopyFrom(s.c, 0, f, s.c, 2, 0)), unix.EINVAL)
	fails(t, second(f.CopyFrom(s.c, math.MaxUint64, f, s.c, 0, 0)), unix.EFBIG)
	fails(t, second(f.CopyFrom(s.c, 0, s.held(s.root), s.c, 0, 0)), unix.EISDIR)
	must(t, second(f.CopyFrom(s.c, 0, f, s.c, math.MaxUint64, math.MaxUint64)))
	w, err := f.CopyFrom(with(s.c, func(c *Call) { c.Async = true }), 6, f, s.c, 0, 0)
	must(t, err)
	equal(t, w.Committed, FileSync)
	s.holds(h, "abcdefabcdef")
}

func TestCopyFollowsADirectWrite(t *testing.T) {
	s, h, pages := directFile(t)
	f := s.held(h)
	must(t, second(f.Write(s.c, 0, pages, Unstable)))
	must(t, second(f.CopyFrom(s.c, 1, s.held(s.file("src", "odd", 0o644)), s.c, 0, 0)))
	buf := make([]byte, 3)
	_, _, _, err := f.Read(s.c, 1, buf)
	must(t, err)
	equal(t, string(buf), "odd")
}

func TestMountedCopyOntoAFullDiskIsShort(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.mountAt("small", "none", "tmpfs", 0, "size=1m")
	src, dst := s.held(s.file("src", strings.Repeat("x", 2<<20), 0o644)), s.held(s.file("small/dst", "", 0o644))
	w, err := dst.CopyFrom(s.c, 0, src, s.c, 0, 0)
	must(t, err)
	equal(t, uint64(w.Count), w.After.Size)
	fails(t, second(dst.CopyFrom(s.c, w.After.Size, src, s.c, w.After.Size, 0)), unix.ENOSPC)
	equal(t, dst.currentVerifier(), w.Verifier)
}

func TestMountedCopyWhereRootIsSquashed(t *testing.T) {
	s := cluster(t)
	src, dst := new(s.create(ann, s.root, "src", 0o600).Handle), new(s.create(ann, s.root, "dst", 0o400).Handle)
	must(t, s.write(ann, src, "data"))
	s.copyAll(s.held(dst), 0, s.held(src), 0)
	s.holds(dst, "data")
}

func TestMountedDisksClone(t *testing.T) {
	eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
		s.c.CrossMounts = true
		attach(0)
		s.copiesMatchAModel("disk/")
		data := strings.Repeat("x", 1<<20+1)
		src, dst := s.held(s.file("disk/a", data, 0o644)), s.held(s.file("disk/b", "", 0o644))
		verifier, syncs := dst.currentVerifier(), 0
		s.sync = func(int, Stability) error { syncs++; return nil }
		fails(t, dst.CloneFrom(s.c, 0, s.held(s.file("outside", "x", 0o644)), s.c, 0, 0), unix.EXDEV)
		if err := dst.CloneFrom(s.c, 0, src, s.c, 0, 0); !errors.Is(err, unix.EOPNOTSUPP) {
			must(t, err)
			equal(t, syncs, 2)
			equal(t, string(s.content("disk/b")) == data, true)
			fails(t, dst.CloneFrom(s.c, 1, src, s.c, 0, 4096), unix.EINVAL)
		}
		equal(t, dst.currentVerifier(), verifier)
	})
}
