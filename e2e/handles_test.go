//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// In the order in which the client's glob finds them.
var handleFilesystems = []string{"btrfs", "ext4", "overlay", "tmpfs", "xfs"}

// mountFilesystems mounts each of those but tmpfs beneath $1. $2 are options
// for the three disks, which follow.
const mountFilesystems = `
	cd $1
	mount -t btrfs -o $2 $3 btrfs; mount -t ext4 -o $2 $4 ext4; mount -t xfs -o $2 $5 xfs
	mount -t overlay -o index=on,nfs_export=on,lowerdir=$1/lower,upperdir=$1/upper,workdir=$1/work overlay overlay`

// handles keeps files open on the client while all else changes. The server
// runs as uid. Without root it cannot open a handle, and must find the file.
func (s *pairCheck) handles(ctx context.Context, uid uint32) error {
	mountArgs := func(options string) []string {
		return []string{s.dir, options, furtherDisk(btrfsDisk), furtherDisk(ext4Disk), furtherDisk(xfsDisk)}
	}
	// forEach runs a script in each export, with its filesystem's name as $fs.
	forEach := func(script string) string {
		return fmt.Sprintf("\nfor fs in %s; do cd %s/$fs/%s; %s; done", strings.Join(handleFilesystems, " "), s.dir, s.name, script)
	}
	var lines, intact, afterDelete []string
	for i, fs := range handleFilesystems {
		options := trusting
		if !ours() {
			options += fmt.Sprint(",fsid=", i+1)
		}
		lines = append(lines, rig.Line(filepath.Join(s.dir, fs, s.name), options))
		intact, afterDelete = append(intact, fs+"-doomed", fs+"-kept"), append(afterDelete, "ESTALE", fs+"-kept")
	}

	_, err := s.ServerNode.Shell(ctx, fmt.Sprintf(`cd $1; mkdir lower upper work %s; mount -t tmpfs tmpfs tmpfs`, strings.Join(handleFilesystems, " "))+
		mountFilesystems+fmt.Sprintf("\nfor fs in %s; do mkdir -p $fs/%s/a $fs/%[2]s/b/c; done", strings.Join(handleFilesystems, " "), s.name)+
		forEach(fmt.Sprintf(`echo $fs-doomed >a/doomed; echo $fs-kept >a/kept; chown -R %d:%[1]d .`, uid)), mountArgs("defaults")...)
	if err != nil {
		return err
	}
	if err := s.Replace(ctx, strings.Join(lines, "")); err != nil {
		return err
	}
	if uid != 0 {
		s.Daemon.User, s.Daemon.StateDir = uid, s.dir+"/state"
	}
	if err := s.Server.Start(ctx); err != nil {
		return err
	}
	mounts := make([]rig.Mount, len(handleFilesystems))
	for i, fs := range handleFilesystems {
		mounts[i] = rig.Mount{Node: s.Client, Dir: filepath.Join("/mnt", s.name, fs)}
		export := s.Server.Export().At(filepath.Join(s.dir, fs, s.name))
		if err := trace.Join(s.Client.Mkdir(ctx, mounts[i].Dir), mounts[i].Attach(ctx, export, s.Fabric.Proto)); err != nil {
			return err
		}
	}
	h, err := s.hold(ctx, filepath.Join("/mnt", s.name, "*/a/*"), strings.Join(intact, " "))
	if err != nil {
		return err
	}

	if _, err := s.ServerNode.Shell(ctx, forEach(`mv a/kept b/renamed`)); err != nil {
		return err
	}
	if err := h.reads(ctx, "after a rename on the server", strings.Join(intact, " ")); err != nil {
		return err
	}

	// Through a loop device, a disk has another device number.
	slices.Reverse(lines)
	if err := s.WriteExports(ctx, strings.Join(lines, "")); err != nil {
		return err
	}
	const unmount = "\ncd $1; umount btrfs ext4 overlay xfs"
	if err := s.whileDown(ctx, forEach(`mv b/renamed b/c/again; mv b moved`)+unmount+"; modprobe loop"+mountFilesystems, mountArgs("loop")...); err != nil {
		return err
	}
	if err := h.reads(ctx, "after a restart with renames, new device numbers and reordered exports", strings.Join(intact, " ")); err != nil {
		return err
	}

	// ext4 hands a free inode number out again at once.
	reuse := forEach(`old=$(stat -c %i a/doomed); rm a/doomed; echo impostor >a/doomed; [ $fs != ext4 ] || [ $(stat -c %i a/doomed) = $old ]`)
	if err := s.whileDown(ctx, reuse); err != nil {
		return err
	}
	if err := trace.Join(h.reads(ctx, "after delete and create", strings.Join(afterDelete, " ")), h.Kill(ctx)); err != nil {
		return err
	}
	for _, m := range mounts {
		if err := m.Unmount(ctx); err != nil {
			return err
		}
	}
	if err := s.Replace(ctx, ""); err != nil {
		return err
	}
	_, err = s.ServerNode.Shell(ctx, unmount, s.dir)
	return trace.Join(err, s.Server.Start(ctx))
}

// lateMount starts the server before its filesystems are mounted, as a boot
// may. Clients must wait: ESTALE would end their jobs. One export is a bare
// mount point then, one has the option mountpoint, and one does not exist.
func (s *pairCheck) lateMount(ctx context.Context) error {
	const mount = `cd $1; mount $2 bare; mount $3 option; mount $4 beneath`
	args := []string{s.dir, furtherDisk(ext4Disk), furtherDisk(xfsDisk), furtherDisk(btrfsDisk)}
	exports := []struct{ dir, options string }{{"bare", trusting}, {"option", trusting + ",mountpoint"}, {"beneath/dir", trusting}}
	_, err := s.ServerNode.Shell(ctx, `cd $1; mkdir bare option beneath; `+mount+`; mkdir beneath/dir; echo late | tee bare/late option/late beneath/dir/late`, args...)
	if err != nil {
		return err
	}
	var text string
	for _, e := range exports {
		text += rig.Line(filepath.Join(s.dir, e.dir), e.options)
	}
	if err := s.Serve(ctx, text); err != nil {
		return err
	}
	mounts, holders := make([]*rig.Mount, len(exports)), make([]*holder, len(exports))
	for i, e := range exports {
		if mounts[i], err = s.MountAt(ctx, filepath.Join(s.dir, e.dir)); err != nil {
			return err
		}
		if holders[i], err = s.hold(ctx, mounts[i].Dir+"/late", "late"); err != nil {
			return err
		}
	}

	if err := s.whileDown(ctx, `cd $1; umount bare option beneath`, s.dir); err != nil {
		return err
	}
	for _, h := range holders {
		if err := h.ask(ctx); err != nil {
			return err
		}
	}
	// Go on when each READ has come twice, or when one has wrongly ended.
	var counters rig.Counters
	waited := waitUntil(ctx, func() bool {
		counters, err = s.Daemon.Counters(ctx)
		return err != nil || counters.Calls >= int64(2*len(holders)) || slices.ContainsFunc(holders, (*holder).answered)
	})
	if err := trace.Join(waited, err); err != nil {
		return err
	}
	if _, err := s.ServerNode.Shell(ctx, mount, args...); err != nil {
		return err
	}
	for i, h := range holders {
		if err := trace.Join(h.answer(ctx, "once "+exports[i].dir+" is mounted", "late"), h.Kill(ctx), mounts[i].Unmount(ctx)); err != nil {
			return err
		}
	}
	return nil
}
