package nfs4state

import (
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// A Loss is an open or a delegation that a client had in an export that is withdrawn.
type Loss struct {
	Client       locks.Client
	Export       string
	IsDelegation bool
}

// Withdraw ends the opens in exports that are withdrawn, and recalls the delegations. Their
// locks are left to the table of locks. Should the export come back, the stateids are unknown,
// which tells a client that it has lost its locks.
//
// A delegation is not revoked, since that would keep its client from reclaiming anything,
// in any export, until it has noticed. The storage closes its file meanwhile.
func (t *Table) Withdraw(withdrawn localfs.Withdrawn) (losses []Loss) {
	var after cleanup
	defer after.run()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, f := range t.files {
		for c, d := range f.delegations {
			if path := withdrawn(&d.handle); path != "" && d.recalled.IsZero() {
				losses = append(losses, Loss{c.lockClient(), path, true})
				d.recall()
			}
		}
		for o := range f.opens {
			if path := withdrawn(&o.handle); path != "" {
				losses = append(losses, Loss{o.client.lockClient(), path, false})
				o.drop(&after)
			} else if o.pin.Outdated() { // its export has changed, or leads elsewhere
				o.pin.Release()
				o.pin = nil
			}
		}
	}
	return losses
}
