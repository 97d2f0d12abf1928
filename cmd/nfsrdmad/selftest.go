package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/ops/selftest"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

type selftestOptions struct {
	selftest.Config
	backend daemon.Backend
	worker  bool
}

func newSelftestCommand() *cobra.Command {
	var o selftestOptions
	cmd := &cobra.Command{
		Use:   "selftest [HOST[:PATH] | URL]",
		Short: "Prove this host's RDMA devices, and print a report to paste",
		Long: `Selftest takes each port of each RDMA device through the provider's contract, in both modes
of registration. Then it serves a scratch export to itself, verifies I/O of all sizes, on
many connections and across reconnects, and measures rates. It can run beside a server.
Nobody else can reach the export, which lies in $TMPDIR and is removed.

None of that leaves the host. To try the cable, the switch and their MTU too, name a
HOST of the same fabric that serves NFS over RDMA. Nothing is changed there.

The report has no address and no host's name. The exit status is 0 if all that was
tested has passed, 2 if a step failed, and 1 if nothing could be tested.`,
		Example: `  nfsrdmad selftest
  nfsrdmad selftest other-server
  nfsrdmad selftest --device mlx5_0 --step reconnects`,
		Args: argumentCount(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if o.worker {
				return selftest.Work(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
			}
			return o.run(cmd, args)
		},
	}
	f := cmd.Flags()
	f.Var(newChoiceFlag(&o.backend, daemon.BackendAuto, daemon.BackendVerbs, daemon.BackendSoft), "backend", "auto is verbs; soft tests the provider that needs no device")
	f.StringSliceVar(&o.Devices, "device", nil, "test only the device `NAME`; repeatable")
	f.StringSliceVar(&o.Steps, "step", nil, "run only the step `NAME`, one of "+strings.Join(selftest.Steps(), ", ")+"; repeatable")
	f.DurationVar(&o.Timeout, "timeout", 30*time.Second, "fail a step that takes longer than `TIME`")
	f.BoolVar(&o.worker, "worker", false, "run the step that standard input describes")
	f.Lookup("worker").Hidden = true
	return cmd
}

func (o *selftestOptions) run(cmd *cobra.Command, args []string) (err error) {
	// The workers then run as serve does. This may start the program anew, and a failure only slows WRITE.
	_ = localfs.DropCapabilities()
	switch o.Soft = o.backend == daemon.BackendSoft; {
	case o.Timeout <= 0:
		return errors.New("--timeout must be more than zero, as in --timeout 30s")
	case o.Soft && len(o.Devices) > 0:
		return errors.New("--device goes with --backend verbs")
	case len(args) > 0:
		peer := doctorOptions{serve: serveOptions{Config: daemon.Defaults()}, portmapPort: portmap.Port}
		if o.Peer, err = peer.target(args[0]); err != nil {
			return fmt.Errorf("%q is not a server; write HOST, HOST:/PATH or nfs+rdma://HOST:PORT/PATH?mountport=N", args[0])
		}
		if o.Peer.MountPort != 0 {
			o.Peer.PortmapPort = 0 // it would only be asked for that port
		}
	}
	o.Worker = func() *exec.Cmd {
		// This path still leads to the running program after an upgrade.
		return &exec.Cmd{Path: "/proc/self/exe", Args: []string{os.Args[0], cmd.Name(), "--worker"}}
	}
	stderr := cmd.ErrOrStderr()
	if isTerminal(stderr) {
		o.Progress = func(step string) { fmt.Fprint(stderr, eraseLine, "testing: ", step) }
	}
	report, err := selftest.Run(cmd.Context(), o.Config)
	if o.Progress != nil {
		fmt.Fprint(stderr, eraseLine)
	}
	if cmd.Context().Err() != nil {
		return errInterrupted
	}
	if err == nil {
		_, err = io.WriteString(cmd.OutOrStdout(), report.Text(version()))
	}
	switch {
	case err != nil:
		return err
	case report.Any(selftest.Failed):
		return errFindings
	case !report.Any(selftest.Passed):
		return errors.New("nothing could be tested")
	}
	return nil
}
