// Package daemon builds a server from a [Config], runs it, reloads it and stops it.
// The program and the tests start the same one.
//
// Start fits the limits to the system, opens the storage, and serves one list of RPC
// programs on sockets and RDMA. Signals, flags and printing are left to its caller.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/mount"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsacl"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
	"github.com/nfsrdma/nfsrdma/internal/storage/lease"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// shutdownTimeout is how long Shutdown lets running calls finish.
const shutdownTimeout = 30 * time.Second

// A Server is a running NFS server.
type Server struct {
	cfg     *Config
	log     *slog.Logger
	started time.Time

	store     *state.Dir
	cluster   *membership // nil without a cluster directory
	fs        *localfs.FS
	policy    *export.Policy
	locks     *lockService
	meter     *activity.Meter
	mux       *oncrpc.Mux
	sockets   *socketService
	rdma      *rdmaService
	metrics   *metrics.Server // nil without a MetricsAddr
	control   *admin.Control
	services  []portmap.Service  // what a port mapper should know
	announcer *portmap.Announcer // nil with PortmapOff, or without NFSv3
	shares

	etab   *etabFollower // nil without FollowEtab
	losses lossLog

	ctx       context.Context    // of the work in the background
	cancel    context.CancelFunc // ends it
	serving   sync.WaitGroup     // the transports, and the work that ends with cancel
	stopping  atomic.Bool
	reloading sync.Mutex
}

// Start returns a server that answers calls until Shutdown. Its work in the
// background, such as the wait for an RDMA device, also ends with ctx.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	// A port proves who a caller is, which is of no use to a server that acts as itself.
	cfg.impersonates = localfs.CanImpersonate()
	cfg.Directory.Insecure = cfg.Directory.Insecure || !cfg.impersonates
	d := &Server{cfg: &cfg, log: cfg.Logger, started: time.Now(), meter: activity.NewMeter()}
	d.ctx, d.cancel = context.WithCancel(ctx)
	ctx = d.ctx
	for _, step := range []func() error{cfg.FitSystem, cfg.openKerberos, d.openStorage, d.listen, d.openShares, d.startAdmin} {
		if err := step(); err != nil {
			d.cancel()
			_ = d.close() // the step's error is the one to report
			return nil, err
		}
	}
	for _, s := range cfg.shortages {
		d.log.Info("a limit is lowered", "reason", s)
	}
	if !cfg.impersonates && cfg.admitsOtherUsers() {
		d.log.Warn("not running as root: every user of an admitted host has this user's access to the files", "uid", os.Geteuid())
	}
	d.watchExports(ctx)
	d.serving.Go(d.sockets.run)
	d.serving.Go(func() { d.rdma.run(ctx) })
	d.serving.Go(func() { d.retireThreadsUntil(ctx) })
	d.announcer = d.announce(ctx)
	d.locks.clients.Start()
	return d, nil
}

// openStorage opens all that lies beneath the protocols.
func (d *Server) openStorage() error {
	c := d.cfg
	var source export.Source
	if c.FollowEtab {
		d.etab = newEtabFollower(c.ExportsFile)
		source = d.etab
	}
	table, _, err := d.loadExports(nil, namesTimeout)
	if err == nil {
		_, err = d.checkDirectIO(table, true)
	}
	if err != nil {
		return err
	}
	if d.store, err = state.Open(c.StateDir); err != nil {
		return err
	}
	files := localfs.Config{Key: d.store.Key(), Secrets: d.store.Secrets(), State: d.store, Logger: d.log, MaxDescriptors: c.MaxDescriptors, MaxHints: c.MaxHints}
	if c.KeyFile != "" {
		if files.Key, err = state.LoadKey(c.KeyFile); err != nil {
			return err
		}
		files.Secrets = append(files.Secrets, c.KeyFile)
	}
	records, others := d.store, nfs4state.Cluster(nil)
	if c.Locks.ClusterDir != "" {
		if d.cluster, err = joinCluster(c, files.Key, d.store); err != nil {
			return err
		}
		records, others, files.Secrets = d.cluster.self.Records(), d.cluster, append(files.Secrets, c.Locks.ClusterDir)
	}
	if d.fs, err = localfs.New(files); err != nil {
		return err
	}
	access := export.Config{FS: d.fs, Table: table, DirectIO: c.DirectIO, Source: source, Logger: d.log}
	if c.ManageGIDs {
		access.Groups = export.SystemGroups
	}
	if d.policy, err = export.New(access); err != nil {
		return err
	}
	if d.locks, err = newLockService(&c.Locks, d.policy, records, c.StateDir, d.log); err != nil {
		return err
	}
	if !c.Versions.Has(NFS3) {
		if err := d.locks.doWithoutNLM(); err != nil {
			return fmt.Errorf("state directory %s: %w", c.StateDir, err)
		}
	}
	if limit, ok := lease.BreakTime(); ok && limit < c.Lease && !c.NoDelegations {
		c.NoDelegations = true
		c.shortages = append(c.shortages, fmt.Sprintf("NFSv4 clients get no delegations, since the kernel would let a local writer "+
			"pass one after %v, within their lease; raise the sysctl fs.lease-break-time, or lower --lease-time", limit))
	}
	// Even without NFSv4, so that no record outlives a grace period.
	if d.locks.clients, err = nfs4state.Open(nfs4state.Config{
		FS: d.fs, Locks: d.locks.table, Store: records, Cluster: others, Key: files.Key, Lease: c.Lease, NoDelegations: c.NoDelegations, Logger: d.log,
	}); err != nil {
		return fmt.Errorf("state directory %s: %w", c.StateDir, err)
	}
	return nil
}

// programs returns all that the server offers. The small ones are also served on
// UDP. FSINFO offers transfers that no datagram holds, so NFS is not.
func (d *Server) programs() (large, small []oncrpc.Program) {
	if d.cfg.Versions.Has(NFS3) {
		mountV3 := d.instrument(mount.Program(d.policy)) // its older versions count with it
		small = slices.Concat(mountV3, mount.OlderVersions(mountV3[0]), d.instrument(d.locks.programs()...))
		large = d.instrument(nfs3.Program(d.policy), nfsacl.Program(d.policy))
	}
	if minors := d.cfg.Versions.minors(); minors != nil {
		v4 := nfs4.Config{Policy: d.policy, State: d.locks.clients, Minors: minors, NewObserver: d.meter.Compounds()}
		large = append(large, d.instrument(nfs4.Program(v4))...)
	}
	return large, small
}

func (d *Server) instrument(programs ...oncrpc.Program) []oncrpc.Program {
	if d.cfg.Intercept != nil {
		for i, p := range programs {
			programs[i] = d.cfg.Intercept(p)
		}
	}
	return d.meter.Wrap(programs...)
}

// listen binds every port, so that a clash shows before anything is served.
func (d *Server) listen() error {
	large, small := d.programs()
	muxConfig := oncrpc.MuxConfig{Logger: d.log, CacheEntries: d.cfg.CacheEntries, MaxRunning: d.cfg.maxCalls, MaxAbandoned: d.cfg.maxAbandoned()}
	datagrams := muxConfig.NewMux(small...)
	muxConfig.Kerberos = d.cfg.Kerberos
	d.mux = muxConfig.NewMux(slices.Concat(large, small)...)
	d.sockets = newSocketService(d.cfg, d.mux, datagrams, d.admit)
	if err := d.sockets.listen(d.cfg); err != nil {
		return err
	}
	d.services = append(d.sockets.services(large, false), d.sockets.services(small, true)...)
	d.rdma = &rdmaService{cfg: d.cfg, log: d.log, choice: d.cfg.Backend}
	return d.rdma.open(d.mux, d.admit)
}

// admit lets a host that no export names connect, so that it is told why it is refused.
func (d *Server) admit(o oncrpc.Origin) oncrpc.Admission {
	if d.cluster != nil && d.cluster.Released(o.Local.Addr()) {
		return oncrpc.Refused
	}
	if d.policy.Admits(o.Peer.Addr()) {
		return oncrpc.Admitted
	}
	return oncrpc.Restricted
}

// Shutdown answers the running calls, and releases all that Start has taken. If a
// call hangs it fails, and leaves the storage open, which that call still uses.
func (d *Server) Shutdown() error {
	d.stopping.Store(true)
	d.log.Info("shutting down")
	d.cancel()
	d.stopSharing()
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if d.announcer != nil {
		if err := d.announcer.Shutdown(ctx); err != nil {
			d.log.Warn("the port mapper still lists this server", "reason", err.Error())
		}
	}
	var transports errgroup.Group
	transports.Go(func() error { return d.rdma.server.Shutdown(ctx) })
	transports.Go(func() error { return d.sockets.tcp.Shutdown(ctx) })
	transports.Go(func() error { return d.sockets.udp.Shutdown(ctx) })
	if transports.Wait() != nil {
		d.stopAdmin()
		return fmt.Errorf("calls were still running after %v, so a disk or a client hangs; clients will send those calls again", shutdownTimeout)
	}
	d.serving.Wait()
	defer d.LogCounters()
	return d.close()
}

// close releases the parts that exist. No call may be running.
func (d *Server) close() (err error) {
	if d.rdma != nil {
		d.rdma.close()
	}
	if d.sockets != nil {
		d.sockets.close()
	}
	d.stopAdmin() // its requests use the locks and the files
	if d.locks != nil {
		err = d.locks.close()
	}
	if d.cluster != nil {
		d.cluster.close()
	}
	if d.fs != nil {
		err = errors.Join(err, d.fs.Close())
	}
	if d.store != nil {
		d.store.Close()
	}
	return err
}
