package metrics

import "github.com/nfsrdma/nfsrdma/internal/storage/localfs"

// An ExportCondition is an export, and whether its disk can be served.
type ExportCondition struct {
	Path      string // valid UTF-8
	Condition localfs.Condition
}

func collectConditions(m sink, exports []ExportCondition) {
	counts := map[localfs.Condition]int{}
	for _, e := range exports {
		counts[e.Condition]++
		m.with("export", e.Path).flag("export_available", "1 unless the export's disk is missing, hung or failing.", e.Condition == localfs.Available)
	}
	for _, c := range []localfs.Condition{localfs.Missing, localfs.Hung, localfs.Failing} {
		m.with("condition", string(c)).gauge("exports_unavailable", "Exports whose disk cannot be served. The status command gives the causes.", counts[c])
	}
}
