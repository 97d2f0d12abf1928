package localfs

import (
	"errors"
	"math"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// rangeChanges returns the ways to change f's first byte, or its space, that any filesystem has.
func rangeChanges(f, src File) map[string]func(*Call) error {
	return map[string]func(*Call) error{
		"allocate":   func(c *Call) error { return f.Allocate(c, 0, 1<<16) },
		"deallocate": func(c *Call) error { return f.Deallocate(c, 0, 1) },
		"copy":       func(c *Call) error { return second(f.CopyFrom(c, 0, src, c, 0, 1)) },
	}
}

func withHoles(t *testing.T, s *site) *site {
	if err := s.held(s.file("probe", "x", 0o644)).Deallocate(s.c, 0, 1); errors.Is(err, unix.EOPNOTSUPP) {
		t.Skip("this filesystem has no holes")
	}
	return s
}

func TestSpaceIsAllocatedFreedAndFound(t *testing.T) {
	const mib = 1 << 20
	s := withHoles(t, newSite(t))
	f, c := s.held(s.file("f", strings.Repeat("x", 6*mib), 0o644)), s.c
	must(t, f.Deallocate(c, 2*mib, 2*mib))
	for _, tt := range []struct {
		off, found uint64
		hole, eof  bool
		err        error
	}{
		{off: 5, found: 5},
		{off: 5, hole: true, found: 2 * mib},
		{off: 2 * mib, found: 4 * mib},
		{off: 6*mib - 1, found: 6*mib - 1},
		{off: 4 * mib, hole: true, found: 6 * mib, eof: true},
		{off: 6 * mib, hole: true, err: unix.ENXIO},
		{off: math.MaxUint64, err: unix.ENXIO},
	} {
		got := tt
		got.found, got.eof, got.err = f.Seek(c, tt.off, tt.hole)
		equal(t, got, tt)
	}
	must(t, f.Deallocate(c, 4*mib, 9*mib))
	fails(t, third(f.Seek(c, 2*mib, false)), unix.ENXIO)
	equal(t, s.stat("f").Size, 6*mib)
	must(t, f.Allocate(c, 0, 8*mib))
	st := s.stat("f")
	equal(t, st.Size == 8*mib && st.Blocks*512 >= 8*mib, true)

	verifier := f.currentVerifier()
	fails(t, f.Allocate(c, 0, 0), unix.EINVAL)
	fails(t, f.Allocate(c, math.MaxInt64, 1), unix.EFBIG)
	fails(t, f.Deallocate(c, 1, math.MaxUint64), unix.EFBIG)
	fails(t, s.held(s.root).Allocate(c, 0, 1), unix.EISDIR)
	equal(t, f.currentVerifier(), verifier)
}

func TestRangeChangesNeedTheRightsOfAWrite(t *testing.T) {
	s := withHoles(t, newSite(t))
	owner := s.owner()
	f, src := s.held(new(s.create(owner, s.root, "f", 0).Handle)), s.held(s.file("src", "x", 0o644))
	for _, change := range rangeChanges(f, src) {
		must(t, change(owner))
		fails(t, change(with(owner, func(c *Call) { c.ReadOnly = true })), unix.EROFS)
		if s.Impersonates() {
			fails(t, change(bob), unix.EACCES)
		}
	}
	if s.Impersonates() {
		fails(t, third(f.Seek(bob, 0, true)), unix.EACCES)
		fails(t, second(src.CopyFrom(s.c, 0, f, bob, 0, 0)), unix.EACCES)
		fails(t, src.CloneFrom(s.c, 0, f, bob, 0, 0), unix.EACCES)
		fails(t, f.CloneFrom(bob, 0, src, s.c, 0, 0), unix.EACCES)
	}
}

func TestRangeChangesClearSetuidUnlessByRoot(t *testing.T) {
	s := withHoles(t, impersonating(t))
	h := s.file("f", "data", 0o777)
	for _, change := range rangeChanges(s.held(h), s.held(s.file("src", "x", 0o644))) {
		must(t, s.chmod(s.c, h, 0o6777))
		must(t, change(s.c))
		equal(t, s.stat("f").Mode&modeBits, 0o6777)
		must(t, change(bob))
		equal(t, s.stat("f").Mode&modeBits, 0o777)
	}
}

func TestRangeChangesAreStableButForACopy(t *testing.T) {
	var failure error
	s := withHoles(t, onDisk(t, func(string) error { return failure }))
	f := s.held(s.file("f", "data", 0o644))
	failure = unix.EIO
	for name, change := range rangeChanges(f, s.held(s.file("src", "x", 0o644))) {
		must(t, change(with(s.c, func(c *Call) { c.Async = true })))
		verifier := f.currentVerifier()
		err := change(s.c)
		if name == "copy" {
			must(t, err)
			equal(t, f.inode.dirty.Load(), true)
			err = third(f.Commit(s.c))
		}
		fails(t, err, unix.EIO)
		equal(t, f.currentVerifier() != verifier, true)
	}
}

func TestMountedFilesHaveNoSpaceAndNoXattrs(t *testing.T) {
	s := mounter(t)
	s.bindFile(os.DevNull, "covered")
	covered, plain := s.held(s.find("covered")), s.held(s.file("f", "x", 0o644))
	for _, change := range rangeChanges(covered, plain) {
		fails(t, change(s.c), unix.EACCES)
	}
	w, err := plain.CopyFrom(s.c, 0, covered, s.c, 0, 0)
	must(t, err)
	equal(t, w.Count, 0)
	fails(t, third(covered.Seek(s.c, 0, true)), unix.ENXIO)
	fails(t, second(covered.GetXattr(s.c, []byte("k"))), unix.ENODATA)
	fails(t, second(covered.SetXattr(s.c, []byte("k"), nil, XattrEither)), unix.EACCES)
	must(t, second(covered.ListXattrs(s.c)))
}

func TestMountedReserveIsNotAllocatedToUsers(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.attach("ext4", 0, "disk")
	f := s.held(s.file("disk/f", "", 0o666))
	fails(t, f.Allocate(bob, 0, 1<<30), unix.ENOSPC)
	equal(t, f.vol.headroom.Load() < 0, true) // so that no later write runs as the server
	var st unix.Statfs_t
	must(t, unix.Statfs(s.path("disk"), &st))
	equal(t, int64(st.Bfree)*st.Bsize > 10<<20, true)
}
