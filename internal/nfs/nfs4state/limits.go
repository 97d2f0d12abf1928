package nfs4state

import (
	"log/slog"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
)

// Limits bound what one address can make the server hold. Its ordinary users, who
// call from high ports, have as much again, so they cannot crowd out its kernel.
type Limits struct {
	Clients, Sessions int
	// Slots is for all sessions together. Past it, a new one gets only a few.
	Slots int
	// Opens and Lockers count stateids: one for each owner and file.
	Opens, Lockers, Delegations int
}

// DefaultLimits are far above what a host needs, with all its containers.
var DefaultLimits = Limits{Clients: 1024, Sessions: 2048, Slots: 8 * maxSlots, Opens: 1 << 20, Lockers: 1 << 17, Delegations: 1 << 13}

// errLimit is the status past a limit. Linux's programs get ENOSPC, where DELAY would hang them.
const errLimit = nfs4proto.ErrNoSpace

// A host is the kernel of a client machine, or else its ordinary users.
type host struct {
	addr       netip.Addr
	privileged bool
}

// An account is what a host has. It exists while that has a client.
type account = Limits

// within fails, and logs, if a host has reached a limit.
func (t *Table) within(h host, what string, has, limit int) error {
	if has < limit {
		return nil
	}
	t.counts.Refused++
	t.log.Log(slog.LevelWarn, h.addr, "an NFSv4 client has reached a limit", slog.String("reason", "too many "+what), slog.Int("limit", limit))
	return errLimit
}
