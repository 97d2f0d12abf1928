package nfs4

import (
	"fmt"
	"os"
	"testing"
	"time"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// asUser makes the client's calls an ordinary user's, as they are anyway without root.
func (c *client) asUser() *client {
	if os.Geteuid() == 0 {
		c.from.Cred.UID, c.from.Cred.GID = 1234, 1234
	}
	return c
}

func TestCreateModes(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1").asUser()
	create := func(name string, mode p.CreateMode, verifier p.Verifier, a p.Attrs) (opened, error) {
		return c.tryOpen(c.dir, p.OpenArgs{Name: p.Name(name), Share: writing, Create: true, Mode: mode, Verifier: verifier, Attrs: a})
	}
	made, err := create("f", p.Guarded, 0, attrs(p.AttrMode, 0o600))
	must(t, err)
	equal(t, made.Dir.Before != made.Dir.After && made.Flags&p.OpenPOSIXLocks != 0, true)
	must(t, made.write(0, "data"))
	fails(t, second(create("f", p.Guarded, 0, p.Attrs{})), p.ErrExist)
	fails(t, second(create("f", p.Exclusive, 7, p.Attrs{})), p.ErrExist)

	found, err := create("f", p.Unchecked, 0, attrs(p.AttrMode, 0o777))
	must(t, err)
	equal(t, found.Dir.Before == found.Dir.After && s.content("f") == "data" && s.stat("f").Mode&0o777 == 0o600, true)
	must(t, second(create("f", p.Unchecked, 0, attrs(p.AttrSize, 0, 0))))
	equal(t, s.content("f"), "")

	// Its maker may write a file that nobody else may, and gets it again if the call is repeated.
	for range 2 {
		made, err = create("x", p.ExclusiveWithAttrs, 7, attrs(p.AttrMode, 0o444))
		must(t, err)
		equal(t, made.Dir.Before != made.Dir.After, true)
		equal(t, made.Set, p.BitmapOf(p.AttrMode, p.AttrAtime, p.AttrMtime))
	}
	equal(t, s.stat("x").Mode&0o7777, 0o444)
	must(t, made.write(0, "data"))
	fails(t, second(c.tryName("x", writing)), p.ErrAccess)
	fails(t, second(create("x", p.ExclusiveWithAttrs, 8, p.Attrs{})), p.ErrExist)
	fails(t, second(create("y", p.ExclusiveWithAttrs, 8, attrs(p.AttrSetMtime, 0))), p.ErrInval)
	equal(t, s.exists("y"), false)
}

func TestOnlyRegularFilesOpen(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	for name, want := range map[p.FileType]p.Status{p.TypeDirectory: p.ErrIsDir, p.TypeSymlink: p.ErrSymlink, p.TypeFIFO: p.ErrSymlink} {
		c.must(at(c.dir), op(p.OpCreate, &p.CreateArgs{Type: name, Target: []byte("t"), Name: p.Name(fmt.Sprint(name))}))
		fails(t, second(c.tryName(fmt.Sprint(name), reading)), want)
	}
	s.put("f", "")
	s.Reload("$D/a 198.51.100.1(ro,no_root_squash)")
	fails(t, second(c.tryName("f", writing)), p.ErrROFS)
}

func TestStateids(t *testing.T) {
	s := newSite(t, everyone, nfs4state.Config{NoDelegations: true})
	s.put("f", "data")
	s.put("g", "")
	c := s.mount("1")
	first := c.open("f", reading)
	equal(t, first.Delegation.Type, p.NoDelegation)
	fails(t, first.write(0, "x"), p.ErrOpenMode)
	wider := c.open("f", writing)
	equal(t, wider.Stateid, p.Stateid{Version: 2, Client: first.Stateid.Client, Number: first.Stateid.Number})
	with := func(version uint32) opened {
		o := wider
		o.Stateid.Version = version
		return o
	}
	fails(t, with(1).write(0, "x"), p.ErrOldStateid)
	fails(t, with(3).write(0, "x"), p.ErrBadStateid)
	fails(t, opened{wider.OpenResult, c, c.handle("g")}.write(0, "x"), p.ErrBadStateid)
	fails(t, opened{wider.OpenResult, s.mount("2"), wider.file}.write(0, "x"), p.ErrBadStateid)
	fails(t, c.do(at(wider.file), op(p.OpWrite, &p.WriteArgs{Stateid: p.Current, Data: []byte("x")})), p.ErrBadStateid)
	equal(t, s.content("f")+s.content("g"), "data")
	must(t, with(0).write(0, "D"))

	fails(t, c.do(at(wider.file), op(p.OpOpenDowngrade, &p.DowngradeArgs{Stateid: wider.Stateid, Share: p.Share{Access: p.UseRead, Deny: p.UseRead}})), p.ErrInval)
	c.must(at(wider.file), op(p.OpOpenDowngrade, &p.DowngradeArgs{Stateid: wider.Stateid, Share: reading}), op(p.OpRead, &p.ReadArgs{Stateid: p.Current}))
	fails(t, with(0).write(0, "x"), p.ErrOpenMode)
	fails(t, c.do(op(p.OpFreeStateid, new(with(0).Stateid))), p.ErrLocksHeld)
	with(3).close()
	var statuses p.Statuses
	c.must(p.Op{Code: p.OpTestStateid, Args: &p.Stateids{with(0).Stateid, c.open("g", reading).Stateid}, Result: &statuses})
	equal(t, [2]p.Status(statuses), [2]p.Status{p.ErrBadStateid, p.OK})
}

func TestShareReservationsBindThroughEveryExport(t *testing.T) {
	s := newSite(t, everyone+"\n$D/b 198.51.100.0/24(rw,no_root_squash)", nfs4state.Config{})
	s.put("f", "data")
	must(t, os.Link(s.path("f"), s.Path("b/f")))
	holder, c := s.mount("1").open("f", p.Share{Access: p.UseBoth, Deny: p.UseBoth}), s.mount("2")
	c.dir = c.walk(s.Path("b"))
	fails(t, second(c.tryOpen(c.dir, p.OpenArgs{Name: p.Name("f"), Share: writing, Create: true, Attrs: attrs(p.AttrSize, 0, 0)})), p.ErrShareDenied)
	anonymous := opened{client: c, file: c.handle("f")}
	fails(t, anonymous.write(0, "x"), p.ErrLocked)
	fails(t, second(anonymous.read(1)), p.ErrLocked)
	fails(t, c.do(at(anonymous.file), setAttrs(attrs(p.AttrSize, 0, 0))), p.ErrLocked)
	anonymous.Stateid = p.Bypass
	res, err := anonymous.read(9)
	must(t, err)
	equal(t, string(res.Data), "data")
	holder.close()
	c.open("f", writing)
	fails(t, second(holder.tryName("f", p.Share{Access: p.UseRead, Deny: p.UseWrite})), p.ErrShareDenied)
}

func TestOpenFileOutlastsItsRemovalElsewhere(t *testing.T) {
	s := plainSite(t)
	s.put("f", "data")
	o := s.mount("1").open("f", writing)
	other := s.mount("2")
	other.must(at(other.dir), named(p.OpRemove, "f"))
	must(t, o.write(4, "base"))
	res, err := o.read(99)
	must(t, err)
	equal(t, string(res.Data), "database")
	o.close()
	fails(t, o.do(at(o.file), op(p.OpGetattr, new(p.Bitmap))), p.ErrStale)
}

func TestCloseOfAFileThatIsOutOfReachStillEndsItsState(t *testing.T) {
	s, _, holder := delegatedSite(t, longLease)
	o := holder.open("f", reading)
	s.Reload("$D/b 198.51.100.0/24(rw)")
	s.Policy.FS().Vacate(t.Context(), func(w localfs.Withdrawn) { s.table.Withdraw(w) })
	holder.awaitCallback(p.CallbackRecall)
	s.put("f", "no lease holds this up")
	fails(t, o.do(at(o.file), op(p.OpClose, &p.CloseArgs{Stateid: o.Stateid})), p.ErrStale)
	fails(t, o.do(at(o.file), op(p.OpDelegReturn, &holder.Delegation.Stateid)), p.ErrStale)
	s.awaitStats("nothing is left", func(st nfs4state.Stats) bool { return st.Opens+st.Delegations == 0 })
}

func TestNothingSparesAnOpenItsCheck(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1").asUser()
	s.put("f", "")
	must(t, os.Chtimes(s.path("f"), time.Unix(7, 0), time.Unix(0, 0)))
	must(t, os.Chmod(s.path("f"), 0))
	exclusive := p.Share{Access: p.UseBoth, Deny: p.UseBoth}
	fails(t, c.do(at(c.handle("f")), op(p.OpAccess, new(p.AccessRead)), op(p.OpOpen, &p.OpenArgs{Claim: p.ClaimHandle, Share: exclusive})), p.ErrAccess)
	if s.Policy.FS().Impersonates() { // otherwise the file is the caller's own
		fails(t, second(c.tryOpen(c.dir, p.OpenArgs{Name: p.Name("f"), Share: exclusive, Create: true, Mode: p.Exclusive, Verifier: 7})), p.ErrAccess)
	}
}
