package daemon

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// startAdmin serves the metrics and the control socket of a server that listens.
func (d *Server) startAdmin() (err error) {
	if d.cfg.MetricsAddr != "" {
		cfg := metrics.Config{Snapshot: d.Snapshot, Problems: d.problems, Notes: d.notes, Profiles: d.cfg.Profiles, Logger: d.log}
		if d.metrics, err = metrics.Listen(d.cfg.MetricsAddr, cfg); err != nil {
			return fmt.Errorf("--metrics: %w", err)
		}
		d.log.Info("serving metrics", "address", d.metrics.Addr.String())
	}
	d.control, err = admin.Listen(d.cfg.StateDir, admin.Actions{Reload: d.Reload, Status: d.status, Watch: d.watch, Caps: d.caps, Locks: d.locks, Cluster: d.cluster.actions()})
	return err
}

func (d *Server) stopAdmin() {
	if d.control != nil {
		d.control.Close()
	}
	if d.metrics != nil {
		d.metrics.Close()
	}
}

// problems returns why the server does not do all that it was asked to.
func (d *Server) problems() []string {
	if d.stopping.Load() {
		return []string{"the server is shutting down"}
	}
	problems := []string{}
	if d.rdma.choice != BackendOff && len(d.rdma.addresses()) == 0 {
		problems = append(problems, "not listening for RDMA, so only TCP is served; the log says why")
	}
	return append(append(problems, d.locks.problems()...), d.exportProblems()...)
}

// Snapshot returns the figures that the metrics are made of.
func (d *Server) Snapshot() metrics.Snapshot {
	calls := d.mux.Stats()
	calls.Panics += d.locks.manager.Panics() // in calls that it finishes in the background
	return metrics.Snapshot{
		Version: d.cfg.Version, Backend: string(d.rdma.choice), Healthy: len(d.problems()) == 0,
		Exports: len(d.policy.Table().Exports()), LeftOut: len(d.policy.Table().LeftOut()), Calls: d.meter.Totals(),
		Conditions: d.exportConditions(),
		Operations: d.meter.Operations(), NFS4: d.locks.clients.Stats(),
		RDMA: d.rdma.server.Stats(), RDMAConns: d.rdma.server.Conns(), TCP: d.sockets.tcp.Stats(),
		RDMABulkLimit: d.rdma.bulkLimit, TCPBulkLimit: d.cfg.BulkMiB * mebibyte,
		Mux: calls, Shares: d.sharesSnapshot(), Policy: d.policy.Stats(), Files: d.fs.Stats(),
		Locks: d.locks.table.Stats(), InGrace: d.locks.table.Grace().Active(),
	}
}

// LogCounters writes one line of totals since the start.
func (d *Server) LogCounters() {
	s := d.Snapshot()
	d.log.Info("counters",
		"rdma_connections", s.RDMA.Accepted,
		"rdma_calls", s.RDMA.Calls,
		"rdma_inline_calls", s.RDMA.InlineCalls,
		"rdma_bundles", s.RDMA.Bulk.Bundles,
		"rdma_read_chunks", s.RDMA.ReadChunks,
		"rdma_write_chunks", s.RDMA.WriteChunks,
		"rdma_reply_chunks", s.RDMA.ReplyChunks,
		"rdma_remote_invalidations", s.RDMA.RemoteInvalidations,
		"rdma_errors", s.RDMA.BadMessages+s.RDMA.Failed,
		"tcp_calls", s.TCP.Calls,
		"cache_hits", s.Mux.CacheHits,
		"panics", s.Mux.Panics,
		"bytes_on_loan", s.RDMA.Bulk.OnLoan+s.TCP.OnLoan,
		"goroutines", runtime.NumGoroutine(),
	)
}

func (d *Server) watch() (*activity.Watch, error) {
	delegations := func() int { return d.locks.clients.Stats().Delegations }
	return d.meter.Watch(activity.Names{Export: d.policy.ExportPath, File: d.fs.Describe, Delegations: delegations, Caps: d.caps.List})
}

func (d *Server) status() admin.Status {
	s := admin.Status{
		Version: d.cfg.Version, PID: os.Getpid(), Started: d.started.UTC().Round(time.Millisecond), Backend: string(d.rdma.choice),
		Problems: d.problems(), Notes: d.notes(), Listeners: d.listeners(), Connections: d.connections(),
		Exports: d.describeExports(), Unapplied: d.unapplied(), LeftOut: []admin.Omission{},
		NFSVersions: d.cfg.Versions.names(), Delegates: d.cfg.Versions.Newest() != NFS3 && !d.cfg.NoDelegations, NFS4Clients: d.nfs4Clients(),
		Keytab: d.cfg.Keytab, Principals: d.principals(),
	}
	for _, o := range d.policy.Table().LeftOut() {
		s.LeftOut = append(s.LeftOut, admin.Omission{
			Path: activity.Printable(o.Path), Hosts: activity.Printable(o.Hosts), Position: activity.Printable(o.Position.String()), Reason: o.Reason,
		})
	}
	return s
}

func (d *Server) listeners() (list []admin.Listener) {
	add := func(transport string, addrs ...netip.AddrPort) {
		for _, addr := range addrs {
			list = append(list, admin.Listener{Transport: transport, Address: addr})
		}
	}
	add(oncrpc.RDMA.String(), d.rdma.addresses()...)
	add(oncrpc.TCP.String(), d.sockets.main.tcp...)
	add(oncrpc.UDP.String(), d.sockets.main.udp...)
	add("mount-tcp", d.sockets.mount.tcp...)
	add("mount-udp", d.sockets.mount.udp...)
	if d.metrics != nil {
		add("http", d.metrics.Addr)
	}
	return list
}

func (d *Server) connections() []admin.Connection {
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

func (d *Server) nfs4Clients() []admin.NFS4Client {
	list := []admin.NFS4Client{}
	for _, c := range d.locks.clients.Clients() {
		list = append(list, admin.NFS4Client{
			Address: c.Addr, Transport: c.Transport.String(), Name: activity.Printable(c.Name), Version: fmt.Sprint("4.", c.Minor),
			Opens: c.Opens, Delegations: c.Delegations, Callbacks: c.Callbacks, SilentSeconds: c.Silence.Round(time.Millisecond).Seconds(),
		})
	}
	return list
}
