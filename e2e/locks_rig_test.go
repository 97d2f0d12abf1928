//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

const (
	// lockGrace is several times what an emulated client needs to reclaim.
	lockGrace = 15 * time.Second
	// lockLimit only ends a hang.
	lockLimit = 2 * time.Minute
)

// A lockRig is a server on the host, and two clients that mount it with locks.
type lockRig struct {
	*rig.Pair
	a, b, server *lockNode
}

// A lockNode is a machine, and where it sees the export.
type lockNode struct {
	*rig.Node
	name, dir string
	way       way // default NFSv3 over RDMA
}

func bootLockRig(ctx context.Context, r *rig.Rig) (*lockRig, error) {
	c := &lockRig{a: &lockNode{name: "alpha"}, b: &lockNode{name: "beta"}}
	group, booting := errgroup.WithContext(ctx)
	for _, m := range []*lockNode{c.a, c.b} {
		group.Go(func() error {
			disk, err := r.NewDisk(16, rig.Ext4)
			if err != nil {
				return err
			}
			if m.Node, err = r.Boot(booting, vm.Config{Name: m.name, Kernel: kernel.Linux612, MiB: 1024, Disks: []string{disk}}, rig.SIW); err != nil {
				return err
			}
			return m.prepare(booting)
		})
	}
	group.Go(func() (err error) {
		if c.Pair, err = r.ServerOnly(booting, rig.OverSoft, kernel.Linux612); err != nil {
			return err
		}
		_, err = lockerProgram()
		return trace.Join(err, c.Serve(booting, "", "--grace-period", lockGrace.String()))
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	c.server = &lockNode{Node: c.ServerNode, name: "server", dir: c.Server.Export().Dir}
	return c, nil
}

// prepare gives a guest that has just booted a name, and a disk for its statd.
func (m *lockNode) prepare(ctx context.Context) error {
	m.dir = ""
	_, err := m.Shell(ctx, `
		echo "$1" >/proc/sys/kernel/hostname
		modprobe -a nfsv3 nfsv4 rpcrdma
		mount -t ext4 /dev/vda /var/lib/nfs
		mkdir -p /var/lib/nfs/sm /var/lib/nfs/sm.bak`, m.name)
	return trace.Join(err, m.StartRPCBind(ctx))
}

// powerCycle restarts a guest without a word to its peers.
func (m *lockNode) powerCycle(ctx context.Context) error {
	return trace.InTurn(
		func() error { return m.RunAll(ctx, []string{"sync", "-f", "/var/lib/nfs"}) },
		func() error { return m.Reboot(ctx) },
		func() error { return m.prepare(ctx) },
	)
}

// mount leaves it to mount.nfs to start statd, as it does on any host.
func (c *lockRig) mount(ctx context.Context, m *lockNode) error {
	if m.dir != "" {
		return nil
	}
	mount, err := m.Mount(ctx, c.Server.Export().By(m.way.version), cmp.Or(m.way.proto, rig.RDMA), "lock")
	if err != nil {
		return err
	}
	m.dir = mount.Dir
	return mount.Expect(ctx, "local_lock=none")
}

// both runs f for the two clients at once.
func (c *lockRig) both(ctx context.Context, f func(context.Context, *lockNode) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, m := range []*lockNode{c.a, c.b} {
		group.Go(func() error { return f(ctx, m) })
	}
	return group.Wait()
}

func (c *lockRig) report(ctx context.Context) (admin.LockReport, error) {
	return lockReport(ctx, c.Daemon)
}

func lockReport(ctx context.Context, d *rig.Daemon) (r admin.LockReport, err error) {
	out, err := d.Node.Nfsrdmad(ctx, "locks", "--json", "--state-dir", d.StateDir)
	if err != nil {
		return r, err
	}
	return r, json.Unmarshal([]byte(out), &r)
}

// lists waits until the server has just these entries, such as "alpha holds FILE"
// or "beta awaits FILE".
func (c *lockRig) lists(ctx context.Context, want ...string) error {
	ctx, cancel := context.WithTimeout(ctx, lockLimit)
	defer cancel()
	var got []string
	err := waitUntil(ctx, func() bool {
		r, err := c.report(ctx)
		if err != nil {
			return false
		}
		got = nil
		for _, l := range r.Locks {
			got = append(got, l.Name+map[bool]string{false: " holds ", true: " awaits "}[l.Waiting]+filepath.Base(l.Path))
		}
		return slices.Equal(got, want)
	})
	if err != nil {
		return fmt.Errorf("the server lists %q, want %q: %w\n%s", got, want, err, c.Daemon.Process.Stderr())
	}
	return nil
}

var lockerProgram = sandbox.Build("locker", "build", "-ldflags=-s", sandbox.Module+"/e2e/internal/cmd/locker")

// A locker is a running internal/cmd/locker.
type locker struct{ *agent.Process }

func (m *lockNode) locker(ctx context.Context, command, call, file string, more ...string) (locker, error) {
	program, err := lockerProgram()
	if err != nil {
		return locker{}, err
	}
	p, err := m.Start(ctx, agent.Command{Args: append([]string{program, command, call, m.dir + "/" + file}, more...)})
	return locker{p}, err
}

// finds runs "try" or "test", which must print want.
func (m *lockNode) finds(ctx context.Context, want, command, call, file string) error {
	l, err := m.locker(ctx, command, call, file)
	if err == nil {
		err = l.Wait(ctx)
	}
	if err != nil {
		return err
	}
	return expect(l.Stdout() == want+"\n", "%s, by %s %s, finds %s %q, want %s", m.name, command, call, file, l.Stdout(), want)
}

func (m *lockNode) holds(ctx context.Context, call, file string) (locker, error) {
	l, err := m.locker(ctx, "hold", call, file)
	if err != nil {
		return l, err
	}
	return l, l.acquires(ctx)
}

func (l locker) locked() bool { return strings.Contains(l.Stdout(), "locked") }

func (l locker) acquires(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, lockLimit, errors.New("the lock was not granted"))
	defer cancel()
	return l.Until(ctx, l.locked)
}

func (l locker) release(ctx context.Context) error {
	return trace.Join(l.Signal(ctx, syscall.SIGUSR1), l.Wait(ctx))
}

// contend has one machine hold the file f, and a client wait for it.
func (c *lockRig) contend(ctx context.Context, first, second *lockNode, call string) (holder, waiter locker, err error) {
	const file = "f"
	if holder, err = first.holds(ctx, call, file); err != nil {
		return holder, waiter, err
	}
	if waiter, err = second.locker(ctx, "hold", call, file); err != nil {
		return holder, waiter, err
	}
	want := []string{first.name + " holds " + file, second.name + " awaits " + file}
	if first == c.server {
		want = want[1:]
	}
	return holder, waiter, c.lists(ctx, want...)
}
