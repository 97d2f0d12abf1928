package nfs4

import (
	"os"
	"testing"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

func TestWithdrawnExportLosesItsOpensAndNoOtherDoes(t *testing.T) {
	const other = "\n$D/b 198.51.100.0/24(rw,no_root_squash)"
	s := newSite(t, everyone+other, nfs4state.Config{})
	s.put("f", "")
	must(t, os.WriteFile(s.Path("b/f"), nil, 0o666))
	c := s.mount("1")
	lost := c.open("f", writing)
	kept, err := c.tryOpen(c.walk(s.Path("b")), p.OpenArgs{Name: p.Name("f"), Share: writing})
	must(t, err)

	s.Reload(other)
	var losses []nfs4state.Loss
	s.Policy.FS().Vacate(t.Context(), func(w localfs.Withdrawn) { losses = append(losses, s.table.Withdraw(w)...) })
	if len(losses) != 1 || losses[0].Export != s.Path("a") || losses[0].IsDelegation {
		t.Errorf("got %+v", losses)
	}
	fails(t, lost.write(0, "data"), p.ErrStale)
	s.Reload(everyone + other)
	fails(t, lost.write(0, "data"), p.ErrBadStateid)
	must(t, kept.write(0, "data"))
	equal(t, s.table.Stats().Opens, 1)
}
