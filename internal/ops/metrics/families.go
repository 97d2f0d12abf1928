package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// A Snapshot is the server's figures at one moment.
type Snapshot struct {
	Version, Backend string
	Healthy          bool
	Exports, LeftOut int
	Calls            []activity.Total
	RDMA             svcrdma.Stats
	RDMAConns        []svcrdma.ConnStats
	TCP              oncrpc.ServerStats
	// These are the bounds on bulk memory.
	RDMABulkLimit, TCPBulkLimit int
	Mux                         oncrpc.MuxStats
	Policy                      export.Stats
	Files                       localfs.Stats
	Locks                       locks.Stats
	InGrace                     bool
}

// A Family is a metric. Its labels take values from small fixed sets, and never
// from a client.
type Family struct {
	Name   string
	Kind   Kind
	Labels []string

	desc    *prometheus.Desc
	collect func(s *Snapshot, out sink)
}

// A Kind is a type of metric, as Prometheus names it.
type Kind string

// The kinds.
const (
	Counter   Kind = "counter"
	Gauge     Kind = "gauge"
	Histogram Kind = "histogram"
)

func family(kind Kind, name, help string, labels []string, collect func(*Snapshot, sink)) Family {
	name = "nfsrdmad_" + name
	return Family{Name: name, Kind: kind, Labels: labels, desc: prometheus.NewDesc(name, help, labels, nil), collect: collect}
}

type number interface{ int | uint64 }

func single[N number](kind Kind, name, help string, value func(*Snapshot) N) Family {
	return family(kind, name, help, nil, func(s *Snapshot, out sink) { out.value(float64(value(s))) })
}

func flag(name, help string, set func(*Snapshot) bool) Family {
	return single(Gauge, name, help, func(s *Snapshot) int {
		if set(s) {
			return 1
		}
		return 0
	})
}

func byTransport[N number](kind Kind, name, help string, values func(*Snapshot) (rdma, tcp N)) Family {
	return family(kind, name, help, []string{"transport"}, func(s *Snapshot, out sink) {
		rdma, tcp := values(s)
		out.value(float64(rdma), oncrpc.RDMA.String())
		out.value(float64(tcp), oncrpc.TCP.String())
	})
}

// byCall has a series for each procedure and transport that was used.
func byCall(kind Kind, name, help string, more []string, collect func(t *activity.Total, out sink)) Family {
	return family(kind, name, help, append([]string{"program", "procedure", "transport"}, more...), func(s *Snapshot, out sink) {
		for i := range s.Calls {
			t := &s.Calls[i]
			out.labels = []string{t.Program, t.Procedure, t.Transport.String()}
			collect(t, out)
		}
	})
}

func sum[T any, N number](items []T, value func(*T) N) (total N) {
	for i := range items {
		total += value(&items[i])
	}
	return total
}

func dataBytes(name, help string, value func(*activity.Total) uint64) Family {
	return byTransport(Counter, name, help, func(s *Snapshot) (rdma, tcp uint64) {
		for i := range s.Calls {
			if t := &s.Calls[i]; t.Transport == oncrpc.RDMA {
				rdma += value(t)
			} else {
				tcp += value(t)
			}
		}
		return rdma, tcp
	})
}

// Families lists the server's own metrics. Dashboards and alerts rely on the
// names and labels.
func Families() []Family {
	return []Family{
		family(Gauge, "build_info", "Always 1. The labels give the version and the RDMA backend in use.", []string{"version", "backend"},
			func(s *Snapshot, out sink) { out.value(1, s.Version, s.Backend) }),
		flag("healthy", "1 if /healthz answers 200, else 0.", func(s *Snapshot) bool { return s.Healthy }),
		single(Gauge, "exports", "Exported directories.", func(s *Snapshot) int { return s.Exports }),
		single(Gauge, "export_entries_left_out", "Entries of the exports files that are not served. The status command lists them.", func(s *Snapshot) int { return s.LeftOut }),

		byCall(Counter, "calls_total", "Calls that ran.", nil, func(t *activity.Total, out sink) { out.value(float64(t.Calls)) }),
		byCall(Counter, "call_errors_total", "Calls that failed, by NFS status.", []string{"status"}, func(t *activity.Total, out sink) {
			for status, n := range t.Errors {
				out.value(float64(n), status)
			}
		}),
		byCall(Histogram, "call_duration_seconds", "Time that calls took, less their transfers. Under load it is estimated from a sample.", nil,
			func(t *activity.Total, out sink) { out.histogram(&t.Latency) }),
		dataBytes("read_bytes_total", "Data that READ returned.", func(t *activity.Total) uint64 { return t.BytesRead }),
		dataBytes("written_bytes_total", "Data that WRITE stored.", func(t *activity.Total) uint64 { return t.BytesWritten }),
		single(Counter, "calls_refused_total", "Calls from an address or port that their export does not admit.", func(s *Snapshot) uint64 { return s.Policy.RefusedCalls }),
		single(Counter, "calls_postponed_total", "Calls told to try again because their export hangs.", func(s *Snapshot) uint64 { return s.Mux.TurnedAway }),
		single(Counter, "mounts_refused_total", "Mounts that failed. The log gives the reasons.", func(s *Snapshot) uint64 { return s.Policy.RefusedMounts }),
		single(Counter, "panics_total", "Calls that failed through a bug in the server.", func(s *Snapshot) uint64 { return s.Mux.Panics }),
		single(Counter, "reply_cache_hits_total", "Retransmitted calls that were answered without running again.", func(s *Snapshot) uint64 { return s.Mux.CacheHits }),
		single(Gauge, "reply_cache_entries", "Replies kept for retransmissions.", func(s *Snapshot) int { return s.Mux.CacheEntries }),
		single(Gauge, "locks_held", "Locks that clients hold.", func(s *Snapshot) int { return s.Locks.Held }),
		single(Gauge, "locks_waiting", "Locks that clients wait for.", func(s *Snapshot) int { return s.Locks.Waiting }),
		flag("locks_in_grace", "1 while clients reclaim their locks after a restart, and new ones wait.", func(s *Snapshot) bool { return s.InGrace }),

		single(Gauge, "open_descriptors", "Descriptors kept open for files that calls have used.", func(s *Snapshot) int { return s.Files.Descriptors }),
		single(Counter, "syncs_total", "Flushes to stable storage. One may serve many calls.", func(s *Snapshot) uint64 { return s.Files.Syncs }),
		single(Counter, "storage_failures_total", "Writes and flushes that failed, and so changed the write verifier.", func(s *Snapshot) uint64 { return s.Files.Failures }),
		single(Counter, "export_scans_total", "Searches of an export for files whose names were not known.", func(s *Snapshot) uint64 { return s.Files.Scans }),

		byTransport(Gauge, "connections", "Open connections.", func(s *Snapshot) (int, int) { return s.RDMA.Open, s.TCP.Open }),
		byTransport(Counter, "connections_accepted_total", "Connections accepted.", func(s *Snapshot) (uint64, uint64) { return s.RDMA.Accepted, s.TCP.Accepted }),
		byTransport(Counter, "connections_refused_total", "Connections refused.", func(s *Snapshot) (uint64, uint64) { return s.RDMA.Refused, s.TCP.Refused }),
		byTransport(Gauge, "bulk_memory_used_bytes", "Memory on loan to transfers.", func(s *Snapshot) (int, int) { return s.RDMA.Bulk.OnLoan, s.TCP.OnLoan }),
		byTransport(Gauge, "bulk_memory_limit_bytes", "The bound on memory for transfers.", func(s *Snapshot) (int, int) { return s.RDMABulkLimit, s.TCPBulkLimit }),
		byTransport(Counter, "bulk_memory_waits_total", "Calls that had to wait for memory.", func(s *Snapshot) (uint64, uint64) { return s.RDMA.Bulk.Waits, s.TCP.MemoryWaits }),

		single(Gauge, "rdma_credits", "Credits granted, over all connections.", func(s *Snapshot) int {
			return sum(s.RDMAConns, func(c *svcrdma.ConnStats) int { return c.Credits })
		}),
		single(Gauge, "rdma_running_calls", "Calls being served, each of which uses a credit.", func(s *Snapshot) int {
			return sum(s.RDMAConns, func(c *svcrdma.ConnStats) int { return c.Running })
		}),
		single(Gauge, "rdma_registered_bytes", "Memory registered for transfers, on loan or kept for reuse.", func(s *Snapshot) int { return s.RDMA.Bulk.Registered }),
		single(Gauge, "rdma_receive_memory_bytes", "Memory reserved for the connections' small messages.", func(s *Snapshot) int { return s.RDMA.ReceiveMemory }),
		family(Counter, "rdma_chunks_total", "Chunks that moved data.", []string{"kind"}, func(s *Snapshot, out sink) {
			out.value(float64(s.RDMA.ReadChunks), "read")
			out.value(float64(s.RDMA.WriteChunks), "write")
			out.value(float64(s.RDMA.ReplyChunks), "reply")
		}),
		single(Counter, "rdma_bundles_total", "Bundles of REG_MR, RDMA Reads and LOCAL_INV that succeeded.", func(s *Snapshot) uint64 { return s.RDMA.Bulk.Bundles }),
		single(Counter, "rdma_remote_invalidations_total", "Replies that invalidated a client's key.", func(s *Snapshot) uint64 { return s.RDMA.RemoteInvalidations }),
		single(Counter, "rdma_completion_errors_total", "Work requests that failed, flushed ones apart.", func(s *Snapshot) uint64 { return s.RDMA.CompletionErrors }),
		single(Counter, "rdma_bad_messages_total", "Messages that broke the rules of RPC-over-RDMA.", func(s *Snapshot) uint64 { return s.RDMA.BadMessages }),
		single(Counter, "rdma_connections_failed_total", "Connections that ended with an error.", func(s *Snapshot) uint64 { return s.RDMA.Failed }),
	}
}
