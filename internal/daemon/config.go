package daemon

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

const mebibyte = 1 << 20

// defaultCredits is all that a Linux client uses. One export gets half of them, which
// is as many calls as the kernel's server runs for a connection.
const defaultCredits = 128

// A Backend says what provides RDMA.
type Backend string

// The backends.
const (
	BackendAuto  Backend = "auto"
	BackendVerbs Backend = "verbs"
	BackendSoft  Backend = "soft"
	BackendOff   Backend = "off"
)

// A PortmapMode says whether the server lists itself in a port mapper.
type PortmapMode string

// The modes.
const (
	PortmapAuto PortmapMode = "auto"
	PortmapOff  PortmapMode = "off"
)

// A Config describes a server. Begin with [Defaults]. The flags of 'nfsrdmad serve'
// document the fields and check their ranges.
type Config struct {
	Logger  *slog.Logger
	Version string

	Dir, ExportsFile  string // exactly one is set
	FollowEtab        bool   // ExportsFile is the table of exportfs
	IgnoredEtab       string // otherwise that table, for status to tell of changes to it
	Directory         exports.DirectoryOptions
	ManageGIDs        bool
	Versions          Versions
	Lease             time.Duration // of NFSv4 clients
	NoDelegations     bool
	DirectIO          []string // absolute and clean
	StateDir, KeyFile string
	Keytab            string // empty for the host's own

	Listen            []netip.Addr // empty for all
	RDMAPort, TCPPort uint16
	MountPort         *uint16 // nil serves MOUNT only on TCPPort
	Portmap           PortmapMode
	MetricsAddr       string
	Profiles          bool

	Backend                         Backend
	TOS                             uint8
	StrictRegistration, OptionalCRC bool
	Credits, InlineSize             int

	// MaxConns, ReceiveMiB, MaxDescriptors and MaxHints grow with the system if they are zero.
	MaxConns, MaxConnsPerAddress int
	BulkMiB, ReceiveMiB          int
	CacheEntries                 int
	MaxDescriptors, MaxHints     int
	StallTimeout, IdleTimeout    time.Duration
	Locks                        LockConfig

	// Intercept, if set, lets a test change each program before it is served.
	Intercept func(oncrpc.Program) oncrpc.Program
	// Kerberos, if set, lets a test replace the mechanism that Start opens.
	Kerberos oncrpc.Mechanism
	// Provider, if set, lets a benchmark replace the provider of BackendSoft.
	Provider backend.Provider

	// Start learns these from the system.
	impersonates    bool         // the server can act as its callers
	maxRDMAConns    int          // that the descriptors allow
	maxCalls        int          // that run at once
	connDescriptors oncrpc.Quota // shared by the transports
	shortages       []string     // which limits were lowered, and why
}

// Defaults lacks only what to serve, and a state directory.
func Defaults() Config {
	return Config{
		Logger: slog.New(slog.DiscardHandler), Locks: defaultLocks,
		Versions: allVersions, Lease: nfs4state.DefaultLease,
		RDMAPort: 20049, TCPPort: 2049, Portmap: PortmapAuto,
		Backend: BackendAuto, Credits: defaultCredits, InlineSize: svcrdma.DefaultInlineSize,
		MaxConnsPerAddress: oncrpc.DefaultMaxConnsPerAddress,
		BulkMiB:            frmr.DefaultLimit / mebibyte,
		CacheEntries:       oncrpc.DefaultCacheEntries,
		StallTimeout:       oncrpc.DefaultStallTimeout, IdleTimeout: oncrpc.DefaultIdleTimeout,
	}
}

// admitsOtherUsers reports whether there may be callers whom no socket of this host vouches for.
func (c *Config) admitsOtherUsers() bool {
	return c.ExportsFile != "" || c.Directory.AdmitsOtherHosts()
}
