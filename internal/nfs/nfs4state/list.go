package nfs4state

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Stats is what a table holds now, and what has happened since it was opened.
type Stats struct {
	Clients, Opens, Delegations int

	// Granted, Recalled and Revoked count delegations.
	Granted, Recalled, Revoked uint64
	// Expired counts the silent clients that lost state, and Refused the calls that met a limit.
	Expired, Refused uint64
}

// Stats returns the current figures.
func (t *Table) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.counts
	s.Clients = len(t.confirmed)
	return s
}

// A ClientInfo describes a client.
type ClientInfo struct {
	Addr      netip.Addr
	Transport oncrpc.Transport
	// Name is the client's own choice, and may hold any bytes.
	Name               string
	Minor              nfs4proto.Minor
	Opens, Delegations int
	// Callbacks says that its back channel works.
	Callbacks bool
	Silence   time.Duration
}

// Clients lists the confirmed clients, by address.
func (t *Table) Clients() (list []ClientInfo) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.confirmed {
		list = append(list, ClientInfo{
			Addr: c.who.addr, Transport: c.who.transport, Name: c.Name(), Minor: c.minor, Callbacks: c.reachable() != nil, Silence: c.silence(),
			Opens: len(c.opens), Delegations: len(c.states) - len(c.opens) - len(c.lockers) - int(c.revoked.Load()),
		})
	}
	slices.SortFunc(list, func(a, b ClientInfo) int {
		return cmp.Or(a.Addr.Compare(b.Addr), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Transport, b.Transport), cmp.Compare(a.Minor, b.Minor))
	})
	return list
}

// A DelegationInfo describes a delegation.
type DelegationInfo struct {
	Addr netip.Addr
	Name string
	// Path is empty if the kernel knows no name for the file.
	Path     string
	Inode    uint64
	Recalled bool
}

// Delegations lists the delegations, by file.
func (t *Table) Delegations() (list []DelegationInfo) {
	var all []*delegation
	t.mu.Lock()
	for _, f := range t.files {
		for c, d := range f.delegations {
			all = append(all, d)
			list = append(list, DelegationInfo{Addr: c.who.addr, Name: c.Name(), Inode: f.id.Number(), Recalled: !d.recalled.IsZero()})
		}
	}
	t.mu.Unlock()
	for i, d := range all {
		if d.lease != nil {
			list[i].Path = d.lease.Path()
		}
	}
	slices.SortFunc(list, func(a, b DelegationInfo) int {
		return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Inode, b.Inode), a.Addr.Compare(b.Addr))
	})
	return list
}
