package nfs4state

import (
	"maps"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// A client knows its server by an owner that depends only on the key, the address and the
// transport, and by a scope that depends only on the key. So to a client, an address that has
// moved is a server that has restarted.

// A Cluster is the other servers with which this one shares its addresses.
type Cluster interface {
	// Released reports whether this server has given up an address. It does not block.
	Released(server netip.Addr) bool
	// AnyOther reports whether has holds for the records of another server, or may.
	AnyOther(has func(*state.Dir) (bool, error)) bool
}

// Servers returns the addresses by which the clients on a record know their server.
func Servers(dir *state.Dir) (servers []netip.Addr, err error) {
	list, err := loadClients(dir)
	for key := range list.clients {
		servers = append(servers, key.server)
	}
	return servers, err
}

func (t *Table) released(server netip.Addr) bool {
	return t.cfg.Cluster != nil && t.cfg.Cluster.Released(server)
}

// isEarly reports whether a client has come before its record. Let in, it would be refused its reclaims.
func (t *Table) isEarly(who identity) bool {
	return t.cfg.Cluster != nil && t.cfg.Cluster.AnyOther(func(dir *state.Dir) (bool, error) {
		list, err := loadClients(dir)
		for key := range list.clients {
			if key.identity == who {
				return true, nil
			}
		}
		return false, err
	})
}

// HandOver moves the clients of a released address to a record that [Table.Adopt] can take
// them from, and then forgets them.
func (t *Table) HandOver(server netip.Addr, to *state.Dir) error {
	var written map[recordKey]holdings
	for {
		t.mu.Lock()
		list := t.listed()
		maps.DeleteFunc(list.clients, func(key recordKey, _ holdings) bool { return key.server != server })
		if maps.Equal(list.clients, written) { // no call has changed it meanwhile
			break
		}
		t.mu.Unlock()
		if err := to.Write(RecordName, list.format()); err != nil {
			return err
		}
		written = list.clients
	}
	var after cleanup
	for key := range written {
		t.unrecord(key, &after)
	}
	for _, c := range t.clients {
		if c.who.server == server {
			c.forget(&after)
		}
	}
	generation := t.records.generation
	t.mu.Unlock()
	after.run()
	t.grace.EndIfDue()
	return t.save(generation)
}
