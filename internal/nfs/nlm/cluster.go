package nlm

import (
	"net/netip"

	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// Drop forgets the locks that were taken by way of a released address. It also forgets the
// answers, or back at this server a repeated LOCK would be granted with no lock behind it.
func (m *Manager) Drop(server netip.Addr) {
	m.table.ReleaseOwners(func(o locks.Owner) bool {
		id, ok := o.OwnerID.(ownerID)
		return ok && id.server == server
	})
	for _, key := range m.cache.known.Keys() {
		if key.local.Addr() == server {
			m.cache.known.Remove(key)
		}
	}
}
