package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

// takeInterval is how often 'cluster take --wait' asks again.
const takeInterval = 500 * time.Millisecond

func newClusterCommand() *cobra.Command {
	cmd := withReport(&cobra.Command{
		Use:   "cluster",
		Short: "List the servers that share --cluster-dir, and move addresses between them",
		Long: `List the servers that share --cluster-dir, and the addresses that their clients have mounted.

New locks wait on all of them while any is recovering or gone. The clients of one that
is gone wait for 'nfsrdmad cluster take', or for a server's host to get their address.`,
		Args: cobra.NoArgs,
	}, admin.ReadCluster, printCluster)
	var wait time.Duration
	take := onAddress(&cobra.Command{
		Use:   "take ADDRESS",
		Short: "Take over the clients that have mounted an address",
		Long: `Take over the clients that have mounted an address, from a server that has released it or died.

Add the address to this host right afterwards. Its clients have one grace period to reclaim
their locks, and new locks wait meanwhile on all servers.`,
	}, func(cmd *cobra.Command, stateDir string, addr netip.Addr) error {
		return takeAddress(cmd, stateDir, addr, time.Now().Add(wait))
	})
	take.Flags().DurationVar(&wait, "wait", 0, "wait up to `TIME` for the filesystem to drop a dead server's locks")
	cmd.AddCommand(take,
		onAddress(&cobra.Command{
			Use:   "release ADDRESS",
			Short: "Leave the clients of an address to another server",
			Long: `Leave the clients of an address to another server, and go on serving all others.

This server refuses the address until it takes it again. New locks wait on all servers
until one has taken it, and its clients have reclaimed theirs.`,
		}, func(cmd *cobra.Command, stateDir string, addr netip.Addr) error {
			return admin.ReleaseAddress(cmd.Context(), stateDir, addr)
		}),
		onAddress(&cobra.Command{
			Use:   "serves ADDRESS",
			Short: "Print yes or no: whether this server serves an address",
		}, func(cmd *cobra.Command, stateDir string, addr netip.Addr) error {
			serves, err := admin.ServesAddress(cmd.Context(), stateDir, addr)
			if err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), map[bool]string{true: "yes", false: "no"}[serves])
			}
			return err
		}),
	)
	return cmd
}

func onAddress(cmd *cobra.Command, run func(cmd *cobra.Command, stateDir string, addr netip.Addr) error) *cobra.Command {
	cmd.Args = cobra.ExactArgs(1)
	return onServer(cmd, func(cmd *cobra.Command, stateDir string, args []string) error {
		addr, err := netip.ParseAddr(args[0])
		if err != nil {
			return fmt.Errorf("%q is not an IP address; name one that clients mount", args[0])
		}
		return run(cmd, stateDir, addr.Unmap())
	})
}

func takeAddress(cmd *cobra.Command, stateDir string, addr netip.Addr, deadline time.Time) error {
	for {
		t, err := admin.TakeAddress(cmd.Context(), stateDir, addr)
		switch {
		case err != nil:
			return err
		case t.HeldBy == "" && t.Clients == 0:
			fmt.Fprintf(cmd.OutOrStdout(), "%v is served here. No clients were left to adopt.\n", addr)
			return nil
		case t.HeldBy == "":
			fmt.Fprintf(cmd.OutOrStdout(), "%v is served here. Clients adopted: %d. New locks wait for up to %.0f s while they reclaim theirs.\n", addr, t.Clients, t.GraceSeconds)
			return nil
		case time.Now().After(deadline):
			return fmt.Errorf("%s still has clients of %v; run 'nfsrdmad cluster release %[2]v' there, or if it is dead, wait until the filesystem has dropped its locks",
				activity.Printable(t.HeldBy), addr)
		}
		select {
		case <-cmd.Context().Done():
			return cmd.Context().Err()
		case <-time.After(takeInterval):
		}
	}
}

func printCluster(out io.Writer, r *admin.ClusterReport) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "MEMBER\tSTATE\tCLIENTS OF")
	for _, m := range r.Members {
		name := activity.Printable(m.Name)
		if m.Self {
			name += " (this server)"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\n", name, m.State, cmp.Or(joinAddresses(m.Addresses), "-"))
	}
	if len(r.Released) > 0 {
		fmt.Fprintf(w, "\nThis server has released: %s\n", joinAddresses(r.Released))
	}
	return w.Flush()
}
