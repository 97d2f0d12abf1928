package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/user"
	"path/filepath"
	"strconv"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

type limitOptions struct {
	flags                *pflag.FlagSet
	user, client, export string
	bandwidth            byteCount
	calls                callRate
	clear                bool
}

func newLimitCommand() *cobra.Command {
	var o limitOptions
	cmd := withReport(&cobra.Command{
		Use:   "limit",
		Short: "Cap the bandwidth or the calls of a user, a network or an export",
		Long: `Cap the bandwidth or the calls of a user, a network or an export, and list the caps.

A cap applies at once, and lasts through restarts. Calls over it wait, and do not fail.
Bandwidth is for reads and writes together. The hosts of a network share their cap, as
the users of an export do. A rate that is not given stays as it was.`,
		Example: `  nfsrdmad limit --user 4002 --bandwidth 20M
  nfsrdmad limit --client 192.0.2.0/24 --calls 5000
  nfsrdmad limit --user 4002 --clear
  nfsrdmad limit`,
		Args: cobra.NoArgs,
	}, o.run, printCaps)
	o.flags = cmd.Flags()
	o.flags.StringVar(&o.user, "user", "", "the user with this `UID` or name, on all hosts")
	o.flags.StringVar(&o.client, "client", "", "the network `CIDR`, or one address")
	o.flags.StringVar(&o.export, "export", "", "the export of `PATH`")
	o.flags.Var(&o.bandwidth, "bandwidth", "at most `BYTES` a second, as in 500k, 20M or 1G")
	o.flags.Var(&o.calls, "calls", "at most `N` calls a second")
	o.flags.BoolVar(&o.clear, "clear", false, "remove the cap")
	o.flags.Lookup("bandwidth").DefValue = "0" // which the help leaves out
	return cmd
}

// run makes the change, if there is one, and returns the caps.
func (o *limitOptions) run(ctx context.Context, stateDir string) (admin.CapReport, error) {
	target, err := o.target()
	rates := limit.Rates{Bandwidth: uint64(o.bandwidth), Calls: uint64(o.calls)}
	switch named, limited := target != (limit.Target{}), rates != (limit.Rates{}); {
	case err != nil:
	case o.clear && limited:
		err = errors.New("--clear removes a whole cap, and takes neither --bandwidth nor --calls")
	case !named && (o.clear || limited):
		err = errors.New("say whose cap it is, with --user, --client or --export")
	case o.clear:
		_, err = admin.ClearCap(ctx, stateDir, target)
	case limited:
		_, err = admin.SetCap(ctx, stateDir, limit.Cap{Target: target, Rates: rates})
	case named:
		err = fmt.Errorf("give --bandwidth or --calls to cap %v, or --clear", target)
	}
	if err != nil {
		return admin.CapReport{}, err
	}
	return admin.ListCaps(ctx, stateDir)
}

func (o *limitOptions) target() (t limit.Target, err error) {
	given := func(name string) bool { return o.flags.Changed(name) || o.flags.Lookup(name).Value.String() != "" }
	switch isUser, isClient, isExport := given("user"), given("client"), given("export"); {
	case isUser && isClient, isUser && isExport, isClient && isExport:
		err = errors.New("give only one of --user, --client and --export; a call obeys all the caps that match it")
	case isUser:
		t.UID, err = parseUser(o.user)
	case isClient:
		if t.Client, err = parseNetwork(o.client); err != nil {
			err = fmt.Errorf("--client %q: %w", o.client, err)
		}
	case isExport && !filepath.IsAbs(o.export):
		err = fmt.Errorf("--export: %q is not an absolute path", o.export)
	case isExport:
		t.Export = filepath.Clean(o.export)
	}
	return t, err
}

func parseUser(text string) (*oncrpc.UID, error) {
	id := text
	if _, err := strconv.Atoi(text); err != nil {
		if u, err := user.Lookup(text); err == nil {
			id = u.Uid
		}
	}
	uid, err := strconv.ParseUint(id, 10, 32)
	if err != nil {
		return nil, fmt.Errorf("--user: %q is neither a uid nor the name of a user of this host", text)
	}
	return new(oncrpc.UID(uid)), nil
}

// A callRate is a flag's value.
type callRate uint32

func (*callRate) Type() string    { return "number" }
func (n callRate) String() string { return strconv.FormatUint(uint64(n), 10) }

func (n *callRate) Set(text string) error {
	count, err := strconv.ParseUint(text, 10, 32)
	if err != nil || count == 0 {
		return errors.New("give a whole number from 1 to 4294967295")
	}
	*n = callRate(count)
	return nil
}

func printCaps(out io.Writer, r *admin.CapReport) error {
	if len(r.Caps) == 0 {
		_, err := fmt.Fprintln(out, "no caps")
		return err
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "CAP\tBANDWIDTH/s\tCALLS/s")
	for _, c := range r.Caps {
		name, bandwidth, calls := activity.Printable(c.Name()), "-", "-"
		if c.UID != nil {
			if u, err := user.LookupId(name); err == nil {
				name += " " + activity.Printable(u.Username)
			}
		}
		if c.Bandwidth > 0 {
			bandwidth = byteCount(c.Bandwidth).String()
		}
		if c.Calls > 0 {
			calls = strconv.FormatUint(c.Calls, 10)
		}
		fmt.Fprintf(w, "%s %s\t%s\t%s\n", c.Kind(), name, bandwidth, calls)
	}
	return w.Flush()
}
