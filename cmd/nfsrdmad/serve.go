package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/mount"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsacl"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// shutdownGrace is how long running calls get to finish after SIGTERM.
const shutdownGrace = 30 * time.Second

func newServeCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve [DIR]",
		Short: "Serve a directory, or an exports file",
		Long: `Serve DIR, or the exports of a file, by NFSv3 over RDMA and TCP.

DIR is exported under its absolute path, as rw,sync. A user of this host acts only as
itself, and other hosts are believed only from a privileged port. Once it listens,
serve prints one line on standard output:

  ready rdma=ADDR:PORT tcp=ADDR:PORT backend=NAME

With --exports /etc/exports, the groups, ports and grace time of /etc/nfs.conf apply
where neither a flag nor the environment gives them.

Logs, and mount commands to paste, go to standard error. SIGHUP reads the exports
again, SIGUSR1 logs counters, and SIGTERM or SIGINT ends the server once the
running calls are answered.`,
		Example: `  nfsrdmad serve /srv/data --allow 192.0.2.0/24
  nfsrdmad serve --exports /etc/exports --backend verbs`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				o.dir = args[0]
			}
			if err := o.check(cmd); err != nil {
				return err
			}
			return serve(cmd.Context(), &o, cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	o.register(cmd)
	return cmd
}

// A daemon is the parts of a running server.
type daemon struct {
	options *serveOptions
	log     *slog.Logger
	policy  *export.Policy
	mux     *oncrpc.Mux
	sockets *socketService
	rdma    *rdmaService
	locks   *lockService
	admin   adminService
	// services is what a port mapper should know.
	services []portmap.Service

	reloading sync.Mutex
}

func serve(ctx context.Context, o *serveOptions, stdout, stderr io.Writer) error {
	// This may start the program anew, so it comes before anything is opened.
	privileged := localfs.DropCapabilities()
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGUSR1)
	signal.Ignore(syscall.SIGPIPE) // a closed log must not end the server
	log, err := o.log.logger(stderr)
	if err != nil {
		return err
	}
	if err := o.applyNFSConf("/", log); err != nil {
		return err
	}
	if err := o.fitSystem(); err != nil {
		return err
	}
	// A port proves who a caller is, which is of no use to a server that acts as itself.
	o.impersonates = localfs.CanImpersonate()
	o.directory.Insecure = o.directory.Insecure || !o.impersonates
	stopProfile, err := startCPUProfile(o.cpuProfile)
	if err != nil {
		return err
	}
	defer stopProfile()
	d := &daemon{options: o, log: log}
	table, _, err := loadExports(o, log, nil)
	if err != nil {
		return err
	}

	stateDir, err := resolveStateDir(o.stateDir)
	if err != nil {
		return err
	}
	store, err := state.Open(stateDir)
	if err != nil {
		return err
	}
	defer store.Close()
	fs, err := openFilesystem(o, store, log)
	if err != nil {
		return err
	}
	policyConfig := export.Config{FS: fs, Table: table, Logger: log}
	if o.manageGIDs {
		policyConfig.Groups = export.SystemGroups
	}
	if d.policy, err = export.New(policyConfig); err != nil {
		return err
	}
	if d.locks, err = newLockService(&o.locks, d.policy, store, stateDir, log); err != nil {
		return err
	}
	if err := d.listen(); err != nil {
		return err
	}
	stopAdmin, err := d.startAdmin(stateDir)
	if err != nil {
		return err
	}
	defer stopAdmin()

	for _, s := range o.shortages {
		log.Info("a limit is lowered", "reason", s)
	}
	if privileged != nil {
		log.Warn("running with more capabilities than needed, which also slows WRITE", "reason", privileged.Error())
	}
	if !o.impersonates && o.admitsOtherUsers() {
		log.Warn("not running as root: every user of an admitted host has this user's access to the files", "uid", os.Geteuid())
	}
	if err := d.run(ctx, signals, stdout, stderr); err != nil {
		return err // calls are still running, and use the filesystem
	}
	return errors.Join(d.locks.close(), fs.Close())
}

func openFilesystem(o *serveOptions, store *state.Dir, log *slog.Logger) (*localfs.FS, error) {
	cfg := localfs.Config{Key: store.Key(), Secrets: store.Secrets(), State: store, Logger: log, MaxDescriptors: o.maxDescriptors, MaxHints: o.maxHints}
	if o.keyFile != "" {
		key, err := state.LoadKey(o.keyFile)
		if err != nil {
			return nil, err
		}
		cfg.Key, cfg.Secrets = key, append(cfg.Secrets, o.keyFile)
	}
	return localfs.New(cfg)
}

// listen binds every port, so that a clash shows before anything is served.
func (d *daemon) listen() (err error) {
	// FSINFO offers transfers that no datagram holds, so NFS stays off UDP.
	large := []oncrpc.Program{nfs3.Program(d.policy), nfsacl.Program(d.policy)}
	d.admin.meter = activity.NewMeter()
	mountV3 := d.admin.meter.Wrap(mount.Program(d.policy)) // its older versions count with it
	small := slices.Concat(mountV3, mount.OlderVersions(mountV3[0]), d.admin.meter.Wrap(d.locks.programs()...))
	large = d.admin.meter.Wrap(large...)
	muxConfig := oncrpc.MuxConfig{Logger: d.log, CacheEntries: d.options.cacheEntries, MaxRunning: d.options.maxCalls, MaxAbandoned: d.options.maxAbandoned()}
	d.mux = muxConfig.NewMux(slices.Concat(large, small)...)

	// A stranger may still connect, so that it is told why it is refused.
	admit := func(o oncrpc.Origin) oncrpc.Admission {
		if d.policy.Admits(o.Peer.Addr()) {
			return oncrpc.Admitted
		}
		return oncrpc.Restricted
	}
	if d.sockets, err = newSocketService(d.options, d.log, d.mux, muxConfig.NewMux(small...), admit); err != nil {
		return err
	}
	d.services = d.sockets.services(large, small)
	d.rdma, err = newRDMAService(d.options, d.log, d.mux, admit)
	return err
}

// run serves until ctx ends. It fails if calls are still running after that.
func (d *daemon) run(ctx context.Context, signals <-chan os.Signal, stdout, stderr io.Writer) error {
	rdmaBound := d.rdma.addresses()
	var services sync.WaitGroup
	services.Go(d.sockets.run)
	services.Go(func() { d.rdma.run(ctx) })

	announcer := d.announce(ctx)

	d.hints(rdmaBound).print(stderr)
	fmt.Fprintf(stdout, "ready rdma=%s tcp=%s backend=%s\n", firstOf(rdmaBound), firstOf(d.sockets.bound), d.rdma.choice)
	manager := supervisor{log: d.log, status: d.summary, check: d.checkSelf}
	manager.ready(ctx)

	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case sig := <-signals:
			if sig == syscall.SIGHUP {
				_, _ = d.reload() // it logs its outcome
			} else {
				d.logCounters()
			}
		}
	}

	d.admin.stopping.Store(true)
	d.log.Info("shutting down")
	manager.stopping()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	if announcer != nil {
		if err := announcer.Shutdown(grace); err != nil {
			d.log.Warn("the port mapper still lists this server", "reason", err.Error())
		}
	}
	var stopping errgroup.Group
	stopping.Go(func() error { return d.rdma.server.Shutdown(grace) })
	stopping.Go(func() error { return d.sockets.tcp.Shutdown(grace) })
	stopping.Go(func() error { return d.sockets.udp.Shutdown(grace) })
	if stopping.Wait() != nil {
		return fmt.Errorf("calls were still running after %v, so a disk or a client hangs; clients will send those calls again", shutdownGrace)
	}
	services.Wait()
	d.rdma.close()
	d.logCounters()
	return nil
}

func firstOf(bound []netip.AddrPort) string {
	if len(bound) == 0 {
		return "none"
	}
	return bound[0].String()
}

func (d *daemon) hints(rdmaBound []netip.AddrPort) mountHints {
	o := d.options
	h := mountHints{tcpPort: d.sockets.bound[0].Port(), backend: d.rdma.choice}
	if len(rdmaBound) > 0 {
		h.rdmaPort = rdmaBound[0].Port()
	}
	if all := d.policy.Table().Exports(); len(all) > 0 {
		h.path = all[0].Path
	}
	local := !o.admitsOtherUsers()
	h.host = hintHost(hostAddresses(), d.sockets.bound, o.directory.Allow, local, h.rdmaPort != 0)
	// A mount with locks on this very host needs rpcbind and rpc.statd, which it may lack.
	h.locks = d.locks.available() && !local
	h.onlyLocal = o.exportsFile == "" && len(o.directory.Allow) == 0
	h.lookers = o.whoMayLook()
	return h
}

// logCounters writes one line of totals since the start.
func (d *daemon) logCounters() {
	rdma, tcp := d.rdma.server.Stats(), d.sockets.tcp.Stats()
	d.log.Info("counters",
		"rdma_connections", rdma.Accepted,
		"rdma_calls", rdma.Calls,
		"rdma_inline_calls", rdma.InlineCalls,
		"rdma_bundles", rdma.Bulk.Bundles,
		"rdma_read_chunks", rdma.ReadChunks,
		"rdma_write_chunks", rdma.WriteChunks,
		"rdma_reply_chunks", rdma.ReplyChunks,
		"rdma_remote_invalidations", rdma.RemoteInvalidations,
		"rdma_errors", rdma.BadMessages+rdma.Failed,
		"tcp_calls", tcp.Calls,
		"cache_hits", d.mux.Stats().CacheHits,
		"panics", d.callStats().Panics,
		"bytes_on_loan", rdma.Bulk.OnLoan+tcp.OnLoan,
		"goroutines", runtime.NumGoroutine(),
	)
}

// startCPUProfile does nothing if path is empty.
func startCPUProfile(path string) (stop func(), err error) {
	if path == "" {
		return func() {}, nil
	}
	out, err := os.Create(path)
	if err != nil {
		return nil, fmt.Errorf("--cpu-profile: %w", err)
	}
	if err := pprof.StartCPUProfile(out); err != nil {
		return nil, errors.Join(err, out.Close())
	}
	return func() {
		pprof.StopCPUProfile()
		out.Close()
	}, nil
}
