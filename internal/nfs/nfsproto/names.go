package nfsproto

import (
	"bytes"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Name is one component of a path: 1 to MaxName bytes, none of them a slash or
// NUL. Parsing refuses any other, in directory listings too. It may be "." or "..".
type Name []byte

func (n *Name) pass(c *xdr.Codec) {
	xdr.Opaque(c, n, MaxName)
	c.Require(len(*n) > 0 && bytes.IndexByte(*n, '/') < 0 && bytes.IndexByte(*n, 0) < 0)
}

// A DirOp is a name in a directory, and the arguments of LOOKUP, REMOVE and RMDIR.
type DirOp struct {
	Dir  Handle
	Name Name
}

// XDR implements [xdr.Value].
func (a *DirOp) XDR(c *xdr.Codec) {
	a.Dir.pass(c)
	a.Name.pass(c)
}

// LookupResult is the results of LOOKUP.
type LookupResult struct {
	Status        Status
	File          Handle
	Attr, DirAttr PostOpAttr
}

// XDR implements [xdr.Value].
func (r *LookupResult) XDR(c *xdr.Codec) {
	if xdr.Uint32(c, &r.Status) == OK {
		r.File.pass(c)
		r.Attr.pass(c)
	}
	r.DirAttr.pass(c)
}

// RenameArgs is the arguments of RENAME.
type RenameArgs struct {
	From, To DirOp
}

// XDR implements [xdr.Value].
func (a *RenameArgs) XDR(c *xdr.Codec) {
	a.From.XDR(c)
	a.To.XDR(c)
}

// RenameResult is the results of RENAME.
type RenameResult struct {
	Status         Status
	FromWCC, ToWCC WCC
}

// XDR implements [xdr.Value].
func (r *RenameResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.FromWCC.pass(c)
	r.ToWCC.pass(c)
}

// LinkArgs is the arguments of LINK.
type LinkArgs struct {
	File Handle
	Link DirOp
}

// XDR implements [xdr.Value].
func (a *LinkArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	a.Link.XDR(c)
}

// LinkResult is the results of LINK.
type LinkResult struct {
	Status Status
	Attr   PostOpAttr
	DirWCC WCC
}

// XDR implements [xdr.Value].
func (r *LinkResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	r.DirWCC.pass(c)
}
