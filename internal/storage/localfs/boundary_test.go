package localfs

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestDotDotStaysWithin(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		s.mkdirAll("a/b/c")
		equal(t, *s.find(".."), *s.root)
		equal(t, *s.find("a/b/./.."), *s.find("a"))
		equal(t, *s.find("a/.."), *s.root)
		equal(t, s.list(s.c, s.root)[".."].FileID, s.stat("").Ino)

		b, c := s.find("a/b"), s.find("a/b/c")
		s.is(c, nil)
		s.move("a/b", "../out")
		for _, h := range []*Handle{b, c} {
			if o, _, err := s.Lookup(s.c, h, []byte("..")); err == nil || o.Handle.Valid() {
				t.Errorf("got out to %+v", o.Attr)
			}
		}
	})
}

func TestANameIsNoPath(t *testing.T) {
	s := newSite(t)
	f := s.file("d/f", "", 0o644)
	must(t, os.Symlink(s.base, s.path("up")))
	fails(t, third(s.Lookup(s.c, s.find("up"), []byte("export"))), unix.ENOTDIR)
	for name, want := range map[string]error{"": unix.EINVAL, "d/f": unix.EINVAL, "../x": unix.EINVAL, "d\x00": unix.EINVAL, strings.Repeat("x", 256): unix.ENAMETOOLONG} {
		name := []byte(name)
		fails(t, third(s.Lookup(s.c, s.root, name)), want)
		fails(t, third(s.Create(s.c, s.root, name, &CreateHow{})), want)
		fails(t, third(s.Link(s.c, f, s.root, name)), want)
		fails(t, second(s.Remove(s.c, s.root, name)), want)
		fails(t, third(s.Rename(s.c, s.root, name, s.root, []byte("x"))), want)
		fails(t, third(s.Rename(s.c, s.root, []byte("up"), s.root, name)), want)
	}
}

func TestNoChangeFollowsALink(t *testing.T) {
	s := newSite(t)
	s.put("../outside", "data", 0o644)
	before := s.stat("../outside")
	must(t, os.Symlink("../outside", s.path("l")))
	l := s.find("l")
	must(t, second(s.SetAttr(s.c, l, &Change{Set: SetMode | SetMtime | SetGID, GID: s.c.GID}, nil)))
	fails(t, second(s.SetAttr(s.c, l, &Change{Set: SetSize}, nil)), unix.EINVAL)
	fails(t, second(s.read(s.c, l)), unix.EINVAL)
	fails(t, s.write(s.c, l, "x"), unix.EINVAL)
	fails(t, third(s.Create(s.c, s.root, []byte("l"), &CreateHow{Attr: Change{Set: SetSize}})), unix.EEXIST)
	fails(t, second(s.SetACL(s.c, l, ACLs{Access: []ACLEntry{{Tag: ACLUserObj}, {Tag: ACLGroupObj}, {Tag: ACLOther}}})), unix.EOPNOTSUPP)
	must(t, third(s.Link(s.c, l, s.root, []byte("twin"))))
	equal(t, s.stat("twin").Mode&unix.S_IFMT, unix.S_IFLNK)
	equal(t, s.stat("../outside"), before)
}

func TestMountPaths(t *testing.T) {
	s := newSite(t)
	s.put("a/b/f", "", 0o644)
	for name, target := range map[string]string{
		"near": "a/b", "a/far": s.path("a/b"), "a/top": s.path(""), "out": "..", "a/abs": s.base, "loop": "loop", "twin": s.path("") + "x",
	} {
		must(t, os.Symlink(target, s.path(name)))
	}
	for path, want := range map[string]error{
		"a//b/": nil, "near": nil, "a/far": nil, "a/top/near/../b": nil,
		"..": unix.EACCES, "out/export": unix.EACCES, "a/abs": unix.EACCES, "twin": unix.EACCES, "a/top/..": unix.EACCES,
		"loop": unix.ELOOP, "a/b/f": unix.ENOTDIR, "none": unix.ENOENT,
	} {
		h, err := s.Mount(s.c, s.exports[0].ID(), path)
		if fails(t, err, want); err == nil {
			equal(t, h, *s.find("a/b"))
		}
	}
}

func TestSecretsAreNeverServed(t *testing.T) {
	s := newSite(t)
	early := s.file("state/key", "secret", 0o600)
	must(t, os.Link(s.path("state/key"), s.path("alias")))
	s.put("other", "", 0o644)
	s.cfg.Secrets = []string{s.path("state"), s.path("state/key")}
	s.restart()
	if _, err := s.attr(early); err == nil {
		t.Error("an earlier handle reaches the key")
	}
	fails(t, second(s.Mount(s.c, s.exports[0].ID(), "state")), unix.EACCES)
	for _, name := range [][]byte{[]byte("state"), []byte("alias")} {
		fails(t, third(s.Lookup(s.c, s.root, name)), unix.EACCES)
		fails(t, third(s.Create(s.c, s.root, name, &CreateHow{Attr: Change{Set: SetSize}})), unix.EACCES)
		fails(t, second(s.Remove(s.c, s.root, name)), unix.EACCES)
		fails(t, third(s.Rename(s.c, s.root, name, s.root, []byte("x"))), unix.EACCES)
		fails(t, third(s.Rename(s.c, s.root, []byte("other"), s.root, name)), unix.EACCES)
		equal(t, s.list(s.c, s.root)[string(name)].Object, Object{})
	}
	equal(t, s.stat("state/key").Size, 6)
}

func TestTwoExportsDoNotMix(t *testing.T) {
	s := newSite(t, func(s *site) {
		s.mkdirAll("inner")
		s.exports = append(s.exports, Export{Path: s.path("inner")})
	})
	f, inner := s.file("f", "", 0o644), s.mount(1)
	fails(t, third(s.Link(s.c, f, inner, []byte("f"))), unix.EXDEV)
	fails(t, third(s.Rename(s.c, s.root, []byte("f"), inner, []byte("f"))), unix.EXDEV)
	o, _, err := s.Lookup(s.c, inner, []byte(".."))
	must(t, err)
	equal(t, o.Handle, *inner)
}

func TestReadOnly(t *testing.T) {
	s := newSite(t)
	f, c, name := s.file("f", "data", 0o666), with(s.c, func(c *Call) { c.ReadOnly = true }), []byte("f")
	must(t, s.write(s.c, f, "data"))
	for _, err := range []error{
		s.write(c, f, "x"), s.chmod(c, f, 0), second(s.SetACL(c, f, ACLs{})), s.MayLock(c, f, true),
		third(s.Create(c, s.root, name, &CreateHow{})), third(s.Mkdir(c, s.root, name, &Change{})),
		second(s.Remove(c, s.root, name)), third(s.Rename(c, s.root, name, s.root, name)), third(s.Link(c, f, s.root, name)),
	} {
		fails(t, err, unix.EROFS)
	}
	equal(t, s.rights(c, f), MayRead)
	equal(t, s.rights(c, s.root), MayRead|MayLookup)
}

func TestHandlesOpenOnlyTheInodeThatTheyName(t *testing.T) {
	s := newSite(t)
	named, other := s.file("named", "", 0o644), s.file("other", "", 0o644)
	id := fid{kind: other.kind(), kernelType: other.b[offKernelType]}
	id.size = uint8(copy(id.raw[:], other.fid()))
	if id.kind >= kindBirth {
		t.Skip("this filesystem's proofs do not tell two files apart")
	}
	s.is(new(s.signer.mint(named.scope(), Regular, named.number(), &id)), unix.ESTALE)
}
