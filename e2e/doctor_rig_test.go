//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// A doctorRig is a healthy pair, and each check leaves its server running.
type doctorRig struct {
	*rig.Pair
	dir, server string
}

// A doctorRun is a way to run doctor.
type doctorRun struct {
	node *rig.Node
	args []string
	// setup is a script that runs first, in a mount namespace of its own.
	setup   string
	user    int
	program sandbox.Program
}

// Where an answer is sure to come, the wait for it is generous. Where one is sure
// not to, the test sits the wait out.
const (
	generousWait = "--timeout=2m"
	briefWait    = "--timeout=8s"
)

func (c *doctorRig) onServer(args ...string) doctorRun {
	return doctorRun{node: c.ServerNode, args: append([]string{"--state-dir", c.Daemon.StateDir}, args...)}
}

func (c *doctorRig) fromClient(args ...string) doctorRun {
	return doctorRun{node: c.Client, args: args}
}

func (v doctorRun) after(setup string) doctorRun { v.setup = setup; return v }

func (v doctorRun) run(ctx context.Context, format ...string) (string, error) {
	if v.program == nil {
		v.program = rig.Binary
	}
	binary, err := v.program()
	if err != nil {
		return "", err
	}
	args := slices.Concat([]string{binary, "doctor", "--module-dir", guestModules, generousWait}, format, v.args)
	if v.setup != "" || v.user != 0 {
		script := fmt.Sprintf("%s\nexec setpriv --reuid=%d --regid=%[2]d --clear-groups \"$@\"", v.setup, v.user)
		args = append([]string{"unshare", "--mount", "--propagation", "unchanged", "sh", "-ec", script, "sh"}, args...)
	}
	return v.node.Run(ctx, args...)
}

const guestModules = "/run/kernel/lib/modules"

// without hides a module from the list of those that are installed.
func (v doctorRun) without(module string) doctorRun {
	return v.after(fmt.Sprintf(`dep=%s/$(uname -r)/modules.dep; sed '/%s.ko:/d' $dep >/tmp/dep; mount --bind /tmp/dep $dep`, guestModules, module))
}

// finds expects exactly these findings, and the exit status that goes with them.
func (v doctorRun) finds(ctx context.Context, want ...doctor.ID) (*doctor.Report, error) {
	out, err := v.run(ctx, "--json", "--strict")
	exit, _ := errors.AsType[*agent.ExitError](err)
	var report doctor.Report
	if bad := json.Unmarshal([]byte(out), &report); bad != nil || err != nil && exit == nil {
		return nil, trace.Join(err, bad)
	}
	var got []doctor.ID
	for _, f := range report.Findings {
		got = append(got, f.ID)
	}
	return &report, trace.Join(
		expect(slices.Equal(got, want), "doctor %q finds %v, want %v:\n%s", v.args, got, want, out),
		expect(len(got) == 0 && exit == nil || len(got) > 0 && exit != nil && exit.How == "exit status 2", "doctor %q finds %v, and ends with %v", v.args, got, exit),
	)
}

// fixStep is a step that expects one finding, runs the commands of one of its
// fixes, and then expects none.
func (v doctorRun) fixStep(ctx context.Context, id doctor.ID, fix int) func() error {
	return trace.Step(func() error {
		report, err := v.finds(ctx, id)
		if err != nil {
			return err
		}
		v.args = append(slices.Clip(v.args), generousWait)
		return trace.InTurn(shellStep(ctx, v.node, strings.Join(report.Findings[0].Fixes[fix].Commands, "\n")), v.step(ctx))
	})
}

// passes expects no finding, and that no check was skipped.
func (v doctorRun) passes(ctx context.Context) (*doctor.Report, error) {
	report, err := v.finds(ctx)
	if err != nil {
		return nil, err
	}
	for _, check := range report.Checks {
		err = trace.Join(err, expect(check.Status == doctor.OK, "doctor %q has %+v", v.args, check))
	}
	return report, err
}

func shellStep(ctx context.Context, n *rig.Node, script string, args ...string) func() error {
	return trace.Step(func() error {
		_, err := n.Shell(ctx, script, args...)
		return err
	})
}

func (v doctorRun) step(ctx context.Context, want ...doctor.ID) func() error {
	return trace.Step(func() error {
		_, err := v.finds(ctx, want...)
		return err
	})
}

// unchanged expects a script to print the same before and after f.
func unchanged(ctx context.Context, n *rig.Node, script string, f func() error) error {
	before, err := n.Shell(ctx, script)
	if err == nil {
		err = f()
	}
	if err != nil {
		return err
	}
	after, err := n.Shell(ctx, script)
	return trace.Join(err, expect(before == after, "doctor has changed\n%s\nto\n%s", before, after))
}

const listModules = "cut -d' ' -f1 /proc/modules"

// stopped runs steps while the server is not running.
func (c *doctorRig) stopped(ctx context.Context, steps ...func() error) error {
	return trace.InTurn(slices.Concat([]func() error{func() error { return c.Daemon.Stop(ctx) }}, steps, []func() error{func() error { return c.Daemon.Start(ctx) }})...)
}

// during runs steps while a script, which gets the binary as $1, is a server on the server's guest.
func (c *doctorRig) during(ctx context.Context, script string, steps ...func() error) error {
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	p, err := c.ServerNode.Start(ctx, agent.Command{Args: []string{"sh", "-ec", script, "sh", binary}})
	if err != nil {
		return err
	}
	if err := p.Until(ctx, func() bool { return strings.Contains(p.Stdout(), "ready") }); err != nil {
		return err
	}
	return trace.InTurn(append(steps, func() error { return p.Kill(ctx) })...)
}

// What a second server on the guest has for its own.
const (
	secondState    = rig.DiskDir + "/second"
	secondRDMAPort = rig.RDMAPort + 1
	secondTCPPort  = rig.TCPPort + 1
)

// beside runs steps while a second server runs, with these arguments of serve.
func (c *doctorRig) beside(ctx context.Context, args string, steps ...func() error) error {
	const script = `exec "$1" serve --portmap off --state-dir %s --rdma-port %d --tcp-port %d %s`
	return c.during(ctx, fmt.Sprintf(script, secondState, secondRDMAPort, secondTCPPort, args), steps...)
}

func (c *doctorRig) onSecond() doctorRun {
	return doctorRun{node: c.ServerNode, args: []string{"--state-dir", secondState, "--portmap", "off"}}
}

// url names the server's guest, and leaves it to doctor to choose an export.
func (c *doctorRig) url(rdmaPort, mountPort int) string {
	return fmt.Sprintf("nfs+rdma://%s:%d/?mountport=%d", c.server, rdmaPort, mountPort)
}

// admitting returns the arguments of serve that export a directory to the guests.
func admitting(dir string) string { return fmt.Sprint(dir, " --allow ", sandbox.Subnet) }
