// Nfsrdmad serves directories by NFS over RDMA and TCP, and is a small client
// for both. Run it with --help for its subcommands.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/kerberos"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if err := newRootCommand().ExecuteContext(ctx); errors.Is(err, errFindings) {
		os.Exit(findingsStatus)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "nfsrdmad:", err)
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:               "nfsrdmad",
		Short:             "An NFS server for RDMA and TCP, in user space",
		Long:              "An NFS server for RDMA and TCP, in user space.\n\n" + environmentHelp,
		PersistentPreRunE: applyEnvironment,
		SilenceErrors:     true,
		SilenceUsage:      true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	root.AddCommand(
		newServeCommand(),
		newLsCommand(),
		newCpCommand(),
		newPingCommand(),
		newBenchCommand(),
		newExportsCommand(exports.Config{Kerberos: kerberos.Built}),
		newDoctorCommand(),
		newSelftestCommand(),
		newStatusCommand(),
		newTopCommand(),
		newLimitCommand(),
		newLocksCommand(),
		newClusterCommand(),
		newReloadCommand(),
		newVersionCommand(),
		newManualCommand(),
	)
	return root
}
