package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/cluster"
)

// This file implements [admin.ClusterActions].

// actions may be called on nil.
func (c *membership) actions() admin.ClusterActions {
	if c == nil {
		return nil
	}
	return c
}

func (c *membership) Report() (admin.ClusterReport, error) {
	r := admin.ClusterReport{Released: []netip.Addr{}}
	for addr, taken := range c.orders.Range {
		if !taken.(bool) {
			r.Released = append(r.Released, addr.(netip.Addr))
		}
	}
	slices.SortFunc(r.Released, netip.Addr.Compare)
	members, err := c.dir.Members()
	for _, m := range members {
		s, stateErr := m.State()
		servers, recordErr := serversOf(m)
		r.Members = append(r.Members, admin.Member{Name: m.Name, State: string(s), Self: m.Is(c.self), Addresses: servers})
		err = errors.Join(err, stateErr, recordErr)
	}
	return r, err
}

// Released reports whether this server has given up an address.
func (c *membership) Released(addr netip.Addr) bool {
	taken, ordered := c.orders.Load(addr)
	return ordered && !taken.(bool)
}

func (c *membership) Serves(addr netip.Addr) bool {
	if taken, ordered := c.orders.Load(addr); ordered {
		return taken.(bool)
	}
	return c.answersAt(addr)
}

// change runs f, which moves records, and then brings the grace period up to date.
func (c *membership) change(f func() error) error {
	<-c.started
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.left {
		return errors.New("this server is shutting down")
	}
	if err := c.checkSelf(); err != nil {
		return err
	}
	defer c.catchUp()
	return f()
}

func (c *membership) Take(addr netip.Addr) (t admin.Takeover, err error) {
	if !c.listensAt(addr) {
		return t, fmt.Errorf("this server does not listen on %v; start it without --listen", addr)
	}
	hasClients := func(m *cluster.Member) (bool, error) {
		servers, err := serversOf(m)
		return slices.Contains(servers, addr), err
	}
	heldBy := func(is func(*cluster.Member) (bool, error)) error {
		m, err := c.dir.Find(c.self, is)
		if m != nil {
			t.HeldBy = m.Name
		}
		return err
	}
	err = c.change(func() error {
		if err := heldBy(func(m *cluster.Member) (bool, error) {
			if s, err := m.State(); s == cluster.Gone || err != nil {
				return false, err
			}
			return hasClients(m)
		}); err != nil || t.HeldBy != "" {
			return err
		}
		c.orders.Store(addr, true) // before the clients are told to reclaim
		if t.Clients, err = c.adoptFromGone(func(_ *cluster.Member, a netip.Addr) bool { return a == addr }); err != nil {
			return err
		}
		_, left := c.locks.table.Grace().Progress()
		t.GraceSeconds = left.Seconds()
		return heldBy(hasClients) // another server may have claimed a member first, for another address
	})
	return t, err
}

func (c *membership) Release(addr netip.Addr) error {
	return c.change(func() error {
		// From here on no server grants a lock, so those of the address can be dropped.
		heir, err := c.dir.Add("released-by-"+c.self.Name, cluster.Recovering)
		if err != nil {
			return err
		}
		defer c.abandon(heir)
		c.orders.Store(addr, false)
		// On InfiniBand a connection outlasts its address, so its client would never look elsewhere.
		c.readmit()
		if err = c.locks.clients.HandOver(addr, heir.Records()); err == nil {
			err = c.locks.monitor.HandOver(addr, heir.Records())
		}
		if err != nil {
			return fmt.Errorf("%v is released only in part, so try again: %w", addr, err)
		}
		c.locks.manager.Drop(addr)
		c.log.Info("an address is released", "address", addr.String())
		return nil
	})
}
