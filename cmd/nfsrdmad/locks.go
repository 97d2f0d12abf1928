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
The delegations of NFSv4 clients follow.

PROCESS is the number that an NFSv3 client gives the lock's owner. From Linux that
is not a process id; run lslocks on the client to find the program.`,
		Args: cobra.NoArgs,
	}, admin.ListLocks, printLocks)
	cmd.AddCommand(
		onServer(&cobra.Command{
			Use:   "release ADDRESS",
			Short: "Free the locks of a client that will not come back",
			Long: `Free the locks of a client that will not come back.

The client is not told. If it is still running, its programs go on as if they held
their locks, so switch it off first. An NFSv4 client loses its opens and
delegations too.`,
			Args: cobra.ExactArgs(1),
		}, releaseLocks),
		onServer(&cobra.Command{
			Use:   "adopt STATE-DIR [ADDRESS...]",
			Short: "Take over the lock holders of a dead server",
			Long: `Take over the lock holders of a dead server, whose state is in STATE-DIR.

It takes those who mounted an address that this host has, or one that is named. Name
the address, and add it to this host only afterwards: an NFSv4 client reclaims as soon as
it gets through, and loses its locks if it is not expected. All new locks then wait for
a grace period.`,
			Args: cobra.MinimumNArgs(1),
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
	order := admin.AdoptionOrder{StateDir: from}
	for _, arg := range args[1:] {
		addr, err := netip.ParseAddr(arg)
		if err != nil {
			return fmt.Errorf("%q is not an IP address; name one that the dead server's clients mounted", arg)
		}
		order.Coming = append(order.Coming, addr.Unmap().WithZone(""))
	}
	a, err := admin.AdoptLocks(cmd.Context(), stateDir, order)
	out := cmd.OutOrStdout()
	switch {
	case err != nil:
		return err
	case a.Clients > 0:
		fmt.Fprintf(out, "Clients adopted: %d. New locks wait for %.0f s while they reclaim theirs.\n", a.Clients, a.GraceSeconds)
	case len(a.Missing) > 0:
		return fmt.Errorf("the holders know that server as %s; name the address too, and try again", joinAddresses(a.Missing))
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
		fmt.Fprintf(out, "NFSv3 clients cannot lock: %s.\n", r.Unavailable)
	}
	if r.Cluster != "" {
		fmt.Fprintf(out, "In the cluster, %s.\n", r.Cluster)
	}
	if len(r.Reclaiming) > 0 {
		fmt.Fprintf(out, "New locks wait for %.0f s more, while these clients reclaim theirs: %s\n", r.GraceSeconds, joinAddresses(r.Reclaiming))
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if len(r.Locks) == 0 {
		fmt.Fprintln(w, "No locks are held.")
	} else {
		fmt.Fprintln(w, "STATE\tMODE\tRANGE\tCLIENT\tNAME\tPROCESS\tNFS\tPATH")
	}
	for _, l := range r.Locks {
		state, mode, last, process := "held", l.Mode, "end", fmt.Sprint(l.Process)
		if l.Waiting {
			state = "waiting"
		}
		if l.Access != "" {
			mode = fmt.Sprintf("%s,deny-%s", l.Access, l.Deny)
		}
		if l.Length > 0 {
			last = fmt.Sprint(l.Offset + l.Length - 1)
		}
		if l.Version == "4" {
			process = "-"
		}
		fmt.Fprintf(w, "%s\t%s\t%d-%s\t%s\t%s\t%s\t%s\t%s\n", state, mode, l.Offset, last, l.Client, activity.Printable(l.Name), process, l.Version, fileName(l.Path, l.Inode))
	}
	if len(r.Delegations) > 0 {
		fmt.Fprintln(w, "\nDELEGATION\tCLIENT\tNAME\tPATH")
	}
	for _, d := range r.Delegations {
		state := "held"
		if d.Recalled {
			state = "recalled"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", state, d.Client, activity.Printable(d.Name), fileName(d.Path, d.Inode))
	}
	return w.Flush()
}

func fileName(path string, inode uint64) string {
	if path == "" {
		return fmt.Sprintf("(inode %d)", inode)
	}
	return activity.Printable(path)
}
