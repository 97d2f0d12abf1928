package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// errFindings ends doctor once its report has said it all.
var errFindings = errors.New("doctor has found something")

// findingsStatus is the exit status for errFindings. Any other failure gives 1.
const findingsStatus = 2

type doctorOptions struct {
	// serve has the flags that doctor shares with serve, and the defaults of the others.
	serve          serveOptions
	portmapPort    uint16
	timeout        time.Duration
	asJSON, strict bool
}

func newDoctorCommand() *cobra.Command {
	var o doctorOptions
	host := doctor.ThisMachine()
	cmd := &cobra.Command{
		Use:   "doctor [HOST[:PATH] | URL | DIR]",
		Short: "Find out why serving or mounting over RDMA does not work",
		Long: `Doctor names each fault that it finds, with its cause and the command that fixes it.
It changes nothing, here or on a server.

Without HOST it checks this host as a server: the program, RDMA devices, locked
memory, ports, the port mapper, the exports and the state directory. A running
server is asked for its settings. Otherwise give those that serve would get; a
DIR begins with / or a dot.

With HOST it follows the way of a mount from here: the rpcrdma module, the port
mapper, MOUNT, the exports, the RDMA connection, small and large transfers, and an
NFSv4 session with the walk to PATH. It says when a mount would fall back to NFSv3.
It also lists the mounts of HOST that run over TCP.

Where an export asks for Kerberos, it also checks this host's keytab and clock
against the KDC, and with HOST rpc.gssd and the ticket for that server.

The exit status is 0 without a problem, 2 with one, and 1 if doctor could not run.`,
		Example: `  nfsrdmad doctor
  nfsrdmad doctor --exports /etc/exports
  nfsrdmad doctor server:/srv/data`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(cmd, host, strings.Join(args, "")) },
	}
	var ofServe cobra.Command
	o.serve.register(&ofServe)
	f := cmd.Flags()
	f.SortFlags = false
	f.BoolVar(&o.asJSON, "json", false, "print JSON")
	f.BoolVar(&o.strict, "strict", false, "exit with status 2 after a warning too")
	f.DurationVar(&o.timeout, "timeout", 10*time.Second, "wait `TIME` for each answer")
	for _, shared := range []struct{ name, usage string }{
		{"exports", "check the exports(5) `FILE`"},
		{"state-dir", ""},
		{"backend", "the server's; with HOST, soft checks the way of nfsrdmad's own client, which needs no device"},
		{"rdma-port", "the server's `PORT` for RDMA"},
		{"tcp-port", "the server's `PORT` for TCP"},
		{"nfs-versions", "without HOST: the server's `LIST` of versions"},
		{"keytab", "this host's Kerberos keys are in `FILE`"},
		{"portmap", "off asks no port mapper, and misses none"},
	} {
		flag := ofServe.Flags().Lookup(shared.name)
		flag.Usage = cmp.Or(shared.usage, flag.Usage)
		f.AddFlag(flag)
	}
	f.StringVar(&host.ModuleDir, "module-dir", host.ModuleDir, "the kernel's modules are beneath `DIR`")
	f.Uint16Var(&o.portmapPort, "portmap-port", portmap.Port, "the port mapper is on `PORT`")
	f.Lookup("portmap-port").Hidden = true
	return cmd
}

func (o *doctorOptions) run(cmd *cobra.Command, host *doctor.Machine, subject string) error {
	if o.timeout <= 0 {
		return errors.New("--timeout must be more than zero, as in --timeout 30s")
	}
	if o.serve.Portmap == daemon.PortmapOff {
		o.portmapPort = 0
	}
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	printer := newDoctorPrinter(out)
	if o.asJSON {
		printer.Out = io.Discard
	}
	host.Progress = func(c doctor.Check) {
		if ctx.Err() == nil { // an interrupt makes every check fail
			printer.Check(c)
		}
	}
	var report *doctor.Report
	if subject == "" || subject[0] == '/' || subject[0] == '.' {
		server, err := o.server(subject)
		if err != nil {
			return err
		}
		printer.Title("This host, as a server")
		report = host.CheckServing(ctx, server)
	} else {
		target, err := o.target(subject)
		if err != nil {
			return err
		}
		printer.Title("The way from this host to " + target.Host)
		report = host.CheckReaching(ctx, target)
	}
	if ctx.Err() != nil {
		return errInterrupted
	}
	if printer.Conclude(report); o.asJSON {
		encoder := json.NewEncoder(out)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(report); err != nil {
			return err
		}
	}
	if report.Status == doctor.Problem || report.Status == doctor.Warning && o.strict {
		return errFindings
	}
	return nil
}

func newDoctorPrinter(out io.Writer) *doctor.Printer {
	const narrowest, widest = 60, 100
	p := &doctor.Printer{Out: out, Width: widest}
	if isTerminal(out) {
		p.Colour = os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
		if columns, _, err := term.GetSize(int(out.(*os.File).Fd())); err == nil && columns > 0 {
			p.Width = min(max(columns, narrowest), widest)
		}
	}
	return p
}

func (o *doctorOptions) server(dir string) (doctor.Server, error) {
	serve := &o.serve
	if dir != "" && serve.ExportsFile != "" {
		return doctor.Server{}, errors.New("name either a directory or an --exports file")
	}
	stateDir, err := resolveStateDir(serve.StateDir)
	if err == nil {
		stateDir, err = filepath.Abs(stateDir)
	}
	if err == nil && dir != "" {
		dir, err = filepath.Abs(dir)
	}
	fitted := serve.Config
	_ = fitted.FitSystem() // the check of limits reports a failure
	return doctor.Server{
		StateDir: stateDir, Dir: dir, ExportsFile: serve.ExportsFile, Backend: doctor.Backend(serve.Backend),
		RDMAPort: serve.RDMAPort, TCPPort: serve.TCPPort, PortmapPort: o.portmapPort, Timeout: o.timeout, Keytab: serve.Keytab,
		LeastMemlock: daemon.LeastMemlock, AmpleMemlock: fitted.AmpleMemlock(),
		Limits:   serve.FitSystem,
		OnlyNFS4: !serve.Versions.Has(daemon.NFS3), Delegates: serve.Versions.Newest() != daemon.NFS3,
	}, err
}

// target takes a server as mount names it, or a URL as serve prints it.
func (o *doctorOptions) target(subject string) (doctor.Target, error) {
	t := doctor.Target{
		RDMAPort: o.serve.RDMAPort, TCPPort: o.serve.TCPPort, PortmapPort: o.portmapPort,
		Backend: doctor.Backend(o.serve.Backend), Timeout: o.timeout, Keytab: o.serve.Keytab,
	}
	if client.IsURL(subject) {
		u, err := client.ParseURL(subject)
		if err != nil {
			return t, err
		}
		if u.Transport == oncrpc.RDMA {
			t.RDMAPort, t.TCPPort = u.Port, cmp.Or(u.MountPort, t.TCPPort)
		} else {
			t.TCPPort = u.Port
		}
		if t.Host, t.MountPort = u.Host, u.MountPort; u.Path != "/" {
			t.Path = path.Clean(u.Path)
		}
	} else {
		host, rest, hasPath := strings.Cut(subject, ":/")
		if t.Host = strings.Trim(host, "[]"); hasPath {
			t.Path = path.Clean("/" + rest)
		}
	}
	_, err := netip.ParseAddr(t.Host)
	switch {
	case t.Host == "", t.Host[0] == '-', err != nil && strings.ContainsAny(t.Host, ":/ "):
		return t, fmt.Errorf("%q is not a server; write HOST or HOST:/PATH, with ports in --rdma-port and --tcp-port, or ./DIR for a directory", subject)
	case t.RDMAPort == 0 || t.TCPPort == 0:
		return t, errors.New("with HOST, --rdma-port and --tcp-port must be the ports that the server has, not 0")
	case o.serve.Backend == daemon.BackendOff:
		return t, errors.New("with HOST, doctor checks the way over RDMA, so --backend cannot be off")
	}
	return t, nil
}
