package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// An export is a directory that is served.
type export struct {
	localfs.Export
	crossMounts bool // for at least one client
}

func (r *serving) checkExports(ctx context.Context, s *step) {
	var specs []export
	switch {
	case r.ExportsFile != "":
		specs = r.loadExports(ctx, s)
	case r.Dir != "":
		specs = []export{{Export: localfs.Export{Path: r.Dir}}}
		for _, e := range r.runningExports() {
			if e.Path == r.Dir {
				specs[0] = e
			}
		}
	case r.status != nil:
		specs = r.runningExports()
	default:
		s.skip("name a directory, or a file with --exports")
		return
	}
	var paths []string
	faulty := make(map[string]bool)
	for _, spec := range specs {
		paths = append(paths, spec.Path)
		if !r.checkExport(ctx, s, spec.Export) {
			faulty[activity.Printable(spec.Path)] = true
		}
		r.checkHandleSizes(ctx, s, spec)
	}
	if r.status != nil {
		r.checkServed(s, faulty)
	}
	s.say("%s", cmp.Or(enumerate(paths), "none"))
}

// checkServed reports what only the running server knows. The faulty exports have their findings.
func (r *serving) checkServed(s *step, faulty map[string]bool) {
	for _, e := range r.status.Exports {
		if e.Problem == "" || faulty[e.Path] {
			continue
		}
		id := exportUnusable
		if e.Condition == string(localfs.Missing) {
			id = exportMissing
		}
		s.find(Problem, id, "The server says: %s.", e.Problem).fix("See what is mounted there, and what the kernel says of it", "findmnt -T "+Quote(e.Path), "dmesg")
	}
	for _, d := range r.status.Unapplied {
		if f := s.find(Warning, exportsUnapplied, "%s differs from what is served: %s.", d.File, d.Change); d.Exportfs {
			f.fix("exportfs has no effect on this server. To follow it, serve with --etab; with the package",
				"echo NFSRDMAD_ETAB="+Quote(d.File)+" >>/etc/default/nfsrdmad", "systemctl restart nfsrdmad")
		} else {
			f.fix("Apply it", "nfsrdmad reload --state-dir "+Quote(r.StateDir))
		}
	}
}

func (r *serving) runningExports() (specs []export) {
	if r.status == nil {
		return nil
	}
	unquote := func(name string) string {
		unquoted, _ := strconv.Unquote(name) // only a path that is not plain text is quoted
		return cmp.Or(unquoted, name)
	}
	for _, e := range r.status.Exports {
		crossMounts := slices.ContainsFunc(e.Clients, func(g admin.Grant) bool { return strings.Contains(g.Options, "crossmnt") })
		r.kerberos = r.kerberos || slices.ContainsFunc(e.Clients, func(g admin.Grant) bool { return strings.Contains(g.Options, "krb5") })
		specs = append(specs, export{localfs.Export{Path: unquote(e.Path), Mountpoint: unquote(e.Mountpoint)}, crossMounts})
	}
	return specs
}

func (r *serving) loadExports(ctx context.Context, s *step) (specs []export) {
	table, diagnostics, err := exports.Load(r.ExportsFile, exports.Config{Kerberos: r.kerberosBuilt})
	if table != nil {
		ctx, cancel := context.WithTimeout(ctx, r.Timeout)
		defer cancel()
		diagnostics = append(diagnostics, table.CheckNames(ctx)...)
		for _, e := range table.Exports() {
			r.kerberos = r.kerberos || slices.ContainsFunc(e.Clients, func(c *exports.Client) bool { return slices.ContainsFunc(c.Flavors(), isKerberos) })
			specs = append(specs, export{localfs.Export{Path: e.Path, Mountpoint: e.Mountpoint}, e.CrossMount})
		}
	}
	recheck := "nfsrdmad exports check " + Quote(r.ExportsFile)
	for _, d := range diagnostics {
		severity := Problem
		if d.Severity == exports.Warning {
			severity = Warning
		}
		s.find(severity, exportsFile, "%v: %s; %s.", d.Position, d.Cause, d.Remedy).fix("Edit the file, and check it again", recheck)
	}
	if _, listed := errors.AsType[exports.FileError](err); err != nil && !listed {
		s.find(Problem, exportsFile, "The exports cannot be read: %v.", err).fix("Write the file, and check it", recheck)
	}
	return specs
}

// inspect gives up on a filesystem that hangs, and leaves a goroutine to it.
func inspect[T any](ctx context.Context, timeout time.Duration, look func() (T, error)) (none T, _ error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = look()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, fmt.Errorf("its filesystem has not answered for %v", timeout)
	}
}

// checkHandleSizes leaves an export that cannot be opened to checkExport.
func (r *serving) checkHandleSizes(ctx context.Context, s *step, e export) {
	found, _ := inspect(ctx, r.Timeout, func() ([]localfs.LongHandles, error) { return r.findLongHandles(e.Export, e.crossMounts) })
	for _, long := range found {
		s.find(Warning, longHandles, "The file handles of %s are too long for NFSv3, so finding a file again can take a scan of the whole filesystem.", long.Dir).
			fix("To avoid that, "+long.Remedy, "findmnt -T "+Quote(long.Dir))
	}
}

// checkExport reports whether the export can be served.
func (r *serving) checkExport(ctx context.Context, s *step, spec localfs.Export) bool {
	const weak = "%s has weak file handles: one may go stale after a remount, or pass from a deleted file to a new one. %s"
	dir := Quote(spec.Path)
	strength, err := inspect(ctx, r.Timeout, func() (localfs.HandleStrength, error) { return r.inspectExport(spec) })
	switch {
	case errors.Is(err, syscall.EAGAIN) && spec.Mountpoint != "":
		s.find(Problem, exportMissing, "%s is served only while %s is mounted, and is not there now.", spec.Path, spec.Mountpoint).
			fix("Mount it", "mount "+Quote(spec.Mountpoint))
	case errors.Is(err, syscall.EAGAIN):
		s.find(Problem, exportMissing, "There is no directory %s.", spec.Path).
			fix("Mount its filesystem, or make it", "mkdir -p "+dir)
	case err != nil:
		s.find(Problem, exportUnusable, "%s cannot be served: %v. It must be a directory of ordinary files that the server may enter.", spec.Path, err).
			fix("See what is in the way", "namei -l "+dir, "findmnt -T "+dir)
	case strength == localfs.WeakOverlayHandles:
		s.find(Warning, weakHandles, weak, spec.Path, "It is on an overlayfs without nfs_export=on.").
			fix("In a container, serve a volume", "docker run -v HOST-DIRECTORY:"+dir+" IMAGE").
			fix("Elsewhere, mount the overlay with lasting handles", "mount -t overlay -o index=on,nfs_export=on,lowerdir=LOWER,upperdir=UPPER,workdir=WORK overlay MOUNT-POINT")
	case strength == localfs.WeakHandles:
		s.find(Warning, weakHandles, weak, spec.Path, "Its filesystem, or the container, offers neither name_to_handle_at nor inode generations.").
			fix("Keep the files on ext4, XFS or btrfs", "cp -a "+dir+" NEW-DIRECTORY", "nfsrdmad doctor NEW-DIRECTORY")
	}
	return err == nil
}

func (r *serving) checkState(s *step) {
	if r.running != "" && r.status == nil {
		s.skip("the running server's is not known")
		return
	}
	dir := Quote(r.StateDir)
	made, err := state.Inspect(r.StateDir)
	s.say("%s", r.StateDir)
	const cause = "A server cannot start on %s: %v."
	switch {
	case errors.Is(err, state.ErrNewer):
		s.find(Problem, stateNewer, cause, r.StateDir, err).fix("Run the newer release again. This one is", "nfsrdmad version")
	case errors.Is(err, state.ErrDamaged):
		s.find(Problem, stateDamaged, cause, r.StateDir, err).
			fix("Restore it from a backup. Without one, move it away; every client must then mount again", "mv "+dir+" "+Quote(filepath.Clean(r.StateDir)+".damaged"))
	case err != nil:
		r.explainUnusable(s.find(Problem, stateUnusable, cause, r.StateDir, err), err)
	default:
		if !made {
			s.say("%s, which the server will set up", r.StateDir)
		}
		if kind := r.mountOf(r.StateDir).kind; kind == "tmpfs" || kind == "ramfs" {
			s.find(Warning, stateVolatile, "%s is on %s. A reboot loses the key in it, and with that every client's file handles and locks.", r.StateDir, kind).
				fix("Stop the server, move the directory to a disk, and name it with --state-dir", "mv "+dir+" NEW-DIRECTORY")
		}
	}
}

func (r *serving) explainUnusable(f *Finding, err error) {
	key := filepath.Join(r.StateDir, "key")
	if info, statErr := os.Stat(key); statErr == nil && info.Mode().Perm()&0o077 != 0 {
		f.fix("Keep the key to its owner", "chmod 600 "+Quote(key))
		return
	}
	if dir := Quote(r.StateDir); errors.Is(err, fs.ErrPermission) {
		f.fix("If the server is to run as this user, give it the directory", "mkdir -p "+dir, fmt.Sprintf("chown -R %d %s", r.uid, dir))
	}
	f.fix("Name a directory that the server may write in", "nfsrdmad serve --state-dir DIRECTORY "+r.served())
}
