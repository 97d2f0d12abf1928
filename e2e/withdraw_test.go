//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// serveAfresh starts the server that Replace has left, with no client on record and so no grace period.
func (s *pairCheck) serveAfresh(ctx context.Context) error {
	s.Daemon.StateDir = filepath.Join(s.Home, "state-"+s.name)
	return s.Server.Start(ctx)
}

// exportfs runs the real one, which finds its table in the check's directory, and /etc/exports empty.
func (s *pairCheck) exportfs(ctx context.Context, args ...string) error {
	_, err := s.ServerNode.Run(ctx, append([]string{"unshare", "--mount", "sh", "-ec",
		`mount --bind "$0" /var/lib/nfs; mount --bind /dev/null /etc/exports; exec exportfs "$@"`, s.dir}, args...)...)
	return err
}

// followExportfs adds and removes exports under a mounted client, and never tells the server.
func (s *pairCheck) followExportfs(ctx context.Context) error {
	first, second, subnet := s.dir+"/first", s.dir+"/second disk", sandbox.Subnet.String()+":"
	var kept, added *rig.Mount
	var h *holder
	share := func(dir string) func() error {
		return func() error { return s.exportfs(ctx, "-o", "insecure,"+trusting, subnet+dir) }
	}
	return trace.InTurn(
		shellStep(ctx, s.ServerNode, `mkdir "$1" "$2"; printf one >"$1/file"; printf two | tee "$2/file" >"$2/later"; : >"$3/etab"`, first, second, s.dir),
		func() error { return s.Replace(ctx, "") },
		func() error { s.Daemon.Etab = s.dir + "/etab"; return s.serveAfresh(ctx) },
		share(first),
		func() (err error) { kept, err = s.MountAt(ctx, first); return err },
		share(second),
		func() (err error) { added, err = s.MountAt(ctx, second); return err },
		func() (err error) { h, err = s.hold(ctx, added.Dir+"/file", "two"); return err },
		func() error { return s.exportfs(ctx, "-u", subnet+second) },
		func() error {
			p := s.Daemon.Process
			return p.Until(ctx, func() bool { return strings.Count(p.Stderr(), `"message":"reloaded"`) == 3 })
		},
		func() error { return h.reads(ctx, "after exportfs -u", "ESTALE") },
		func() error { return expectFile(ctx, s.Client, kept.Dir+"/file", "one") },
		share(second),
		// The client remembers that the open file was stale, so this reads another.
		func() error { return expectFile(ctx, s.Client, added.Dir+"/later", "two") },
		func() error { return trace.Join(h.Kill(ctx), kept.Unmount(ctx), added.Unmount(ctx)) },
	)
}

// takeDiskAway removes an export in which the client has a lock by each version, and a delegation.
func (s *pairCheck) takeDiskAway(ctx context.Context) error {
	disk, other := s.dir+"/disk", s.dir+"/other"
	both := rig.Line(disk, trusting) + rig.Line(other, trusting)
	var (
		mounts  []*rig.Mount
		lockers = make(map[string]locker)
	)
	lock := func(name, dir string, version rig.Version) func() error {
		return func() error {
			m, err := s.Client.Mount(ctx, s.Server.Export().At(dir).By(version), s.Fabric.Proto, "lock")
			if err != nil {
				return err
			}
			mounts = append(mounts, m)
			on := &lockNode{Node: s.Client, dir: m.Dir}
			if lockers[name], err = on.locker(ctx, "write", "fcntl", name); err != nil {
				return err
			}
			return lockers[name].acquires(ctx)
		}
	}
	reload := func(exports, script string) (string, error) {
		binary, err := rig.Binary()
		if err := trace.Join(err, s.WriteExports(ctx, exports)); err != nil {
			return "", err
		}
		return s.ServerNode.Shell(ctx, `$1 reload --state-dir $2; `+script, binary, s.Daemon.StateDir, disk)
	}
	return trace.InTurn(
		// The disk is a second mount of a directory, so that it can come back with its files.
		shellStep(ctx, s.ServerNode, `mkdir $1 $1.medium $2; mount --bind $1.medium $1; printf data >$1/delegated`, disk, other),
		func() error { return trace.Join(s.Replace(ctx, both), s.Client.StartStatd(ctx)) },
		func() error { return s.serveAfresh(ctx) },
		lock("lost3", disk, rig.V3), lock("lost4", disk, rig.V42), lock("kept3", other, rig.V3), lock("kept4", other, rig.V42),
		func() error { return expectFile(ctx, s.Client, mounts[1].Dir+"/delegated", "data") },
		func() error {
			out, err := reload(rig.Line(other, trusting), `umount $3`)
			row := func(version string, locks, opens, delegations int) bool {
				return regexp.MustCompile(fmt.Sprintf(`(?m)^%s +%s +%s +%d +%d +%d `, disk, s.Client.Addr, version, locks, opens, delegations)).MatchString(out)
			}
			// The client may not have closed the delegated file yet.
			return trace.Join(err, expect(row("3", 1, 0, 0) && (row("4", 1, 1, 1) || row("4", 1, 2, 1)) && !strings.Contains(out, other), "reload says:\n%s", out))
		},
		func() error {
			r, err := lockReport(ctx, s.Daemon)
			var held []string
			for _, l := range r.Locks {
				held = append(held, filepath.Base(l.Path))
			}
			return trace.Join(err, expect(strings.Join(held, " ") == "kept3 kept4", "the locks are %+v", r.Locks))
		},
		// Its holder must not go on writing under a lock that has ended.
		shellStep(ctx, s.ServerNode, `mount --bind $1.medium $1`, disk),
		func() error { _, err := reload(both, ""); return err },
		func() error {
			l := lockers["lost4"]
			err := trace.Join(l.Signal(ctx, syscall.SIGUSR1), expect(l.Wait(ctx) != nil, "a write succeeds under the lost lock"))
			return trace.Join(err, expect(strings.Contains(l.Stderr(), "input/output error"), "the holder says: %s", l.Stderr()), expectFile(ctx, s.ServerNode, disk+"/lost4", ""))
		},
		func() error {
			return trace.Join(lockers["lost3"].Kill(ctx), lockers["kept3"].release(ctx), lockers["kept4"].release(ctx))
		},
		func() error {
			return trace.Join(expectFile(ctx, s.ServerNode, other+"/kept3", "written"), expectFile(ctx, s.ServerNode, other+"/kept4", "written"))
		},
		func() (err error) {
			for _, m := range mounts {
				err = trace.Join(err, m.Unmount(ctx))
			}
			return err
		},
		func() error { _, err := reload(rig.Line(other, trusting), `umount $3`); return err },
	)
}

// saysOfHealth waits until the server's status has a problem with text in it, or has none.
func (s *pairCheck) saysOfHealth(ctx context.Context, text string, has bool) error {
	var out string
	var err error
	late := waitUntil(ctx, func() bool {
		out, err = s.ServerNode.Nfsrdmad(ctx, "status", "--state-dir", s.Daemon.StateDir)
		return err != nil || strings.Contains(out, "problem: "+text) == has
	})
	if err := trace.Join(late, err); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}
