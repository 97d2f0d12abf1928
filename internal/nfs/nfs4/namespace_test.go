package nfs4

import (
	"bytes"
	"encoding/binary"
	"os"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func (s *site) visit(from string) *client {
	c := s.connect(from)
	c.introduce()
	c.complete()
	return c
}

func (c *client) mkdir(dir p.Handle, name string) error {
	return c.do(at(dir), op(p.OpCreate, &p.CreateArgs{Type: p.TypeDirectory, Name: p.Name(name)}))
}

func TestEachClientSeesOnlyTheWayToItsOwnExports(t *testing.T) {
	s := newSite(t, "$D/a 198.51.100.1(rw,no_root_squash)\n$D/b 198.51.100.2(rw,no_root_squash)", nfs4state.Config{})
	one, two := s.visit("1:700"), s.visit("2:700")
	above := one.walk(s.Dir)
	equal(t, one.names(above), "a")
	equal(t, two.names(above), "b")
	for _, hidden := range []string{"b", "exports", "missing"} {
		fails(t, second(one.tryWalk(s.Path(hidden))), p.ErrNoEnt)
	}
	fails(t, one.mkdir(above, "new"), p.ErrROFS)
	fails(t, one.do(at(two.walk(s.Path("b"))), named(p.OpLookup, "f")), p.ErrAccess)

	root := one.walk(s.Path("a"))
	equal(t, string(root), string(s.Mount(one.from, "a")))
	equal(t, one.attr(root, p.AttrFSID).Uint64() != one.attr(above, p.AttrFSID).Uint64(), true)
	equal(t, one.attr(root, p.AttrMountedOn).Uint64(), binary.BigEndian.Uint64(one.list(above, 4096, p.AttrMountedOn)[0].Attrs.Values))
	var parent p.Handle
	one.must(at(root), op(p.OpLookupParent, nil), into(&parent))
	equal(t, string(parent), string(above))
	fails(t, one.do(op(p.OpPutRootFH, nil), op(p.OpLookupParent, nil)), p.ErrNoEnt)
}

func TestPseudoHandlesOutlastRestartsButNotTheirExports(t *testing.T) {
	const deep = "\n$D/b/x 198.51.100.1(rw)"
	s := newSite(t, everyone+deep, nfs4state.Config{})
	c := s.visit("1:700")
	b := c.walk(s.Path("b"))
	fails(t, s.visit("2:700").do(at(b)), p.ErrStale)
	fails(t, second(c.tryWalk(s.Path("b/x"))), p.ErrNoEnt) // it is missing, so the client tries MOUNT and does not wait
	before := c.attr(b, p.AttrChange).Uint64()
	s.crash()
	s.Reload(everyone + deep)
	c.comeBack()
	equal(t, c.attr(b, p.AttrChange).Uint64() != before, true)
	s.Reload(everyone)
	fails(t, c.do(at(b)), p.ErrStale)
}

func TestExportWithFSIDZeroIsTheRoot(t *testing.T) {
	s := plainSite(t)
	must(t, os.MkdirAll(s.path("home/ann"), 0o777))
	s.Reload("$D/a 198.51.100.1(ro,fsid=0,no_root_squash)\n$D/a/home 198.51.100.0/24(rw,no_root_squash)\n$D/b 198.51.100.0/24(rw)")
	c := s.visit("1:700")
	equal(t, string(c.walk("/")), string(s.Mount(c.from, "a")))
	fails(t, c.mkdir(c.walk("/"), "new"), p.ErrROFS)
	must(t, c.mkdir(c.walk("/home"), "new"))
	fails(t, second(c.tryWalk(s.Path("b"))), p.ErrNoEnt)
	fails(t, c.do(op(p.OpPutRootFH, nil), op(p.OpLookupParent, nil)), p.ErrNoEnt)

	other := s.visit("2:700") // which the root does not admit
	equal(t, other.names(other.walk("/")), "home")
	other.walk("/home/ann")

	paths := make(map[string]string)
	for e, path := range export.NFS4Paths(s.Policy.Table()) {
		paths[e.Path] = path
	}
	if len(paths) != 2 || paths[s.Path("a")] != "/" || paths[s.path("home")] != "/home" {
		t.Error(paths)
	}
}

func TestInnerExportHasItsOwnRules(t *testing.T) {
	s := plainSite(t)
	must(t, os.MkdirAll(s.path("x/inner"), 0o777))
	must(t, os.MkdirAll(s.path("y/inner"), 0o777))
	s.Reload(everyone + "\n$D/a/x/inner 198.51.100.1(ro,no_root_squash)")
	c, other := s.visit("1:700"), s.visit("2:700")
	inner := c.walk(s.path("x/inner"))
	equal(t, string(inner), string(s.Mount(c.from, "a/x/inner")))
	fails(t, c.mkdir(inner, "new"), p.ErrROFS)
	must(t, c.mkdir(c.walk(s.path("y/inner")), "new"))
	must(t, other.mkdir(other.walk(s.path("x/inner")), "new"))

	// A handle in the listing would keep the client from looking the name up.
	x := c.walk(s.path("x"))
	equal(t, c.list(x, 4096, p.AttrType, p.AttrHandle)[0].Attrs.Mask, p.BitmapOf(p.AttrType))
	var parent p.Handle
	c.must(at(inner), op(p.OpLookupParent, nil), into(&parent))
	equal(t, bytes.Equal(parent, x), true)
	fails(t, c.do(at(x), op(p.OpSaveFH, nil), at(inner), op(p.OpRename, &p.RenameArgs{From: p.Name("inner"), To: p.Name("f")})), p.ErrXDev)
}

func TestExportIsFoundUnderItsSymbolicLinkToo(t *testing.T) {
	s := plainSite(t)
	must(t, os.Symlink("a", s.Path("link")))
	s.Reload("$D/link 198.51.100.1(rw)")
	c := s.visit("1:700")
	equal(t, string(c.walk(s.Path("link"))), string(c.walk(s.Path("a"))))
}

func TestOrdinaryPortIsNotBelieved(t *testing.T) {
	s := plainSite(t)
	dir := s.mount("1").dir
	c := s.visit("1:40000")
	fails(t, second(c.tryWalk(s.Path("a"))), p.ErrPerm)
	fails(t, c.mkdir(dir, "new"), p.ErrPerm)
	fails(t, c.do(op(p.OpPutRootFH, nil), at(dir), named(p.OpLookup, "f")), p.ErrPerm)
	equal(t, s.exists("new"), false)
}

func TestEachHandleIsCheckedAgainstItsOwnExport(t *testing.T) {
	s := newSite(t, everyone+"\n$D/b 198.51.100.2(rw,no_root_squash)", nfs4state.Config{})
	c, theirs := s.mount("1"), s.visit("2:700").walk(s.Path("b"))
	fails(t, c.do(at(c.dir), op(p.OpSaveFH, nil), at(theirs), op(p.OpReaddir, &p.ReaddirArgs{MaxCount: 4096})), p.ErrAccess)
	// This one is first tried from memory.
	fails(t, c.do(at(c.dir), at(theirs), op(p.OpGetattr, &linuxAttrs)), p.ErrAccess)
}

func TestSecinfoUsesUpTheHandle(t *testing.T) {
	c := plainSite(t).mount("1")
	var got p.Flavors
	fails(t, c.do(op(p.OpPutRootFH, nil), p.Op{Code: p.OpSecinfoNoName, Args: new(p.SecinfoCurrent), Result: &got}, op(p.OpGetFH, nil)), p.ErrNoFileHandle)
	if len(got) != 1 || got[0] != oncrpc.AuthSys {
		t.Error(got)
	}
	fails(t, c.do(at(c.dir), named(p.OpSecinfo, "missing")), p.ErrNoEnt)
}
