package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

// statusTimeout ends the wait for a server that is stopped, as by SIGSTOP.
const statusTimeout = 30 * time.Second

func newStatusCommand() *cobra.Command {
	return withReport(&cobra.Command{
		Use:   "status",
		Short: "Show the running server's listeners, exports and clients",
		Long: `Show the running server's listeners, its exports, and each connection with its
transport. For RDMA it adds the credits, the calls that use one now, and the
largest call and reply that travel inline. NFSv4 clients are also listed with their
opens and delegations, whether they are connected or not. So are the Kerberos
principals, each with its flavor and its user.`,
		Args: cobra.NoArgs,
	}, readStatus, writeStatus)
}

// withReport makes cmd ask the server for a report, and print that as text or JSON.
func withReport[T any](cmd *cobra.Command, read func(ctx context.Context, stateDir string) (T, error), write func(io.Writer, *T) error) *cobra.Command {
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return onServer(cmd, func(cmd *cobra.Command, stateDir string, _ []string) error {
		report, err := read(cmd.Context(), stateDir)
		if err != nil {
			return err
		}
		if *asJSON {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(report)
		}
		return write(cmd.OutOrStdout(), &report)
	})
}

func readStatus(ctx context.Context, stateDir string) (admin.Status, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, statusTimeout, fmt.Errorf("the server with its state in %s does not answer", stateDir))
	defer cancel()
	status, err := admin.ReadStatus(ctx, stateDir)
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	return status, err
}

func writeStatus(out io.Writer, s *admin.Status) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "nfsrdmad %s, pid %d, up %v, backend %s\n", s.Version, s.PID, time.Since(s.Started).Round(time.Second), s.Backend)
	fmt.Fprintln(w, "NFS versions:", strings.Join(s.NFSVersions, ", "))
	for _, problem := range s.Problems {
		fmt.Fprintln(w, "problem:", problem)
	}
	for _, note := range s.Notes {
		fmt.Fprintln(w, "note:", note)
	}
	for _, d := range s.Unapplied {
		remedy := "'nfsrdmad reload' applies it"
		if d.Exportfs {
			remedy = "exportfs has no effect unless the server runs with --etab"
		}
		fmt.Fprintf(w, "note: %s differs from what is served: %s; %s\n", d.File, d.Change, remedy)
	}

	fmt.Fprintln(w, "\nLISTENER\tTRANSPORT")
	for _, l := range s.Listeners {
		fmt.Fprintf(w, "%v\t%s\n", l.Address, l.Transport)
	}

	fmt.Fprintln(w, "\nEXPORT\tHOSTS\tOPTIONS")
	for _, e := range s.Exports {
		for _, c := range e.Clients {
			fmt.Fprintf(w, "%s\t%s\t%s\n", e.Path, c.Hosts, c.Options)
		}
	}

	if len(s.LeftOut) > 0 {
		fmt.Fprintln(w, "\nLEFT OUT\tHOSTS\tREASON")
	}
	for _, o := range s.LeftOut {
		fmt.Fprintf(w, "%s\t%s\t%s: %s\n", cmp.Or(o.Path, "-"), cmp.Or(o.Hosts, "-"), o.Position, o.Reason)
	}

	writeNFS4Clients(w, s.NFS4Clients)
	writePrincipals(w, s.Principals)

	if len(s.Connections) == 0 {
		fmt.Fprintln(w, "\nNo client is connected.")
		return w.Flush()
	}
	fmt.Fprintln(w, "\nCLIENT\tTRANSPORT\tCALLS\tCREDITS\tRUNNING\tINLINE CALL/REPLY")
	for _, c := range s.Connections {
		details := "-\t-\t-"
		if r := c.RDMA; r != nil {
			details = fmt.Sprintf("%d\t%d\t%d/%d", r.Credits, r.Running, r.InlineCall, r.InlineReply)
		}
		fmt.Fprintf(w, "%v\t%s\t%d\t%s\n", netip.AddrPortFrom(c.Address, c.Port), c.Transport, c.Calls, details)
	}
	return w.Flush()
}

func writeNFS4Clients(w io.Writer, clients []admin.NFS4Client) {
	if len(clients) > 0 {
		fmt.Fprintln(w, "\nNFSv4 CLIENT\tTRANSPORT\tVERSION\tOPENS\tDELEGATIONS\tCALLBACKS\tSILENT\tNAME")
	}
	for _, c := range clients {
		callbacks := "no"
		if c.Callbacks {
			callbacks = "yes"
		}
		fmt.Fprintf(w, "%v\t%s\t%s\t%d\t%d\t%s\t%.0fs\t%s\n", c.Address, c.Transport, c.Version, c.Opens, c.Delegations, callbacks, c.SilentSeconds, c.Name)
	}
}

func writePrincipals(w io.Writer, principals []admin.Principal) {
	if len(principals) > 0 {
		fmt.Fprintln(w, "\nPRINCIPAL\tCLIENT\tFLAVOR\tUID\tSILENT\tEXPIRES IN")
	}
	for _, p := range principals {
		uid := "anonymous"
		if p.UID != nil {
			uid = fmt.Sprint(*p.UID)
		}
		fmt.Fprintf(w, "%s\t%v\t%s\t%s\t%.0fs\t%v\n", p.Name, p.Address, p.Flavor, uid, p.SilentSeconds, time.Until(p.Expires).Round(time.Second))
	}
}
