package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

func newReloadCommand() *cobra.Command {
	var stateDir string
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Make the running server read its exports file again",
		Long: `Make the running server read its exports file again, as SIGHUP does.
The new exports apply to mounted clients at once. A bad file changes nothing.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			dir, err := resolveStateDir(stateDir)
			if err != nil {
				return err
			}
			warnings, err := admin.Reload(cmd.Context(), dir)
			for _, w := range warnings {
				fmt.Fprintln(cmd.ErrOrStderr(), w)
			}
			return err
		},
	}
	registerStateDir(cmd, &stateDir)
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
