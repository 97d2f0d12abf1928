package daemon

import (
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

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/lockd"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A LockConfig is the part of a Config that concerns file locks.
type LockConfig struct {
	Limit       int           // of the locks and waiters from one address
	Grace       time.Duration // for clients to reclaim theirs after a restart
	PortmapPort uint16        // where clients have their port mapper
}

var defaultLocks = LockConfig{Limit: locks.DefaultLimit, Grace: locks.DefaultGrace, PortmapPort: portmap.Port}

// A lockService is the daemon's file locks.
type lockService struct {
	log     *slog.Logger
	table   *locks.Table
	monitor *nsm.Monitor
	manager *nlm.Manager
	clients *nfs4state.Table

	// The host's own, for its NFS mounts.
	lockd lockd.Lockd
	statd *nsm.Statd

	standing atomic.Pointer[lockStanding] // nil until the server is announced
	watching sync.WaitGroup
}

func newLockService(o *LockConfig, g *export.Policy, store *state.Dir, stateDir string, log *slog.Logger) (*lockService, error) {
	// Locks get half of the descriptors, and one client leaves a quarter of that to the others.
	descriptors := max(g.FS().Stats().MaxDescriptors*3/8, 1)
	s := &lockService{log: log, table: locks.New(locks.Config{Limit: o.Limit, Descriptors: descriptors, Grace: o.Grace, Logger: log})}
	s.lockd, s.statd = lockd.Lockd{PortmapPort: o.PortmapPort}, nsm.NewStatd(o.PortmapPort)
	dialer := nsm.Dialer{PortmapPort: o.PortmapPort}
	var err error
	if s.monitor, err = nsm.Open(nsm.Config{Store: store, Table: s.table, Dialer: dialer, Statd: s.statd, MayNotify: g.MayAnnounceRestart, Logger: log}); err != nil {
		return nil, fmt.Errorf("state directory %s: %w", stateDir, err)
	}
	s.manager = nlm.New(nlm.Config{Policy: g, Table: s.table, Monitor: s.monitor, Dialer: dialer, Lockd: s.lockd, Logger: log})
	return s, nil
}

func (s *lockService) programs() []oncrpc.Program {
	return []oncrpc.Program{s.manager.Program(), s.monitor.Program()}
}

// close needs the transports stopped, and the context of announce ended. Clients
// with locks stay on record.
func (s *lockService) close() error {
	s.watching.Wait()
	s.manager.Close()
	err := s.monitor.Close()
	if s.clients != nil {
		err = errors.Join(err, s.clients.Close())
	}
	s.table.Close()
	return err
}

func (s *lockService) List() admin.LockReport {
	left, awaited := s.monitor.Grace()
	r := admin.LockReport{
		Unavailable: s.current().unavailable, GraceSeconds: left.Seconds(), Locks: []admin.Lock{},
		Reclaiming: addressesOf(awaited, func(p nsm.Peer) netip.Addr { return p.Client }),
	}
	for _, e := range s.table.List() {
		l := admin.Lock{
			Path: e.Path, Inode: e.Inode, Client: e.Addr, Name: e.Name(), Process: e.Process(),
			Waiting: e.Waiting, Mode: e.Mode.String(), Offset: e.First, Length: e.Length(),
		}
		if e.Share != nil {
			l.Mode, l.Access, l.Deny = "reservation", e.Share.Access.String(), e.Share.Deny.String()
		}
		r.Locks = append(r.Locks, l)
	}
	return r
}

func addressesOf(peers []nsm.Peer, side func(nsm.Peer) netip.Addr) []netip.Addr {
	addrs := make([]netip.Addr, len(peers))
	for i, p := range peers {
		addrs[i] = side(p)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

func (s *lockService) Release(client netip.Addr) (int, error) {
	items, known, err := s.monitor.Release(client)
	if !known {
		return 0, fmt.Errorf("%v has no locks; 'nfsrdmad locks' lists who has", client)
	}
	s.log.Warn("a client's locks are released on request", "peer", client.String(), "locks", items)
	return items, err
}

func (s *lockService) Adopt(stateDir string) (admin.Adoption, error) {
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
	adopted, left, err := s.monitor.Adopt(dead)
	if err != nil {
		err = fmt.Errorf("adopting from %s: %w", stateDir, err)
	}
	grace, _ := s.monitor.Grace()
	return admin.Adoption{
		Clients:      len(addressesOf(adopted, func(p nsm.Peer) netip.Addr { return p.Client })),
		GraceSeconds: grace.Seconds(),
		Missing:      addressesOf(left, func(p nsm.Peer) netip.Addr { return p.Server }),
	}, err
}
