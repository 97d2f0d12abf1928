package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// CreateHow says what CREATE does when the name exists.
type CreateHow uint32

// The modes of RFC 1813, 3.3.8.
const (
	Unchecked CreateHow = iota
	Guarded
	Exclusive
)

// CreateArgs is the arguments of CREATE. With Exclusive it carries the verifier,
// and otherwise the attributes.
type CreateArgs struct {
	Where    DirOp
	How      CreateHow
	Attr     SetAttr
	Verifier Verifier
}

// XDR implements [xdr.Value].
func (a *CreateArgs) XDR(c *xdr.Codec) {
	a.Where.XDR(c)
	c.Require(xdr.Uint32(c, &a.How) <= Exclusive)
	if a.How == Exclusive {
		xdr.Uint64(c, &a.Verifier)
	} else {
		a.Attr.pass(c)
	}
}

// MkdirArgs is the arguments of MKDIR.
type MkdirArgs struct {
	Where DirOp
	Attr  SetAttr
}

// XDR implements [xdr.Value].
func (a *MkdirArgs) XDR(c *xdr.Codec) {
	a.Where.XDR(c)
	a.Attr.pass(c)
}

// SymlinkArgs is the arguments of SYMLINK. The target is a bulk item.
type SymlinkArgs struct {
	Where     DirOp
	Attr      SetAttr
	TargetLen uint32
}

// XDR implements [xdr.Value].
func (a *SymlinkArgs) XDR(c *xdr.Codec) {
	a.Where.XDR(c)
	a.Attr.pass(c)
	xdr.Uint32(c, &a.TargetLen)
}

// MknodArgs is the arguments of MKNOD. Only a device carries Device, and only a
// device, socket or FIFO carries Attr.
type MknodArgs struct {
	Where  DirOp
	Type   FileType
	Attr   SetAttr
	Device Device
}

// XDR implements [xdr.Value].
func (a *MknodArgs) XDR(c *xdr.Codec) {
	a.Where.XDR(c)
	switch xdr.Uint32(c, &a.Type) {
	case TypeBlock, TypeChar:
		a.Attr.pass(c)
		a.Device.pass(c)
	case TypeSocket, TypeFIFO:
		a.Attr.pass(c)
	default:
		c.Require(a.Type >= TypeRegular && a.Type <= TypeFIFO)
	}
}

// CreateResult is the results of CREATE, MKDIR, SYMLINK and MKNOD.
type CreateResult struct {
	Status Status
	// File is empty if the server left it out; LOOKUP then gives it.
	File   Handle
	Attr   PostOpAttr
	DirWCC WCC
}

// XDR implements [xdr.Value].
func (r *CreateResult) XDR(c *xdr.Codec) {
	if xdr.Uint32(c, &r.Status) == OK {
		r.File.passOptional(c)
		r.Attr.pass(c)
	}
	r.DirWCC.pass(c)
}
