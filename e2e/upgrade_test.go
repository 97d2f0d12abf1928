//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// upgrade replaces a soft server under one client on siw and one on TCP, both with NFSv3.
// The old server is an earlier release if one is given, and otherwise this one without NFSv4.
func (c *lockRig) upgrade(ctx context.Context) error {
	flags := c.Daemon.Flags
	if err := c.Replace(ctx, "", flags...); err != nil {
		return err
	}
	if c.Daemon.Program = os.Getenv("NFSRDMA_E2E_RELEASED"); c.Daemon.Program == "" {
		c.Daemon.Flags = append([]string{"--nfs-versions", "3"}, flags...)
	}
	if err := c.Daemon.Start(ctx); err != nil {
		return err
	}
	c.Daemon.Flags = flags
	return upgradeUnder(ctx, c.Daemon, &upgradeClient{node: c.a.Node, proto: rig.RDMA}, &upgradeClient{node: c.b.Node, proto: rig.TCP})
}

// upgrade replaces a verbs server under a client on rdma_rxe.
func (s *pairCheck) upgrade(ctx context.Context) error {
	if err := trace.Join(s.Client.StartStatd(ctx), s.Replace(ctx, "", "--grace-period", lockGrace.String())); err != nil {
		return err
	}
	if err := trace.Join(install(ctx, s.Daemon), s.Daemon.Start(ctx)); err != nil {
		return err
	}
	return upgradeUnder(ctx, s.Daemon, &upgradeClient{node: s.Client, proto: rig.RDMA})
}

// install puts a new file in the place of the server's program, as a package manager does.
func install(ctx context.Context, d *rig.Daemon) error {
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	d.Program = filepath.Join(d.Node.Dir, "nfsrdmad")
	_, err = d.Node.Shell(ctx, `cp "$1" "$2.new"; mv "$2.new" "$2"`, binary, d.Program)
	return err
}

// upgradeUnder stops a server whose clients are busy and hold locks, and starts a
// new program. It prints the pauses, and asserts nothing about them.
func upgradeUnder(ctx context.Context, d *rig.Daemon, clients ...*upgradeClient) error {
	all := func(step func(*upgradeClient, context.Context) error) error {
		group, ctx := errgroup.WithContext(ctx)
		for _, t := range clients {
			group.Go(func() error { return step(t, ctx) })
		}
		return group.Wait()
	}
	for _, t := range clients {
		t.daemon = d
	}
	if err := trace.Join(install(ctx, d), all((*upgradeClient).beginWork)); err != nil {
		return err
	}
	for range scale(1, 5) {
		var signalled, gone time.Time
		err := trace.InTurn(
			func() error { return all((*upgradeClient).begin) },
			func() error { signalled = time.Now(); return d.Stop(ctx) },
			func() error { gone = time.Now(); return d.Start(ctx) },
			func() error {
				fmt.Fprintf(os.Stderr, "upgrade of %s: stopping took %.2f s, and starting %.2f s\n", d.Backend, gone.Sub(signalled).Seconds(), time.Since(gone).Seconds())
				return all(func(t *upgradeClient, ctx context.Context) error { return t.checkWork(ctx, signalled) })
			},
		)
		if err != nil {
			return err
		}
	}
	return all(func(t *upgradeClient, ctx context.Context) error { return t.mount.Unmount(ctx) })
}

var churnProgram = sandbox.Build("churn", "build", "-ldflags=-s", sandbox.Module+"/e2e/internal/cmd/churn")

// An upgradeClient is a client that works through an upgrade, in a directory of its own.
type upgradeClient struct {
	node   *rig.Node
	proto  rig.Proto
	daemon *rig.Daemon

	mount          *rig.Mount
	client, server *lockNode
	held           locker
	churn, copying *agent.Process
}

func (t *upgradeClient) beginWork(ctx context.Context) (err error) {
	name := "upgrade-" + string(t.proto)
	t.server = &lockNode{Node: t.daemon.Node, name: "server", dir: filepath.Join(t.daemon.Dir, name)}
	if err := trace.Join(t.server.Mkdir(ctx, t.server.dir), work(ctx, t.server.Node, "copy-source", t.server.dir)); err != nil {
		return err
	}
	if t.mount, err = t.node.Mount(ctx, t.daemon.Export(), t.proto, "lock"); err != nil {
		return err
	}
	t.client = &lockNode{Node: t.node, name: string(t.proto), dir: filepath.Join(t.mount.Dir, name)}
	return t.mount.Expect(ctx, "proto="+string(t.proto), "local_lock=none")
}

// begin takes a lock, and returns when calls that must not run twice, and writes that
// are not yet stable, are under way.
func (t *upgradeClient) begin(ctx context.Context) (err error) {
	program, err := churnProgram()
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() (err error) { t.held, err = t.client.holds(ctx, "fcntl", "held"); return err },
		func() (err error) {
			t.churn, err = t.node.Start(ctx, agent.Command{Args: []string{program, t.client.dir}})
			return err
		},
		func() error { return awaitLine(ctx, t.churn) },
		func() (err error) { t.copying, err = startWork(ctx, t.node, "copy", t.client.dir); return err },
		func() error { return awaitLine(ctx, t.copying) },
	)
}

// checkWork checks the work, and the lock, once the new server is up.
func (t *upgradeClient) checkWork(ctx context.Context, signalled time.Time) error {
	var fresh locker
	return trace.InTurn(
		func() (err error) { fresh, err = t.client.locker(ctx, "hold", "fcntl", "fresh"); return err },
		func() error {
			return trace.Join(t.churn.Signal(ctx, syscall.SIGUSR1), t.copying.Signal(ctx, syscall.SIGUSR1))
		},
		func() error { return trace.Join(t.churn.Wait(ctx), t.copying.Wait(ctx)) },
		func() error { return work(ctx, t.server.Node, "copy-check", t.server.dir, lineCount(t.copying)) },
		// A new lock is granted only once the grace period is over.
		func() error { return fresh.acquires(ctx) },
		func() error { return t.report(time.Since(signalled)) },
		func() error { return t.server.finds(ctx, "taken", "try", "fcntl", "held") },
		func() error { return trace.Join(t.held.release(ctx), fresh.release(ctx)) },
		func() error { return t.server.finds(ctx, "free", "try", "fcntl", "held") },
		func() error {
			left, err := t.server.Run(ctx, "ls", t.server.dir)
			return trace.Join(err, expect(left == "copy\nfresh\nheld\nsource\n", "the server's disk has\n%s", left))
		},
	)
}

func (t *upgradeClient) report(newLock time.Duration) error {
	var longest time.Duration
	for _, line := range strings.Fields(t.churn.Stdout()) {
		took, err := time.ParseDuration(line)
		if err != nil {
			return err
		}
		longest = max(longest, took)
	}
	fmt.Fprintf(os.Stderr, "upgrade of %s, client on %s: the longest call took %.2f s; with %v of grace, a new lock came %.1f s after SIGTERM\n",
		t.daemon.Backend, t.proto, longest.Seconds(), lockGrace, newLock.Seconds())
	return nil
}

func lineCount(p *agent.Process) int { return strings.Count(p.Stdout(), "\n") }

func awaitLine(ctx context.Context, p *agent.Process) error {
	before := lineCount(p)
	return p.Until(ctx, func() bool { return lineCount(p) > before })
}
