package nfs3

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

func TestLookup(t *testing.T) {
	c := setup(t)
	long := strings.Repeat("n", nfsproto.MaxName)
	file, dir := c.file(long, ""), c.dir("d")
	must(t, os.Symlink("../b", c.path("out")))
	for name, kind := range map[string]nfsproto.FileType{long: nfsproto.TypeRegular, "d": nfsproto.TypeDirectory, "out": nfsproto.TypeSymlink} {
		res := c.lookup(c.root, name)
		c.expectAttr(name, kind, res.Attr)
		c.expectAttr("", nfsproto.TypeDirectory, res.DirAttr)
	}
	for _, op := range []nfsproto.DirOp{at(c.root, "."), at(c.root, ".."), at(dir, "..")} {
		if res := c.lookup(op.Dir, string(op.Name)); !bytes.Equal(res.File, c.root) {
			t.Errorf("%s is not the root: %+v", op.Name, res)
		}
	}
	missing := c.lookup(c.root, "none")
	c.expect("a missing name", missing.Status, nfsproto.ErrNoEnt)
	c.expectAttr("", nfsproto.TypeDirectory, missing.DirAttr)
	c.expect("in a file", c.lookup(file, "x").Status, nfsproto.ErrNotDir)
	c.expect("through a link", c.lookup(c.handle("out"), ".").Status, nfsproto.ErrNotDir)
}

func TestCreate(t *testing.T) {
	c := setup(t)
	before := c.stat("")
	res := c.create("f", nfsproto.Guarded, withMode(0o666), 0)
	c.expectAttr("f", nfsproto.TypeRegular, res.Attr)
	c.expectWCC("", nfsproto.TypeDirectory, before, res.DirWCC)
	if res.Attr.Mode != 0o666 || !bytes.Equal(res.File, c.handle("f")) {
		t.Errorf("made %+v", res)
	}
	c.write(res.File, 0, "data", nfsproto.Unstable)
	c.expect("guarded again", c.create("f", nfsproto.Guarded, nfsproto.SetAttr{}, 0).Status, nfsproto.ErrExist)
	if a := c.create("f", nfsproto.Unchecked, withMode(0o600), 0).Attr; a.Size != 4 || a.Mode != 0o666 {
		t.Errorf("unchecked changed the file to %+v", a)
	}
	if c.create("f", nfsproto.Unchecked, nfsproto.SetAttr{Size: nfsproto.Some[uint64](0)}, 0); c.content("f") != "" {
		t.Error("unchecked did not truncate")
	}
	c.expect("..", c.create("..", nfsproto.Unchecked, nfsproto.SetAttr{}, 0).Status, nfsproto.ErrExist)

	readOnly := c.create("pack", nfsproto.Guarded, withMode(0o444), 0)
	c.expect("the owner writes a 0444 file", c.write(readOnly.File, 0, "x", nfsproto.FileSync).Status, nfsproto.OK)
}

func TestExclusiveCreate(t *testing.T) {
	const verifier = 0xf123456789abcdef
	c := setup(t)
	first := c.create("f", nfsproto.Exclusive, nfsproto.SetAttr{}, verifier)
	if again := c.create("f", nfsproto.Exclusive, nfsproto.SetAttr{}, verifier); again.Status != nfsproto.OK || !bytes.Equal(again.File, first.File) {
		t.Errorf("first %+v, then %+v", first, again)
	}
	for _, other := range []nfsproto.Verifier{verifier ^ 1, verifier ^ 1<<32} {
		c.expect("another verifier", c.create("f", nfsproto.Exclusive, nfsproto.SetAttr{}, other).Status, nfsproto.ErrExist)
	}
	now := nfsproto.SetTime{How: nfsproto.ServerTime}
	res := c.setattr(first.File, nfsproto.SetAttr{Mode: nfsproto.Some[nfsproto.Mode](0o640), Atime: now, Mtime: now})
	if res.Status != nfsproto.OK || res.WCC.After.Mode != 0o640 {
		t.Errorf("the SETATTR that follows: %+v", res)
	}
}

func TestMkdirAndMknod(t *testing.T) {
	c := setup(t)
	var res nfsproto.CreateResult
	c.Do(nfsproto.ProcMkdir, &nfsproto.MkdirArgs{Where: at(c.root, "d"), Attr: withMode(0o1772)}, nil, &res)
	if c.expectAttr("d", nfsproto.TypeDirectory, res.Attr); res.Attr.Mode != 0o1772 {
		t.Errorf("MKDIR: %+v", res)
	}
	c.Do(nfsproto.ProcMkdir, &nfsproto.MkdirArgs{Where: at(c.root, "d")}, nil, &res)
	c.expect("MKDIR again", res.Status, nfsproto.ErrExist)

	device := nfsproto.Device{Major: 300, Minor: 70000}
	for kind := nfsproto.TypeRegular; kind <= nfsproto.TypeFIFO; kind++ {
		name := string(rune('0' + kind))
		c.Do(nfsproto.ProcMknod, &nfsproto.MknodArgs{Where: at(c.root, name), Type: kind, Attr: withMode(0o662), Device: device}, nil, &res)
		switch kind {
		case nfsproto.TypeSocket, nfsproto.TypeFIFO:
			if c.expectAttr(name, kind, res.Attr); res.Attr.Mode != 0o662 {
				t.Errorf("MKNOD: %+v", res)
			}
		case nfsproto.TypeBlock, nfsproto.TypeChar:
			// Devices take a privilege that the test may lack.
			if made := c.exists(name); made && (res.Attr.Type != kind || res.Attr.Rdev != device) || !made && res.Status != nfsproto.ErrPerm {
				t.Errorf("MKNOD: %+v", res)
			}
		default:
			c.expect("MKNOD of type "+name, res.Status, nfsproto.ErrBadType)
		}
	}
}

func TestSymlinks(t *testing.T) {
	c := setup(t)
	for name, target := range map[string]string{"short": "x", "odd": "/../\xff \n", "long": strings.Repeat("long/", 200)} {
		made := c.symlink(name, target)
		c.expectAttr(name, nfsproto.TypeSymlink, made.Attr)
		var res nfsproto.ReadlinkResult
		got := c.Do(nfsproto.ProcReadlink, &nfsproto.HandleArgs{File: made.File}, nil, &res)
		if disk, _ := os.Readlink(c.path(name)); string(got) != target || disk != target || !res.Attr.Present {
			t.Errorf("%s leads to %q, and on the disk to %q", name, got, disk)
		}
	}
	for target, want := range map[string]nfsproto.Status{
		"": nfsproto.ErrInval, "a\x00b": nfsproto.ErrInval, strings.Repeat("x", 4096): nfsproto.ErrNameTooLong,
	} {
		if res := c.symlink("bad", target); res.Status != want || c.exists("bad") {
			t.Errorf("a target of %d bytes: %q, want %q", len(target), res.Status, want)
		}
	}
}

func TestRemoveAndRmdir(t *testing.T) {
	c := setup(t)
	file, dir := c.file("f", ""), c.dir("d")
	must(t, os.MkdirAll(c.path("full/x"), 0o755))
	c.expect("REMOVE of a directory", c.unlink(nfsproto.ProcRemove, "d").Status, nfsproto.ErrIsDir)
	c.expect("RMDIR of a file", c.unlink(nfsproto.ProcRmdir, "f").Status, nfsproto.ErrNotDir)
	c.expect("RMDIR of a full directory", c.unlink(nfsproto.ProcRmdir, "full").Status, nfsproto.ErrNotEmpty)
	c.expect("RMDIR of ..", c.unlink(nfsproto.ProcRmdir, "..").Status, nfsproto.ErrAccess)

	before := c.stat("")
	c.expectWCC("", nfsproto.TypeDirectory, before, c.unlink(nfsproto.ProcRemove, "f").WCC)
	c.expect("RMDIR", c.unlink(nfsproto.ProcRmdir, "d").Status, nfsproto.OK)
	c.expect("REMOVE again", c.unlink(nfsproto.ProcRemove, "f").Status, nfsproto.ErrNoEnt)
	if c.exists("f") || c.exists("d") {
		t.Error("the names are still there")
	}
	c.expect("a removed file", c.getattr(file).Status, nfsproto.ErrStale)
	c.expect("a removed directory", c.getattr(dir).Status, nfsproto.ErrStale)
}

func TestRenameAndLink(t *testing.T) {
	c := setup(t)
	file, dir := c.file("f", "data"), c.dir("d")
	top, sub := c.stat(""), c.stat("d")
	moved := c.rename(at(c.root, "f"), at(dir, "g"))
	c.expectWCC("", nfsproto.TypeDirectory, top, moved.FromWCC)
	c.expectWCC("d", nfsproto.TypeDirectory, sub, moved.ToWCC)
	if _, got := c.read(file, 0, 9); got != "data" || c.content("d/g") != "data" || c.exists("f") {
		t.Errorf("after RENAME the handle reads %q", got)
	}
	c.expect("into itself", c.rename(at(c.root, "d"), at(dir, "d")).Status, nfsproto.ErrInval)
	c.expect("of ..", c.rename(at(dir, ".."), at(dir, "x")).Status, nfsproto.ErrPerm)

	top = c.stat("")
	linked := c.link(file, at(c.root, "h"))
	c.expectAttr("h", nfsproto.TypeRegular, linked.Attr)
	c.expectWCC("", nfsproto.TypeDirectory, top, linked.DirWCC)
	if linked.Attr.Nlink != 2 || !bytes.Equal(c.handle("h"), file) {
		t.Errorf("LINK: %+v", linked)
	}
	c.expect("LINK again", c.link(file, at(c.root, "h")).Status, nfsproto.ErrExist)
}
