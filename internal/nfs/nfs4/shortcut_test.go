package nfs4

import (
	"os"
	"testing"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// These tests are of what a COMPOUND saves by using earlier results, and by running in a hurry.

func TestAttributesFromOpeningServeOnlyTheFirstOperation(t *testing.T) {
	s := plainSite(t)
	must(t, os.Mkdir(s.path("d"), 0o777))
	s.put("d/f", "")
	c := s.mount("1")
	var removed p.ChangeInfo
	var after p.Attrs
	c.must(at(c.dir), named(p.OpLookup, "d"), p.Op{Code: p.OpRemove, Args: new(p.Name("f")), Result: &removed},
		p.Op{Code: p.OpGetattr, Args: new(p.BitmapOf(p.AttrChange)), Result: &after})
	equal(t, new(xdr.NewDecoder(after.Values)).Uint64(), removed.After)
}

func TestACloseRunsOnceThoughALaterOperationMustWait(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	s.put("unopened", "")
	c := s.mount("1")
	o, unopened := c.open("f", reading), c.handle("unopened")
	closing := p.Op{Code: p.OpClose, Args: &p.CloseArgs{Stateid: o.Stateid}, Result: new(p.Stateid)}
	c.must(at(o.file), closing, at(unopened), p.Op{Code: p.OpGetattr, Args: &linuxAttrs, Result: new(p.Attrs)})
	equal(t, s.table.Stats().Opens, 0)
}

func TestAReadersCloseFreesItsLocks(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	writer, reader := s.mount("1").open("f", writing), s.mount("2").open("f", reading)
	must(t, second(reader.tryLock(reader.lockArgs(p.ReadLock, 0, p.ToEnd))))
	reader.close()
	must(t, second(writer.lockAll()))
}

func TestALookupGivesItsAttributesWithoutOpening(t *testing.T) {
	s := plainSite(t)
	s.put("f", "data")
	c := s.mount("1")
	var f p.Handle
	var byName, byHandle p.Attrs
	c.must(at(c.dir), named(p.OpLookup, "f"), into(&f), p.Op{Code: p.OpGetattr, Args: &linuxAttrs, Result: &byName})
	handle, err := localfs.ParseHandle(f)
	must(t, err)
	_, open := s.Policy.FS().CachedAttr(new(localfs.Call), &handle)
	equal(t, open, false)
	c.must(at(f), p.Op{Code: p.OpGetattr, Args: &linuxAttrs, Result: &byHandle})
	equal(t, string(byName.Values), string(byHandle.Values))
}
