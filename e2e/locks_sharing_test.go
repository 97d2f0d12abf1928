//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestLocksBesideLockd runs the server on a host that is also an NFSv3 client, and so
// has the kernel's lockd and rpc.statd.
func TestLocksBesideLockd(t *testing.T) {
	if !ours() {
		t.Skip("is about nfsrdmad's own lock manager")
	}
	s := newSession(t, false, bootSharingRig)
	run := func(order startOrder, name string, check func(*sharingRig, context.Context) error) {
		s.run(t, string(order)+"/"+name, func(ctx context.Context, c *sharingRig) error {
			return trace.InTurn(func() error { return c.arrange(ctx, order) }, func() error { return check(c, ctx) })
		})
	}
	for _, order := range []startOrder{serverFirst, mountFirst} {
		run(order, "both-lock", (*sharingRig).bothLock)
		if long() {
			run(order, "nas-restarts", (*sharingRig).nasRestarts)
			run(order, "client-restarts", (*sharingRig).clientRestarts)
			run(order, "lockd-comes-and-goes", (*sharingRig).lockdComesAndGoes)
		}
		if long() || order == mountFirst {
			run(order, "server-killed", (*sharingRig).serverIsKilled)
		}
	}
	run(mountFirst, "client-finds-lockd", (*sharingRig).clientFindsLockd)
	run(mountFirst, "mount-of-nfsrdmad", (*sharingRig).mountOfNfsrdmad)
	if long() {
		run(mountFirst, "server-restarts", (*sharingRig).serverRestarts)
		run(mountFirst, "listening-elsewhere", (*sharingRig).listeningElsewhere)
		run(mountFirst, "without-root", (*sharingRig).withoutRoot)
		run(mountFirst, "without-capability", (*sharingRig).withoutCapability)
	}
}

func (c *sharingRig) bothLock(ctx context.Context) error {
	return trace.InTurn(
		func() error { return c.clientWaits(ctx) },
		func() error { return c.userWaits(ctx) },
		func() error { return c.health(ctx, http.StatusOK, "ok\n") },
		func() error { return c.doctorSays(ctx, "ok file locks") },
	)
}

// doctorSays asks from the client, about the server.
func (c *sharingRig) doctorSays(ctx context.Context, want string) error {
	return c.a.doctorSays(ctx, want, c.server.Addr.String())
}

func (m *lockNode) doctorSays(ctx context.Context, want string, args ...string) error {
	// It also fails for the lack of RDMA.
	out, _ := m.Nfsrdmad(ctx, append([]string{"doctor", "--module-dir", guestModules, briefWait}, args...)...)
	return expect(strings.Contains(strings.Join(strings.Fields(out), " "), want), "doctor does not say %q:\n%s", want, out)
}

func (c *sharingRig) clientWaits(ctx context.Context) error {
	holder, waiter, err := c.contend(ctx, c.server, c.a, "fcntl")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return trace.Join(holder.release(ctx), waiter.acquires(ctx)) },
		func() error { return c.server.finds(ctx, "taken", "try", "fcntl", "f") },
		func() error { return waiter.release(ctx) },
	)
}

// waiterOnNAS succeeds if the NAS has a blocked lock.
const waiterOnNAS = "grep -q -- '->' /proc/locks"

func (c *sharingRig) userWaits(ctx context.Context) error {
	return c.handOver(ctx, c.nas, c.user, awaitShell(ctx, c.nas.Node, "the NAS has a waiter", waiterOnNAS), true)
}

// handOver passes a lock from a program on another server to one on ours. The kernel's
// trace tells whether a callback woke the waiter, which also asks again every 30 s.
func (c *sharingRig) handOver(ctx context.Context, owner, user *lockNode, waits func() error, byCallback bool) error {
	const traceFile = "/sys/kernel/tracing/trace"
	holder, err := owner.holds(ctx, "fcntl", "h")
	if err != nil {
		return err
	}
	waiter, err := user.locker(ctx, "hold", "fcntl", "h")
	if err != nil {
		return err
	}
	return trace.InTurn(
		waits,
		shellStep(ctx, user.Node, ": >"+traceFile),
		func() error { return trace.Join(holder.release(ctx), waiter.acquires(ctx)) },
		func() error {
			events, err := user.ReadFile(ctx, traceFile)
			return trace.Join(err, expect(strings.Contains(events, "GRANTED") == byCallback, "a callback should be %v in:\n%s", byCallback, events))
		},
		func() error { return owner.finds(ctx, "taken", "try", "fcntl", "h") },
		func() error { return waiter.release(ctx) },
		func() error { return owner.finds(ctx, "free", "try", "fcntl", "h") },
	)
}

// nasRestarts has the NAS announce itself under a name that nobody can resolve, so
// that rpc.statd knows it only by its address.
func (c *sharingRig) nasRestarts(ctx context.Context) error {
	holder, err := c.user.holds(ctx, "fcntl", "h")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return c.nas.powerCycle(ctx) },
		func() error { return c.startNAS(ctx) },
		awaitShell(ctx, c.nas.Node, "the lock is reclaimed", `grep -q ":$(stat -c %i "$1") " /proc/locks`, homesOnNAS+"/h"),
		func() error { return c.endGraceOfNAS(ctx) },
		func() error { return c.nas.finds(ctx, "taken", "try", "fcntl", "h") },
		func() error { return holder.release(ctx) },
		func() error { return c.nas.finds(ctx, "free", "try", "fcntl", "h") },
	)
}

func (c *sharingRig) clientRestarts(ctx context.Context) error {
	if _, err := c.a.holds(ctx, "fcntl", "f"); err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return c.a.powerCycle(ctx) },
		func() error { return c.lists(ctx, "client holds f") },
		shellStep(ctx, c.a.Node, "sm-notify"), // as every boot does
		func() error { return c.lists(ctx) },
		func() error { return c.mountClient(ctx) },
	)
}

// keepsLock expects the client's lock to be there after a restart of the server.
func (c *sharingRig) keepsLock(ctx context.Context, stop ...func() error) error {
	holder, err := c.a.holds(ctx, "fcntl", "f")
	if err != nil {
		return err
	}
	return trace.InTurn(append(stop,
		func() error { return c.Daemon.Start(ctx) },
		func() error { return c.lists(ctx, "client holds f") },
		func() error { return c.server.finds(ctx, "taken", "try", "fcntl", "f") },
		func() error { return c.userWaits(ctx) },
		func() error { return holder.release(ctx) },
		func() error { return c.lists(ctx) },
	)...)
}

func (c *sharingRig) serverIsKilled(ctx context.Context) error {
	return c.keepsLock(ctx, func() error { return c.Daemon.Kill(ctx) })
}

func (c *sharingRig) serverRestarts(ctx context.Context) error {
	return c.keepsLock(ctx,
		func() error { return c.Daemon.Stop(ctx) },
		shellStep(ctx, c.server.Node, `rpcinfo -p | grep -E '^ *100021 +4 +tcp +2049'; rpcinfo -u 127.0.0.1 status`),
	)
}

// lockdComesAndGoes mounts the client anew each time, so that it asks the port mapper.
func (c *sharingRig) lockdComesAndGoes(ctx context.Context) error {
	remount := func() error {
		return trace.Join((&rig.Mount{Node: c.a.Node, Dir: c.a.dir}).Unmount(ctx), c.mountClient(ctx))
	}
	return trace.InTurn(
		func() error { return c.expireHomes(ctx) },
		remount,
		func() error { return c.clientWaits(ctx) },
		remount,
		func() error { return c.mountHomes(ctx) },
		func() error { return c.clientWaits(ctx) },
		c.serverHasEntries(ctx),
		func() error { return c.userWaits(ctx) },
	)
}

// clientFindsLockd has the client lock while the server is stopped, and the host's own
// programs have their entries back, also from a server that did not take them itself.
func (c *sharingRig) clientFindsLockd(ctx context.Context) error {
	const script = `exec 9>>"$1"; trap 'flock 9; echo locked; exit' USR1; echo open; while sleep 0.1; do :; done`
	p, err := c.a.Start(ctx, agent.Command{Args: []string{"sh", "-ec", script, "sh", c.a.dir + "/f"}})
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return p.Until(ctx, func() bool { return p.Stdout() != "" }) },
		// The first stop takes the client off the record, so that nobody is awaited after the kill.
		func() error { return trace.Join(c.Daemon.Stop(ctx), c.Daemon.Start(ctx), c.Daemon.Kill(ctx)) },
		shellStep(ctx, c.server.Node, "rpcinfo -d 100021 4"), // the manual's remedy for a server that stays down
		func() error { return c.userWaits(ctx) },
		func() error { return trace.Join(c.Daemon.Start(ctx), c.Daemon.Stop(ctx)) },
		shellStep(ctx, c.server.Node, `
			rpcinfo -u 127.0.0.1 status; rpcinfo -t 127.0.0.1 nlockmgr 4
			[ -z "$(rpcinfo -p | grep -vE '^ *(program|100000|100021|100024) ')" ]`),
		func() error { return c.userWaits(ctx) },
		func() error { return p.Signal(ctx, syscall.SIGUSR1) },
		awaitShell(ctx, c.server.Node, "the client connects to lockd",
			`ss -Htn state established "sport = $(rpcinfo -p | awk '$1 == 100021 && $2 == 3 && $3 == "tcp" {print $4}')" dst "$1" | grep -q .`, c.a.Addr.String()),
		func() error { return c.Daemon.Start(ctx) },
		func() error { return locker{p}.acquires(ctx) },
		func() error { return trace.Join(p.Wait(ctx), c.lists(ctx)) },
	)
}

// mountOfNfsrdmad is called back with GRANTED, where the kernel's server sends GRANTED_MSG.
func (c *sharingRig) mountOfNfsrdmad(ctx context.Context) error {
	other := &rig.Daemon{Node: c.host, Dir: filepath.Join(c.host.Dir, "other"), Backend: "off"}
	if err := trace.Join(c.host.Mkdir(ctx, other.Dir), other.Start(ctx)); err != nil {
		return err
	}
	m, err := c.server.Mount(ctx, other.Export(), rig.TCP, "lock")
	if err != nil {
		return err
	}
	owner, user := &lockNode{Node: c.host, name: "the other server", dir: other.Dir}, &lockNode{Node: c.server.Node, name: c.user.name, dir: m.Dir}
	waits := func() error {
		return (&lockRig{Pair: &rig.Pair{Daemon: other}, server: owner}).lists(ctx, "server awaits h")
	}
	return trace.Join(c.handOver(ctx, owner, user, waits, true), m.Unmount(ctx), other.Stop(ctx))
}

// instead runs steps with another server in the place of the usual one.
func (c *sharingRig) instead(ctx context.Context, d *rig.Daemon, steps ...func() error) error {
	return trace.InTurn(
		func() error { return c.Daemon.Stop(ctx) },
		func() error { return d.Start(ctx) },
		func() error { return trace.InTurn(steps...) },
		func() error { return d.Stop(ctx) },
		func() error { return c.Daemon.Start(ctx) },
	)
}

// listeningElsewhere serves on another address than that by which the NAS knows the host.
func (c *sharingRig) listeningElsewhere(ctx context.Context) error {
	return c.instead(ctx, c.newDaemon("--listen", "127.0.0.1"),
		c.serverHasEntries(ctx),
		func() error { return c.nasRestarts(ctx) },
		func() error { return c.userWaits(ctx) },
	)
}

func (c *sharingRig) withoutRoot(ctx context.Context) error {
	const cannot = "NFSv3 clients cannot take file locks"
	d := c.newDaemon()
	d.User, d.StateDir = 1000, c.server.dir+"-state"
	if _, err := c.server.Run(ctx, "install", "-d", "-m", "700", "-o", fmt.Sprint(d.User), d.StateDir); err != nil {
		return err
	}
	return c.instead(ctx, d,
		func() error { return c.health(ctx, http.StatusServiceUnavailable, cannot) },
		func() error {
			out, err := c.server.Nfsrdmad(ctx, "status", "--state-dir", d.StateDir)
			return trace.Join(err, expect(strings.Contains(out, "problem: "+cannot), "status says:\n%s", out))
		},
		func() error { return c.doctorSays(ctx, "warn no-lock-manager") },
		func() error { return c.server.doctorSays(ctx, "FAIL lockd-clash", "--state-dir", d.StateDir) },
		func() error { return c.expireHomes(ctx) },
		func() error { return c.health(ctx, http.StatusOK, "ok\nnote: this host's rpc.statd") },
		func() error { return c.server.doctorSays(ctx, "warn statd-clash", "--state-dir", d.StateDir) },
		func() error { return c.doctorSays(ctx, "ok file locks") },
		func() error { return c.mountHomes(ctx) },
	)
}

// withoutCapability cannot pass a callback on, and the waiter has to ask again.
func (c *sharingRig) withoutCapability(ctx context.Context) error {
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	d := c.newDaemon()
	d.Program = "/tmp/confined"
	wrapper := fmt.Sprintf("#!/bin/sh\nexec setpriv --bounding-set -net_admin %s \"$@\"\n", binary)
	if err := trace.Join(c.server.WriteFile(ctx, d.Program, wrapper), shellStep(ctx, c.server.Node, "chmod +x "+d.Program)()); err != nil {
		return err
	}
	return c.instead(ctx, d,
		func() error { return c.health(ctx, http.StatusOK, "ok\nnote: a program of this host") },
		func() error { return c.clientWaits(ctx) },
		// A new lockd has another port, so the NAS asks the port mapper again.
		func() error { return trace.Join(c.expireHomes(ctx), c.mountHomes(ctx), c.serverHasEntries(ctx)()) },
		func() error {
			return c.handOver(ctx, c.nas, c.user, awaitShell(ctx, c.nas.Node, "the NAS has a waiter", waiterOnNAS), false)
		},
	)
}
