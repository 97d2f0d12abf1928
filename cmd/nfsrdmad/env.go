package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const environmentHelp = `Every flag can also come from the environment: --state-dir is NFSRDMAD_STATE_DIR.
The command line wins. Separate the values of a repeatable flag with commas.`

// applyEnvironment sets the flags that the command line has left alone. An empty
// variable counts as absent, as templates of units and containers need.
func applyEnvironment(cmd *cobra.Command, _ []string) (err error) {
	flags := cmd.Flags()
	flags.VisitAll(func(f *pflag.Flag) {
		name := "NFSRDMAD_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(name); err == nil && value != "" && !f.Changed && f.Name != "help" {
			if err = flags.Set(f.Name, value); err != nil {
				err = fmt.Errorf("%s in the environment: %w", name, err)
			}
		}
	})
	return err
}
