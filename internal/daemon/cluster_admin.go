package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/cluster"
	"github.com/nfsrdma/nfsrdma/oncrpc"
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
	if c.standing.Load().cutOff {
		return false
	}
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
	// find returns a member, among those that are gone or those that are not, with clients of addr.
	find := func(gone bool) (*cluster.Member, error) {
		return c.dir.Find(c.self, func(m *cluster.Member) (bool, error) {
			if s, err := m.State(); (s == cluster.Gone) != gone || err != nil {
				return false, err
			}
			servers, err := serversOf(m)
			return slices.Contains(servers, addr), err
		})
	}
	var holder *cluster.Member
	err = c.change(func() error {
		dead, err := find(true)
		if err != nil {
			return err
		}
		// Every host has the loopback addresses, so those that live do not speak for a dead one.
		exclusive := dead == nil || !addr.IsLoopback()
		if exclusive {
			if holder, err = find(false); holder != nil || err != nil {
				return err
			}
		}
		c.orders.Store(addr, true) // before the clients are told to reclaim
		if t.Clients, err = c.adoptFromGone(func(_ *cluster.Member, a netip.Addr) bool { return a == addr }); err != nil {
			return err
		}
		_, left := c.locks.table.Grace().Progress()
		t.GraceSeconds = left.Seconds()
		// Another server may have claimed a member first, for another address.
		holder, err = c.dir.Find(c.self, func(m *cluster.Member) (bool, error) {
			servers, err := serversOf(m)
			return slices.Contains(servers, addr) && (exclusive || m.Is(dead)), err
		})
		return err
	})
	if holder != nil {
		t.HeldBy = holder.Name
	}
	return t, err
}

// disconnectReleased is needed because connections outlast their address. On InfiniBand one goes on
// working, so its client would never look elsewhere. On TCP one is in the way when the address comes
// back: Linux reconnects from the same port, and the two ends then disagree for longer than a grace period.
func (d *Server) disconnectReleased() {
	d.rdma.server.Readmit()
	d.sockets.tcp.Reset(func(o oncrpc.Origin) bool { return d.cluster.Released(o.Local.Addr()) })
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
		c.disconnect()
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
