package nsm

import (
	"errors"
	"net/netip"
	"slices"
)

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
	return m.cfg.Released != nil && m.cfg.Released(server)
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
