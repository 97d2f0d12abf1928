package daemon

import (
	"fmt"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
)

// shares is what slows heavy users down, and remembers who they were.
type shares struct {
	caps  *limit.Table
	usage *activity.Usage // nil without a MetricsAddr
}

// openShares runs before any call does.
func (d *Server) openShares() (err error) {
	exported := func(path string) bool {
		return slices.ContainsFunc(d.policy.Table().All(), func(e *exports.Export) bool { return e.Path == path })
	}
	if d.caps, err = limit.Open(limit.Config{Store: d.store, Limiter: d.mux.Caps(), Exported: exported, Logger: d.log}); err != nil {
		return fmt.Errorf("state directory %s: %w", d.cfg.StateDir, err)
	}
	if d.cfg.MetricsAddr != "" {
		d.usage = d.meter.Usage(d.policy.ExportPath)
	}
	return nil
}

// stopSharing lets the waiting calls run, so that the transports can answer them and stop.
func (d *Server) stopSharing() {
	d.caps.Lift()
	d.mux.FairShares().Close()
}

func (d *Server) sharesSnapshot() metrics.Shares {
	s := metrics.Shares{Caps: len(d.caps.List()), Capped: d.mux.Caps().Stats(), Paused: d.mux.FairShares().Paused()}
	if d.usage != nil {
		s.Usage = d.usage.Totals()
	}
	return s
}
