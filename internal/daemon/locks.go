package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/lockd"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A LockConfig is the part of a Config that concerns file locks.
type LockConfig struct {
	Limit       int           // of the locks and waiters from one address
	Grace       time.Duration // for clients to reclaim theirs after a restart
	PortmapPort uint16        // where clients have their port mapper
	ClusterDir  string        // shared with the other servers of the filesystem, if set

	member *membership // set by joinCluster
}

var defaultLocks = LockConfig{Limit: locks.DefaultLimit, Grace: locks.DefaultGrace, PortmapPort: portmap.Port}

// A lockService is the daemon's file locks.
type lockService struct {
	log     *slog.Logger
	table   *locks.Table
	monitor *nsm.Monitor
	manager *nlm.Manager
	clients *nfs4state.Table
	cluster *membership // nil without a cluster directory
	// withoutNLM says that NFSv3 is not served, so that monitor and manager stay idle.
	withoutNLM bool

	// The host's own, for its NFS mounts.
	lockd lockd.Lockd
	statd *nsm.Statd

	standing atomic.Pointer[lockStanding] // nil until the server is announced
	watching sync.WaitGroup
}

func newLockService(o *LockConfig, g *export.Policy, store *state.Dir, stateDir string, log *slog.Logger) (*lockService, error) {
	// Locks get half of the descriptors, and one client leaves a quarter of that to the others.
	descriptors := max(g.FS().Stats().MaxDescriptors*3/8, 1)
	table := locks.Config{Limit: o.Limit, Descriptors: descriptors, Grace: o.Grace, Logger: log}
	var others nsm.Cluster
	if o.member != nil {
		table.OthersMayReclaim, others = o.member.othersMayReclaim, o.member
	}
	s := &lockService{log: log, table: locks.New(table), cluster: o.member}
	s.lockd, s.statd = lockd.Lockd{PortmapPort: o.PortmapPort}, nsm.NewStatd(o.PortmapPort)
	dialer := nsm.Dialer{PortmapPort: o.PortmapPort}
	var err error
	if s.monitor, err = nsm.Open(nsm.Config{
		Store: store, Table: s.table, Dialer: dialer, Statd: s.statd, MayNotify: g.MayAnnounceRestart, Cluster: others, Logger: log,
	}); err != nil {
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
func (s *lockService) close() (err error) {
	s.watching.Wait()
	if s.cluster != nil {
		err = s.cluster.leave()
	}
	s.manager.Close()
	err = errors.Join(err, s.monitor.Close())
	if s.clients != nil {
		err = errors.Join(err, s.clients.Close())
	}
	s.table.Close()
	return err
}

func (s *lockService) warnOfLoss(p nsm.Peer) {
	s.log.Warn("NFSv3 is not served, so a client loses the locks that it held", "peer", p.Client.String())
}

// doWithoutNLM takes the clients of an earlier run off the record. They cannot reclaim,
// so none is notified of the restart, and no grace period waits for them.
func (s *lockService) doWithoutNLM() error {
	s.withoutNLM = true
	_, awaited := s.monitor.Grace()
	for _, p := range awaited {
		s.warnOfLoss(p)
		if _, _, err := s.monitor.Release(p.Client); err != nil {
			return err
		}
	}
	return nil
}
