//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
)

// A sharingRig is three guests. The server serves the client, and has autofs mount
// homes from the kernel's server on the NAS.
type sharingRig struct {
	// The embedded rig's server is the guest as it sees its export, and a the client.
	*lockRig
	nas  *lockNode
	user *lockNode // the server's guest as it sees the homes
	host *rig.Node

	automount *agent.Process
	order     startOrder // empty unless everything runs as arrange left it
}

type startOrder string

const (
	serverFirst startOrder = "server-first"
	mountFirst  startOrder = "mount-first"
)

const (
	homesOnNAS  = "/var/lib/nfs/homes" // on its disk
	autoHomes   = "/tmp/auto/homes"
	metricsPort = "9749"
)

func bootSharingRig(ctx context.Context, r *rig.Rig) (*sharingRig, error) {
	c := &sharingRig{lockRig: &lockRig{a: &lockNode{name: "client"}, server: &lockNode{name: "server"}}, nas: &lockNode{name: "nas"}, host: r.Host}
	group, booting := errgroup.WithContext(ctx)
	for _, m := range []*lockNode{c.a, c.server, c.nas} {
		group.Go(func() error {
			disk, err := r.NewDisk(16, rig.Ext4)
			if err != nil {
				return err
			}
			if m.Node, err = r.Boot(booting, vm.Config{Name: m.name, Kernel: kernel.Linux612, MiB: 1024, Disks: []string{disk}}, rig.NoDevice); err != nil {
				return err
			}
			return m.prepare(booting)
		})
	}
	group.Go(func() error { _, err := lockerProgram(); return err })
	if err := group.Wait(); err != nil {
		return nil, err
	}
	c.server.dir = "/tmp/served"
	c.user = &lockNode{Node: c.server.Node, name: "a user of the server", dir: autoHomes}
	c.Pair = &rig.Pair{Daemon: c.newDaemon()}
	c.Server = c.Daemon
	return c, trace.InTurn(
		func() error { return c.startNAS(ctx) },
		func() error { return c.endGraceOfNAS(ctx) },
		shellStep(ctx, c.server.Node, `
			mkdir -m 777 "$1"
			modprobe -a autofs4 lockd
			mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing
			echo 1 >/sys/kernel/tracing/events/lockd/nlmclnt_grant/enable
			echo "/tmp/auto /tmp/auto.homes --timeout=0" >/tmp/auto.master
			echo "homes -vers=3,proto=tcp $2" >/tmp/auto.homes`, c.server.dir, c.nas.Addr.String()+":"+homesOnNAS),
		func() (err error) {
			c.automount, err = c.server.Start(ctx, agent.Command{Args: []string{"automount", "--foreground", "--dont-check-daemon", "/tmp/auto.master"}})
			return err
		},
		awaitShell(ctx, c.server.Node, "autofs starts", "grep -q ' /tmp/auto autofs' /proc/mounts"),
	)
}

func (c *sharingRig) newDaemon(flags ...string) *rig.Daemon {
	return &rig.Daemon{
		Node: c.server.Node, Dir: c.server.dir, Backend: "off",
		Flags: append([]string{"--grace-period", lockGrace.String(), "--metrics", ":" + metricsPort}, flags...),
	}
}

// startNAS leaves the NAS in a grace period that only endGraceOfNAS ends in time.
func (c *sharingRig) startNAS(ctx context.Context) error {
	c.nas.dir = homesOnNAS
	return trace.InTurn(
		shellStep(ctx, c.nas.Node, `mkdir -p "$1"; rm -f /var/lib/nfs/etab; echo 240 >/proc/sys/fs/nfs/nlm_grace_period`, homesOnNAS),
		func() error {
			return (&rig.KernelServer{Node: c.nas.Node, Dir: homesOnNAS, RDMAPort: rig.RDMAPort, TCPPort: rig.TCPPort}).Start(ctx)
		},
		shellStep(ctx, c.nas.Node, "rpc.statd"), // it announces the restart
	)
}

func (c *sharingRig) endGraceOfNAS(ctx context.Context) error {
	return trace.Join(c.nas.WriteFile(ctx, "/proc/fs/nfsd/v4_end_grace", "Y\n"), c.nas.WriteFile(ctx, "/proc/fs/lockd/nlm_end_grace", "Y\n"))
}

// awaitShell is a step that waits until a script succeeds.
func awaitShell(ctx context.Context, n *rig.Node, what, script string, args ...string) func() error {
	return trace.Step(func() error {
		ctx, cancel := context.WithTimeout(ctx, lockLimit)
		defer cancel()
		if waitUntil(ctx, func() bool { _, err := n.Shell(ctx, script, args...); return err == nil }) != nil {
			return fmt.Errorf("still waiting until %s", what)
		}
		return nil
	})
}

// arrange starts the server, and rpc.statd and lockd by a mount, in the given order.
func (c *sharingRig) arrange(ctx context.Context, order startOrder) error {
	if c.order == order {
		return nil
	}
	start, mount := func() error { return c.Daemon.Start(ctx) }, func() error { return c.mountHomes(ctx) }
	first, second := start, mount
	if order == mountFirst {
		first, second = mount, start
	}
	err := trace.InTurn(func() error { return c.stopAll(ctx) }, first, second, c.serverHasEntries(ctx), func() error { return c.mountClient(ctx) })
	c.order = order
	return err
}

// stopAll leaves the server's guest with only rpcbind and autofs.
func (c *sharingRig) stopAll(ctx context.Context) error {
	return trace.InTurn(
		func() error {
			if c.a.dir == "" {
				return nil
			}
			defer func() { c.a.dir = "" }()
			return (&rig.Mount{Node: c.a.Node, Dir: c.a.dir}).Unmount(ctx)
		},
		func() error { return c.stopServer(ctx) },
		func() error { return c.expireHomes(ctx) },
		shellStep(ctx, c.server.Node, `[ ! -s /run/rpc.statd.pid ] || kill "$(cat /run/rpc.statd.pid)"`),
		awaitShell(ctx, c.server.Node, "rpc.statd stops", "[ ! -s /run/rpc.statd.pid ]"),
	)
}

func (c *sharingRig) stopServer(ctx context.Context) error {
	c.order = ""
	if c.Daemon.Process == nil {
		return nil
	}
	defer func() { c.Daemon.Process = nil }()
	return c.Daemon.Stop(ctx)
}

func (c *sharingRig) mountClient(ctx context.Context) error {
	m, err := c.a.Mount(ctx, c.Daemon.Export(), rig.TCP, "lock")
	if err == nil {
		c.a.dir = m.Dir
	}
	return err
}

func (c *sharingRig) mountHomes(ctx context.Context) error {
	if _, err := c.server.Run(ctx, "ls", autoHomes+"/"); err != nil {
		return fmt.Errorf("%w\n%s", err, c.automount.Stderr())
	}
	return (&rig.Mount{Node: c.server.Node, Dir: autoHomes}).Expect(ctx, "vers=3", "local_lock=none")
}

func (c *sharingRig) expireHomes(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, lockLimit, errors.New("the homes do not expire, or lockd stays"))
	defer cancel()
	return waitUntil(ctx, func() bool {
		_ = c.automount.Signal(ctx, syscall.SIGUSR1) // a failure shows in the next line
		_, err := c.server.Shell(ctx, `! rpcinfo -p | grep -q '^ *100021  *3 '`)
		return err == nil
	})
}

// serverHasEntries is a step that waits until the server has lockd's version 4, and
// the status monitor's entry for UDP.
func (c *sharingRig) serverHasEntries(ctx context.Context) func() error {
	return awaitShell(ctx, c.server.Node, "the server has its entries in the port mapper",
		`[ "$(rpcinfo -p | grep -cE '^ *(100021 +4 +(tcp|udp)|100024 +1 +udp) +2049')" = 3 ]`)
}

// health waits until /healthz has that status, and says text.
func (c *sharingRig) health(ctx context.Context, status int, text string) error {
	ctx, cancel := context.WithTimeout(ctx, lockLimit)
	defer cancel()
	var last string
	err := waitUntil(ctx, func() bool {
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+c.server.Addr.String()+":"+metricsPort+"/healthz", nil)
		req.Close = true
		res, err := new(http.Transport).RoundTrip(req) // the default one would use a proxy
		if err != nil {
			return false
		}
		defer res.Body.Close()
		body, _ := io.ReadAll(res.Body)
		last = res.Status + " " + string(body)
		return res.StatusCode == status && strings.HasPrefix(string(body), text) && (text != "ok\n" || string(body) == text)
	})
	if err != nil {
		return fmt.Errorf("/healthz says %q, want %d %q", last, status, text)
	}
	return nil
}
