package main

import (
	"fmt"
	"io"
	"net/netip"
	"path/filepath"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

func newLocksCommand() *cobra.Command {
	cmd := withReport(&cobra.Command{
		Use:   "locks",
		Short: "List who holds file locks, and who waits for them",
		Long: `List who holds file locks on the running server, and who waits for them.

PROCESS is the number that the client gives the lock's owner. From Linux that is
not a process id; run lslocks on the client to find the program.`,
		Args: cobra.NoArgs,
	}, admin.ListLocks, printLocks)
	cmd.AddCommand(
		onServer(&cobra.Command{
			Use:   "release ADDRESS",
			Short: "Free the locks of a client that will not come back",
			Long: `Free the locks of a client that will not come back.

The client is not told. If it is still running, its programs go on as if they held
their locks, so switch it off first.`,
			Args: cobra.ExactArgs(1),
		}, releaseLocks),
		onServer(&cobra.Command{
			Use:   "adopt STATE-DIR",
			Short: "Take over the lock holders of a dead server",
			Long: `Take over the lock holders of a dead server, whose state is in STATE-DIR.

Give this host the dead server's address first. Its clients are notified from that
address, and all new locks wait for a grace period while they reclaim theirs.`,
			Args: cobra.ExactArgs(1),
		}, adoptLocks),
	)
	return cmd
}

func releaseLocks(cmd *cobra.Command, stateDir string, args []string) error {
	client, err := netip.ParseAddr(args[0])
	if err != nil {
		return fmt.Errorf("%q is not an IP address; take one from the column CLIENT of 'nfsrdmad locks'", args[0])
	}
	n, err := admin.ReleaseLocks(cmd.Context(), stateDir, client.Unmap())
	if err == nil {
		fmt.Fprintf(cmd.OutOrStdout(), "Locks and waiters released: %d\n", n)
	}
	return err
}

func adoptLocks(cmd *cobra.Command, stateDir string, args []string) error {
	from, err := filepath.Abs(args[0])
	if err != nil {
		return err
	}
	a, err := admin.AdoptLocks(cmd.Context(), stateDir, from)
	out := cmd.OutOrStdout()
	switch {
	case err != nil:
		return err
	case a.Clients > 0:
		fmt.Fprintf(out, "Clients adopted: %d. New locks wait for %.0f s while they reclaim theirs.\n", a.Clients, a.GraceSeconds)
	case len(a.Missing) > 0:
		return fmt.Errorf("the holders know that server as %s; give this host the address, and try again", joinAddresses(a.Missing))
	default:
		fmt.Fprintln(out, "That server has no lock holders on record.")
	}
	if len(a.Missing) > 0 {
		fmt.Fprintf(out, "The clients of %s stay on its record, since this host lacks the address.\n", joinAddresses(a.Missing))
	}
	return nil
}

func joinAddresses(addrs []netip.Addr) string { return strings.Trim(fmt.Sprint(addrs), "[]") }

func printLocks(out io.Writer, r *admin.LockReport) error {
	if r.Unavailable != "" {
		fmt.Fprintf(out, "Clients cannot lock: %s.\n", r.Unavailable)
	}
	if len(r.Reclaiming) > 0 {
		fmt.Fprintf(out, "New locks wait for %.0f s more, while these clients reclaim theirs: %s\n", r.GraceSeconds, joinAddresses(r.Reclaiming))
	}
	if len(r.Locks) == 0 {
		_, err := fmt.Fprintln(out, "No locks are held.")
		return err
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "STATE\tMODE\tRANGE\tCLIENT\tNAME\tPROCESS\tPATH")
	for _, l := range r.Locks {
		state, mode, last, path := "held", l.Mode, "end", activity.Printable(l.Path)
		if l.Waiting {
			state = "waiting"
		}
		if l.Access != "" {
			mode = fmt.Sprintf("%s,deny-%s", l.Access, l.Deny)
		}
		if l.Length > 0 {
			last = fmt.Sprint(l.Offset + l.Length - 1)
		}
		if l.Path == "" {
			path = fmt.Sprintf("(inode %d)", l.Inode)
		}
		fmt.Fprintf(w, "%s\t%s\t%d-%s\t%s\t%s\t%d\t%s\n", state, mode, l.Offset, last, l.Client, activity.Printable(l.Name), l.Process, path)
	}
	return w.Flush()
}
