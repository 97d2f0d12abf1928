package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

const mebibyte = 1 << 20

// A backendChoice is a value of serve's --backend.
type backendChoice string

const (
	chooseAuto  backendChoice = "auto"
	chooseVerbs backendChoice = "verbs"
	chooseSoft  backendChoice = "soft"
	chooseOff   backendChoice = "off"
)

// A portmapChoice is a value of --portmap.
type portmapChoice string

const (
	portmapAuto portmapChoice = "auto"
	portmapOff  portmapChoice = "off"
)

// serveOptions holds the command line of serve.
type serveOptions struct {
	flags *pflag.FlagSet

	dir, exportsFile string
	directory        exports.DirectoryOptions
	manageGIDs       bool
	// impersonates is no flag: it says that the server can act as its callers.
	impersonates bool

	listen            []netip.Addr
	rdmaPort, tcpPort uint16
	mountPort         uint16 // counts only if its flag is set
	portmap           portmapChoice

	backend            backendChoice
	tos                uint8
	strictRegistration bool
	optionalCRC        bool
	credits            int
	inlineSize         int

	maxConns, maxConnsPerAddress int
	bulkMiB, receiveMiB          int
	cacheEntries, maxDescriptors int
	maxHints, maxCalls           int
	stallTimeout, idleTimeout    time.Duration
	// shortages says which of these limits fitSystem has lowered, and why.
	shortages []string

	stateDir, keyFile string
	locks             lockOptions
	log               logOptions
	metrics           metricsOptions
	cpuProfile        string
}

func (o *serveOptions) register(cmd *cobra.Command) {
	f := cmd.Flags()
	o.flags, f.SortFlags = f, false
	f.StringVar(&o.exportsFile, "exports", "", "serve an exports(5) `FILE`, with FILE.d/*.exports, instead of DIR")
	f.Var(&listFlag[netip.Prefix]{&o.directory.Allow, parseNetwork}, "allow", "with DIR: admit the network `CIDR`; repeatable (default: this host's own addresses)")
	f.BoolVar(&o.directory.ReadOnly, "read-only", false, "with DIR: refuse changes")
	f.BoolVar(&o.directory.NoRootSquash, "no-root-squash", false, "with DIR: let a client's root act as root")
	f.BoolVar(&o.directory.Insecure, "insecure", false, "with DIR: believe other hosts' unprivileged ports, and so every user there")
	f.BoolVar(&o.manageGIDs, "manage-gids", false, "look callers' groups up on this host, for users in more than 16")

	f.Var(&listFlag[netip.Addr]{&o.listen, parseListenAddress}, "listen", "listen on the IP address `ADDR`; repeatable (default: all, IPv4 and IPv6)")
	f.Uint16Var(&o.rdmaPort, "rdma-port", 20049, "`PORT` for NFS over RDMA; 0 picks a free one")
	f.Uint16Var(&o.tcpPort, "tcp-port", 2049, "`PORT` for NFS, MOUNT, NFSACL and NLM over TCP; 0 picks a free one")
	f.Uint16Var(&o.mountPort, "mount-port", 0, "also serve MOUNT on `PORT`, and register that; 0 picks a free one (default: only --tcp-port)")
	f.Var(newChoiceFlag(&o.portmap, portmapAuto, portmapOff), "portmap", "auto registers with a running rpcbind, or else serves port 111 if allowed")

	f.Var(newChoiceFlag(&o.backend, chooseAuto, chooseVerbs, chooseSoft, chooseOff), "backend", "verbs uses RDMA devices; soft is iWARP in software, and needs none")
	f.Uint8Var(&o.tos, "rdma-tos", 0, "traffic class `N` of RDMA connections")
	f.BoolVar(&o.strictRegistration, "strict-registration", false, "with verbs: register memory for each RDMA Read on every device, not only on iWARP cards")
	f.BoolVar(&o.optionalCRC, "optional-crc", false, "with soft: use CRC32C only if the client asks for it; cards do, and siw does not")
	f.IntVar(&o.credits, "credits", svcrdma.DefaultCredits, "`N` calls at once on each connection")
	f.IntVar(&o.inlineSize, "inline-size", svcrdma.DefaultInlineSize, "largest RDMA Send, in `BYTES`")

	f.IntVar(&o.maxConns, "max-connections", oncrpc.DefaultMaxConns, "at most `N` connections on each transport")
	f.IntVar(&o.maxConnsPerAddress, "max-connections-per-address", oncrpc.DefaultMaxConnsPerAddress, "at most `N` of them from one address")
	f.IntVar(&o.bulkMiB, "bulk-memory", frmr.DefaultLimit/mebibyte, "`MIB` of memory for transfers on each transport; one address gets a quarter")
	f.IntVar(&o.receiveMiB, "receive-memory", svcrdma.DefaultReceiveMemory/mebibyte, "`MIB` of memory for the small messages of all RDMA connections")
	f.IntVar(&o.cacheEntries, "cache-entries", oncrpc.DefaultCacheEntries, "keep `N` replies for calls that are sent again")
	f.IntVar(&o.maxDescriptors, "max-descriptors", 0, "keep at most `N` files open (default: from RLIMIT_NOFILE)")
	f.IntVar(&o.maxHints, "max-path-hints", localfs.DefaultMaxHints, "without root: remember where `N` files are")
	f.DurationVar(&o.stallTimeout, "stall-timeout", oncrpc.DefaultStallTimeout, "drop a client whose transfer stalls for `TIME`")
	f.DurationVar(&o.idleTimeout, "idle-timeout", oncrpc.DefaultIdleTimeout, "close a connection that has had no call for `TIME`")
	o.locks.register(cmd)

	registerStateDir(cmd, &o.stateDir)
	f.StringVar(&o.keyFile, "key-file", "", "take the handle key from `FILE`, to share it with other servers")
	o.log.register(cmd)
	o.metrics.register(cmd)
	f.StringVar(&o.cpuProfile, "cpu-profile", "", "write a CPU profile to `FILE`")
	f.Lookup("cpu-profile").Hidden = true
}

// check rejects what the flags cannot mean together.
func (o *serveOptions) check(cmd *cobra.Command) error {
	if (o.dir == "") == (o.exportsFile == "") {
		return errors.New("name either a directory to serve or an --exports file, as in 'nfsrdmad serve /srv/data'")
	}
	for _, name := range []string{"allow", "read-only", "no-root-squash", "insecure"} {
		if o.exportsFile != "" && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s goes with a directory; with --exports, put it in %s", name, o.exportsFile)
		}
	}
	if err := o.locks.check(); err != nil {
		return err
	}
	switch {
	case o.credits < 1 || o.credits > svcrdma.MaxCredits:
		return fmt.Errorf("--credits must be from 1 to %d", svcrdma.MaxCredits)
	case o.inlineSize < rpcrdma.MinInline || o.inlineSize > rpcrdma.MaxInline || o.inlineSize%rpcrdma.MinInline != 0:
		return fmt.Errorf("--inline-size must be a multiple of %d, up to %d", rpcrdma.MinInline, rpcrdma.MaxInline)
	case min(o.maxConns, o.maxConnsPerAddress) < 1:
		return errors.New("--max-connections and --max-connections-per-address must be at least 1")
	case min(o.bulkMiB, o.receiveMiB) < 4 || max(o.bulkMiB, o.receiveMiB) > 1<<20:
		return fmt.Errorf("--bulk-memory and --receive-memory must be from 4 to %d MiB", 1<<20)
	case min(o.cacheEntries, o.maxHints) < 1:
		return errors.New("--cache-entries and --max-path-hints must be at least 1")
	case o.maxDescriptors < 0:
		return errors.New("--max-descriptors must not be negative")
	case min(o.stallTimeout, o.idleTimeout) < time.Second:
		return errors.New("--stall-timeout and --idle-timeout must be at least 1s")
	}
	return o.metrics.check()
}

// admitsOtherUsers reports whether there may be callers whom no socket of this host vouches for.
func (o *serveOptions) admitsOtherUsers() bool {
	return o.exportsFile != "" || o.directory.AdmitsOtherHosts()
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

// A listFlag collects the values of a flag that is repeated, or given with commas.
type listFlag[T comparable] struct {
	values *[]T
	parse  func(string) (T, error)
}

func (*listFlag[T]) Type() string   { return "list" }
func (*listFlag[T]) String() string { return "" }

func (f *listFlag[T]) Set(text string) error {
	for s := range strings.SplitSeq(text, ",") {
		v, err := f.parse(strings.TrimSpace(s))
		if err != nil {
			return err
		}
		if !slices.Contains(*f.values, v) {
			*f.values = append(*f.values, v)
		}
	}
	return nil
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
