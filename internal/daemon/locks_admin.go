package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// This file implements [admin.LockActions], for the clients of all versions.

func (s *lockService) List() admin.LockReport {
	left, awaited := s.monitor.Grace()
	r := admin.LockReport{
		Unavailable: s.current().unavailable, Cluster: cmp.Or(s.inCluster().problem, s.inCluster().note),
		GraceSeconds: left.Seconds(), Locks: []admin.Lock{}, Delegations: []admin.Delegation{},
		Reclaiming: addressesOf(s.clients.Awaited(), awaited, clientOf),
	}
	for _, e := range s.table.List() {
		l := admin.Lock{
			Path: e.Path, Inode: e.Inode, Client: e.Addr, Name: e.Name(), Process: e.Process(), Version: "3",
			Waiting: e.Waiting, Mode: e.Mode.String(), Offset: e.First, Length: e.Length(),
		}
		if isNFS4(e.Client) {
			l.Version = "4"
		}
		if e.Share != nil {
			l.Mode, l.Access, l.Deny = "reservation", e.Share.Access.String(), e.Share.Deny.String()
		}
		r.Locks = append(r.Locks, l)
	}
	for _, d := range s.clients.Delegations() {
		r.Delegations = append(r.Delegations, admin.Delegation{Path: d.Path, Inode: d.Inode, Client: d.Addr, Name: d.Name, Recalled: d.Recalled})
	}
	return r
}

func isNFS4(c locks.Client) bool {
	_, is := c.ClientID.(*nfs4state.Client)
	return is
}

func clientOf(p nsm.Peer) netip.Addr { return p.Client }
func serverOf(p nsm.Peer) netip.Addr { return p.Server }

// addressesOf returns the addresses of NFSv4 and one side of the peers of NFSv3, each once.
func addressesOf(v4 []netip.Addr, v3 []nsm.Peer, side func(nsm.Peer) netip.Addr) []netip.Addr {
	addrs := append([]netip.Addr{}, v4...)
	for _, p := range v3 {
		addrs = append(addrs, side(p))
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

// Release begins with NFSv4. The monitor frees every lock of the address, and would
// leave an NFSv4 client with stateids for locks that it no longer has.
func (s *lockService) Release(client netip.Addr) (int, error) {
	items := 0
	for _, e := range s.table.List() {
		if e.Addr == client && isNFS4(e.Client) {
			items++
		}
	}
	knownToNFS4 := s.clients.Release(client)
	more, known, err := s.monitor.Release(client)
	if !known && !knownToNFS4 {
		return 0, fmt.Errorf("%v has no locks; 'nfsrdmad locks' lists who has", client)
	}
	s.log.Warn("a client's locks are released on request", "peer", client.String(), "locks", items+more)
	return items + more, err
}

func (s *lockService) Adopt(order admin.AdoptionOrder) (admin.Adoption, error) {
	stateDir := order.StateDir
	// Opening would make a state directory of any other.
	if _, err := os.Stat(filepath.Join(stateDir, "format")); err != nil {
		return admin.Adoption{}, fmt.Errorf("%s is not a server's state directory: %w", stateDir, err)
	}
	dead, err := state.Open(stateDir)
	if errors.Is(err, state.ErrLocked) {
		return admin.Adoption{}, fmt.Errorf("the server of %s is still running; stop it first", stateDir)
	} else if err != nil {
		return admin.Adoption{}, err
	}
	defer dead.Close()

	// Trying to bind an address would not tell. That always works under ip_nonlocal_bind, which is common where addresses move.
	own, _ := portmap.HostAddresses() // if it fails, the clients stay on the other record
	isOwn := func(addr netip.Addr) bool {
		return addr.IsLoopback() || slices.Contains(slices.Concat(own, order.Coming), addr.WithZone(""))
	}
	var a admin.Adoption
	adopt := func() (err error) {
		if a, err = s.adopt(dead, isOwn); err != nil {
			return fmt.Errorf("adopting from %s: %w", stateDir, err)
		}
		return nil
	}
	if c := s.cluster; c != nil {
		err = c.change(func() error { return errors.Join(c.setSettled(false), adopt()) })
	} else {
		err = adopt()
	}
	return a, err
}

// adopt takes from another server's records the clients that have mounted some addresses.
func (s *lockService) adopt(dead *state.Dir, isOwn func(netip.Addr) bool) (admin.Adoption, error) {
	// Otherwise the clients of one version could end the period before the others are awaited.
	grace := s.table.Grace()
	grace.Hold()
	v4, err := s.clients.Adopt(dead, isOwn)
	var adopted, left []nsm.Peer
	if !s.withoutNLM {
		var failure error
		adopted, left, failure = s.monitor.Adopt(dead, isOwn)
		err = errors.Join(err, failure)
	} else if s.cluster != nil { // left on that record, they would keep all new locks waiting
		lost, failure := nsm.Forget(dead, isOwn)
		for _, p := range lost {
			s.warnOfLoss(p)
		}
		err = errors.Join(err, failure)
	}
	grace.Start()
	_, remaining := grace.Progress()
	return admin.Adoption{
		Clients: len(addressesOf(v4.Clients, adopted, clientOf)), GraceSeconds: remaining.Seconds(), Missing: addressesOf(v4.Missing, left, serverOf),
	}, err
}
