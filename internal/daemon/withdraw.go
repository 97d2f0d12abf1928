package daemon

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// lossMemory is for how long a reload reports losses that it has not caused itself. After
// 'exportfs -u' they have happened by the time that it runs.
const lossMemory = time.Minute

// A lossLog has what clients have lost with exports, until a reload reports it.
type lossLog struct {
	// mu is held from the ending of state until it is listed, so that a report has it all.
	mu      sync.Mutex
	entries []lossEntry
}

type lossEntry struct {
	admin.Loss
	at time.Time
}

// endState ends the opens, locks and delegations in withdrawn exports.
func (d *Server) endState(withdrawn localfs.Withdrawn) {
	type holder struct {
		export string
		client locks.Client
	}
	losses := make(map[holder]*admin.Loss)
	lossOf := func(h holder) *admin.Loss {
		if losses[h] == nil {
			losses[h] = &admin.Loss{Export: activity.Printable(h.export), Client: h.client.Addr, Name: activity.Printable(h.client.Name()), Version: "3"}
			if isNFS4(h.client) {
				losses[h].Version = "4"
			}
		}
		return losses[h]
	}
	paths := make(map[locks.Key]string)
	gone := func(key locks.Key) bool {
		if h, err := localfs.ParseHandle([]byte(key)); err == nil {
			if path := withdrawn(&h); path != "" {
				paths[key] = path
			}
		}
		return paths[key] != ""
	}

	d.losses.mu.Lock()
	defer d.losses.mu.Unlock()
	// The opens go first, so that no client has a stateid for a lock that has ended.
	for _, l := range d.locks.clients.Withdraw(withdrawn) {
		if loss := lossOf(holder{l.Export, l.Client}); l.IsDelegation {
			loss.Delegations++
		} else {
			loss.Opens++
		}
	}
	for _, l := range d.locks.table.Withdraw(gone) {
		lossOf(holder{paths[l.Key], l.Client}).Locks += l.Items
	}
	d.losses.forgetBefore(time.Now().Add(-lossMemory))
	for _, l := range slices.SortedFunc(maps.Values(losses), compareLosses) {
		d.log.Warn("an export is removed, and a client loses what it held there", "export", l.Export, "peer", l.Client.String(),
			"client", l.Name, "nfs_version", l.Version, "locks", l.Locks, "opens", l.Opens, "delegations", l.Delegations)
		d.losses.entries = append(d.losses.entries, lossEntry{*l, time.Now()})
	}
}

func compareLosses(a, b *admin.Loss) int {
	return cmp.Or(cmp.Compare(a.Export, b.Export), a.Client.Compare(b.Client), cmp.Compare(a.Version, b.Version), cmp.Compare(a.Name, b.Name))
}

func (l *lossLog) forgetBefore(t time.Time) {
	l.entries = slices.DeleteFunc(l.entries, func(e lossEntry) bool { return e.at.Before(t) })
}

// report returns each loss once.
func (l *lossLog) report() (losses []admin.Loss) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.entries {
		losses = append(losses, e.Loss)
	}
	l.entries = nil
	return losses
}
