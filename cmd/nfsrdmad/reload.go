package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

func newReloadCommand() *cobra.Command {
	return onServer(&cobra.Command{
		Use:   "reload",
		Short: "Make the running server read its exports file again",
		Long: `Make the running server read its exports file again, as SIGHUP does.
The new exports apply to mounted clients at once. A bad file changes nothing.`,
		Args: cobra.NoArgs,
	}, func(cmd *cobra.Command, stateDir string, _ []string) error {
		warnings, err := admin.Reload(cmd.Context(), stateDir)
		for _, w := range warnings {
			fmt.Fprintln(cmd.ErrOrStderr(), w)
		}
		return err
	})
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
