package nlm

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// earlyPatience is how long a reclaim waits for its client to be adopted.
const earlyPatience = time.Minute

// awaitAdoption reports false if a reclaim's client is still another server's. It waits
// for that to change, since Linux would repeat the call only after the grace period.
func (m *Manager) awaitAdoption(r *request) bool {
	for end := time.Now().Add(earlyPatience); r.reclaim && r.admitted() && m.monitor.IsEarly(peerOf(r.call)); {
		if time.Now().After(end) || r.released() {
			return false
		}
		m.log.Log(slog.LevelInfo, r.wanted.Addr, "a reclaim waits until this server has adopted its client")
		select {
		case <-time.After(reclaimPause):
		case <-r.call.Context().Done():
			return false
		case <-m.ctx.Done():
			return false
		}
	}
	return true
}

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
