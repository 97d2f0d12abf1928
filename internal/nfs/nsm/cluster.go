package nsm

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// A Cluster is the other servers with which this one shares its addresses.
type Cluster interface {
	// Released reports whether this server has given up an address. It does not block.
	Released(server netip.Addr) bool
	// AnyOther reports whether has holds for the records of another server, or may.
	AnyOther(has func(*state.Dir) (bool, error)) bool
}

// ErrReleased reports a call to an address that this server has given up.
var ErrReleased = errors.New("the server's address is released")

// Servers returns the addresses by which the clients on a record know their server.
func Servers(store Store) (servers []netip.Addr, err error) {
	r, err := load(store)
	for _, p := range r.peers {
		servers = append(servers, p.Server)
	}
	return servers, err
}

// Released reports whether this server has given up an address.
func (m *Monitor) Released(server netip.Addr) bool {
	return m.cfg.Cluster != nil && m.cfg.Cluster.Released(server)
}

// IsEarly reports whether a client is still on another server's record, and so cannot reclaim yet.
func (m *Monitor) IsEarly(p Peer) bool {
	return m.cfg.Cluster != nil && !m.MayReclaim(p.Client) && m.cfg.Cluster.AnyOther(func(dir *state.Dir) (bool, error) {
		r, err := load(dir)
		return slices.Contains(r.peers, p), err
	})
}

// Forget takes the clients of some addresses off the record of a server that is gone, and returns them.
func Forget(dead Store, isOwn func(netip.Addr) bool) (lost []Peer, err error) {
	r, err := load(dead)
	if err != nil {
		return nil, err
	}
	var left []Peer
	for _, p := range r.peers {
		if isOwn(p.Server) {
			lost = append(lost, p)
		} else {
			left = append(left, p)
		}
	}
	return lost, dead.Write(RecordName, r.only(left).format())
}

// HandOver moves the clients of a released address to a record that [Monitor.Adopt] can take
// them from. It leaves their locks in the table.
func (m *Monitor) HandOver(server netip.Addr, to Store) error {
	m.recovering.Lock()
	defer m.recovering.Unlock()
	m.watching.Lock() // the calls that came before the release have ended
	m.mu.Lock()
	r := m.record(func(*host) bool { return true })
	m.mu.Unlock()
	m.watching.Unlock()
	peers := slices.DeleteFunc(r.peers, func(p Peer) bool { return p.Server != server })
	if len(peers) == 0 {
		return nil
	}
	if err := to.Write(RecordName, r.only(peers).format()); err != nil {
		return err
	}
	m.mu.Lock()
	for _, h := range m.hosts {
		h.servers = slices.DeleteFunc(h.servers, func(s netip.Addr) bool { return s == server })
		h.awaited = h.awaited && len(h.servers) > 0
	}
	m.generation++
	generation := m.generation
	m.mu.Unlock()
	defer m.grace.EndIfDue()
	return m.save(generation)
}
