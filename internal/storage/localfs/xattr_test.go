package localfs

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// held returns the file of h, which stays open until the test ends.
func (s *site) held(h *Handle) File {
	f := s.open(h)
	s.t.Cleanup(f.Close)
	return f
}

func withXattrs(t *testing.T, s *site) *site {
	if !s.held(s.root).HasXattrs() {
		fails(t, unix.Setxattr(s.path(""), "user.k", nil, 0), unix.EOPNOTSUPP)
		t.Skip("this filesystem has no user attributes")
	}
	return s
}

func TestXattrs(t *testing.T) {
	s := withXattrs(t, newSite(t))
	f, c, key := s.held(s.file("f", "", 0o644)), s.c, []byte("k")
	fails(t, second(f.GetXattr(c, key)), unix.ENODATA)
	fails(t, second(f.RemoveXattr(c, key)), unix.ENODATA)
	fails(t, second(f.SetXattr(c, key, nil, XattrReplace)), unix.ENODATA)
	must(t, second(f.SetXattr(c, key, nil, XattrCreate)))
	fails(t, second(f.SetXattr(c, key, nil, XattrCreate)), unix.EEXIST)
	for _, want := range []string{strings.Repeat("v", 2000), ""} {
		wcc, err := f.SetXattr(c, key, []byte(want), XattrEither)
		must(t, err)
		equal(t, wcc.Before.Valid() && wcc.After.Valid(), true)
		got, err := f.GetXattr(c, key)
		must(t, err)
		equal(t, string(got), want)
	}

	// A key that looks like another namespace's is the user's all the same.
	_ = unix.Setxattr(s.path("f"), "trusted.hidden", nil, 0)
	must(t, second(f.SetXattr(c, []byte("trusted.k"), nil, XattrEither)))
	must(t, second(unix.Getxattr(s.path("f"), "user.trusted.k", nil)))
	longest := strings.Repeat("x", maxXattrKey)
	must(t, second(f.SetXattr(c, []byte(longest), nil, XattrEither)))
	must(t, second(f.RemoveXattr(c, key)))
	keys, err := f.ListXattrs(c)
	must(t, err)
	slices.Sort(keys)
	equal(t, strings.Join(keys, " "), "trusted.k "+longest)

	for bad, want := range map[string]error{"": unix.EINVAL, "a\x00b": unix.EINVAL, longest + "x": unix.ENAMETOOLONG} {
		fails(t, second(f.GetXattr(c, []byte(bad))), want)
		fails(t, second(f.SetXattr(c, []byte(bad), nil, XattrEither)), want)
		fails(t, second(f.RemoveXattr(c, []byte(bad))), want)
	}
	fails(t, second(f.SetXattr(c, key, nil, XattrReplace+1)), unix.EINVAL)
	fails(t, second(f.SetXattr(c, key, make([]byte, maxXattrSize+1), XattrEither)), unix.E2BIG)
	fails(t, second(f.SetXattr(with(c, func(c *Call) { c.ReadOnly = true }), key, nil, XattrEither)), unix.EROFS)

	must(t, unix.Symlink("f", s.path("link")))
	link := s.held(s.find("link"))
	fails(t, second(link.GetXattr(c, []byte("trusted.k"))), unix.ENODATA)
	fails(t, second(link.SetXattr(c, key, nil, XattrEither)), unix.EPERM)
}

func TestXattrsNeedRights(t *testing.T) {
	s := withXattrs(t, impersonating(t))
	f, key := s.held(new(s.create(ann, s.root, "f", 0o600).Handle)), []byte("k")
	must(t, second(f.SetXattr(ann, key, nil, XattrEither)))
	for _, err := range []error{
		second(f.GetXattr(bob, key)), second(f.ListXattrs(bob)), second(f.SetXattr(bob, key, nil, XattrEither)), second(f.RemoveXattr(bob, key)),
	} {
		fails(t, err, unix.EACCES)
	}
}

func TestXattrsAreStableBeforeTheReply(t *testing.T) {
	syncs := 0
	s := withXattrs(t, onDisk(t, func(string) error { syncs++; return nil }))
	f, key := s.held(s.file("f", "", 0o644)), []byte("k")
	must(t, second(f.SetXattr(s.c, key, nil, XattrEither)))
	must(t, second(f.RemoveXattr(s.c, key)))
	must(t, second(f.SetXattr(with(s.c, func(c *Call) { c.Async = true }), key, nil, XattrEither)))
	equal(t, syncs, 2)
}

func TestMountedFilesystemWithoutXattrs(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.mountAt("ram", "none", "ramfs", 0, "")
	f := s.held(s.file("ram/f", "", 0o644))
	equal(t, f.HasXattrs(), false)
	fails(t, second(f.GetXattr(s.c, []byte("k"))), unix.EOPNOTSUPP)
	fails(t, second(f.SetXattr(s.c, []byte("k"), nil, XattrEither)), unix.EOPNOTSUPP)
}
