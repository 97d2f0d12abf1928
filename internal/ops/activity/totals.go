package activity

import (
	"slices"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Total is what a procedure has done on a transport since the start.
type Total struct {
	Program, Procedure string
	// Version is that of NFS, such as 3 or 4.2, and empty for other programs. It is 4
	// for NULL, and for a minor version that does not exist here.
	Version   string
	Transport oncrpc.Transport
	Calls     uint64
	// BytesRead and BytesWritten count the data of NFS's READ and WRITE.
	BytesRead, BytesWritten uint64
	// Errors is keyed by the status's name in RFC 1813 or else 5661, such as NOENT, or RPC
	// for an answer of RPC's own. Errors that never happened are absent.
	Errors  map[string]uint64
	Latency Latencies
}

// Totals lists the procedures that were called, once for each transport.
func (m *Meter) Totals() []Total { return totalsOf(m.all()) }

func totalsOf(procedures []*procedure) (totals []Total) {
	for _, p := range procedures {
		for i := range p.by {
			s := p.by[i].Load()
			if s == nil {
				continue
			}
			t := Total{Program: p.program, Procedure: p.name, Version: p.version, Transport: oncrpc.Transport(i + 1), Errors: map[string]uint64{}, Latency: s.latency.read()}
			for shard := range s.shards {
				t.Calls += s.shards[shard].calls.Load()
				t.BytesRead += s.shards[shard].read.Load()
				t.BytesWritten += s.shards[shard].written.Load()
			}
			for status, count := range s.errors {
				if n := count.Load(); n > 0 {
					t.Errors[faults[status]] = n
				}
			}
			totals = append(totals, t)
		}
	}
	return totals
}

// AcrossVersions adds up the totals that differ only in their version.
func AcrossVersions(totals []Total) (sums []Total) {
	for _, t := range totals {
		i := slices.IndexFunc(sums, func(s Total) bool {
			return s.Program == t.Program && s.Procedure == t.Procedure && s.Transport == t.Transport
		})
		if i < 0 {
			i, sums = len(sums), append(sums, Total{
				Program: t.Program, Procedure: t.Procedure, Transport: t.Transport, Errors: map[string]uint64{}, Latency: Latencies{AtMost: map[float64]uint64{}},
			})
		}
		sums[i].add(&t)
	}
	return sums
}

func (t *Total) add(u *Total) {
	t.Calls += u.Calls
	t.BytesRead += u.BytesRead
	t.BytesWritten += u.BytesWritten
	for status, n := range u.Errors {
		t.Errors[status] += n
	}
	t.Latency.Count += u.Latency.Count
	t.Latency.Seconds += u.Latency.Seconds
	for bound, n := range u.Latency.AtMost {
		t.Latency.AtMost[bound] += n
	}
}
