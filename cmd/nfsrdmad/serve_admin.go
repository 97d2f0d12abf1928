package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

type metricsOptions struct {
	addr     string
	profiles bool
}

func (o *metricsOptions) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&o.addr, "metrics", "", "serve /metrics for Prometheus, and /healthz, on `ADDR`, such as 127.0.0.1:9749 or :9749")
	cmd.Flags().BoolVar(&o.profiles, "pprof", false, "with --metrics: also serve Go's profiles, under /debug/pprof/")
}

func (o *metricsOptions) check() error {
	if o.addr == "" && o.profiles {
		return errors.New("--pprof goes with --metrics")
	}
	if _, port, err := net.SplitHostPort(o.addr); o.addr != "" && (err != nil || port == "") {
		return errors.New("--metrics takes an address and a port, as in 127.0.0.1:9749, or :9749 for all addresses")
	}
	return nil
}

// An adminService is what lets others look at the daemon.
type adminService struct {
	meter    *activity.Meter
	started  time.Time
	metrics  *metrics.Server // nil without --metrics
	stopping atomic.Bool
}

// startAdmin serves the control socket and the metrics of a daemon that listens.
func (d *daemon) startAdmin(stateDir string) (stop func(), err error) {
	d.admin.started = time.Now()
	stopMetrics, err := d.startMetrics()
	if err != nil {
		return nil, err
	}
	control, err := admin.Listen(stateDir, d.actions())
	if err != nil {
		stopMetrics()
		return nil, err
	}
	return func() {
		control.Close()
		stopMetrics()
	}, nil
}

func (d *daemon) actions() admin.Actions {
	return admin.Actions{Reload: d.reload, Status: d.status, Watch: d.watch, Locks: d.locks}
}

func (d *daemon) startMetrics() (stop func(), err error) {
	o := d.options.metrics
	if o.addr == "" {
		return func() {}, nil
	}
	server, err := metrics.Listen(o.addr, metrics.Config{Snapshot: d.snapshot, Problems: d.problems, Notes: d.locks.notes, Profiles: o.profiles, Logger: d.log})
	if err != nil {
		return nil, fmt.Errorf("--metrics: %w", err)
	}
	d.admin.metrics = server
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("the metrics listener failed", "reason", err.Error())
		}
	})
	d.log.Info("serving metrics", "address", server.Addr().String())
	return func() {
		server.Close()
		serving.Wait()
	}, nil
}

// problems returns why the server does not do all that it was asked to.
func (d *daemon) problems() []string {
	if d.admin.stopping.Load() {
		return []string{"the server is shutting down"}
	}
	problems := []string{}
	if d.rdma.choice != chooseOff && len(d.rdma.addresses()) == 0 {
		problems = append(problems, "not listening for RDMA, so only TCP is served; the log says why")
	}
	return append(problems, d.locks.problems()...)
}

// callStats adds the calls that the lock manager finishes in the background.
func (d *daemon) callStats() oncrpc.MuxStats {
	s := d.mux.Stats()
	s.Panics += d.locks.manager.Panics()
	return s
}

func (d *daemon) snapshot() metrics.Snapshot {
	return metrics.Snapshot{
		Version: version(), Backend: string(d.rdma.choice), Healthy: len(d.problems()) == 0,
		Exports: len(d.policy.Table().Exports()), LeftOut: len(d.policy.Table().LeftOut()), Calls: d.admin.meter.Totals(),
		RDMA: d.rdma.server.Stats(), RDMAConns: d.rdma.server.Conns(), TCP: d.sockets.tcp.Stats(),
		RDMABulkLimit: d.rdma.bulkLimit, TCPBulkLimit: d.options.bulkMiB * mebibyte,
		Mux: d.callStats(), Policy: d.policy.Stats(), Files: d.policy.FS().Stats(),
		Locks: d.locks.table.Stats(), InGrace: d.locks.table.Grace().Active(),
	}
}

func (d *daemon) watch() (*activity.Watch, error) {
	return d.admin.meter.Watch(activity.Names{Export: d.policy.ExportPath, File: d.policy.FS().Describe})
}

func (d *daemon) status() admin.Status {
	s := admin.Status{
		Version: version(), PID: os.Getpid(), Started: d.admin.started.UTC().Round(time.Millisecond), Backend: string(d.rdma.choice),
		Problems: d.problems(), Notes: d.locks.notes(), Listeners: d.listeners(), Exports: []admin.Export{}, Connections: d.connections(),
	}
	for _, e := range d.policy.Table().Exports() {
		export := admin.Export{Path: activity.Printable(e.Path), Mountpoint: activity.Printable(e.Mountpoint), Clients: []admin.Grant{}}
		for _, c := range e.Clients {
			export.Clients = append(export.Clients, admin.Grant{Hosts: activity.Printable(c.Name), Options: c.String()})
		}
		s.Exports = append(s.Exports, export)
	}
	s.LeftOut = []admin.Omission{}
	for _, o := range d.policy.Table().LeftOut() {
		s.LeftOut = append(s.LeftOut, admin.Omission{
			Path: activity.Printable(o.Path), Hosts: activity.Printable(o.Hosts), Position: activity.Printable(o.Position.String()), Reason: o.Reason,
		})
	}
	return s
}

func (d *daemon) listeners() (list []admin.Listener) {
	add := func(transport string, addrs ...netip.AddrPort) {
		for _, addr := range addrs {
			list = append(list, admin.Listener{Transport: transport, Address: addr})
		}
	}
	add(oncrpc.RDMA.String(), d.rdma.addresses()...)
	add(oncrpc.TCP.String(), d.sockets.bound...)
	add(oncrpc.UDP.String(), d.sockets.boundUDP...)
	add("mount-tcp", d.sockets.mountTCP...)
	add("mount-udp", d.sockets.mountUDP...)
	if d.admin.metrics != nil {
		add("http", d.admin.metrics.Addr())
	}
	return list
}

func (d *daemon) connections() []admin.Connection {
	list := []admin.Connection{}
	add := func(o oncrpc.Origin, calls uint64, rdma *admin.RDMAConnection) {
		list = append(list, admin.Connection{
			Address: o.Peer.Addr(), Port: o.Peer.Port(), Local: o.Local, Transport: o.Transport.String(), Calls: calls, RDMA: rdma,
		})
	}
	for _, c := range d.rdma.server.Conns() {
		add(c.Origin, c.Calls, &admin.RDMAConnection{
			Credits: c.Credits, Running: c.Running, InlineCall: c.InlineCall, InlineReply: c.InlineReply, RemoteInvalidation: c.RemoteInvalidation,
		})
	}
	for _, c := range d.sockets.tcp.Conns() {
		add(c.Origin, c.Calls, nil)
	}
	slices.SortFunc(list, func(a, b admin.Connection) int {
		return cmp.Or(a.Address.Compare(b.Address), cmp.Compare(a.Transport, b.Transport), cmp.Compare(a.Port, b.Port))
	})
	return list
}
