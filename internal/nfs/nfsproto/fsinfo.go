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

// XDR implements [xdr.Value].
func (r *FsstatResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		for _, v := range [...]*uint64{&r.TotalBytes, &r.FreeBytes, &r.AvailBytes, &r.TotalFiles, &r.FreeFiles, &r.AvailFiles} {
			xdr.Uint64(c, v)
		}
		xdr.Uint32(c, &r.InvariantSec)
	}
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

func (s *TransferSizes) pass(c *xdr.Codec) {
	xdr.Uint32(c, &s.Max)
	xdr.Uint32(c, &s.Preferred)
	xdr.Uint32(c, &s.Multiple)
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

// XDR implements [xdr.Value].
func (r *FsinfoResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		r.Read.pass(c)
		r.Write.pass(c)
		xdr.Uint32(c, &r.ReaddirPreferred)
		xdr.Uint64(c, &r.MaxFileSize)
		r.TimeDelta.pass(c)
		xdr.Uint32(c, &r.Properties)
	}
}

// PathconfResult is the results of PATHCONF.
type PathconfResult struct {
	Status                          Status
	Attr                            PostOpAttr
	LinkMax, NameMax                uint32
	NoTrunc, ChownRestricted        bool
	CaseInsensitive, CasePreserving bool
}

// XDR implements [xdr.Value].
func (r *PathconfResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		xdr.Uint32(c, &r.LinkMax)
		xdr.Uint32(c, &r.NameMax)
		xdr.Bool(c, &r.NoTrunc)
		xdr.Bool(c, &r.ChownRestricted)
		xdr.Bool(c, &r.CaseInsensitive)
		xdr.Bool(c, &r.CasePreserving)
	}
}
