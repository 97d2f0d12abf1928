package nfs3

import (
	"os"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Host 1 may write a and b. Host 2 may read a, and nothing else.
const exportsText = "$D/a 192.0.2.1(rw,no_root_squash) 192.0.2.2(ro,no_root_squash)\n$D/b 192.0.2.1(rw,no_root_squash)"

var must = exporttest.Must

// A client has mounted a from host 1. Its paths are relative to a.
type client struct {
	*exporttest.Caller
	t    testing.TB
	site *exporttest.Site
	root nfsproto.Handle
}

func setup(t testing.TB) *client {
	s, from := exporttest.NewSite(t, exportsText, export.Config{}), exporttest.From("192.0.2.1:700")
	return &client{exporttest.NewCaller(t, Program(s.Policy), from), t, s, s.Mount(from, "a")}
}

func (c *client) path(name string) string { return c.site.Path("a/" + name) }

func (c *client) expect(what string, got, want nfsproto.Status) {
	c.t.Helper()
	if got != want {
		c.t.Errorf("%s: %q, want %q", what, got, want)
	}
}

func at(dir nfsproto.Handle, name string) nfsproto.DirOp {
	return nfsproto.DirOp{Dir: dir, Name: nfsproto.Name(name)}
}

func withMode(mode nfsproto.Mode) nfsproto.SetAttr {
	return nfsproto.SetAttr{Mode: nfsproto.Some(mode)}
}

// file makes a file on the disk, and returns its handle.
func (c *client) file(name, content string) nfsproto.Handle {
	c.t.Helper()
	must(c.t, os.WriteFile(c.path(name), []byte(content), 0o644))
	return c.handle(name)
}

// dir makes a directory on the disk, and returns its handle.
func (c *client) dir(name string) nfsproto.Handle {
	c.t.Helper()
	must(c.t, os.Mkdir(c.path(name), 0o755))
	return c.handle(name)
}

func (c *client) handle(name string) nfsproto.Handle {
	c.t.Helper()
	res := c.lookup(c.root, name)
	must(c.t, res.Status.Err())
	return res.File
}

func (c *client) content(name string) string {
	c.t.Helper()
	data, err := os.ReadFile(c.path(name))
	must(c.t, err)
	return string(data)
}

func (c *client) stat(name string) (st syscall.Stat_t) {
	c.t.Helper()
	must(c.t, syscall.Lstat(c.path(name), &st))
	return st
}

func (c *client) exists(name string) bool {
	_, err := os.Lstat(c.path(name))
	return err == nil
}

func timeOf(t syscall.Timespec) nfsproto.Time {
	return nfsproto.Time{Sec: uint32(t.Sec), Nsec: uint32(t.Nsec)}
}

// expectAttr compares attributes with the disk's.
func (c *client) expectAttr(name string, kind nfsproto.FileType, got nfsproto.PostOpAttr) {
	c.t.Helper()
	st := c.stat(name)
	want := nfsproto.PostOpAttr{Present: true, Attr: nfsproto.Attr{
		Type: kind, Mode: nfsproto.Mode(st.Mode & 0o7777), Nlink: uint32(st.Nlink),
		UID: oncrpc.UID(st.Uid), GID: oncrpc.GID(st.Gid), Size: uint64(st.Size), FileID: nfsproto.FileID(st.Ino),
		Mtime: timeOf(st.Mtim), Ctime: timeOf(st.Ctim),
		// These are the server's own, or change without anyone's doing.
		FSID: got.FSID, Used: got.Used, Atime: got.Atime, Rdev: got.Rdev,
	}}
	if got != want {
		c.t.Errorf("%q has\n%+v, want\n%+v", name, got, want)
	}
}

// expectWCC compares wcc data with the disk before and after.
func (c *client) expectWCC(name string, kind nfsproto.FileType, before syscall.Stat_t, got nfsproto.WCC) {
	c.t.Helper()
	want := nfsproto.PreOpAttr{Present: true, Size: uint64(before.Size), Mtime: timeOf(before.Mtim), Ctime: timeOf(before.Ctim)}
	if got.Before != want {
		c.t.Errorf("%q had %+v, want %+v", name, got.Before, want)
	}
	c.expectAttr(name, kind, got.After)
}

func (c *client) getattr(h nfsproto.Handle) (res nfsproto.GetattrResult) {
	c.Do(nfsproto.ProcGetattr, &nfsproto.HandleArgs{File: h}, nil, &res)
	return res
}

func (c *client) setattr(h nfsproto.Handle, attr nfsproto.SetAttr) (res nfsproto.WCCResult) {
	c.Do(nfsproto.ProcSetattr, &nfsproto.SetattrArgs{File: h, Attr: attr}, nil, &res)
	return res
}

func (c *client) lookup(dir nfsproto.Handle, name string) (res nfsproto.LookupResult) {
	c.Do(nfsproto.ProcLookup, new(at(dir, name)), nil, &res)
	return res
}

func (c *client) access(h nfsproto.Handle, want nfsproto.Access) nfsproto.Access {
	var res nfsproto.AccessResult
	c.Do(nfsproto.ProcAccess, &nfsproto.AccessArgs{File: h, Access: want}, nil, &res)
	must(c.t, res.Status.Err())
	return res.Access
}

func (c *client) read(h nfsproto.Handle, offset uint64, count uint32) (res nfsproto.ReadResult, data string) {
	data = string(c.Do(nfsproto.ProcRead, &nfsproto.RangeArgs{File: h, Offset: offset, Count: count}, nil, &res))
	return res, data
}

func (c *client) write(h nfsproto.Handle, offset uint64, data string, stable nfsproto.Stability) (res nfsproto.WriteResult) {
	c.Do(nfsproto.ProcWrite, &nfsproto.WriteArgs{File: h, Offset: offset, Count: uint32(len(data)), Stable: stable}, []byte(data), &res)
	return res
}

func (c *client) create(name string, how nfsproto.CreateHow, attr nfsproto.SetAttr, verifier nfsproto.Verifier) (res nfsproto.CreateResult) {
	c.Do(nfsproto.ProcCreate, &nfsproto.CreateArgs{Where: at(c.root, name), How: how, Attr: attr, Verifier: verifier}, nil, &res)
	return res
}

func (c *client) symlink(name, target string) (res nfsproto.CreateResult) {
	c.Do(nfsproto.ProcSymlink, &nfsproto.SymlinkArgs{Where: at(c.root, name), Attr: withMode(0o777), TargetLen: uint32(len(target))}, []byte(target), &res)
	return res
}

func (c *client) unlink(proc oncrpc.ProcedureNumber, name string) (res nfsproto.WCCResult) {
	c.Do(proc, new(at(c.root, name)), nil, &res)
	return res
}

func (c *client) rename(from, to nfsproto.DirOp) (res nfsproto.RenameResult) {
	c.Do(nfsproto.ProcRename, &nfsproto.RenameArgs{From: from, To: to}, nil, &res)
	return res
}

func (c *client) link(h nfsproto.Handle, to nfsproto.DirOp) (res nfsproto.LinkResult) {
	c.Do(nfsproto.ProcLink, &nfsproto.LinkArgs{File: h, Link: to}, nil, &res)
	return res
}
