package main

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/signal"
	"runtime/pprof"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

func newServeCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve [DIR]",
		Short: "Serve a directory, or an exports file",
		Long: `Serve DIR, or the exports of a file, by NFS 3, 4.1 and 4.2 over RDMA and TCP.

DIR is exported under its absolute path, as rw,sync. A user of this host acts only as
itself, and other hosts are believed only from a privileged port. Once it listens,
serve prints one line on standard output:

  ready rdma=ADDR:PORT tcp=ADDR:PORT backend=NAME

With --etab, exportfs(8) decides what is served, as it does for the kernel's server.

With --exports /etc/exports or --etab /var/lib/nfs/etab, the versions, groups, ports
and times of /etc/nfs.conf apply where neither a flag nor the environment gives them.

Logs, and mount commands to paste, go to standard error. SIGHUP reads the exports
again, SIGUSR1 logs counters, and SIGTERM or SIGINT ends the server once the
running calls are answered.`,
		Example: `  nfsrdmad serve /srv/data --allow 192.0.2.0/24
  nfsrdmad serve --exports /etc/exports --backend verbs
  nfsrdmad serve --etab /var/lib/nfs/etab`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				o.Dir = args[0]
			}
			if err := o.check(); err != nil {
				return err
			}
			return serve(cmd.Context(), &o, cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	o.register(cmd)
	return cmd
}

func serve(ctx context.Context, o *serveOptions, stdout, stderr io.Writer) (err error) {
	// This may start the program anew, so it comes before anything is opened.
	privileged := localfs.DropCapabilities()
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGUSR1)
	signal.Ignore(syscall.SIGPIPE) // a closed log must not end the server
	o.Logger, o.Version = newLogger(stderr, o.logLevel, o.logFormat), version()
	if err := o.applyNFSConf("/"); err != nil {
		return err
	}
	if o.flags.Changed("mount-port") {
		o.MountPort = &o.mountPort
	}
	if o.StateDir, err = resolveStateDir(o.StateDir); err != nil {
		return err
	}
	if o.cpuProfile != "" {
		out, err := os.Create(o.cpuProfile)
		if err != nil {
			return fmt.Errorf("--cpu-profile: %w", err)
		}
		defer out.Close()
		if err := pprof.StartCPUProfile(out); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}

	server, err := daemon.Start(ctx, o.Config)
	if err != nil {
		return err
	}
	if privileged != nil {
		o.Logger.Warn("running with more capabilities than needed, which also slows WRITE", "reason", privileged.Error())
	}
	reach := server.Reach()
	printHints(stderr, reach)
	fmt.Fprintf(stdout, "ready rdma=%s tcp=%s backend=%s\n", addressOrNone(reach.RDMA), reach.TCP, reach.Backend)
	notifyStopping := server.NotifySystemd(ctx)
	for {
		select {
		case <-ctx.Done():
			notifyStopping()
			return server.Shutdown()
		case sig := <-signals:
			if sig == syscall.SIGHUP {
				_, _ = server.Reload() // it logs its outcome
			} else {
				server.LogCounters()
			}
		}
	}
}

func addressOrNone(addr netip.AddrPort) string {
	if !addr.IsValid() {
		return "none"
	}
	return addr.String()
}
