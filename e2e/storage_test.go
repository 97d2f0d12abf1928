//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const (
	mkfsXFS      = "mkfs.xfs -qf"
	mkfsBtrfs    = "mkfs.btrfs -qf"
	smallDiskMiB = 300 // the least that XFS takes
)

// The further disks of TestStorage's server.
const (
	ext4Disk = iota
	xfsDisk
	btrfsDisk
	quotaDisk
	flakyDisk
)

var storageDisks = []string{
	ext4Disk:  rig.Ext4,
	xfsDisk:   mkfsXFS,
	btrfsDisk: mkfsBtrfs,
	quotaDisk: rig.Ext4 + " -O quota",
	// A failed write to a journal would end the filesystem, and with it the
	// chance of a second sync that succeeds.
	flakyDisk: rig.Ext4 + " -O ^has_journal -e continue",
}

func furtherDisk(i int) string { return fmt.Sprintf("/dev/vd%c", 'b'+i) }

// TestStorage has the checks that need the server in a guest, with disks and
// filesystems of its own. The fabric is rdma_rxe.
func TestStorage(t *testing.T) {
	s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (_ *rig.Pair, err error) {
		disks := make([]string, len(storageDisks))
		for i, mkfs := range storageDisks {
			if disks[i], err = r.NewDisk(smallDiskMiB, mkfs); err != nil {
				return nil, err
			}
		}
		return r.Pair(ctx, rig.OverRXE, kernel.Linux612, disks...)
	})
	run, run42 := pairCheckRunner(t, s), versionRunner(t, s, rig.V42)
	run("full-disk", (*pairCheck).fullDisk)
	run("quota", (*pairCheck).quota)
	run("failing-disk", (*pairCheck).failingDisk)
	run("local-users", (*pairCheck).localUsers)
	run("crossmnt", (*pairCheck).crossmnt)
	run("handles-root", func(s *pairCheck, ctx context.Context) error { return s.handles(ctx, 0) })
	if ours() {
		run("handles-user", func(s *pairCheck, ctx context.Context) error { return s.handles(ctx, 1000) })
		run("late-mount", (*pairCheck).lateMount)
		run("nesting", (*pairCheck).nesting)
		run("reexport", (*pairCheck).reexport)
		run("hung-disk", (*pairCheck).hungDisk)
		run42("hung-disk", (*pairCheck).hungDisk)
		run42("xfs", (*pairCheck).xfs)
	}
	if ours() && long() {
		run("automounts", (*pairCheck).automounts)
		run42("full-disk", (*pairCheck).fullDisk)
		run42("local-users", (*pairCheck).localUsers)
		run42("crossmnt", (*pairCheck).crossmnt)
		run42("nesting", (*pairCheck).nesting)
	}
	// Last, because it leaves rpcbind running.
	run("differential", (*pairCheck).differential)
	if ours() {
		run42("differential", (*pairCheck).differential)
	}
}

// fills checks how a buffered and a direct write end, for a user.
func (s *pairCheck) fills(ctx context.Context, uid uint32, path string, kibibytes int, want string) error {
	program, err := rig.Workload()
	if err != nil {
		return err
	}
	for direct := range 2 {
		// The kernel's server changes its verifier at each refusal, and the
		// client then repeats a long direct write for minutes.
		if direct == 1 && want != "ok" && !ours() {
			continue
		}
		got, err := s.Client.Exec(ctx, agent.Command{Args: []string{program, "fill", path, fmt.Sprint(kibibytes), fmt.Sprint(direct)}, User: uid})
		if err != nil {
			return err
		}
		if got != want+"\n" {
			return fmt.Errorf("uid %d writes %d KiB with direct=%d and gets %q, want %s", uid, kibibytes, direct, got, want)
		}
	}
	return nil
}

func (s *pairCheck) fullDisk(ctx context.Context) error {
	if _, err := s.ServerNode.Run(ctx, "mount", "-t", "tmpfs", "-o", "size=1500k", "tmpfs", s.dir); err != nil {
		return err
	}
	m, err := s.share(ctx, trusting+",fsid=1")
	if err != nil {
		return err
	}
	if err := s.fills(ctx, 0, m.Dir+"/large", 3000, "ENOSPC"); err != nil {
		return err
	}
	if _, err := s.Client.Run(ctx, "rm", m.Dir+"/large"); err != nil {
		return err
	}
	if !ours() { // the kernel's server frees the space a little later
		return m.Unmount(ctx)
	}
	return trace.Join(s.fills(ctx, 0, m.Dir+"/small", 1400, "ok"), m.Unmount(ctx))
}

// quota also shows that the server's privileges do not lift the limit.
func (s *pairCheck) quota(ctx context.Context) error {
	_, err := s.ServerNode.Shell(ctx, `mount -o usrquota $1 $2; chmod 777 $2; setquota -u 1000 0 1500 0 0 $2`, furtherDisk(quotaDisk), s.dir)
	if err != nil {
		return err
	}
	m, err := s.share(ctx, "rw")
	if err != nil {
		return err
	}
	err = trace.Join(
		s.fills(ctx, 1000, m.Dir+"/limited", 1000, "ok"),
		s.fills(ctx, 1000, m.Dir+"/limited", 3000, "EDQUOT"),
		s.fills(ctx, 1001, m.Dir+"/free", 3000, "ok"),
		m.Unmount(ctx),
	)
	if err != nil || !ours() {
		return err
	}
	return s.rquotad(ctx)
}

// failingDisk puts dm-flakey beneath the filesystem.
func (s *pairCheck) failingDisk(ctx context.Context) error {
	table := func(works bool) string {
		if works {
			return fmt.Sprintf("0 %d linear %s 0", smallDiskMiB*mib/512, furtherDisk(flakyDisk))
		}
		return fmt.Sprintf("0 %d flakey %s 0 0 3600 1 error_writes", smallDiskMiB*mib/512, furtherDisk(flakyDisk))
	}
	setDisk := func(works bool) error {
		_, err := s.ServerNode.Shell(ctx, `dmsetup load flaky --table "$1"; dmsetup --noudevsync --nolockfs resume flaky`, table(works))
		return err
	}
	_, err := s.ServerNode.Shell(ctx, `
		modprobe -a dm-mod dm-flakey
		dmsetup --noudevsync create flaky --table "$1"
		mount /dev/dm-0 $2
		head -c 2M /dev/zero | tee $2/by-linux >$2/by-hand
		sync`, table(true), s.dir)
	if err != nil {
		return err
	}
	m, err := s.share(ctx, trusting)
	if err != nil {
		return err
	}
	if err := s.failedCommit(ctx, setDisk); err != nil {
		return err
	}
	return trace.Join(
		setDisk(false), s.fills(ctx, 0, m.Dir+"/by-linux", 2048, "EIO"),
		setDisk(true), s.fills(ctx, 0, m.Dir+"/by-linux", 2048, "ok"),
		m.Unmount(ctx),
	)
}

// failedCommit looks at the verifier, which Linux's client does not show. When
// a sync has failed, the next one succeeds although the data is gone. Only a
// new verifier tells the file's other writers to send theirs again.
func (s *pairCheck) failedCommit(ctx context.Context, setDisk func(works bool) error) error {
	e := s.Server.Export()
	u, err := client.ParseURL(fmt.Sprintf("nfs://%s%s?mountport=%d", e.Addr, s.dir, e.MountPort))
	if err != nil {
		return err
	}
	v, err := client.Open(ctx, u, client.Config{})
	if err != nil {
		return err
	}
	defer v.Close()
	file, err := v.Stat(ctx, nfsproto.DirOp{Dir: v.Root.Handle, Name: []byte("by-hand")})
	if err != nil {
		return err
	}
	if err := setDisk(false); err != nil {
		return err
	}
	written, err := v.Write(ctx, file.Handle, 0, randomBytes(64*kib), nfsproto.Unstable)
	if err != nil {
		return err
	}
	if _, err := v.Commit(ctx, nfsproto.RangeArgs{File: file.Handle}); !errors.Is(err, nfsproto.ErrIO) {
		return trace.Join(errors.New("COMMIT on a failing disk did not give NFS3ERR_IO"), err)
	}
	if err := setDisk(true); err != nil {
		return err
	}
	committed, err := v.Commit(ctx, nfsproto.RangeArgs{File: file.Handle})
	if errors.Is(err, nfsproto.ErrIO) {
		return nil
	}
	return trace.Join(err, expect(committed.Verifier != written.Verifier, "a second COMMIT confirmed the data that was lost"))
}

// localUsers checks that the server lets go of files soon after the last call.
// Until then a program is "text file busy", and a deleted file keeps its space.
func (s *pairCheck) localUsers(ctx context.Context) error {
	if _, err := s.ServerNode.Run(ctx, "mount", "-t", "tmpfs", "tmpfs", s.dir); err != nil {
		return err
	}
	m, err := s.share(ctx, trusting+",fsid=1")
	if err != nil {
		return err
	}
	if _, err := s.Client.Run(ctx, "cp", "/bin/true", m.Dir+"/program"); err != nil {
		return err
	}
	if err := s.fills(ctx, 0, m.Dir+"/large", 2048, "ok"); err != nil {
		return err
	}
	soon, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var last error
	err = waitUntil(soon, func() bool {
		_, last = s.ServerNode.Shell(ctx, `rm -f $1/large; $1/program; used=$(df --output=used $1 | tail -1); echo $used KiB in use; [ $used -lt 1024 ]`, s.dir)
		return last == nil
	})
	return trace.Join(err, last, m.Unmount(ctx))
}

// crossmnt serves a btrfs with a subvolume and another filesystem beneath it.
// Their files may have the same inode numbers, so the client must see them as
// different devices.
func (s *pairCheck) crossmnt(ctx context.Context) error {
	_, err := s.ServerNode.Shell(ctx, `
		mount $2 $1; cd $1
		btrfs -q subvolume create volume; mkdir other; mount $3 other
		echo top >held; echo volume >volume/held; echo other >other/held`, s.dir, furtherDisk(btrfsDisk), furtherDisk(xfsDisk))
	if err != nil {
		return err
	}
	m, err := s.share(ctx, trusting)
	if err != nil {
		return err
	}
	if out, _ := s.Client.Run(ctx, "cat", m.Dir+"/held", m.Dir+"/other/held"); out != "top\n" {
		return fmt.Errorf("without crossmnt the client reads %q", out)
	}
	if err := m.Unmount(ctx); err != nil {
		return err
	}

	if m, err = s.share(ctx, trusting+",crossmnt"); err != nil {
		return err
	}
	h, err := s.hold(ctx, m.Dir+"/*/held", "other volume")
	if err != nil {
		return err
	}
	devices, err := s.Client.Shell(ctx, `cd $1; echo new >other/new; stat -c %d held volume/held other/held | sort -u`, m.Dir)
	if err != nil {
		return err
	}
	err = trace.Join(
		// The kernel's server gives a subvolume the fsid of its parent.
		expect(strings.Count(devices, "\n") == 3 || !ours(), "the client sees the devices %q, want three", devices),
		expectFile(ctx, s.ServerNode, s.dir+"/other/new", "new\n"),
	)
	if err != nil {
		return err
	}
	if err := trace.Join(s.Server.Kill(ctx), s.Server.Start(ctx)); err != nil {
		return err
	}
	if err := trace.Join(h.reads(ctx, "after a restart", "other volume"), h.Kill(ctx), m.Unmount(ctx)); err != nil {
		return err
	}
	return s.whileDown(ctx, `umount $1/other; rm -r $1/other $1/volume; umount $1`, s.dir)
}

// whileDown runs a script on the server's machine, between a kill and a start.
func (s *pairCheck) whileDown(ctx context.Context, script string, args ...string) error {
	if err := s.Server.Kill(ctx); err != nil {
		return err
	}
	if _, err := s.ServerNode.Shell(ctx, script, args...); err != nil {
		return err
	}
	return s.Server.Start(ctx)
}
