package metrics

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// A Snapshot is the server's figures at one moment.
type Snapshot struct {
	Version, Backend  string
	Healthy           bool
	Exports, LeftOut  int
	Conditions        []ExportCondition
	Calls, Operations []activity.Total
	NFS4              nfs4state.Stats
	RDMA              svcrdma.Stats
	RDMAConns         []svcrdma.ConnStats
	TCP               oncrpc.ServerStats
	// These are the bounds on bulk memory.
	RDMABulkLimit, TCPBulkLimit int
	Mux                         oncrpc.MuxStats
	Policy                      export.Stats
	Files                       localfs.Stats
	Locks                       locks.Stats
	InGrace                     bool
	Shares                      Shares
}

// Collect sends the server's own metrics. Dashboards and alerts rely on the names and
// labels. Labels take values from small sets, which no client can enlarge.
func (s Snapshot) Collect(out chan<- prometheus.Metric) {
	m := sink{out, prometheus.Labels{}}
	m.with("version", s.Version).with("backend", s.Backend).gauge("build_info", "Always 1. The labels give the version and the RDMA backend in use.", 1)
	m.flag("healthy", "1 if /healthz answers 200, else 0.", s.Healthy)
	m.gauge("exports", "Exported directories.", s.Exports)
	m.gauge("export_entries_left_out", "Entries of the exports files that are not served. The status command lists them.", s.LeftOut)
	collectConditions(m, s.Conditions)

	collectCalls(m, activity.AcrossVersions(s.Calls))
	collectVersions(m, s.Calls)
	collectOperations(m, s.Operations)
	collectState(m, s.NFS4)
	collectShares(m, &s.Shares)
	m.counter("calls_refused_total", "Calls from an address or port that their export does not admit.", s.Policy.RefusedCalls)
	m.counter("calls_postponed_total", "Calls told to try again because their export hangs.", s.Mux.TurnedAway)
	m.counter("mounts_refused_total", "Mounts that failed. The log gives the reasons.", s.Policy.RefusedMounts)
	m.counter("panics_total", "Calls that failed through a bug in the server.", s.Mux.Panics)
	m.counter("reply_cache_hits_total", "Retransmitted calls that were answered without running again.", s.Mux.CacheHits)
	m.gauge("security_contexts", "Kerberos contexts that clients have set up.", s.Mux.Contexts)
	m.counter("security_contexts_refused_total", "Kerberos contexts that could not be set up.", s.Mux.RefusedContexts)
	m.gauge("reply_cache_entries", "Replies kept for retransmissions.", s.Mux.CacheEntries)
	m.gauge("locks_held", "Locks that clients hold.", s.Locks.Held)
	m.gauge("locks_waiting", "Locks that clients wait for.", s.Locks.Waiting)
	m.flag("locks_in_grace", "1 while clients reclaim their locks after a restart, and new ones wait.", s.InGrace)

	m.gauge("open_descriptors", "Descriptors kept open for files that calls have used.", s.Files.Descriptors)
	m.counter("syncs_total", "Flushes to stable storage. One may serve many calls.", s.Files.Syncs)
	m.counter("storage_failures_total", "Writes and flushes that failed, and so changed the write verifier.", s.Files.Failures)
	m.counter("export_scans_total", "Searches of an export for files whose names were not known.", s.Files.Scans)

	byTransport(m, sink.gauge, "connections", "Open connections.", s.RDMA.Open, s.TCP.Open)
	byTransport(m, sink.counter, "connections_accepted_total", "Connections accepted.", s.RDMA.Accepted, s.TCP.Accepted)
	byTransport(m, sink.counter, "connections_refused_total", "Connections refused.", s.RDMA.Refused, s.TCP.Refused)
	byTransport(m, sink.gauge, "bulk_memory_used_bytes", "Memory on loan to transfers.", s.RDMA.Bulk.OnLoan, s.TCP.OnLoan)
	byTransport(m, sink.gauge, "bulk_memory_limit_bytes", "The bound on memory for transfers.", s.RDMABulkLimit, s.TCPBulkLimit)
	byTransport(m, sink.counter, "bulk_memory_waits_total", "Calls that had to wait for memory.", s.RDMA.Bulk.Waits, s.TCP.MemoryWaits)

	var credits, running int
	for _, c := range s.RDMAConns {
		credits += c.Credits
		running += c.Running
	}
	m.gauge("rdma_credits", "Credits granted, over all connections.", credits)
	m.gauge("rdma_running_calls", "Calls being served, each of which uses a credit.", running)
	m.gauge("rdma_registered_bytes", "Memory registered for transfers, on loan or kept for reuse.", s.RDMA.Bulk.Registered)
	m.gauge("rdma_receive_memory_bytes", "Memory reserved for the connections' small messages.", s.RDMA.ReceiveMemory)
	for kind, n := range map[string]uint64{"read": s.RDMA.ReadChunks, "write": s.RDMA.WriteChunks, "reply": s.RDMA.ReplyChunks} {
		m.with("kind", kind).counter("rdma_chunks_total", "Chunks that moved data.", n)
	}
	m.counter("rdma_bundles_total", "Bundles of REG_MR, RDMA Reads and LOCAL_INV that succeeded.", s.RDMA.Bulk.Bundles)
	m.counter("rdma_remote_invalidations_total", "Replies that invalidated a client's key.", s.RDMA.RemoteInvalidations)
	m.counter("rdma_completion_errors_total", "Work requests that failed, flushed ones apart.", s.RDMA.CompletionErrors)
	m.counter("rdma_bad_messages_total", "Messages that broke the rules of RPC-over-RDMA.", s.RDMA.BadMessages)
	m.counter("rdma_connections_failed_total", "Connections that ended with an error.", s.RDMA.Failed)
}

// collectCalls sends a series for each procedure and transport that was used.
func collectCalls(m sink, calls []activity.Total) {
	read, written := map[oncrpc.Transport]uint64{}, map[oncrpc.Transport]uint64{}
	for _, t := range calls {
		m := m.with("program", t.Program).with("procedure", t.Procedure).with("transport", t.Transport.String())
		m.counter("calls_total", "Calls that ran. One of NFSv4 has the name of its main operation.", t.Calls)
		for status, n := range t.Errors {
			m.with("status", status).counter("call_errors_total", "Calls that failed, by NFS status.", n)
		}
		m.histogram("call_duration_seconds", "Time that calls took, less their transfers. Under load it is estimated from a sample.", t.Latency)
		read[t.Transport] += t.BytesRead
		written[t.Transport] += t.BytesWritten
	}
	byTransport(m, sink.counter, "read_bytes_total", "Data that READ returned.", read[oncrpc.RDMA], read[oncrpc.TCP])
	byTransport(m, sink.counter, "written_bytes_total", "Data that WRITE stored.", written[oncrpc.RDMA], written[oncrpc.TCP])
}

func collectVersions(m sink, calls []activity.Total) {
	type key struct {
		version   string
		transport oncrpc.Transport
	}
	sums := map[key]uint64{}
	for _, t := range calls {
		if t.Version != "" {
			sums[key{t.Version, t.Transport}] += t.Calls
		}
	}
	for k, n := range sums {
		m.with("nfs_version", k.version).with("transport", k.transport.String()).counter("nfs_calls_total", "Calls of NFS that ran, by its version.", n)
	}
}

// A sink takes series, and gives each its labels.
type sink struct {
	out    chan<- prometheus.Metric
	labels prometheus.Labels
}

func (m sink) with(label, value string) sink {
	m.labels = maps.Clone(m.labels)
	m.labels[label] = value
	return m
}

func (m sink) describe(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("nfsrdmad_"+name, help, nil, m.labels)
}

func (m sink) counter(name, help string, value uint64) {
	m.out <- prometheus.MustNewConstMetric(m.describe(name, help), prometheus.CounterValue, float64(value))
}

func (m sink) gauge(name, help string, value int) {
	m.out <- prometheus.MustNewConstMetric(m.describe(name, help), prometheus.GaugeValue, float64(value))
}

func (m sink) histogram(name, help string, l activity.Latencies) {
	m.out <- prometheus.MustNewConstHistogram(m.describe(name, help), l.Count, l.Seconds, l.AtMost)
}

func (m sink) flag(name, help string, set bool) {
	if set {
		m.gauge(name, help, 1)
	} else {
		m.gauge(name, help, 0)
	}
}

func byTransport[N any](m sink, send func(sink, string, string, N), name, help string, rdma, tcp N) {
	send(m.with("transport", oncrpc.RDMA.String()), name, help, rdma)
	send(m.with("transport", oncrpc.TCP.String()), name, help, tcp)
}
