package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
)

// Shares is who has used the server, and how far they were held back.
type Shares struct {
	Usage  activity.UsageTotals
	Caps   int
	Capped caps.Stats
	// Paused is the time for which heavy users have waited for the sake of light ones.
	Paused time.Duration
}

func collectShares(m sink, s *Shares) {
	collectUsage(m, "export", "each export", s.Usage.Exports)
	collectUsage(m, "client", `each of the busiest addresses, with the rest as "other"`, s.Usage.Clients)
	collectUsage(m, "user", `each of the busiest uids, with the rest as "other"`, s.Usage.Users)
	m.gauge("caps", "Caps that the limit command has set.", s.Caps)
	m.gauge("cap_waiting_calls", "Calls that wait for a cap now.", s.Capped.Waiting)
	m.counter("cap_delayed_calls_total", "Calls that had to wait for a cap.", s.Capped.Delayed)
	m.counter("cap_postponed_calls_total", "Calls over a cap that were told to try again, as they could not wait in the server.", s.Capped.SentBack)
	m.out <- prometheus.MustNewConstMetric(m.describe("fair_share_paused_seconds_total", "Time for which heavy users were paused for the sake of light ones."),
		prometheus.CounterValue, s.Paused.Seconds())
}

func collectUsage(m sink, label, whose string, totals map[string]activity.Counts) {
	for name, c := range totals {
		m := m.with(label, name)
		m.counter(label+"_calls_total", "Calls of "+whose+".", c.Calls)
		m.counter(label+"_call_errors_total", "Calls that failed, of "+whose+".", c.Errors)
		m.counter(label+"_read_bytes_total", "Data that READ returned, of "+whose+".", c.ReadBytes)
		m.counter(label+"_written_bytes_total", "Data that WRITE stored, of "+whose+".", c.WrittenBytes)
	}
}
