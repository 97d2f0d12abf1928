//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestDoctor causes faults, and expects doctor to name them and nothing else.
// The last three checks leave the guests unfit for those before them.
func TestDoctor(t *testing.T) {
	if !ours() {
		t.Skip("is about nfsrdmad's own commands")
	}
	s := newSession(t, true, func(ctx context.Context, r *rig.Rig) (*doctorRig, error) {
		spare, err := r.NewDisk(spareDiskMiB, rig.Ext4)
		if err != nil {
			return nil, err
		}
		p, err := r.Pair(ctx, rig.OverRXE, kernel.Linux612, spare)
		if err != nil {
			return nil, err
		}
		c := &doctorRig{Pair: p, dir: p.Daemon.Dir, server: p.ServerNode.Addr.String()}
		return c, p.ServerNode.WriteFile(ctx, c.dir+"/sample", string(randomBytes(mib)))
	})
	for _, check := range []struct {
		name string
		run  func(*doctorRig, context.Context) error
	}{
		{"healthy", (*doctorRig).healthy},
		{"tcp-mount", (*doctorRig).tcpMount},
		{"rpcrdma", (*doctorRig).rpcrdma},
		{"switch-mtu", (*doctorRig).switchMTU},
		{"server-mtu", (*doctorRig).serverMTU},
		{"dead-link", (*doctorRig).deadLink},
		{"lost-calls", (*doctorRig).lostCalls},
		{"lost-bursts", (*doctorRig).lostBursts},
		{"hung-disk", (*doctorRig).hungDisk},
		{"wrong-names", (*doctorRig).wrongNames},
		{"second-server", (*doctorRig).secondServer},
		{"full-server", (*doctorRig).fullServer},
		{"stopped-server", (*doctorRig).stoppedServer},
		{"unwilling-server", (*doctorRig).unwillingServer},
		{"only-nfs4", (*doctorRig).onlyNFS4},
		{"device-access", (*doctorRig).deviceAccess},
		{"storage", (*doctorRig).storage},
		{"other-servers", (*doctorRig).otherServers},
		{"roce-filtered", (*doctorRig).roceFiltered},
		{"locks", (*doctorRig).besideLockd},
		{"fabrics", (*doctorRig).fabrics}, // it leaves the client on siw
		{"no-device", (*doctorRig).loseDevice},
	} {
		s.run(t, check.name, func(ctx context.Context, c *doctorRig) error { return check.run(c, ctx) })
	}
}

func (c *doctorRig) healthy(ctx context.Context) error {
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
		return trace.Join(err,
			expect(counters.ReadChunks > 0 && counters.WriteChunks > 0 && counters.Errors == 0, "the server's counters are %+v", counters),
			expect(strings.Count(fmt.Sprint(report.Checks), "1 MiB") == 2, "1 MiB did not go each way: %+v", report.Checks),
			// Nor is the server a clash for a user who cannot ask it, or see its sockets.
			doctorRun{node: c.ServerNode, args: []string{"--state-dir", "/tmp/elsewhere"}, user: 1000}.step(ctx)(),
		)
	})
}
