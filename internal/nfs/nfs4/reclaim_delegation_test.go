package nfs4

import (
	"testing"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
)

func TestReclaimedDelegationIsRecalledAndItsLocksNeedNotWait(t *testing.T) {
	s := plainSite(t)
	s.put("delegated", "")
	s.put("plain", "")
	s.mount("2").open("plain", writing) // it stays away, so the grace period goes on
	c := s.mount("1")
	files := []opened{c.open("delegated", reading), c.open("plain", reading)}
	equal(t, files[0].Delegation.Type, p.ReadDelegation)
	s.crash()
	c.comeBack()
	for i, o := range files {
		var err error
		files[i], err = c.tryOpen(o.file, p.OpenArgs{Claim: p.ClaimReclaim, Had: p.ReadDelegation, Share: reading})
		must(t, err)
	}
	c.complete()
	delegated, plain := files[0], files[1]
	equal(t, delegated.Delegation.Recalled, true)
	equal(t, plain.Delegation.Type, p.NoDelegation)
	must(t, second(delegated.tryLock(delegated.lockArgs(p.ReadLock, 0, p.ToEnd))))
	fails(t, second(plain.tryLock(plain.lockArgs(p.ReadLock, 0, p.ToEnd))), p.ErrGrace)
}
