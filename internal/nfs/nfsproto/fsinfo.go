package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// FsstatResult is the results of FSSTAT. What is available is the part of what
// is free that the caller may use.
type FsstatResult struct {
	Status                            Status
	Attr                              PostOpAttr
	TotalBytes, FreeBytes, AvailBytes uint64
	TotalFiles, FreeFiles, AvailFiles uint64
	// InvariantSec is for how many seconds the figures will not change.
	InvariantSec uint32
}

// Append implements [Message].
func (r *FsstatResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	for _, v := range [...]uint64{r.TotalBytes, r.FreeBytes, r.AvailBytes, r.TotalFiles, r.FreeFiles, r.AvailFiles} {
		dst = xdr.AppendUint64(dst, v)
	}
	return xdr.AppendUint32(dst, r.InvariantSec)
}

// Parse implements [Message].
func (r *FsstatResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (FsstatResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}); r.Status == OK {
		r.TotalBytes, r.FreeBytes, r.AvailBytes = d.Uint64(), d.Uint64(), d.Uint64()
		r.TotalFiles, r.FreeFiles, r.AvailFiles = d.Uint64(), d.Uint64(), d.Uint64()
		r.InvariantSec = d.Uint32()
	}
	return d.Err()
}

// Properties is a set of things that a filesystem can do.
type Properties uint32

// The properties of RFC 1813, 3.3.19.
const (
	HasLinks    Properties = 0x01
	HasSymlinks Properties = 0x02
	Homogeneous Properties = 0x08
	CanSetTime  Properties = 0x10
)

// TransferSizes holds the largest and the preferred size of a READ or WRITE, and
// what sizes should be a multiple of.
type TransferSizes struct {
	Max, Preferred, Multiple uint32
}

func (s TransferSizes) append(dst []byte) []byte {
	return xdr.AppendUint32(xdr.AppendUint32(xdr.AppendUint32(dst, s.Max), s.Preferred), s.Multiple)
}

func decodeTransferSizes(d *xdr.Decoder) TransferSizes {
	return TransferSizes{Max: d.Uint32(), Preferred: d.Uint32(), Multiple: d.Uint32()}
}

// FsinfoResult is the results of FSINFO.
type FsinfoResult struct {
	Status           Status
	Attr             PostOpAttr
	Read, Write      TransferSizes
	ReaddirPreferred uint32
	MaxFileSize      uint64
	TimeDelta        Time
	Properties       Properties
}

// Append implements [Message].
func (r *FsinfoResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	dst = xdr.AppendUint32(r.Write.append(r.Read.append(dst)), r.ReaddirPreferred)
	return xdr.AppendUint32(r.TimeDelta.append(xdr.AppendUint64(dst, r.MaxFileSize)), r.Properties)
}

// Parse implements [Message].
func (r *FsinfoResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (FsinfoResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}); r.Status == OK {
		r.Read, r.Write, r.ReaddirPreferred = decodeTransferSizes(&d), decodeTransferSizes(&d), d.Uint32()
		r.MaxFileSize, r.TimeDelta, r.Properties = d.Uint64(), decodeTime(&d), Properties(d.Uint32())
	}
	return d.Err()
}

// PathconfResult is the results of PATHCONF.
type PathconfResult struct {
	Status                          Status
	Attr                            PostOpAttr
	LinkMax, NameMax                uint32
	NoTrunc, ChownRestricted        bool
	CaseInsensitive, CasePreserving bool
}

// Append implements [Message].
func (r *PathconfResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	dst = xdr.AppendUint32(xdr.AppendUint32(dst, r.LinkMax), r.NameMax)
	for _, v := range [...]bool{r.NoTrunc, r.ChownRestricted, r.CaseInsensitive, r.CasePreserving} {
		dst = xdr.AppendBool(dst, v)
	}
	return dst
}

// Parse implements [Message].
func (r *PathconfResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (PathconfResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}); r.Status == OK {
		r.LinkMax, r.NameMax = d.Uint32(), d.Uint32()
		r.NoTrunc, r.ChownRestricted, r.CaseInsensitive, r.CasePreserving = d.Bool(), d.Bool(), d.Bool(), d.Bool()
	}
	return d.Err()
}
