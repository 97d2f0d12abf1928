package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// The range of --lease-time.
const leastLease, longestLease = 10 * time.Second, time.Hour

// serveOptions holds the command line of serve.
type serveOptions struct {
	daemon.Config
	flags *pflag.FlagSet

	etab       string
	mountPort  uint16 // counts only if its flag is set
	logLevel   string
	logFormat  string
	cpuProfile string
}

func (o *serveOptions) register(cmd *cobra.Command) {
	o.Config = daemon.Defaults()
	f := cmd.Flags()
	o.flags, f.SortFlags = f, false
	f.StringVar(&o.ExportsFile, "exports", "", "serve an exports(5) `FILE`, with FILE.d/*.exports, instead of DIR")
	f.StringVar(&o.etab, "etab", "", "instead: serve what exportfs lists in `FILE`, usually /var/lib/nfs/etab, and follow its changes")
	f.Func("allow", "with DIR: admit the network `CIDR`; repeatable (default: this host's own addresses)", collect(&o.Directory.Allow, parseNetwork))
	f.BoolVar(&o.Directory.ReadOnly, "read-only", false, "with DIR: refuse changes")
	f.BoolVar(&o.Directory.NoRootSquash, "no-root-squash", false, "with DIR: let a client's root act as root")
	f.BoolVar(&o.Directory.Insecure, "insecure", false, "with DIR: believe other hosts' unprivileged ports, and so every user there")
	f.BoolVar(&o.ManageGIDs, "manage-gids", false, "look callers' groups up on this host, for users in more than 16")
	f.Func("keytab", "take the Kerberos keys of the service nfs from `FILE` (default: the host's, /etc/krb5.keytab)", func(file string) (err error) {
		o.Keytab, err = parsePath(file)
		return err
	})
	f.Var((*versionsFlag)(&o.Versions), "nfs-versions", "serve the versions of NFS in `LIST`")
	f.BoolVar(&o.NoDelegations, "no-delegations", false, "never let NFSv4 clients read their caches without asking")
	f.Func("direct-io", "large transfers of the export `PATH` bypass the page cache; repeatable", collect(&o.DirectIO, parsePath))

	f.Func("listen", "listen on the IP address `ADDR`; repeatable (default: all, IPv4 and IPv6)", collect(&o.Listen, parseListenAddress))
	f.Uint16Var(&o.RDMAPort, "rdma-port", o.RDMAPort, "`PORT` for NFS over RDMA; 0 picks a free one")
	f.Uint16Var(&o.TCPPort, "tcp-port", o.TCPPort, "`PORT` for NFS, MOUNT, NFSACL and NLM over TCP; 0 picks a free one")
	f.Uint16Var(&o.mountPort, "mount-port", 0, "also serve MOUNT on `PORT`, and register that; 0 picks a free one (default: only --tcp-port)")
	f.Var(newChoiceFlag(&o.Portmap, daemon.PortmapAuto, daemon.PortmapOff), "portmap", "auto registers with a running rpcbind, or else serves port 111 if allowed")

	f.Var(newChoiceFlag(&o.Backend, daemon.BackendAuto, daemon.BackendVerbs, daemon.BackendSoft, daemon.BackendOff), "backend", "verbs uses RDMA devices; soft is iWARP in software, and needs none")
	f.Uint8Var(&o.TOS, "rdma-tos", 0, "traffic class `N` of RDMA connections")
	f.BoolVar(&o.StrictRegistration, "strict-registration", false, "with verbs: register memory for each RDMA Read on every device, not only on iWARP cards")
	f.BoolVar(&o.OptionalCRC, "optional-crc", false, "with soft: use CRC32C only if the client asks for it; cards do, and siw does not")
	f.IntVar(&o.Credits, "credits", o.Credits, "`N` calls at once on each connection")
	f.IntVar(&o.InlineSize, "inline-size", o.InlineSize, "largest RDMA Send, in `BYTES`")

	f.IntVar(&o.MaxConns, "max-connections", o.MaxConns, "at most `N` connections on each transport (default: from the memory and RLIMIT_NOFILE)")
	f.IntVar(&o.MaxConnsPerAddress, "max-connections-per-address", o.MaxConnsPerAddress, "at most `N` of them from one address")
	f.IntVar(&o.BulkMiB, "bulk-memory", o.BulkMiB, "`MIB` of memory for transfers on each transport; one address gets a quarter")
	f.IntVar(&o.ReceiveMiB, "receive-memory", o.ReceiveMiB, "`MIB` of memory for the small messages of all RDMA connections (default: from the memory)")
	f.IntVar(&o.CacheEntries, "cache-entries", o.CacheEntries, "keep `N` replies for calls that are sent again")
	f.IntVar(&o.MaxDescriptors, "max-descriptors", o.MaxDescriptors, "keep at most `N` files open (default: from RLIMIT_NOFILE)")
	f.IntVar(&o.MaxHints, "max-path-hints", o.MaxHints, "without root: remember where `N` files are (default: from the memory)")
	f.DurationVar(&o.StallTimeout, "stall-timeout", o.StallTimeout, "drop a client whose transfer stalls for `TIME`")
	f.DurationVar(&o.IdleTimeout, "idle-timeout", o.IdleTimeout, "close a connection that has had no call for `TIME`")
	f.IntVar(&o.Locks.Limit, "max-locks-per-address", o.Locks.Limit, "at most `N` file locks and waiters from one address")
	f.DurationVar(&o.Locks.Grace, "grace-period", o.Locks.Grace, "after a restart, give clients `TIME` to reclaim their file locks")
	f.DurationVar(&o.Lease, "lease-time", o.Lease, "an NFSv4 client that is silent for `TIME` may lose its locks to others")
	f.Uint16Var(&o.Locks.PortmapPort, "client-portmap-port", o.Locks.PortmapPort, "clients have their port mapper on `PORT`")
	f.Lookup("client-portmap-port").Hidden = true

	registerStateDir(cmd, &o.StateDir)
	f.StringVar(&o.KeyFile, "key-file", "", "take the handle key from `FILE`, to share it with other servers")
	f.StringVar(&o.Locks.ClusterDir, "cluster-dir", "", "keep the records of clients in `DIR`, which all servers of a cluster filesystem share, so that failover loses no lock")
	f.Var(newChoiceFlag(&o.logLevel, "info", "debug", "warn", "error"), "log-level", "the least that is logged")
	f.Var(newChoiceFlag(&o.logFormat, "auto", "text", "json"), "log-format", "auto is text on a terminal, and JSON elsewhere")
	f.StringVar(&o.MetricsAddr, "metrics", "", "serve /metrics for Prometheus, and /healthz, on `ADDR`, such as 127.0.0.1:9749 or :9749")
	f.BoolVar(&o.Profiles, "pprof", false, "with --metrics: also serve Go's profiles, under /debug/pprof/")
	f.StringVar(&o.cpuProfile, "cpu-profile", "", "write a CPU profile to `FILE`")
	f.Lookup("cpu-profile").Hidden = true
}

type versionsFlag daemon.Versions

func (f *versionsFlag) String() string { return daemon.Versions(*f).String() }
func (*versionsFlag) Type() string     { return "list" }

func (f *versionsFlag) Set(list string) error {
	versions, err := daemon.ParseVersions(list)
	*f = versionsFlag(versions)
	return err
}

// check rejects what the flags cannot mean together.
func (o *serveOptions) check() error {
	if err := o.chooseEtab(); err != nil {
		return err
	}
	if (o.Dir == "") == (o.ExportsFile == "") {
		return errors.New("name either a directory to serve or an --exports file, as in 'nfsrdmad serve /srv/data'")
	}
	for _, name := range []string{"allow", "read-only", "no-root-squash", "insecure"} {
		if o.ExportsFile != "" && o.flags.Changed(name) {
			return fmt.Errorf("--%s goes with a directory; with --exports, put it in %s", name, o.ExportsFile)
		}
	}
	switch {
	case o.Locks.Limit < 1:
		return errors.New("--max-locks-per-address must be at least 1")
	case o.Locks.Grace < time.Second:
		return errors.New("--grace-period must be at least 1s")
	case o.Lease < leastLease || o.Lease > longestLease || o.Lease%time.Second != 0:
		return errors.New("--lease-time must be a whole number of seconds, from 10s to 1h")
	case o.Credits < 1 || o.Credits > svcrdma.MaxCredits:
		return fmt.Errorf("--credits must be from 1 to %d", svcrdma.MaxCredits)
	case o.InlineSize < rpcrdma.MinInline || o.InlineSize > rpcrdma.MaxInline || o.InlineSize%rpcrdma.MinInline != 0:
		return fmt.Errorf("--inline-size must be a multiple of %d, up to %d", rpcrdma.MinInline, rpcrdma.MaxInline)
	case o.flags.Changed("max-connections") && o.MaxConns < 1, o.MaxConnsPerAddress < 1:
		return errors.New("--max-connections and --max-connections-per-address must be at least 1")
	case o.flags.Changed("receive-memory") && o.ReceiveMiB < 4, o.BulkMiB < 4, max(o.BulkMiB, o.ReceiveMiB) > 1<<20:
		return fmt.Errorf("--bulk-memory and --receive-memory must be from 4 to %d MiB", 1<<20)
	case o.flags.Changed("max-path-hints") && o.MaxHints < 1, o.CacheEntries < 1:
		return errors.New("--cache-entries and --max-path-hints must be at least 1")
	case o.MaxDescriptors < 0:
		return errors.New("--max-descriptors must not be negative")
	case min(o.StallTimeout, o.IdleTimeout) < time.Second:
		return errors.New("--stall-timeout and --idle-timeout must be at least 1s")
	case o.MetricsAddr == "" && o.Profiles:
		return errors.New("--pprof goes with --metrics")
	}
	if _, port, err := net.SplitHostPort(o.MetricsAddr); o.MetricsAddr != "" && (err != nil || port == "") {
		return errors.New("--metrics takes an address and a port, as in 127.0.0.1:9749, or :9749 for all addresses")
	}
	return nil
}

// parseNetwork also takes a single address.
func parseNetwork(s string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(s); err == nil {
		addr = addr.Unmap().WithZone("")
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	network, err := netip.ParsePrefix(s)
	if err != nil {
		return network, errors.New("expected an address, or a network such as 192.0.2.0/24")
	}
	return network.Masked(), nil
}

func parseListenAddress(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(s, "["), "]"))
	if err != nil {
		return addr, errors.New("expected an IP address; ports are set with --rdma-port and --tcp-port")
	}
	return addr.Unmap(), nil
}

func parsePath(s string) (string, error) {
	if s == "" {
		return "", errors.New("expected a path")
	}
	return filepath.Abs(s)
}

// collect gathers the values of a flag that is repeated, or given with commas.
func collect[T comparable](values *[]T, parse func(string) (T, error)) func(string) error {
	return func(text string) error {
		for s := range strings.SplitSeq(text, ",") {
			v, err := parse(strings.TrimSpace(s))
			if err != nil {
				return err
			}
			if !slices.Contains(*values, v) {
				*values = append(*values, v)
			}
		}
		return nil
	}
}

// A choiceFlag takes one of a few words.
type choiceFlag[T ~string] struct {
	value   *T
	choices []string
}

// newChoiceFlag makes the first choice the default.
func newChoiceFlag[T ~string](value *T, choices ...T) *choiceFlag[T] {
	*value = choices[0]
	f := &choiceFlag[T]{value: value}
	for _, c := range choices {
		f.choices = append(f.choices, string(c))
	}
	return f
}

func (f *choiceFlag[T]) Type() string   { return strings.Join(f.choices, "|") }
func (f *choiceFlag[T]) String() string { return string(*f.value) }

func (f *choiceFlag[T]) Set(s string) error {
	if !slices.Contains(f.choices, s) {
		return errors.New("expected one of " + strings.Join(f.choices, ", "))
	}
	*f.value = T(s)
	return nil
}
