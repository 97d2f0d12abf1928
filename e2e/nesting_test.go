//go:build e2e

package e2e

import (
	"context"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// nesting walks a tree of subvolumes, snapshots, child disks, another export and a
// bound file, each time on a fresh mount. It must look as it does on the server.
func (s *pairCheck) nesting(ctx context.Context) error {
	_, err := s.ServerNode.Shell(ctx, `
		mount $2 $1; cd $1
		for name in top top/a top/a/inner; do btrfs -q subvolume create $name; echo $name >$name/file; done
		cd top; btrfs -q subvolume snapshot a a/snapshot
		mkdir ext4; mount $3 ext4; mkdir -p ext4/nest/again ext4/nest/exported ext4/nest/btrfs
		mount --bind a/inner ext4/nest/btrfs
		truncate -s 8M $1/1.img $1/2.img; mkfs.ext4 -q $1/1.img; mkfs.ext4 -q $1/2.img; modprobe loop
		mount -o loop $1/1.img ext4/nest/again; mount -o loop $1/2.img ext4/nest/exported
		echo bound >$1/source; : >bound; mount --bind $1/source bound`, s.dir, furtherDisk(btrfsDisk), furtherDisk(ext4Disk))
	if err != nil {
		return err
	}
	top := s.dir + "/top"
	if err := s.Serve(ctx, rig.Line(top, trusting+",crossmnt")+rig.Line(top+"/ext4/nest/exported", trusting)); err != nil {
		return err
	}
	for _, script := range []string{
		`find . -printf '%p %y\n' >/tmp/found; sort /tmp/found; cat bound`,
		`du -l --inodes . >/tmp/found; sort -k2 /tmp/found`,
		`ls -lR . >/tmp/found; grep -c . /tmp/found`,
	} {
		want, err := s.ServerNode.Shell(ctx, "cd $1; "+script, top)
		if err != nil {
			return err
		}
		m, err := s.MountAt(ctx, top)
		if err != nil {
			return err
		}
		got, err := s.Client.Shell(ctx, "cd $1; "+script, m.Dir)
		if err := trace.Join(err, sameLines(got, want), m.Unmount(ctx)); err != nil {
			return err
		}
	}

	if err := s.Serve(ctx, rig.Line(top, trusting)); err != nil {
		return err
	}
	m, err := s.MountAt(ctx, top)
	if err != nil {
		return err
	}
	got, err := s.Client.Shell(ctx, `cd $1; ls -l >/dev/null; stat -c %F bound; cat bound; rm -r a/snapshot/*; ls a/snapshot`, m.Dir)
	if err := trace.Join(err, expect(got == "regular empty file\n", "without crossmnt: %q", got), m.Unmount(ctx)); err != nil {
		return err
	}
	return s.whileDown(ctx, `umount -R $1/top/ext4 $1/top/bound; rm -r $1/top $1/?.img; umount $1`, s.dir)
}

// automounts serves each kind of autofs map, and keeps files open while the mounts expire.
func (s *pairCheck) automounts(ctx context.Context) error {
	const maps = "browsed direct hidden"
	stored := filepath.Join(s.Home, s.name)
	_, err := s.ServerNode.Shell(ctx, `
		modprobe autofs4; mkdir $2; cd $2
		for map in $3; do mkdir $map; echo $map >$map/held; echo "key -fstype=bind :$2/$map" >$map.map; done
		sed -i "s|^key|$1/direct/key|" direct.map
		printf '%s\n' "$1/browsed $2/browsed.map browse" "$1/hidden $2/hidden.map nobrowse" "/- $2/direct.map" >master`, s.dir, stored, maps)
	if err != nil {
		return err
	}
	daemon, err := s.ServerNode.Start(ctx, agent.Command{Args: []string{"automount", "--foreground", "--dont-check-daemon", stored + "/master"}})
	if err != nil {
		return err
	}
	// settle runs a step until the directory has the three mounts of autofs itself, and no other.
	settle := func(step func() error) (err error) {
		waited := waitUntil(ctx, func() bool {
			var table string
			if err = step(); err == nil {
				table, err = s.ServerNode.ReadFile(ctx, "/proc/mounts")
			}
			return err != nil || strings.Count(table, " "+s.dir+"/") == 3
		})
		return trace.Join(waited, err)
	}
	expire := func() error { return settle(func() error { return daemon.Signal(ctx, syscall.SIGUSR1) }) }
	if err := settle(func() error { return nil }); err != nil {
		return err
	}
	m, err := s.share(ctx, trusting+",crossmnt")
	if err != nil {
		return err
	}

	// The listing must neither mount the key, nor leave the client with the empty directory.
	if _, err := s.Client.Run(ctx, "ls", m.Dir+"/browsed"); err != nil {
		return err
	}
	if _, err := s.ServerNode.Shell(ctx, `! grep " $1/browsed/key " /proc/mounts`, s.dir); err != nil {
		return err
	}
	var holders []*holder
	for name := range strings.FieldsSeq(maps) {
		h, err := s.hold(ctx, filepath.Join(m.Dir, name, "key/held"), name)
		if err != nil {
			return err
		}
		holders = append(holders, h)
	}
	for _, when := range []string{"after the expiry", "after the expiry and a restart"} {
		if err := expire(); err != nil {
			return err
		}
		if strings.HasSuffix(when, "restart") {
			if err := s.whileDown(ctx, "true"); err != nil {
				return err
			}
		}
		for i, name := range strings.Fields(maps) {
			if err := holders[i].reads(ctx, when, name); err != nil {
				return err
			}
		}
	}
	for _, h := range holders {
		err = trace.Join(err, h.Kill(ctx))
	}
	return trace.Join(err, m.Unmount(ctx), expire(), daemon.Signal(ctx, syscall.SIGTERM), daemon.Wait(ctx))
}

// reexport serves an NFS mount. Like a cluster filesystem it squashes root, has long
// handles, and hides a file that is removed while it is open. Like ZFS for a snapshot,
// the kernel mounts a child filesystem in it without a daemon.
func (s *pairCheck) reexport(ctx context.Context) error {
	const user = 1000
	stored := filepath.Join(s.Host.Dir, s.name)
	behind := &rig.Daemon{Node: s.Host, Dir: stored, Exports: stored + ".exports", Backend: "off"}
	_, err := s.Host.Shell(ctx, `
		mkdir -m 777 $1 $1/child; mount -t tmpfs tmpfs $1/child; echo child >$1/child/held
		printf %s "$2" >$1.exports`, stored, rig.Line(stored, "rw,root_squash,crossmnt"))
	if err := trace.Join(err, behind.Start(ctx)); err != nil {
		return err
	}
	if _, err := s.ServerNode.Run(ctx, "modprobe", "nfsv3"); err != nil {
		return err
	}
	inner := rig.Mount{Node: s.ServerNode, Dir: s.dir}
	if err := inner.Attach(ctx, behind.Export(), rig.TCP); err != nil {
		return err
	}
	m, err := s.share(ctx, "rw,crossmnt")
	if err != nil {
		return err
	}
	asUser := func(script, want string) error {
		got, err := s.Client.Exec(ctx, agent.Command{Args: []string{"sh", "-ec", "cd $0; " + script, m.Dir}, User: user})
		return trace.Join(err, expect(got == want, "%s printed %q, want %q", script, got, want))
	}
	const fill = `umask 077; mkdir -p home/d; echo old >home/d/a; echo new >home/d/b; mv home/d/b home/d/a; `
	if err := asUser(fill+`rm -r home; ls -A; cat child/held`, "child\nchild\n"); err != nil {
		return err
	}
	if err := trace.Join(asUser(fill+"true", ""), s.whileDown(ctx, `echo 2 >/proc/sys/vm/drop_caches`)); err != nil {
		return err
	}
	if err := trace.Join(asUser(`ls -A home/d; cat home/d/a; rm -r home`, "a\nnew\n"), m.Unmount(ctx)); err != nil {
		return err
	}
	if err := trace.Join(s.Replace(ctx, ""), inner.Unmount(ctx), behind.Stop(ctx)); err != nil {
		return err
	}
	_, err = s.Host.Run(ctx, "umount", stored+"/child")
	return trace.Join(err, s.Server.Start(ctx))
}
