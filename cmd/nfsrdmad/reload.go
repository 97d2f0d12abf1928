package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

func newReloadCommand() *cobra.Command {
	return onServer(&cobra.Command{
		Use:   "reload",
		Short: "Make the running server read its exports file again",
		Long: `Make the running server read its exports file again, as SIGHUP does.
The new exports apply to mounted clients at once. A bad file changes nothing.

When reload succeeds, an export that was removed holds nothing, so its disk can be
unmounted. Its clients' locks, opens and delegations end, and reload lists them. It
fails if that disk has not answered after 30 seconds.`,
		Args: cobra.NoArgs,
	}, func(cmd *cobra.Command, stateDir string, _ []string) error {
		r, err := admin.Reload(cmd.Context(), stateDir)
		if err != nil {
			return err
		}
		for _, w := range r.Warnings {
			fmt.Fprintln(cmd.ErrOrStderr(), w)
		}
		if err = writeLosses(cmd.OutOrStdout(), r.Losses); len(r.Busy) > 0 {
			return fmt.Errorf("the exports are applied, but files in %s are still open, since the disk does not answer; "+
				"'nfsrdmad status' has a note until they are closed", strings.Join(r.Busy, ", "))
		}
		return err
	})
}

func writeLosses(out io.Writer, losses []admin.Loss) error {
	if len(losses) == 0 {
		return nil
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "These ended with their exports:\nEXPORT\tCLIENT\tNFS\tLOCKS\tOPENS\tDELEGATIONS\tNAME")
	for _, l := range losses {
		fmt.Fprintf(w, "%s\t%v\t%s\t%d\t%d\t%d\t%s\n", l.Export, l.Client, l.Version, l.Locks, l.Opens, l.Delegations, l.Name)
	}
	return w.Flush()
}

// onServer makes cmd run with the state directory of the server that it is for.
func onServer(cmd *cobra.Command, run func(cmd *cobra.Command, stateDir string, args []string) error) *cobra.Command {
	var flag string
	registerStateDir(cmd, &flag)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		stateDir, err := resolveStateDir(flag)
		if err != nil {
			return err
		}
		return run(cmd, stateDir, args)
	}
	return cmd
}

func registerStateDir(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "state-dir", "", "the server's state is in `DIR` (default: /var/lib/nfsrdmad as root, else under XDG_STATE_HOME)")
}

func resolveStateDir(flag string) (string, error) {
	if flag != "" {
		return flag, nil
	}
	return state.DefaultDir()
}
