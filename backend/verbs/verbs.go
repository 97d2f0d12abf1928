// Package verbs is the provider for RDMA devices: InfiniBand, RoCE and iWARP
// cards, and Linux's rdma_rxe and siw. It calls libibverbs and librdmacm, and so
// needs cgo and the build tag "verbs". Without them the package still builds,
// [Built] is false, and [New] fails.
//
// It is tested on rdma_rxe and siw only. What it does for cards follows their
// drivers and the rdma-core manual.
//
// # Regions
//
// Userspace verbs cannot post REG_MR. This provider runs REG_MR and LOCAL_INV
// itself, over memory that is registered in advance, and gives the device only
// the transfers. Regions therefore have no remote rights.
//
// An iWARP card needs remote write access to the sink of a Read. There the sink
// is registered for just the Reads that fill it, and deregistered before they
// complete (RFC 8166, 8.1.2).
//
// # Domains
//
// On InfiniBand and RoCE, the connections that a provider accepts on one device
// share a protection domain, so remote rights given to memory there are given
// to all their peers. Every other connection has a domain of its own: those that
// are dialled, those with per-Read sinks, and those on iWARP, hfi1 and qib,
// where a peer may invalidate any key of its domain.
//
// # Credentials
//
// The kernel refuses RDMA commands from a thread whose credentials are not the
// very ones that opened the device. The process must have its final identity
// before New, and a thread that has changed its own must never call in here.
package verbs

import "log/slog"

// Config holds the options of a provider. The zero value is ready to use.
type Config struct {
	// Logger gets the events of devices and listeners. Nil discards them.
	Logger *slog.Logger
	// TOS is the traffic class of connections; 0 leaves the system's default.
	// On RoCE the kernel gives an accepted connection the class that its peer
	// asked for.
	TOS uint8
	// StrictRegistration registers the sinks of each bundle's Reads on every
	// device, as is otherwise done only on iWARP cards.
	StrictRegistration bool
}

// A Fabric is a kind of RDMA network.
type Fabric string

// The fabrics. rdma_rxe is RoCE, and siw is iWARP.
const (
	InfiniBand Fabric = "InfiniBand"
	RoCE       Fabric = "RoCE"
	IWARP      Fabric = "iWARP"
)

// A Device is an RDMA device of this machine.
type Device struct {
	Name string
	// Fabric is that of the device's first port.
	Fabric Fabric
}
