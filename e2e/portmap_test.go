//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// ownPortmapper has the server answer on port 111 itself.
func (s *pairCheck) ownPortmapper(ctx context.Context) error {
	if err := s.Serve(ctx, rig.Line(s.dir, trusting)); err != nil {
		return err
	}
	return s.withoutPorts(ctx)
}

// rpcbind has the server register with the system's portmapper, keep its place
// against a second server, and withdraw when it stops.
func (s *pairCheck) rpcbind(ctx context.Context) error {
	// The server that this kills may have had lock holders.
	if err := s.Replace(ctx, rig.Line(s.dir, trusting), "--grace-period", "1s"); err != nil {
		return err
	}
	rpcbind, err := s.Host.Start(ctx, agent.Command{Args: []string{"sh", "-ec", "mkdir -p /run/rpcbind; exec rpcbind -f"}})
	if err != nil {
		return err
	}
	if err := waitUntil(ctx, func() bool { _, err := s.registered(ctx, s.Host); return err == nil }); err != nil {
		return fmt.Errorf("rpcbind does not answer: %w\n%s", err, rpcbind.Stderr())
	}
	if err := s.Server.Start(ctx); err != nil {
		return err
	}
	if err := s.secondServer(ctx); err != nil {
		return err
	}
	if err := s.withoutPorts(ctx); err != nil {
		return err
	}
	if err := s.Daemon.Stop(ctx); err != nil {
		return err
	}
	left, err := s.registered(ctx, s.Host)
	if err != nil {
		return err
	}
	left = slices.DeleteFunc(left, func(entry string) bool { return strings.HasPrefix(entry, "100000 ") })
	return trace.Join(expect(len(left) == 0, "the server left its registrations behind: %q", left), rpcbind.Kill(ctx), s.Server.Start(ctx))
}

// secondServer starts and stops another server, on other ports.
func (s *pairCheck) secondServer(ctx context.Context) error {
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	p, err := s.Host.Start(ctx, agent.Command{Args: []string{
		binary, "serve", s.dir, "--backend", "off", "--tcp-port", "0", "--state-dir", s.Home + "/second-state",
	}})
	if err != nil {
		return err
	}
	if err := p.Until(ctx, func() bool { return strings.HasPrefix(p.Stdout(), "ready ") }); err != nil {
		return err
	}
	return trace.Join(s.expectRegistered(ctx, s.Host), (&rig.Daemon{Process: p}).Stop(ctx))
}

// registered returns "PROGRAM VERSION PROTOCOL PORT" for each entry that n gets
// from the server's portmapper.
func (s *pairCheck) registered(ctx context.Context, n *rig.Node) (entries []string, err error) {
	out, err := n.Run(ctx, "rpcinfo", "-p", s.ServerNode.Addr.String())
	for line := range strings.Lines(out) {
		if f := strings.Fields(line); len(f) >= 4 && f[0] != "program" {
			entries = append(entries, strings.Join(f[:4], " "))
		}
	}
	return entries, err
}

func (s *pairCheck) expectRegistered(ctx context.Context, n *rig.Node) error {
	entries, err := s.registered(ctx, n)
	if err != nil {
		return err
	}
	for _, want := range []string{"100000 2 udp 111", "100003 3 tcp 2049", "100005 3 tcp 2049", "100005 3 udp 2049", "100021 4 tcp 2049", "100227 3 tcp 2049"} {
		if !slices.Contains(entries, want) {
			return fmt.Errorf("rpcinfo -p lacks %q: %q", want, entries)
		}
	}
	return nil
}

// withoutPorts uses the server as an administrator would, naming no port.
func (s *pairCheck) withoutPorts(ctx context.Context) error {
	if err := trace.Join(s.expectRegistered(ctx, s.Client), s.Client.StartStatd(ctx)); err != nil {
		return err
	}
	host := s.ServerNode.Addr.String()
	exports, err := s.Client.Run(ctx, "showmount", "--no-headers", "-e", host)
	if err != nil {
		return err
	}
	if !slices.Equal(strings.Fields(exports), []string{s.dir, sandbox.Subnet.String()}) {
		return fmt.Errorf("showmount -e printed %q", exports)
	}
	// This asks in versions 3 and 4 of the protocol.
	if err := s.Client.RunAll(ctx, []string{"rpcinfo", host}, []string{"rpcinfo", "-T", "tcp", host, "nfs", "3"}); err != nil {
		return err
	}
	for _, way := range []struct {
		flags   []string
		version rig.Version
		proto   rig.Proto
	}{
		{[]string{"-t", "nfs", "-o", "rdma,vers=3"}, rig.V3, rig.RDMA},
		{[]string{"-o", "vers=3"}, rig.V3, rig.TCP},
		{nil, rig.V42, rig.TCP},
	} {
		m, err := s.Client.NewMountPoint(ctx)
		if err != nil {
			return err
		}
		if _, err := s.Client.Run(ctx, slices.Concat([]string{"mount"}, way.flags, []string{host + ":" + s.dir, m.Dir})...); err != nil {
			return err
		}
		name := "/by-" + string(way.proto)
		err = trace.Join(
			m.Expect(ctx, "vers="+string(way.version), "proto="+string(way.proto), "local_lock=none"),
			// Without a lock manager these would wait for ever.
			expectWork(ctx, s.Client, "ok ok", "lock", m.Dir+name),
			expectFile(ctx, s.ServerNode, s.dir+name, ""),
			m.Unmount(ctx),
		)
		if err != nil {
			return fmt.Errorf("mount %q: %w", way.flags, err)
		}
	}
	return nil
}
