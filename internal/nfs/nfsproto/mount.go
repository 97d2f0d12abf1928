package nfsproto

import (
	"math"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The MOUNT program (RFC 1813, appendix I).
const (
	MountProgram oncrpc.ProgramNumber = 100005
	MountVersion oncrpc.Version       = 3
	// These are for NFSv2 (RFC 1094, appendix A). Of the procedures below, only MNT differs.
	MountVersion1 oncrpc.Version = 1
	MountVersion2 oncrpc.Version = 2
)

// The procedures of MOUNT, with their arguments and results.
const (
	MountProcNull    oncrpc.ProcedureNumber = iota
	MountProcMnt                            // MountArgs, MountResult
	MountProcDump                           // none, DumpResult
	MountProcUmnt                           // MountArgs, none
	MountProcUmntAll                        // none, none
	MountProcExport                         // none, ExportResult
)

// The longest path, and the longest name of a host or group, in MOUNT.
const (
	MaxMountPath = 1024
	MaxMountName = 255
)

// MountArgs is the arguments of MNT and UMNT.
type MountArgs struct {
	Path string
}

// XDR implements [xdr.Value].
func (a *MountArgs) XDR(c *xdr.Codec) { xdr.Opaque(c, &a.Path, MaxMountPath) }

// MountResult is the results of MNT. MOUNT's statuses are those of NFS that have
// the same numbers: OK, ErrPerm, ErrNoEnt, ErrIO, ErrAccess, ErrNotDir, ErrInval,
// ErrNameTooLong, ErrNotSupp and ErrServerFault.
type MountResult struct {
	Status  Status
	Root    Handle
	Flavors []oncrpc.Flavor
}

// XDR implements [xdr.Value].
func (r *MountResult) XDR(c *xdr.Codec) {
	if xdr.Uint32(c, &r.Status) == OK {
		r.Root.pass(c)
		xdr.Array(c, &r.Flavors, math.MaxInt32, func(f *oncrpc.Flavor) { xdr.Uint32(c, f) })
	}
}

// A Mount is a directory that a host has mounted.
type Mount struct {
	Host, Path string
}

// Size returns the encoded size of m in a list.
func (m Mount) Size() int { return 4 + xdr.OpaqueSize(len(m.Host)) + xdr.OpaqueSize(len(m.Path)) }

// DumpResult is the results of DUMP.
type DumpResult struct {
	Mounts []Mount
}

// XDR implements [xdr.Value].
func (r *DumpResult) XDR(c *xdr.Codec) {
	xdr.List(c, &r.Mounts, func(m *Mount) {
		xdr.Opaque(c, &m.Host, MaxMountName)
		xdr.Opaque(c, &m.Path, MaxMountPath)
	})
}

// An Export is a directory, and the groups of hosts that may mount it. With no
// groups, everyone may.
type Export struct {
	Path   string
	Groups []string
}

// ExportResult is the results of EXPORT.
type ExportResult struct {
	Exports []Export
}

// XDR implements [xdr.Value].
func (r *ExportResult) XDR(c *xdr.Codec) {
	xdr.List(c, &r.Exports, func(e *Export) {
		xdr.Opaque(c, &e.Path, MaxMountPath)
		xdr.List(c, &e.Groups, func(group *string) { xdr.Opaque(c, group, MaxMountName) })
	})
}
