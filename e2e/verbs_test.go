//go:build e2e

package e2e

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

var verbsTests = sandbox.Build("verbs.test", "test", "-c", "-tags=verbs", sandbox.Module+"/backend/verbs")

// contract runs the tests of backend/verbs, which need a device, in the
// server's guest.
func (j *workloadRun) contract(ctx context.Context) error {
	program, err := verbsTests()
	if err != nil {
		return err
	}
	out, err := j.ServerNode.Exec(ctx, agent.Command{
		Args: []string{program, "-test.v"},
		Env: []string{
			"NFSRDMA_VERBS_ADDR=" + j.ServerNode.Addr.String(),
			fmt.Sprintf("NFSRDMA_VERBS_LINK=%s0 type %[1]s netdev eth0", j.fabric.Server),
		},
	})
	if err != nil {
		return err
	}
	return expect(strings.Contains(out, "--- PASS: TestContract "), "the contract did not run:\n%s", out)
}

// strictRegistration takes the way of iWARP cards, which neither software
// device needs: the sink of each RDMA Read is registered for just that Read.
func (j *workloadRun) strictRegistration(ctx context.Context) error {
	if err := j.Serve(ctx, "", "--strict-registration"); err != nil {
		return err
	}
	return j.matrix(ctx, 4*kib, 1, around(1, 128*kib, mib))
}

//go:embed testdata/no_relaxed_ordering.c
var noRelaxedOrderingSource []byte

// noRelaxedOrdering checks that the server asks for relaxed ordering for its bulk
// memory, and serves all the same when the driver refuses.
func (s *pairCheck) noRelaxedOrdering(ctx context.Context) error {
	source, library := filepath.Join(s.Host.Dir, "driver.c"), filepath.Join(s.Host.Dir, "driver.so")
	if err := os.WriteFile(source, noRelaxedOrderingSource, 0o644); err != nil {
		return err
	}
	if _, err := s.Host.Run(ctx, "gcc", "-shared", "-fPIC", "-o", library, source); err != nil {
		return err
	}
	o, err := s.launch(ctx, "export LD_PRELOAD="+library, 0)
	if err != nil {
		return err
	}
	return o.flood(ctx, 2, "refused relaxed ordering for a MiB or more")
}
