//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestMigration has what a host brings along from the kernel's server: its links,
// its nfs.conf and the mistakes in its exports. The server is in a guest, where the
// checks may change /etc and the mounts.
func TestMigration(t *testing.T) {
	s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (*rig.Pair, error) {
		return r.Pair(ctx, rig.OverRXE, kernel.Linux612)
	})
	run := pairCheckRunner(t, s)
	run("links", (*pairCheck).links)
	if ours() {
		run("hung-path", (*pairCheck).hungPath)
		run("mistake", (*pairCheck).mistake)
		run("nfs.conf", (*pairCheck).nfsConf)
	}
}

// readsAt mounts a path of the server, and checks the file there.
func (s *pairCheck) readsAt(ctx context.Context, dir, want string) error {
	m, err := s.MountAt(ctx, dir, "retry=0")
	if err != nil {
		return err
	}
	return trace.Join(expectFile(ctx, s.Client, m.Dir+"/file", want), m.Unmount(ctx))
}

func (s *pairCheck) isDenied(ctx context.Context, dir string) error {
	_, err := s.MountAt(ctx, dir, "retry=0")
	return expect(strings.Contains(fmt.Sprint(err), "access denied"), "mounting %s gives %v", dir, err)
}

// links mounts by way of symbolic links outside and inside the exports.
func (s *pairCheck) links(ctx context.Context) error {
	_, err := s.ServerNode.Shell(ctx, `cd $1; mkdir -p a/sub b out; printf a >a/file; printf sub >a/sub/file; printf b >b/file
		ln -s $1/a out/a; ln -s ../b a/b; ln -s ../out a/out`, s.dir)
	if err := trace.Join(err, s.Serve(ctx, rig.Line(s.dir+"/a", "ro")+rig.Line(s.dir+"/b", "ro"))); err != nil {
		return err
	}
	return trace.Join(
		s.readsAt(ctx, s.dir+"/out/a", "a"), s.readsAt(ctx, s.dir+"/out/a/sub", "sub"), s.readsAt(ctx, s.dir+"/a/b", "b"),
		s.isDenied(ctx, s.dir+"/out"), s.isDenied(ctx, s.dir+"/none"), s.isDenied(ctx, s.dir+"/a/out"),
	)
}

// hungPath asks for a path on a FUSE filesystem that never answers.
func (s *pairCheck) hungPath(ctx context.Context) error {
	fuse, err := s.ServerNode.Start(ctx, agent.Command{Args: []string{"sh", "-ec", `
		cd $0; mkdir a hung; printf a >a/file; ln -s a link; modprobe fuse; exec 3<>/dev/fuse
		mount -ci -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0,allow_other hung $0/hung
		echo mounted; exec sleep infinity`, s.dir}})
	if err != nil {
		return err
	}
	if err := trace.Join(fuse.Until(ctx, func() bool { return fuse.Stdout() != "" }), s.Serve(ctx, rig.Line(s.dir+"/a", "ro"))); err != nil {
		return err
	}
	return trace.Join(s.isDenied(ctx, s.dir+"/hung/x"), s.readsAt(ctx, s.dir+"/link", "a"), s.readsAt(ctx, s.dir+"/a", "a"), fuse.Kill(ctx))
}

// mistake restarts the server with a typo in the entry of a filesystem that a
// client uses, beneath an export whose crossmnt would otherwise serve it.
func (s *pairCheck) mistake(ctx context.Context) error {
	outer, inner := rig.Line(s.dir, "rw,crossmnt"), s.dir+"/inner"
	if err := s.ServerNode.MountLocal(ctx, "tmpfs", "tmpfs", inner); err != nil {
		return err
	}
	sound := outer + rig.Line(inner, "ro,no_root_squash")
	err := trace.Join(s.ServerNode.WriteFile(ctx, s.dir+"/file", "outer"), s.ServerNode.WriteFile(ctx, inner+"/file", "inner"), s.Serve(ctx, sound))
	if err != nil {
		return err
	}
	m, err := s.MountAt(ctx, inner)
	if err != nil {
		return err
	}
	h, err := s.hold(ctx, m.Dir+"/file", "inner")
	if err != nil {
		return err
	}

	if err := trace.Join(s.Serve(ctx, outer+rig.Line(inner, "ro,no_root_sqash")), h.ask(ctx)); err != nil {
		return err
	}
	server := s.Daemon.Process
	if err := waitUntil(ctx, func() bool { return h.answered() || strings.Contains(server.Stderr(), "told to try again") }); err != nil {
		return err
	}
	if err := trace.Join(s.readsAt(ctx, s.dir, "outer"), s.isDenied(ctx, inner), expect(!h.answered(), "the reader did not wait: %s", h.Stdout())); err != nil {
		return err
	}
	if err := trace.Join(s.WriteExports(ctx, sound), s.Server.Reload(ctx)); err != nil {
		return err
	}
	return trace.Join(h.answer(ctx, "once the typo is corrected", "inner"), h.Kill(ctx), m.Unmount(ctx))
}

// nfsConf serves /etc/exports to a user who needs the last of 20 groups.
func (s *pairCheck) nfsConf(ctx context.Context) error {
	_, err := s.ServerNode.Shell(ctx, `
		mkdir /tmp/upper /tmp/work; mount -t overlay -o lowerdir=/etc,upperdir=/tmp/upper,workdir=/tmp/work etc /etc
		mkdir -p /etc/nfs.conf.d
		printf '[mountd]\nmanage-gids=y\n' >/etc/nfs.conf
		printf '[mountd]\nport=20048\n' >/etc/nfs.conf.d/local.conf
		printf %s "$2" >/etc/exports
		echo ann:x:4001:4001::/:/bin/sh >>/etc/passwd
		for g in $(seq 5001 5020); do echo g$g:x:$g:ann; done >>/etc/group
		printf data >$1/file; chgrp 5020 $1/file; chmod 640 $1/file`, s.dir, rig.Line(s.dir, "rw"))
	if err := trace.Join(err, s.Replace(ctx, "")); err != nil {
		return err
	}
	s.Daemon.Exports = "/etc/exports"
	if err := s.Server.Start(ctx); err != nil {
		return err
	}
	e := s.Server.Export().At(s.dir)
	e.MountPort = 20048
	m, err := s.Client.Mount(ctx, e, s.Fabric.Proto, "mountproto=udp")
	if err != nil {
		return err
	}
	read, err := s.Client.Shell(ctx, `setpriv --reuid=4001 --regid=4001 --groups=$(seq -s, 5001 5020) cat $1/file`, m.Dir)
	if err := trace.Join(err, expect(read == "data", "the user reads %q", read), m.Unmount(ctx)); err != nil {
		return err
	}
	entries, err := s.registered(ctx, s.Client)
	for _, want := range []string{"100005 1 tcp 20048", "100005 3 tcp 20048", "100005 3 udp 20048", "100003 3 tcp 2049"} {
		err = trace.Join(err, expect(slices.Contains(entries, want), "rpcinfo -p lacks %q: %q", want, entries))
	}
	host := s.ServerNode.Addr.String()
	return trace.Join(err, s.Client.RunAll(ctx, []string{"rpcinfo", "-t", host, "mountd"}, []string{"showmount", "-e", host}))
}
