package daemon

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/storage/cluster"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// clusterInterval is how often a member looks at the others. No lock's safety depends on it.
const clusterInterval = 250 * time.Millisecond

// A membership is the daemon's part in a cluster. It has two rules:
//
//   - No server grants a new lock unless all members are settled.
//   - The clients of a member that is gone are adopted by the server that has their address.
//
// A restart is no special case, since each run is a new member. Nor is a planned
// move: a released address gets a member of its own, which is gone from the start.
type membership struct {
	cfg  *Config
	log  *slog.Logger
	dir  *cluster.Dir
	self *cluster.Member

	// start sets these, and then closes started.
	locks      *lockService
	disconnect func()
	started    chan struct{}

	// orders has, by address, true after a take and false after a release.
	orders   sync.Map
	standing atomic.Pointer[clusterStanding]

	mu      sync.Mutex // held to move records, and to change what self's locks say
	settled bool
	left    bool
}

// A clusterStanding is why new locks wait, other than for this server's own clients.
type clusterStanding struct {
	note, problem string
	// cutOff says that the others may take this server for dead.
	cutOff bool
}

// joinCluster changes nothing if the directory, or any record in it, is bad.
func joinCluster(cfg *Config, key [state.KeySize]byte, store *state.Dir) (_ *membership, err error) {
	c := &membership{cfg: cfg, log: cfg.Logger, started: make(chan struct{}), settled: true}
	c.standing.Store(new(clusterStanding))
	if c.dir, err = cluster.Open(cfg.Locks.ClusterDir, key); err == nil {
		if err = c.join(store); err != nil {
			c.dir.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cluster directory %s: %w", cfg.Locks.ClusterDir, err)
	}
	cfg.Locks.member = c
	cfg.NoDelegations = true // the other members would not wait for a client that has yet to reclaim one
	return c, nil
}

func (c *membership) join(store *state.Dir) error {
	members, err := c.dir.Members()
	for _, m := range members {
		if err == nil {
			_, err = serversOf(m)
		}
	}
	if err != nil {
		return err
	}
	// The name is the same in each run, and tells apart the servers of one host.
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	path, err := filepath.Abs(c.cfg.StateDir)
	if err != nil {
		return err
	}
	sum := sha256.Sum256([]byte(path))
	name := fmt.Sprintf("%s-%x", host, sum[:3])
	if err := c.bringRecords(name, store); err != nil {
		return err
	}
	c.self, err = c.dir.Add(name, cluster.Settled)
	return err
}

// bringRecords turns a last run without a cluster into a member that is gone.
func (c *membership) bringRecords(name string, store *state.Dir) error {
	if servers, err := serversIn(store); err != nil {
		return fmt.Errorf("state directory %s: %w", c.cfg.StateDir, err)
	} else if len(servers) == 0 {
		return nil
	}
	m, err := c.dir.Add(name, cluster.Recovering)
	if err != nil {
		return err
	}
	defer m.Abandon()
	return errors.Join(store.Move(nsm.RecordName, m.Records()), store.Move(nfs4state.RecordName, m.Records()))
}

// serversIn returns the addresses that the clients on some records have mounted.
func serversIn(records *state.Dir) ([]netip.Addr, error) {
	v3, err := nsm.Servers(records)
	if err != nil {
		return nil, err
	}
	v4, err := nfs4state.Servers(records)
	return addressesOf(slices.Concat(v3, v4), nil, nil), err
}

func serversOf(m *cluster.Member) ([]netip.Addr, error) {
	servers, err := serversIn(m.Records())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", m.Path(), err)
	}
	return servers, nil
}

// start adopts the clients of this server's last run, so those of NFSv3 must be able to find
// the lock manager. disconnect ends the connections to released addresses.
func (c *membership) start(ctx context.Context, locks *lockService, disconnect func()) {
	c.locks, c.disconnect = locks, disconnect
	c.look()
	close(c.started)
	locks.watching.Go(func() { repeat(ctx, clusterInterval, c.look) })
}

// checkFilesystem warns of the likeliest mistake, a directory on a local disk. That is no
// error, since two mounts of one filesystem can also differ in their device.
func (c *membership) checkFilesystem(table *exports.Table) {
	var own, export unix.Stat_t
	if unix.Stat(c.self.Path(), &own) != nil || len(table.Exports()) == 0 {
		return
	}
	for _, e := range table.Exports() {
		if unix.Stat(e.Path, &export) == nil && export.Dev == own.Dev {
			return
		}
	}
	c.log.Warn("no export seems to be on the filesystem of --cluster-dir; unless it is, a failover can lose locks", "path", c.cfg.Locks.ClusterDir)
}

// othersMayReclaim asks the filesystem. If that fails, they may.
func (c *membership) othersMayReclaim() bool {
	m, err := c.dir.Find(c.self, func(m *cluster.Member) (bool, error) {
		s, err := m.State()
		return s != cluster.Settled, err
	})
	return m != nil || err != nil
}

// AnyOther implements [nsm.Cluster] and [nfs4state.Cluster].
func (c *membership) AnyOther(has func(*state.Dir) (bool, error)) bool {
	m, err := c.dir.Find(c.self, func(m *cluster.Member) (bool, error) { return has(m.Records()) })
	return m != nil || err != nil
}

func (c *membership) look() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.catchUp()
}

// catchUp applies both rules. It needs c.mu.
func (c *membership) catchUp() {
	var now clusterStanding
	err := c.checkSelf()
	if now.cutOff = err != nil; err == nil {
		_, err = c.adoptFromGone(c.inherits)
		var failure error
		now.note, failure = c.awaited()
		err = errors.Join(err, failure, c.setSettled(!c.locks.table.Grace().Own()))
	}
	if err != nil {
		now.problem = fmt.Sprintf("new locks wait, since the cluster directory cannot be used: %v", err)
	}
	c.locks.table.Grace().WaitForOthers(now != clusterStanding{})
	switch before := *c.standing.Swap(&now); {
	case now == before:
	case now.problem != "":
		c.log.Error("the cluster directory cannot be used, so new locks wait", "reason", err.Error())
	case now.note != "":
		c.log.Warn("new locks wait for another member of the cluster", "reason", now.note)
	default:
		c.log.Info("all other members of the cluster are settled")
	}
}

// checkSelf fails if the others take this server for dead, as after its host was evicted.
func (c *membership) checkSelf() error {
	s, err := c.self.State()
	if err == nil {
		_, err = os.Stat(c.self.Path())
	}
	if err == nil && s == cluster.Gone {
		err = errors.New("the filesystem has dropped this server's locks")
	}
	if err != nil {
		return fmt.Errorf("%w; restart the server once that is put right", err)
	}
	return nil
}

func (c *membership) setSettled(settled bool) (err error) {
	if settled != c.settled {
		if err = c.self.SetSettled(settled); err == nil {
			c.settled = settled
		}
	}
	return err
}

// awaited says which other member keeps new locks waiting, if any.
func (c *membership) awaited() (note string, err error) {
	_, err = c.dir.Find(c.self, func(m *cluster.Member) (bool, error) {
		s, err := m.State()
		switch s {
		case cluster.Settled:
		case cluster.Recovering:
			note = fmt.Sprintf("new locks wait while the clients of %s reclaim theirs", m.Name)
		case cluster.Gone:
			servers, _ := serversOf(m) // adoptFromGone has reported a failure
			note = fmt.Sprintf("new locks wait for the clients of %v, which %s has left; run 'nfsrdmad cluster take' for each address, on the server that is to have it", servers, m.Name)
		}
		return s == cluster.Gone, err
	})
	return note, err
}

// inherits reports whether this server adopts unasked the clients that a member has left at an
// address. Every host has the loopback addresses, so those go only to the same server's next run.
func (c *membership) inherits(from *cluster.Member, addr netip.Addr) bool {
	if addr.IsLoopback() {
		return from.Name == c.self.Name && !c.Released(addr)
	}
	return c.answersAt(addr) && !c.Released(addr)
}

func (c *membership) listensAt(addr netip.Addr) bool {
	return len(c.cfg.Listen) == 0 || slices.ContainsFunc(c.cfg.Listen, func(l netip.Addr) bool { return l == addr || l.IsUnspecified() })
}

func (c *membership) answersAt(addr netip.Addr) bool {
	own, _ := portmap.HostAddresses() // if it fails, the clients wait for the next look
	return c.listensAt(addr) && slices.Contains(own, addr.WithZone(""))
}

// adoptFromGone returns the number of clients adopted. It also removes the members
// that are gone and have none left. It needs c.mu.
func (c *membership) adoptFromGone(wanted func(*cluster.Member, netip.Addr) bool) (clients int, err error) {
	members, err := c.dir.Members()
	for _, m := range members {
		if !m.Is(c.self) {
			n, failure := c.adoptFrom(m, func(addr netip.Addr) bool { return wanted(m, addr) })
			clients, err = clients+n, errors.Join(err, failure)
		}
	}
	return clients, err
}

func (c *membership) adoptFrom(m *cluster.Member, wanted func(netip.Addr) bool) (clients int, err error) {
	if s, err := m.State(); s != cluster.Gone || err != nil {
		return 0, err
	}
	servers, err := serversOf(m)
	taken := slices.DeleteFunc(slices.Clone(servers), func(addr netip.Addr) bool { return !wanted(addr) })
	if err != nil || len(servers) > 0 && len(taken) == 0 {
		return 0, err
	}
	if claimed, err := m.Claim(); !claimed {
		return 0, err
	}
	defer c.abandon(m)
	if len(taken) == 0 {
		return 0, nil
	}
	if err := c.setSettled(false); err != nil {
		return 0, err
	}
	a, err := c.locks.adopt(m.Records(), func(addr netip.Addr) bool { return slices.Contains(taken, addr) })
	c.log.Info("the clients of a member that is gone are adopted", "member", m.Name, "addresses", fmt.Sprint(taken), "clients", a.Clients)
	if err != nil {
		err = fmt.Errorf("adopting from %s: %w", m.Path(), err)
	}
	return a.Clients, err
}

// abandon lets go of a member, and removes it if it has no clients.
func (c *membership) abandon(m *cluster.Member) {
	defer m.Abandon()
	if servers, err := serversOf(m); err == nil && len(servers) == 0 {
		if err := m.Remove(); err != nil {
			c.log.Error("a member without clients cannot be removed, so new locks wait", "reason", err.Error())
		}
	}
}

// leave must come before the clients' locks are dropped.
func (c *membership) leave() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.left = true
	return c.setSettled(false)
}

// close follows leave, once the records are final.
func (c *membership) close() {
	c.abandon(c.self)
	c.dir.Close()
}
