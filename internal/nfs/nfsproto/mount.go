package nfsproto

import (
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

// Append implements [Message].
func (a *MountArgs) Append(dst []byte) []byte { return xdr.AppendOpaque(dst, a.Path) }

// Parse implements [Message].
func (a *MountArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	a.Path = string(d.Opaque(MaxMountPath))
	return d.Err()
}

// MountResult is the results of MNT. MOUNT's statuses are those of NFS that have
// the same numbers: OK, ErrPerm, ErrNoEnt, ErrIO, ErrAccess, ErrNotDir, ErrInval,
// ErrNameTooLong, ErrNotSupp and ErrServerFault.
type MountResult struct {
	Status  Status
	Root    Handle
	Flavors []oncrpc.Flavor
}

// Append implements [Message].
func (r *MountResult) Append(dst []byte) []byte {
	if dst = xdr.AppendUint32(dst, r.Status); r.Status != OK {
		return dst
	}
	dst = xdr.AppendUint32(xdr.AppendOpaque(dst, r.Root), uint32(len(r.Flavors)))
	for _, f := range r.Flavors {
		dst = xdr.AppendUint32(dst, f)
	}
	return dst
}

// Parse implements [Message].
func (r *MountResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (MountResult{Status: Status(d.Uint32())}); r.Status == OK {
		r.Root = decodeHandle(&d)
		for range d.Count(len(msg), xdr.Unit) {
			r.Flavors = append(r.Flavors, oncrpc.Flavor(d.Uint32()))
		}
	}
	return d.Err()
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

// Append implements [Message].
func (r *DumpResult) Append(dst []byte) []byte {
	for _, m := range r.Mounts {
		dst = xdr.AppendOpaque(xdr.AppendOpaque(xdr.AppendBool(dst, true), m.Host), m.Path)
	}
	return xdr.AppendBool(dst, false)
}

// Parse implements [Message].
func (r *DumpResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	for r.Mounts = nil; d.Bool(); {
		r.Mounts = append(r.Mounts, Mount{Host: string(d.Opaque(MaxMountName)), Path: string(d.Opaque(MaxMountPath))})
	}
	return d.Err()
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

// Append implements [Message].
func (r *ExportResult) Append(dst []byte) []byte {
	for _, e := range r.Exports {
		dst = xdr.AppendOpaque(xdr.AppendBool(dst, true), e.Path)
		for _, g := range e.Groups {
			dst = xdr.AppendOpaque(xdr.AppendBool(dst, true), g)
		}
		dst = xdr.AppendBool(dst, false)
	}
	return xdr.AppendBool(dst, false)
}

// Parse implements [Message].
func (r *ExportResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	for r.Exports = nil; d.Bool(); {
		e := Export{Path: string(d.Opaque(MaxMountPath))}
		for d.Bool() {
			e.Groups = append(e.Groups, string(d.Opaque(MaxMountName)))
		}
		r.Exports = append(r.Exports, e)
	}
	return d.Err()
}
