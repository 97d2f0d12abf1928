//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

// TestDoctor causes faults, and expects doctor to name them and nothing else.
// The last three checks leave the guests unfit for those before them.
func TestDoctor(t *testing.T) {
	if !ours() {
		t.Skip("is about nfsrdmad's own commands")
	}
	s := newSession(t, true, func(ctx context.Context, r *rig.Rig) (*clinic, error) {
		spare, err := r.NewDisk(spareDiskMiB, rig.Ext4)
		if err != nil {
			return nil, err
		}
		p, err := r.Pair(ctx, rig.OverRXE, kernel.Linux612, spare)
		if err != nil {
			return nil, err
		}
		c := &clinic{Pair: p, dir: p.Daemon.Dir, server: p.ServerNode.Addr.String()}
		return c, p.ServerNode.WriteFile(ctx, c.dir+"/sample", string(randomBytes(mib)))
	})
	for _, check := range []struct {
		name string
		run  func(*clinic, context.Context) error
	}{
		{"healthy", (*clinic).healthy},
		{"tcp-mount", (*clinic).tcpMount},
		{"rpcrdma", (*clinic).rpcrdma},
		{"switch-mtu", (*clinic).switchMTU},
		{"server-mtu", (*clinic).serverMTU},
		{"dead-link", (*clinic).deadLink},
		{"lost-calls", (*clinic).lostCalls},
		{"lost-bursts", (*clinic).lostBursts},
		{"hung-disk", (*clinic).hungDisk},
		{"wrong-names", (*clinic).wrongNames},
		{"second-server", (*clinic).secondServer},
		{"full-server", (*clinic).fullServer},
		{"stopped-server", (*clinic).stoppedServer},
		{"unwilling-server", (*clinic).unwillingServer},
		{"device-access", (*clinic).deviceAccess},
		{"storage", (*clinic).storage},
		{"other-servers", (*clinic).otherServers},
		{"roce-filtered", (*clinic).roceFiltered},
		{"fabrics", (*clinic).fabrics},
		{"locks", (*clinic).besideLockd},
		{"no-device", (*clinic).loseDevice},
	} {
		s.run(t, check.name, func(ctx context.Context, c *clinic) error { return check.run(c, ctx) })
	}
}

func (c *clinic) healthy(ctx context.Context) error {
	const state = "find " + rig.DiskDir + ` -printf '%p %s %m %T@ %C@\n'; showmount -a 127.0.0.1; ` + listModules
	return unchanged(ctx, c.ServerNode, state, func() error {
		if _, err := c.onServer().passes(ctx); err != nil {
			return err
		}
		report, err := c.fromClient(c.server).passes(ctx)
		if err != nil {
			return err
		}
		counters, err := c.Daemon.Counters(ctx)
		return errors.Join(err,
			expect(counters.ReadChunks > 0 && counters.WriteChunks > 0 && counters.Errors == 0, "the server's counters are %+v", counters),
			expect(strings.Count(fmt.Sprint(report.Checks), "1 MiB") == 2, "1 MiB did not go each way: %+v", report.Checks),
			// Nor is the server a clash for a user who cannot ask it, or see its sockets.
			exam{node: c.ServerNode, args: []string{"--state-dir", "/tmp/elsewhere"}, user: 1000}.step(ctx)(),
		)
	})
}
