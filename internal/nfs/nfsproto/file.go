package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// A Handle names a file. It has 1 to MaxHandle bytes.
type Handle []byte

// FirstHandle returns the handle with which the arguments of every procedure of NFS and NFSACL begin.
func FirstHandle(args []byte) Handle {
	d := xdr.NewDecoder(args)
	return d.Opaque(MaxHandle)
}

func (h *Handle) pass(c *xdr.Codec) {
	xdr.Opaque(c, h, MaxHandle)
	c.Require(len(*h) > 0)
}

// passOptional takes an empty handle as absent.
func (h *Handle) passOptional(c *xdr.Codec) {
	if xdr.Bool(c, new(len(*h) > 0)) {
		h.pass(c)
	}
}

// HandleArgs is the arguments of GETATTR, READLINK, FSSTAT, FSINFO and PATHCONF.
type HandleArgs struct {
	File Handle
}

// XDR implements [xdr.Value].
func (a *HandleArgs) XDR(c *xdr.Codec) { a.File.pass(c) }

// GetattrResult is the results of GETATTR.
type GetattrResult struct {
	Status Status
	Attr   Attr
}

// XDR implements [xdr.Value].
func (r *GetattrResult) XDR(c *xdr.Codec) {
	if xdr.Uint32(c, &r.Status) == OK {
		r.Attr.pass(c)
	}
}

// SetattrArgs is the arguments of SETATTR.
type SetattrArgs struct {
	File Handle
	Attr SetAttr
	// Guard is the ctime that the file must have, or the call fails with ErrNotSync.
	Guard Optional[Time]
}

// XDR implements [xdr.Value].
func (a *SetattrArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	a.Attr.pass(c)
	if xdr.Bool(c, &a.Guard.Present) {
		a.Guard.Value.pass(c)
	}
}

// WCCResult is the results of SETATTR, for the file, and of REMOVE and RMDIR,
// for the directory.
type WCCResult struct {
	Status Status
	WCC    WCC
}

// XDR implements [xdr.Value].
func (r *WCCResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.WCC.pass(c)
}

// Access is a set of rights to a file.
type Access uint32

// The rights of RFC 1813, 3.3.4.
const (
	AccessRead Access = 1 << iota
	AccessLookup
	AccessModify
	AccessExtend
	AccessDelete
	AccessExecute
)

// AccessArgs is the arguments of ACCESS.
type AccessArgs struct {
	File   Handle
	Access Access
}

// XDR implements [xdr.Value].
func (a *AccessArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	xdr.Uint32(c, &a.Access)
}

// AccessResult is the results of ACCESS.
type AccessResult struct {
	Status Status
	Attr   PostOpAttr
	Access Access
}

// XDR implements [xdr.Value].
func (r *AccessResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		xdr.Uint32(c, &r.Access)
	}
}

// ReadlinkResult is the results of READLINK. The target is a bulk item.
type ReadlinkResult struct {
	Status    Status
	Attr      PostOpAttr
	TargetLen uint32
}

// XDR implements [xdr.Value].
func (r *ReadlinkResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		xdr.Uint32(c, &r.TargetLen)
	}
}
