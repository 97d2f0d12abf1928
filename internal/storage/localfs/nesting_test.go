package localfs

import (
	"errors"
	"os"
	"os/exec"
	"path"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

// bindFile mounts a file from outside the export on name, which hides other content.
func (s *site) bindFile(source, name string) {
	s.t.Helper()
	s.put(name, "hidden", 0o644)
	must(s.t, unix.Mount(source, s.path(name), "", unix.MS_BIND, ""))
	s.t.Cleanup(func() { _ = unix.Unmount(s.path(name), unix.MNT_DETACH) })
}

func TestMountedFilesLookEmpty(t *testing.T) {
	s := mounter(t)
	s.tmpfs("../outside")
	s.put("../outside/f", "secret", 0o666)
	s.bindFile(s.path("../outside/f"), "f")
	s.bindFile(os.DevNull, "null")
	for _, name := range []string{"f", "null"} {
		h := s.find(name)
		s.restart()
		s.holds(h, "")
		attr, _ := s.attr(h)
		equal(t, [2]uint32{uint32(attr.Type), attr.Nlink}, [2]uint32{uint32(Regular), 1})
		equal(t, s.rights(s.c, h), MayRead)
		for _, err := range []error{
			s.write(s.c, h, "x"), s.chmod(s.c, h, 0o777), s.MayLock(s.c, h, true), third(s.Commit(s.c, h)),
			second(s.Remove(s.c, s.root, []byte(name))), third(s.Create(s.c, s.root, []byte(name), &CreateHow{Attr: Change{Set: SetSize}})),
		} {
			fails(t, err, unix.EACCES)
		}
		fails(t, third(s.Link(s.c, h, s.root, []byte("link"))), unix.EXDEV)
	}
}

func TestMountedFilesCanBeCrossed(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	source := s.path("../outside")
	s.put("../outside", "old", 0o644)
	must(t, unix.Mkfifo(s.path("../fifo"), 0o644))
	s.bindFile(source, "d/f")
	s.bindFile(s.path("../fifo"), "fifo")
	h, fifo := s.find("d/f"), s.find("fifo")
	s.restart()
	s.holds(h, "old")
	must(t, errors.Join(s.write(s.c, h, "new"), third(s.Commit(s.c, h))))
	content, err := os.ReadFile(source)
	must(t, err)
	equal(t, string(content), "new")
	equal(t, *s.find("d/f"), *h)
	attr, _ := s.attr(fifo)
	equal(t, attr.Type, FIFO)

	// A mount outlasts the last name of its file.
	must(t, os.Remove(source))
	s.holds(s.find("d/f"), "")
	s.is(h, unix.ESTALE)
}

// A listed directory is one that find has entered.
type listed struct {
	path   string
	handle Handle
	attr   Attr
}

// walkAsFind visits the directories from the last of trail down, and returns how many there are.
// Linux's client shows a directory with a new FSID under its parent's device until it is
// entered, so its FileID must differ from all others on that device.
func (s *site) walkAsFind(trail []listed, seen map[[2]uint64]string) (count int) {
	s.t.Helper()
	dir, above := trail[len(trail)-1], trail[max(len(trail)-2, 0)]
	entries := s.list(s.c, &dir.handle)
	equal(s.t, entries["."].FileID, dir.attr.FileID)
	if dir.handle.Export() != above.handle.Export() {
		above = dir // nothing leads out of an export
	}
	if up := entries[".."]; up.Attr.Type != Directory || up.Attr.FileID != up.FileID || up.Handle.Valid() && up.Handle != above.handle {
		s.t.Errorf("%s lists .. as %+v", dir.path, up)
	}
	for name, e := range entries {
		if isDots([]byte(name)) {
			continue
		}
		o, _, err := s.Lookup(s.c, &dir.handle, []byte(name))
		must(s.t, err)
		s.forget()
		attr, err := s.attr(&o.Handle)
		must(s.t, err)
		next := listed{path.Join(dir.path, name), o.Handle, attr}
		if attr.FileID != o.Attr.FileID || attr.FSID != o.Attr.FSID || e.Handle.Valid() && (e.Handle != o.Handle || e.FileID != attr.FileID) {
			s.t.Errorf("%s is listed as %+v, found as %+v, and has %+v", next.path, e, o, attr)
		}
		for _, fsid := range slices.Compact([]uint64{dir.attr.FSID, attr.FSID}) {
			if other, taken := seen[[2]uint64{fsid, attr.FileID}]; taken {
				s.t.Errorf("%s has the file id of %s", next.path, other)
			}
			seen[[2]uint64{fsid, attr.FileID}] = next.path
		}
		if attr.Type == Directory {
			count += s.walkAsFind(append(trail, next), seen)
		}
	}
	return count + 1
}

func (s *site) countDirectories() int {
	s.t.Helper()
	attr, err := s.attr(s.root)
	must(s.t, err)
	return s.walkAsFind([]listed{{".", *s.root, attr}}, map[[2]uint64]string{{attr.FSID, attr.FileID}: "."})
}

// The root of each tmpfs has the inode number 1.
func TestMountedFilesystemsMakeNoLoop(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts, s.c.Nested = true, admitting(true)
	for _, name := range []string{"", "a", "a/d/b", "exported", "exported/c"} {
		s.tmpfs(name)
	}
	s.exports = append(s.exports, Export{Path: s.path("exported")})
	s.restart()
	s.root = s.mount(0)
	equal(t, s.countDirectories(), 6)
	equal(t, *s.find("exported"), *s.mount(1))
	s.c.CrossMounts, s.c.Nested = false, nil
	equal(t, s.countDirectories(), 3)
}

// A client takes a changed file id for a stale file, so a handle from before keeps its own.
func TestMountedFilesystemsKeepTheFileIDsOfEarlierHandles(t *testing.T) {
	s := mounter(t)
	s.tmpfs("m")
	s.exports = []Export{{Path: s.path("m")}}
	s.restart()
	earlier := s.mount(0)
	s.exports = append(s.exports, Export{Path: s.path("")})
	s.restart()
	attr, err := s.attr(earlier)
	must(t, err)
	equal(t, attr.FileID, s.stat("m").Ino)
	equal(t, s.list(s.c, earlier)["."].FileID, attr.FileID)
}

func TestMountedBtrfsMakesNoLoop(t *testing.T) {
	s := mounter(t)
	s.attach("btrfs", 0, "disk")
	s.attach("btrfs", 1, "disk/other")
	const script = `
		for name in a a/inner a/inner/deep other/b; do btrfs -q subvolume create $name; done
		mkdir a/d a/d/mounted; btrfs -q subvolume snapshot a a/d/snapshot; btrfs -q subvolume snapshot -r . all`
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = s.path("disk")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	s.mountAt("disk/a/d/mounted", s.path("disk/other/b"), "", unix.MS_BIND, "")
	s.exports = []Export{{Path: s.path("disk")}}
	for _, s.deny = range []error{nil, unix.EPERM} {
		s.restart()
		s.root = s.mount(0)
		s.c.CrossMounts = true
		equal(t, s.countDirectories(), 15)
		s.c.CrossMounts = false
		equal(t, s.countDirectories(), 14)

		// A snapshot has an empty directory in the place of each subvolume. The
		// client could not remove one that it took for a mount point.
		for _, name := range []string{"a/d/snapshot/inner", "a/d/mounted"} {
			inner, _ := s.attr(s.find(name))
			outer, _ := s.attr(s.find(path.Dir(name)))
			equal(t, inner.FSID, outer.FSID)
		}
	}
	must(t, second(s.Rmdir(s.c, s.find("a/d/snapshot"), []byte("inner"))))
}
