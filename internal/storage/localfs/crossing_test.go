package localfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// mounter returns a site in a mount namespace that ends with the process.
func mounter(t *testing.T) *site {
	if role != roleMounter {
		t.Skip("TestAgain runs this")
	}
	return newSite(t)
}

func (s *site) mountAt(name, source, fstype string, flags uintptr, options string) {
	s.t.Helper()
	s.mkdirAll(name)
	err := unix.Mount(source, s.path(name), fstype, flags, options)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) || errors.Is(err, unix.ENODEV) {
		s.t.Skipf("mounting %s: %v", fstype, err)
	}
	must(s.t, err)
	s.t.Cleanup(func() { _ = unix.Unmount(s.path(name), unix.MNT_DETACH) })
}

func (s *site) tmpfs(name string) { s.mountAt(name, "none", "tmpfs", 0, "") }

// unmount proves that an idle server keeps no filesystem busy.
func (s *site) unmount(name string) {
	s.forget()
	wait.Eventually(s.t, "the filesystem is free", func() bool { return unix.Unmount(s.path(name), 0) == nil })
}

func TestMountedFilesystemsLookEmpty(t *testing.T) {
	s := mounter(t)
	s.tmpfs("m")
	s.put("m/f", "", 0o644)
	s.mountAt("bound", s.base, "", unix.MS_BIND, "")
	for _, name := range []string{"m", "bound"} {
		m := s.find(name)
		s.restart()
		equal(t, len(s.list(s.c, m)), 2)
		equal(t, s.list(s.c, s.root)[name].Object, Object{})
		equal(t, s.rights(s.c, m), MayRead|MayLookup)
		must(t, errors.Join(third(s.StatFS(s.c, m)), third(s.GetACL(s.c, m))))
		fails(t, third(s.Lookup(s.c, m, []byte("f"))), unix.ENOENT)
		fails(t, third(s.Mkdir(s.c, m, []byte("d"), &Change{})), unix.EACCES)
		fails(t, s.chmod(s.c, m, 0o777), unix.EACCES)
		fails(t, second(s.Rmdir(s.c, s.root, []byte(name))), unix.EACCES)
		fails(t, second(s.Mount(s.c, s.exports[0].ID(), name)), unix.EACCES)
	}
}

func TestMountedFilesystemsCanBeCrossed(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.tmpfs("home/ann smith")
	s.tmpfs("home/ann smith/d/deep")
	f, g := s.file("home/ann smith/f", "outer", 0o644), s.file("home/ann smith/d/deep/g", "inner", 0o644)
	s.restart()
	s.holds(g, "inner")
	s.holds(f, "outer")
	fsids := make(map[uint64]bool)
	for _, h := range []*Handle{s.root, f, g} {
		attr, _ := s.attr(h)
		fsids[attr.FSID] = true
	}
	equal(t, len(fsids), 3)
	equal(t, *s.find("home/ann smith/d/deep/.."), *s.find("home/ann smith/d"))
	equal(t, *s.find("home/ann smith/.."), *s.find("home"))
	fails(t, third(s.Link(s.c, f, s.root, []byte("f"))), unix.EXDEV)
	fails(t, second(s.GetAttr(with(s.c, func(c *Call) { c.CrossMounts = false }), f)), unix.ESTALE)

	s.unmount("home/ann smith/d/deep")
	s.is(g, unix.ESTALE)
	s.restart()
	fails(t, second(s.GetAttr(s.c, g)), unix.EAGAIN)
	s.born -= lateMountTime
	s.is(g, unix.ESTALE)
}

type admitting bool

func (a admitting) Enters(ExportID) bool { return bool(a) }

func TestMountedExportsHaveTheirOwnRules(t *testing.T) {
	s := mounter(t)
	s.tmpfs("m")
	s.c.CrossMounts = true
	early := s.file("m/f", "", 0o644)
	must(t, os.Symlink(s.path("m"), s.base+"/alias"))
	s.exports = append(s.exports, Export{Path: s.base + "/alias"})
	s.restart()
	s.is(s.find("m"), nil)
	equal(t, s.find("m").kind(), kindCovered)
	fails(t, second(s.GetAttr(s.c, early)), unix.ESTALE)
	s.c.Nested = admitting(false)
	equal(t, s.find("m").kind(), kindCovered)
	s.c.Nested, s.c.CrossMounts = admitting(true), false
	equal(t, *s.find("m"), *s.mount(1))
}

func TestMountedLateMakesClientsWait(t *testing.T) {
	s := mounter(t)
	s.tmpfs("disk")
	s.put("disk/f", "data", 0o644)
	s.put("disk/sub/f", "data", 0o644)
	s.mountAt("late", s.path("disk"), "", unix.MS_BIND, "")
	s.exports = []Export{{Path: s.path("late")}, {Path: s.path("late/sub")}, {Path: s.path("late"), FSID: "1", Mountpoint: s.path("late")}}
	s.restart()
	var files []*Handle
	for i := range s.exports {
		s.root = s.mount(i)
		files = append(files, s.find("f"))
	}
	s.unmount("late")
	s.restart()
	s.is(s.mount(0), nil) // a client of the bare directory keeps it open
	fails(t, second(s.Mount(s.c, s.exports[2].ID(), "")), unix.EAGAIN)
	for _, h := range files {
		fails(t, second(s.GetAttr(s.c, h)), unix.EAGAIN)
	}
	s.mountAt("late", s.path("disk"), "", unix.MS_BIND, "")
	for _, h := range files {
		s.holds(h, "data")
	}
}

// The handles stay in use, so it is not idleness that closes the filesystem.
func TestMountedThenDetachedIsLetGo(t *testing.T) {
	for export, want := range map[string]error{".": unix.ESTALE, "m": unix.EAGAIN} {
		s := mounter(t)
		s.c.CrossMounts = true
		s.tmpfs("m")
		s.put("m/f", "", 0o644)
		s.exports = []Export{{Path: s.path(export)}}
		s.restart()
		s.root = s.mount(0)
		path, err := filepath.Rel(export, "m/f")
		must(t, err)
		h := s.find(path)
		must(t, s.write(s.c, h, "x"))
		must(t, unix.Unmount(s.path("m"), unix.MNT_DETACH))
		wait.Eventually(t, "the cache stops answering", func() bool { _, ok := s.CachedAttr(s.c, h); return !ok })
		wait.Eventually(t, "writes end", func() bool { return s.write(s.c, h, "x") != nil })
		fails(t, s.write(s.c, h, "x"), want)
	}
}

func TestMountedFullDisk(t *testing.T) {
	s := mounter(t)
	s.mountAt("", "none", "tmpfs", unix.MS_NOEXEC, "size=64k")
	s.root = s.mount(0)
	h, data := s.file("f", "", 0o755), make([]byte, 100<<10)
	equal(t, s.rights(s.c, h)&MayExecute, MayExecute)
	w, err := s.Write(s.c, h, 0, data, Unstable)
	if err != nil || w.Count != 64<<10 {
		t.Fatalf("wrote %d: %v", w.Count, err)
	}
	fails(t, second(s.Write(s.c, h, 64<<10, data, Unstable)), unix.ENOSPC)
	verifier, _, err := s.Commit(s.c, h)
	must(t, err)
	equal(t, verifier, w.Verifier)
}

func TestMountedOverlay(t *testing.T) {
	s := mounter(t)
	s.tmpfs("layers")
	s.put("layers/lower/d/f", "old", 0o644)
	s.put("layers/lower/doomed", "", 0o644)
	s.mkdirAll("layers/upper")
	s.mkdirAll("layers/work")
	s.mountAt("merged", "none", "overlay", 0, fmt.Sprintf("lowerdir=%[1]s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work", s.path("layers")))
	s.exports = []Export{{Path: s.path("merged")}}
	s.restart()
	equal(t, s.logged.has("nfs_export=on"), true)
	s.root = s.mount(0)
	h, doomed := s.find("d/f"), s.find("doomed")
	s.holds(h, "old")
	must(t, s.write(s.c, h, "new"))
	s.holds(h, "new")
	equal(t, *s.find("d/f"), *h)
	s.is(doomed, nil)
	must(t, second(s.Remove(s.c, s.root, []byte("doomed"))))
	s.is(doomed, unix.ESTALE)
	s.restart()
	s.holds(h, "new")
}

func TestSubvolumesHaveNumbersOfTheirOwn(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		if !s.traits().subvolumes {
			t.Skip("this is not btrfs")
		}
		var files []*Handle
		for _, name := range []string{"ann", "bob"} {
			s.subvolume(name)
			files = append(files, s.file(name+"/f", name, 0o644))
		}
		s.move("ann", "moved")
		s.restart()
		s.holds(files[0], "ann")
		s.holds(files[1], "bob")
		a, _ := s.attr(files[0])
		b, _ := s.attr(files[1])
		if a.FileID != b.FileID || a.FSID == b.FSID {
			t.Errorf("%+v and %+v", a, b)
		}
		equal(t, *s.find("bob/.."), *s.root)
	})
}

func (s *site) subvolume(name string) {
	const create = 0x5000940e // BTRFS_IOC_SUBVOL_CREATE
	var args [4096]byte
	copy(args[8:], name)
	dir, err := os.Open(s.path(""))
	must(s.t, err)
	defer dir.Close()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, dir.Fd(), create, uintptr(unsafe.Pointer(&args)))
	must(s.t, errOf(errno))
}
