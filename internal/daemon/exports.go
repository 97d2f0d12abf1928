package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// namesTimeout is how long loading waits to hear of host names that admit nobody.
const namesTimeout = 2 * time.Second

// loadExports builds the table that the Config asks for, and logs and returns what its author
// should know, for which it waits for the name service up to patience. previous is nil at the
// start, when mistakes in the file cost only what they touch. Later they are an error.
func (d *Server) loadExports(previous *exports.Table, patience time.Duration) (*exports.Table, []string, error) {
	c, log := d.cfg, d.log
	if c.ExportsFile == "" {
		if err := checkDirectory(c.Dir); err != nil {
			return nil, nil, err
		}
		table, err := exports.ForDirectory(c.Dir, c.Directory)
		return table, nil, err
	}
	load := exports.Load
	if c.FollowEtab {
		load = exports.LoadEtab
	}
	table, diagnostics, err := load(c.ExportsFile, exports.Config{Logger: log, Previous: previous, Kerberos: c.Kerberos != nil})
	if _, mistakes := errors.AsType[exports.FileError](err); err != nil && (!mistakes || previous != nil) {
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var findings []string
	for _, finding := range append(diagnostics, table.CheckNames(ctx)...) {
		level := slog.LevelWarn
		if finding.Severity != exports.Warning {
			level = slog.LevelError
		}
		log.Log(ctx, level, "the exports file needs attention", "finding", finding.String())
		findings = append(findings, finding.String())
	}
	logLeftOut(log, table)
	return table, findings, nil
}

// logLeftOut writes one line for each export that is not served in full.
func logLeftOut(log *slog.Logger, table *exports.Table) {
	for _, e := range table.All() {
		var hosts []string
		for _, c := range e.Entries() {
			if c.LeftOut != "" {
				hosts = append(hosts, c.Name)
			}
		}
		if len(hosts) > 0 {
			log.Error("entries are left out, and their mounted clients wait", "export", client.Printable(e.Path),
				"hosts", client.Printable(strings.Join(hosts, " ")), "entries_served", len(e.Clients))
		}
	}
}

func checkDirectory(dir string) error {
	info, err := os.Stat(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("cannot serve %s: it does not exist; create it, or name another directory", dir)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("cannot serve %s: permission denied; run as a user who may enter it", dir)
	case err != nil:
		return fmt.Errorf("cannot serve %s: %w", dir, err)
	case !info.IsDir():
		return fmt.Errorf("cannot serve %s: it is not a directory; name a directory, or an exports file with --exports", dir)
	}
	return nil
}

// Reload applies the exports file again, and waits until the exports that are gone hold
// nothing. If the file is bad, nothing changes.
func (d *Server) Reload() (r admin.Reloaded, err error) {
	started := time.Now()
	if r.Warnings, err = d.applyExports(namesTimeout, d.policy.SetTable); err != nil {
		return admin.Reloaded{}, err
	}
	for _, e := range d.fs.Vacate(d.ctx, d.endState) {
		if e.Deadline.After(started) {
			r.Busy = append(r.Busy, activity.Printable(e.Path))
		} else {
			r.Warnings = append(r.Warnings, stillBusy(e.Path))
		}
	}
	r.Losses = d.losses.report()
	return r, nil
}

// applyExports reads the file, and gives its table to set.
func (d *Server) applyExports(patience time.Duration, set func(*exports.Table) error) (warnings []string, err error) {
	d.reloading.Lock()
	defer d.reloading.Unlock()
	apply := func() error {
		table, findings, err := d.loadExports(d.policy.Table(), patience)
		if err == nil {
			err = set(table)
		}
		if err != nil {
			d.log.Error("reload failed, and the exports stay as they were", "reason", err.Error())
			return err
		}
		d.rdma.server.Readmit()
		d.log.Info("reloaded", "exports", len(table.Exports()))
		unmatched, _ := d.checkDirectIO(table, false)
		warnings = slices.Concat(findings, unmatched)
		return nil
	}
	if d.etab != nil {
		err = d.etab.read(apply)
	} else {
		err = apply()
	}
	return warnings, err
}

// watchExports looks after the exports' disks, and follows exportfs, until ctx ends.
func (d *Server) watchExports(ctx context.Context) {
	d.serving.Go(func() { repeat(ctx, localfs.ExamineEvery, d.fs.Examine) })
	if d.etab == nil {
		return
	}
	d.serving.Go(func() {
		d.etab.follow(ctx, func() {
			// Mounts wait for this, so it waits neither for a name service nor for a disk to be free.
			if _, err := d.applyExports(0, d.policy.ChangeTable); err == nil {
				d.serving.Go(func() { d.fs.Vacate(ctx, d.endState) })
			}
		})
	})
}
