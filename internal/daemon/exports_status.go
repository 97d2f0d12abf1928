package daemon

import (
	"fmt"
	"os"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// maxNamed is how many paths a sentence lists.
const maxNamed = 5

// exportProblems returns why exports are not served as they were asked for. It waits for no disk.
func (d *Server) exportProblems() (problems []string) {
	for _, e := range d.policy.Table().Exports() {
		if found := d.policy.Diagnose(e); found.Condition != localfs.Available {
			problems = append(problems, describeFault(e, found))
		}
	}
	if d.etab != nil {
		if err := d.etab.last.Load().rejected; err != nil {
			problems = append(problems, "the table of exportfs is rejected, and the exports stay as they were: "+strings.ReplaceAll(err.Error(), "\n", "; "))
		}
	}
	return problems
}

func describeFault(e *exports.Export, found localfs.Diagnosis) string {
	return fmt.Sprintf("the export %s %v", activity.Printable(e.Path), found)
}

// notes returns what the server does not do although it is healthy.
func (d *Server) notes() []string {
	notes := d.locks.notes()
	for _, path := range d.fs.BusyExports() {
		notes = append(notes, stillBusy(path))
	}
	return notes
}

func stillBusy(path string) string {
	return activity.Printable(path) + " is no longer exported, but stays busy until its disk answers"
}

func (d *Server) exportConditions() (list []metrics.ExportCondition) {
	for _, e := range d.policy.Table().Exports() {
		list = append(list, metrics.ExportCondition{Path: activity.Printable(e.Path), Condition: d.policy.Diagnose(e).Condition})
	}
	return list
}

func (d *Server) describeExports() []admin.Export {
	list := []admin.Export{}
	for _, e := range d.policy.Table().Exports() {
		found := d.policy.Diagnose(e)
		export := admin.Export{
			Path: activity.Printable(e.Path), Mountpoint: activity.Printable(e.Mountpoint), Condition: string(found.Condition), Clients: []admin.Grant{},
		}
		if found.Condition != localfs.Available {
			export.Problem = describeFault(e, found)
		}
		for _, c := range e.Clients {
			export.Clients = append(export.Clients, admin.Grant{Hosts: activity.Printable(c.Name), Options: c.String()})
		}
		list = append(list, export)
	}
	return list
}

// unapplied returns how the files differ from what is served.
func (d *Server) unapplied() []admin.Difference {
	c, table, list := d.cfg, d.policy.Table(), []admin.Difference{}
	if c.ExportsFile == "" || c.FollowEtab {
		return list
	}
	if changes, err := table.Changes(c.ExportsFile); err != nil {
		list = append(list, admin.Difference{File: c.ExportsFile, Change: fmt.Sprintf("it cannot be read (%v)", err)})
	} else if text := describeChanges(changes); text != "" {
		list = append(list, admin.Difference{File: c.ExportsFile, Change: text})
	}
	// A table from before the start is left over from the kernel's server.
	if info, err := os.Stat(c.IgnoredEtab); err == nil && info.ModTime().After(d.started) {
		changes, _ := table.EtabChanges(c.IgnoredEtab) // if it cannot be read, nothing is known
		if text := describeChanges(changes); text != "" {
			list = append(list, admin.Difference{File: c.IgnoredEtab, Change: text, Exportfs: true})
		}
	}
	return list
}

func describeChanges(c exports.Changes) string {
	var parts []string
	add := func(verb string, paths []string) {
		var names []string
		for _, path := range paths[:min(len(paths), maxNamed)] {
			names = append(names, activity.Printable(path))
		}
		if more := len(paths) - len(names); more > 0 {
			names = append(names, fmt.Sprint(more, " more"))
		}
		if len(names) > 0 {
			parts = append(parts, "it "+verb+" "+strings.Join(names, ", "))
		}
	}
	add("adds", c.Added)
	add("changes", c.Altered)
	add("lacks", c.Removed)
	return strings.Join(parts, "; ")
}
