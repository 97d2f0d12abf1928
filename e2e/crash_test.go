//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// kill sends SIGKILL to a busy server.
func (s *pairCheck) kill(ctx context.Context) error {
	m, err := s.share(ctx, trusting)
	if err != nil {
		return err
	}
	return s.crashUnderLoad(ctx, m, scale(4, 100), s.Server.Kill)
}

// crashUnderLoad calls crash at random moments while the client creates, writes,
// renames and removes files. Each time, before the server starts again, its
// disk must hold all that it has acknowledged.
func (s *pairCheck) crashUnderLoad(ctx context.Context, m *rig.Mount, crashes int, crash func(context.Context) error) error {
	load, err := startWork(ctx, s.Client, "ledger", m.Dir)
	if err != nil {
		return err
	}
	progress := func(lines int) error {
		lines += strings.Count(load.Stdout(), "\n")
		return load.Until(ctx, func() bool { return strings.Count(load.Stdout(), "\n") >= lines })
	}
	random := rand.New(rand.NewPCG(1, 1))
	for i := range crashes {
		if err := progress(30 + random.IntN(60)); err != nil {
			return err
		}
		time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond)))) // varies where in a call the crash falls
		if err := crash(ctx); err != nil {
			return err
		}
		if err := s.audit(ctx, load, syscall.SIGUSR1); err != nil {
			return fmt.Errorf("after crash %d: %w", i+1, err)
		}
		if err := s.Server.Start(ctx); err != nil {
			return err
		}
	}
	if err := progress(30); err != nil {
		return err
	}
	if err := s.audit(ctx, load, syscall.SIGTERM); err != nil {
		return err
	}
	return m.Unmount(ctx)
}

// audit checks the server's disk against the load's ledger, which is complete
// once the load has answered a signal.
func (s *pairCheck) audit(ctx context.Context, load *agent.Process, sig syscall.Signal) error {
	marks := func() int { return strings.Count(load.Stdout(), "mark") }
	before := marks()
	if err := load.Signal(ctx, sig); err != nil {
		return err
	}
	err := load.Until(ctx, func() bool { return marks() > before })
	if err == nil && sig == syscall.SIGTERM {
		err = load.Wait(ctx)
	}
	if err != nil {
		return err
	}
	if err := s.ServerNode.WriteFile(ctx, s.dir+".ledger", load.Stdout()); err != nil {
		return err
	}
	return work(ctx, s.ServerNode, "audit", s.dir)
}

// A finalChange is one change on a filesystem of its own. On a shared one, any
// later sync would make up for a missing one.
type finalChange struct {
	change, exportOptions string
	lasts                 bool
}

func finalChanges() []finalChange {
	// An async export shows that the power cut does lose what was not synced.
	changes := []finalChange{{"commit", "async", false}}
	for _, change := range append(slices.Clone(notIdempotent), "commit") {
		changes = append(changes, finalChange{change, "sync", true})
	}
	return changes
}

// TestPowerCut cuts the power of the server's guest, which loses its page cache.
func TestPowerCut(t *testing.T) {
	filesystems := []struct{ name, mkfs, options string }{
		{"ext4", rig.Ext4, "commit=3600"}, {"xfs", mkfsXFS, "defaults"}, {"btrfs", mkfsBtrfs, "commit=3600"},
	}
	for _, fs := range filesystems[:scale(1, 3)] {
		t.Run(fs.name, func(t *testing.T) {
			s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (_ *rig.Pair, err error) {
				disks := make([]string, len(finalChanges()))
				for i := range disks {
					if disks[i], err = r.NewDisk(smallDiskMiB, fs.mkfs); err != nil {
						return nil, err
					}
				}
				return r.Pair(ctx, rig.OverRXE, kernel.Linux612, disks...)
			})
			for _, version := range []rig.Version{rig.V3, rig.V42} {
				if version != rig.V3 && !ours() {
					continue
				}
				run := versionRunner(t, s, version)
				run("each-procedure", func(s *pairCheck, ctx context.Context) error { return s.eachProcedure(ctx, fs.name, fs.options) })
				if fs.name == "ext4" && (version == rig.V3 || long()) {
					run("under-load", (*pairCheck).powerCutUnderLoad)
				}
			}
		})
	}
}

func (s *pairCheck) powerCycle(ctx context.Context) error {
	if err := s.ServerNode.Reboot(ctx); err != nil {
		return err
	}
	return s.ServerNode.MountLocal(ctx, "ext4", "/dev/vda", rig.DiskDir)
}

func (s *pairCheck) powerCutUnderLoad(ctx context.Context) error {
	// The dead server closes no connection, so the client must time out.
	m, err := s.share(ctx, trusting, "timeo=100")
	if err != nil {
		return err
	}
	// The state directory is left for the server to sync.
	if _, err := s.ServerNode.Run(ctx, "sync", s.dir, s.Home+"/exports", s.Home); err != nil {
		return err
	}
	return s.crashUnderLoad(ctx, m, scale(1, 10), s.powerCycle)
}

// eachProcedure makes each change that must be stable, and then cuts the power.
func (s *pairCheck) eachProcedure(ctx context.Context, fs, options string) error {
	changes := finalChanges()
	root := func(i int) string { return fmt.Sprint("/mnt/fs", i) }
	place := func(top string, w finalChange) string { return filepath.Join(top, s.name, w.change) }
	mountAll := func() error {
		for i := range changes {
			if (&rig.Mount{Node: s.ServerNode, Dir: root(i)}).Expect(ctx) == nil { // by the check of another version
				continue
			}
			if err := s.ServerNode.Mkdir(ctx, root(i)); err != nil {
				return err
			}
			if _, err := s.ServerNode.Run(ctx, "mount", "-t", fs, "-o", options, furtherDisk(i), root(i)); err != nil {
				return err
			}
		}
		return nil
	}
	if err := mountAll(); err != nil {
		return err
	}
	var exports string
	for i, w := range changes {
		dir := place(root(i), w)
		if err := trace.Join(s.ServerNode.Mkdir(ctx, dir), work(ctx, s.ServerNode, "change-prepare", dir)); err != nil {
			return err
		}
		exports += rig.Line(root(i), trusting+","+w.exportOptions)
	}
	if err := s.Serve(ctx, exports); err != nil {
		return err
	}
	_, err := s.ServerNode.Shell(ctx, `
		sync
		echo 0 >/proc/sys/vm/dirty_writeback_centisecs
		[ ! -e /proc/sys/fs/xfs ] || echo 360000 >/proc/sys/fs/xfs/xfssyncd_centisecs`)
	if err != nil {
		return err
	}
	for i, w := range changes {
		m, err := s.MountAt(ctx, root(i))
		if err != nil {
			return err
		}
		if err := trace.Join(work(ctx, s.Client, "change", place(m.Dir, w)), m.Unmount(ctx)); err != nil {
			return err
		}
	}

	if err := s.powerCycle(ctx); err != nil {
		return err
	}
	if err := mountAll(); err != nil {
		return err
	}
	var errs []error
	for i, w := range changes {
		err := work(ctx, s.ServerNode, "change-check", place(root(i), w))
		if w.lasts {
			errs = append(errs, err)
		} else {
			errs = append(errs, expect(err != nil, "the power cut lost nothing of an async export, so it proves nothing"))
		}
	}
	return trace.Join(append(errs, s.Server.Start(ctx))...)
}
