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

// rquotad has quota(1) on the client ask the stock rpc.rquotad, which registers first with
// the server's own port mapper, and then with rpcbind. User 1000 has a hard limit of 1500 KiB.
func (s *pairCheck) rquotad(ctx context.Context) error {
	if err := s.reportsQuota(ctx, rig.V3); err != nil {
		return fmt.Errorf("with the server's own port mapper: %w", err)
	}
	if err := s.Daemon.Stop(ctx); err != nil {
		return err
	}
	rpcbind, err := s.startRegistering(ctx, "100000 ", "mkdir -p /run/rpcbind; exec rpcbind -f")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return s.Server.Start(ctx) },
		func() error { return s.reportsQuota(ctx, rig.V42) },
		func() error { return rpcbind.Kill(ctx) },
		shellStep(ctx, s.ServerNode, "rm /run/rpcbind.sock"), // by which later checks would take it for running
	)
}

// startRegistering starts a script on the server's machine, and waits until the port mapper lists a program.
func (s *pairCheck) startRegistering(ctx context.Context, program, script string) (*agent.Process, error) {
	p, err := s.ServerNode.Start(ctx, agent.Command{Args: []string{"sh", "-ec", script}})
	if err != nil {
		return nil, err
	}
	return p, waitUntil(ctx, func() bool {
		entries, _ := s.registered(ctx, s.Host)
		return strings.Contains("\n"+strings.Join(entries, "\n"), "\n"+program)
	})
}

func (s *pairCheck) reportsQuota(ctx context.Context, version rig.Version) error {
	rquotad, err := s.startRegistering(ctx, "100011 1 udp", "exec rpc.rquotad --foreground")
	if err != nil {
		return err
	}
	s.Version = version
	m, err := s.MountAt(ctx, s.dir)
	if err != nil {
		return err
	}
	// The last line has the blocks in use, their limits, and the same for files.
	figures := func(n *rig.Node, user uint32, args ...string) (string, error) {
		out, err := n.Exec(ctx, agent.Command{Args: append([]string{"sh", "-c", `quota --no-wrap --hide-device "$@" | tail -1`, "sh"}, args...), User: user})
		return strings.Join(strings.Fields(out), " "), err
	}
	want, err := figures(s.ServerNode, 0, "--local-only", "--user", "1000")
	if err != nil {
		return err
	}
	got, err := figures(s.Client, 1000)
	return trace.Join(err,
		expect(got == want && strings.Contains(got, " 1500 "), "by version %s, quota shows %q on the client and %q on the server", version, got, want),
		m.Unmount(ctx), rquotad.Kill(ctx),
	)
}
