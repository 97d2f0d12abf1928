package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"path"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// systemExports is the file that check and explain read unless they are given another.
const systemExports = "/etc/exports"

// exportsLookupTimeout bounds the wait for name services.
const exportsLookupTimeout = 35 * time.Second

func newExportsCommand(config exports.Config) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exports",
		Short: "Check an exports file, or explain what it allows",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(&cobra.Command{
		Use:   "check [FILE]",
		Short: "Report the mistakes in an exports file, and list what it exports",
		Long: `Check reads FILE and FILE.d/*.exports as serve does, and looks their names up.
FILE is ` + systemExports + ` unless another is given.
It fails if the file has an error or an entry would be left out. Warnings do not fail it.`,
		Example: "  nfsrdmad exports check\n  nfsrdmad exports check exports.new",
		Args:    argumentCount(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				args = []string{systemExports}
			}
			return checkExports(cmd.Context(), cmd.OutOrStdout(), config, args[0])
		},
	}, &cobra.Command{
		Use:   "explain [FILE] HOST PATH",
		Short: "Say which entry admits a host to a path, and with which rights",
		Long: `Explain tries each entry of the exports that contain PATH, in the server's order.
PATH is the one on the server, as NFSv3 names it. FILE is ` + systemExports + ` unless another is given.
HOST is an address or a name. It fails unless every address of HOST is admitted.`,
		Example: "  nfsrdmad exports explain gpu01 /data/run7\n  nfsrdmad exports explain exports.new 10.0.0.7 /data/run7",
		Args:    argumentCount(2, 3),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 2 {
				args = slices.Insert(args, 0, systemExports)
			}
			return explainExports(cmd.Context(), cmd.OutOrStdout(), config, args[0], args[1], args[2])
		},
	})
	return cmd
}

// argumentCount is like [cobra.ExactArgs], but says which arguments are wanted.
func argumentCount(allowed ...int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if !slices.Contains(allowed, len(args)) {
			return fmt.Errorf("write '%s'; see '%s --help'", cmd.Use, cmd.CommandPath())
		}
		return nil
	}
}

func checkExports(ctx context.Context, out io.Writer, config exports.Config, file string) error {
	table, diagnostics, err := exports.Load(file, config)
	if table == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, exportsLookupTimeout)
	defer cancel()
	diagnostics = append(diagnostics, table.CheckNames(ctx)...)
	refused := false
	for _, d := range diagnostics {
		fmt.Fprintf(out, "%s: %s: %s\n    %s\n", d.Position, d.Severity, d.Cause, d.Remedy)
		refused = refused || d.Severity == exports.Refusal
	}
	if len(diagnostics) > 0 && len(table.All()) > 0 {
		fmt.Fprintln(out)
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	paths := export.NFS4Paths(table)
	for _, e := range table.All() {
		fmt.Fprintln(w, describeExport(e)+describeNFS4Path(e, paths))
		for _, c := range e.Entries() {
			rights := c.String()
			if c.LeftOut != "" {
				rights = "left out"
			}
			fmt.Fprintf(w, "    %s\t%s\n", client.Printable(c.Name), rights)
		}
	}
	switch failure := w.Flush(); {
	case failure != nil:
		return failure
	case err != nil:
		return fmt.Errorf("%s cannot be served in full, or reloaded, until the errors above are corrected", file)
	case refused:
		return fmt.Errorf("not all of %s would be exported", file)
	}
	return nil
}

func describeExport(e *exports.Export) string {
	text := client.Printable(e.Path)
	if e.FSID != "" {
		text += "  fsid=" + e.FSID
	}
	if e.Mountpoint != "" {
		text += "  only while " + e.Mountpoint + " is mounted"
	}
	return text
}

// describeNFS4Path is empty for an export that is not served.
func describeNFS4Path(e *exports.Export, paths map[*exports.Export]string) string {
	switch {
	case paths[e] != "":
		return "  NFSv4 path " + client.Printable(paths[e])
	case len(e.Clients) > 0:
		return "  NFSv3 only: outside the export with fsid=0"
	}
	return ""
}

// explainNFS4Path says how NFSv4 names dir, which is in e and has no symbolic links.
func explainNFS4Path(out io.Writer, table *exports.Table, e *exports.Export, dir string) {
	paths := export.NFS4Paths(table)
	if paths[e] != "" {
		fmt.Fprintf(out, "By NFSv4 the path is %s.\n", client.Printable(path.Join(paths[e], strings.TrimPrefix(dir, e.RealPath))))
	} else {
		fmt.Fprintln(out, "NFSv4 does not reach that export, which lies outside the one with fsid=0.")
	}
}

func explainExports(ctx context.Context, out io.Writer, config exports.Config, file, host, name string) error {
	if strings.Contains(host, "/") {
		return fmt.Errorf("%q is not a host; give the client's name or address, and then the path", host)
	}
	if !path.IsAbs(name) {
		return fmt.Errorf("%q is not an absolute path; give the one that the client mounts", name)
	}
	table, diagnostics, err := exports.Load(file, config)
	if table == nil {
		return err
	}
	addrs, err := explainHost(ctx, out, table, host)
	if err != nil {
		return err
	}
	var refused []string
	for i, addr := range addrs {
		if i > 0 {
			fmt.Fprintln(out)
		}
		if err := explainPlaces(ctx, out, table, addr, name); errors.Is(err, exports.ErrRefused) || errors.Is(err, exports.ErrLeftOut) {
			refused = append(refused, addr.String())
		} else if err != nil {
			return err
		}
	}
	if len(refused) == 0 {
		return nil
	}
	for _, d := range diagnostics { // one of them is often the reason
		fmt.Fprintln(out, d)
	}
	return fmt.Errorf("%s may not mount %s", strings.Join(refused, " and "), name)
}

// explainHost returns the addresses that a host may connect from. The server knows a client by nothing else.
func explainHost(ctx context.Context, out io.Writer, table *exports.Table, host string) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return []netip.Addr{addr}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, exportsLookupTimeout)
	defer cancel()
	addrs, err := table.Addresses(ctx, host)
	if err != nil {
		return nil, fmt.Errorf("cannot look up %s: %w; check the name, or give the address that the client connects from", client.Printable(host), err)
	}
	for _, addr := range addrs {
		fmt.Fprintf(out, "%s has the address %s.\n", client.Printable(host), addr)
	}
	return addrs, nil
}

func explainPlaces(ctx context.Context, out io.Writer, table *exports.Table, addr netip.Addr, name string) error {
	resolved := table.Resolve(name, exports.ReadLink)
	if resolved != path.Clean(name) {
		fmt.Fprintf(out, "%s leads to %s.\n", name, client.Printable(resolved))
	}
	places := table.Covering(resolved)
	if len(places) == 0 {
		fmt.Fprintf(out, "No export contains %s.\n", name)
	}
	findings := make([][]exports.Finding, len(places))
	for i, place := range places {
		findings[i] = place.Export.Explain(ctx, addr)
	}
	chosen, admitting, err := exports.Choose(ctx, places, addr)
	for i, place := range places {
		if err := explainEntries(out, place.Export, findings[i], admitting); err != nil {
			return err
		}
		if place == chosen {
			break
		}
	}
	explainNames(out, table, addr)
	if errors.Is(err, exports.ErrLookup) {
		return fmt.Errorf("%s would have to wait: %w", addr, err)
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "%s may mount %s, by %s(%s) at %s.\n", addr, name, admitting.Name, &admitting.Options, admitting.Position)
	explainRights(out, &admitting.Options)
	explainNFS4Path(out, table, chosen.Export, resolved)
	return nil
}

// explainEntries lists the findings of e. admitting is nil if no entry admits the address.
func explainEntries(out io.Writer, e *exports.Export, findings []exports.Finding, admitting *exports.Client) error {
	fmt.Fprintln(out, describeExport(e))
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for i, c := range e.Entries() {
		var finding string
		switch {
		case findings[i] == exports.Excludes:
			finding = "does not match"
		case c.LeftOut != "":
			finding = "may match, but is left out"
		case findings[i] == exports.Undecided:
			finding = "cannot be looked up"
		case admitting == nil || admitting.Is(c):
			finding = "matches"
		default:
			finding = "matches, but an entry above comes first"
		}
		fmt.Fprintf(w, "    %s\t%s\t%s\n", c.Position, client.Printable(c.Name), finding)
	}
	return w.Flush()
}

func explainNames(out io.Writer, table *exports.Table, addr netip.Addr) {
	if names, looked := table.KnownNames(addr); len(names) > 0 {
		fmt.Fprintf(out, "%s is named %s.\n", addr, strings.Join(names, ", "))
	} else if looked {
		fmt.Fprintf(out, "%s has no name that resolves back to it, so no pattern matches it.\n", addr)
	}
}

func explainRights(out io.Writer, entry *exports.Options) {
	flavors := entry.Flavors()
	for _, flavor := range flavors {
		if len(flavors) > 1 || flavor != oncrpc.AuthSys {
			fmt.Fprintf(out, "With sec=%v: ", flavor)
		}
		o, _ := entry.Under(flavor)
		explainFlavor(out, flavor, &o)
	}
}

func explainFlavor(out io.Writer, flavor oncrpc.Flavor, o *exports.Options) {
	access, identity := "It may read and write.", "Its root acts as root."
	if o.ReadOnly {
		access = "It may only read."
	}
	switch anonymous := fmt.Sprintf("user %d, group %d.", o.AnonUID, o.AnonGID); {
	case o.AllSquash, flavor == oncrpc.AuthNone:
		identity = "All its users act as " + anonymous
	case o.RootSquash:
		identity = "Its root acts as " + anonymous
	}
	fmt.Fprintln(out, access, identity)
	if o.Secure && flavor.Service() == 0 {
		fmt.Fprintln(out, "Over TCP it must connect from a port below 1024.")
	}
}
