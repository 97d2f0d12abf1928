package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/kerberos"
)

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version, and the backends and security flavors that are built in",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			backends := "soft"
			if verbs.Built {
				backends += ",verbs"
			}
			flavors := "sys"
			if kerberos.Built {
				flavors += ",krb5,krb5i,krb5p"
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "nfsrdmad %s %s %s/%s backends=%s sec=%s\n",
				version(), runtime.Version(), runtime.GOOS, runtime.GOARCH, backends, flavors)
			return err
		},
	}
}

// release is set by the linker, in scripts/dist.
var release string

// version is the release, or what the Go toolchain stamped from a tag or a commit.
func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
