//go:build e2e

package e2e

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// A selftestRun is a way to run selftest.
type selftestRun struct {
	node *rig.Node
	args []string
	// wrapper is a command that runs it.
	wrapper []string
}

// reports is a step that expects an exit status, and a report that matches each pattern.
// It also expects no address there, and no scratch directory afterwards.
func (v selftestRun) reports(ctx context.Context, status int, patterns ...string) func() error {
	return trace.Step(func() error {
		binary, err := rig.Binary()
		if err != nil {
			return err
		}
		out, err := v.node.Exec(ctx, agent.Command{Args: slices.Concat(v.wrapper, []string{binary, "selftest", generousWait}, v.args)})
		if exit, ok := errors.AsType[*agent.ExitError](err); ok && exit.How == fmt.Sprint("exit status ", status) {
			err = nil
		} else if err == nil && status != 0 {
			err = fmt.Errorf("selftest succeeds:\n%s", out)
		}
		left, listErr := v.node.Run(ctx, "ls", "/tmp")
		network := strings.TrimSuffix(sandbox.Subnet.Addr().String(), "0")
		errs := []error{err, listErr,
			expect(!strings.Contains(left, "selftest"), "/tmp holds %s", left),
			expect(!strings.Contains(out, network), "the report has an address:\n%s", out),
		}
		for _, p := range patterns {
			errs = append(errs, expect(regexp.MustCompile(p).MatchString(out), "the report does not match %s:\n%s", p, out))
		}
		return trace.Join(errs...)
	})
}

// selftest runs beside the server, which must not notice.
func (j *workloadRun) selftest(ctx context.Context) error {
	run, verdict := selftestRun{node: j.ServerNode}, "passed within this host"
	steps := []string{"connect", "contract", "contract-strict", "sizes", "sizes-strict", "connections", "reconnects", "rates"}
	if !j.full {
		steps, verdict = []string{"sizes", "reconnects"}, "passed sizes, reconnects;"
		run.args = []string{"--step", strings.Join(steps, ",")}
	}
	passed := []string{fmt.Sprintf(`(?m)^  %s0: %s`, j.fabric.Server, verdict)}
	for _, step := range steps {
		passed = append(passed, `(?m)^  `+step+` +passed`)
	}
	before, err := j.counters(ctx)
	if err != nil {
		return err
	}
	if err := run.reports(ctx, 0, passed...)(); err != nil {
		return err
	}
	after, err := j.counters(ctx)
	return trace.Join(err, expect(after == before, "the server's counters went from %+v to %+v", before, after))
}

// selftestLink tries the link to the server, first as it is, and then through a switch with a smaller MTU.
func (j *workloadRun) selftestLink(ctx context.Context) error {
	c := &doctorRig{Pair: j.Pair}
	good := selftestRun{node: j.Client, args: []string{"--step", "link", j.ServerNode.Addr.String()}}
	bad := good
	bad.args = append([]string{"--timeout=24s"}, good.args...)
	return trace.InTurn(
		func() error { return j.ServerNode.WriteFile(ctx, j.stored+"/../sample", string(randomBytes(mib))) },
		good.reports(ctx, 0, `link +passed .* and from it`),
		c.setSwitch(ctx, "mtu 1500"),
		bad.reports(ctx, 2, `link +FAILED .* wrong MTU`, `rxe0: FAILED at link\n`),
		c.setSwitch(ctx, fmt.Sprint("mtu ", sandbox.MTU)),
	)
}

//go:embed testdata/short_writes.c
var shortWritesSource []byte

// selftestFaulty gives selftest a device that loses data in silence.
func (j *workloadRun) selftestFaulty(ctx context.Context) error {
	source, library := filepath.Join(j.Host.Dir, "faulty.c"), filepath.Join(j.Host.Dir, "faulty.so")
	if err := os.WriteFile(source, shortWritesSource, 0o644); err != nil {
		return err
	}
	if _, err := j.Host.Run(ctx, "gcc", "-shared", "-fPIC", "-o", library, source); err != nil {
		return err
	}
	faulty := selftestRun{node: j.ServerNode, args: []string{"--step", "sizes"}, wrapper: []string{"env", "LD_PRELOAD=" + library}}
	err := faulty.reports(ctx, 2, `sizes +FAILED .* READ of \d+ bytes: wrong data`, `rxe0: FAILED at sizes\n`)()
	if err != nil || !long() {
		return err
	}
	faulty.args = []string{"--step", "contract"}
	return faulty.reports(ctx, 2, `contract +FAILED .* Write: placed data`, `rxe0: FAILED at contract\n`)()
}

// selftestUser runs without root. Too little locked memory is not the device's fault.
func (j *workloadRun) selftestUser(ctx context.Context) error {
	within := func(mebibytes int, step string) selftestRun {
		return selftestRun{node: j.ServerNode, args: []string{"--step", step}, wrapper: []string{
			"prlimit", fmt.Sprint("--memlock=", mebibytes*mib), "setpriv", "--reuid=1000", "--regid=1000", "--clear-groups",
		}}
	}
	step := "connect"
	if long() {
		step = "connections"
	}
	return trace.InTurn(within(8, step).reports(ctx, 1, `\A\z`), within(256, step).reports(ctx, 0, step+` +passed`))
}
