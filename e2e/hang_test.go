//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// hungDisk freezes the filesystem of one export under more writes than the
// connection has credits. The other export, on the same connection, must go on.
func (s *pairCheck) hungDisk(ctx context.Context) error {
	const (
		writes = 160 // the server grants 128 credits
		size   = 16 * kib
	)
	hungDir, healthyDir := s.dir+"/hung", s.dir+"/healthy"
	var hung, healthy *rig.Mount
	var stuck *agent.Process
	// same compares a file of the client with one on the server's disk.
	same := func(source, written string) error {
		want, wantErr := s.Client.Shell(ctx, `md5sum <$1`, source)
		got, err := s.ServerNode.Shell(ctx, `md5sum <$1`, written)
		return trace.Join(wantErr, err, expect(got == want, "%s differs from what the client wrote", written))
	}
	return trace.InTurn(
		shellStep(ctx, s.ServerNode, `
			mkdir $1 $2; truncate -s 32M $3; mkfs.ext4 -q $3
			modprobe loop; mount -o loop $3 $1; touch $1/file`, hungDir, healthyDir, s.dir+"/disk"),
		func() error { return s.Serve(ctx, rig.Line(hungDir, trusting)+rig.Line(healthyDir, trusting)) },
		// A direct write is sent all at once, as calls of wsize.
		func() (err error) { hung, err = s.MountAt(ctx, hungDir, fmt.Sprint("wsize=", size)); return err },
		func() (err error) { healthy, err = s.MountAt(ctx, healthyDir); return err },
		shellStep(ctx, s.Client, `head -c $1 /dev/urandom >/tmp/stuck; head -c 2M /dev/urandom >/tmp/free`, fmt.Sprint(writes*size)),
		shellStep(ctx, s.ServerNode, `fsfreeze --freeze $1`, hungDir),
		func() (err error) {
			stuck, err = s.Client.Start(ctx, agent.Command{Args: []string{
				"dd", "if=/tmp/stuck", "of=" + hung.Dir + "/file", fmt.Sprint("bs=", writes*size), "oflag=direct", "conv=nocreat,notrunc,fsync",
			}})
			return err
		},
		func() error {
			p := s.Daemon.Process
			return p.Until(ctx, func() bool { return strings.Contains(p.Stderr(), "export hangs") })
		},
		func() error {
			return shellStep(ctx, s.Client, `
				dd if=/tmp/free of=$1/file bs=1M oflag=direct conv=fsync
				dd if=$1/file bs=1M iflag=direct | cmp - /tmp/free`, healthy.Dir)()
		},
		func() error { return s.saysOfHealth(ctx, "the export "+hungDir+" is hung", true) },
		func() error { return s.saysOfHealth(ctx, "the export "+healthyDir, false) },
		func() error { return same("/tmp/free", healthyDir+"/file") },
		func() error {
			return trace.Join(
				expectFile(ctx, s.ServerNode, hungDir+"/file", ""),
				expect(stuck.Stderr() == "", "the writer did not wait for the disk: %s", stuck.Stderr()),
			)
		},
		shellStep(ctx, s.ServerNode, `fsfreeze --unfreeze $1`, hungDir),
		func() error { return stuck.Wait(ctx) },
		func() error { return s.saysOfHealth(ctx, "the export", false) },
		func() error { return same("/tmp/stuck", hungDir+"/file") },
		func() error {
			c, err := s.Daemon.Counters(ctx)
			return trace.Join(err, expect(c.Connections == 1 && c.Errors == 0 && c.ReadChunks > writes, "the counters are %+v", c))
		},
		func() error { return trace.Join(hung.Unmount(ctx), healthy.Unmount(ctx)) },
		func() error { return s.whileDown(ctx, `umount $1; rm $2`, hungDir, s.dir+"/disk") },
	)
}
