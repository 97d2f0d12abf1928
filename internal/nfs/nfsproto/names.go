package nfsproto

import (
	"bytes"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Name is one component of a path: 1 to MaxName bytes, none of them a slash or
// NUL. Parsing refuses any other, in directory listings too. It may be "." or "..".
type Name []byte

func decodeName(d *xdr.Decoder) Name {
	name := d.Opaque(MaxName)
	if len(name) == 0 || bytes.IndexByte(name, '/') >= 0 || bytes.IndexByte(name, 0) >= 0 {
		d.Fail(xdr.ErrValue)
		return nil
	}
	return name
}

// A DirOp is a name in a directory, and the arguments of LOOKUP, REMOVE and RMDIR.
type DirOp struct {
	Dir  Handle
	Name Name
}

// Append implements [Message].
func (a *DirOp) Append(dst []byte) []byte {
	return xdr.AppendOpaque(xdr.AppendOpaque(dst, a.Dir), a.Name)
}

// Parse implements [Message].
func (a *DirOp) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = decodeDirOp(&d)
	return d.Err()
}

func decodeDirOp(d *xdr.Decoder) DirOp { return DirOp{Dir: decodeHandle(d), Name: decodeName(d)} }

// LookupResult is the results of LOOKUP.
type LookupResult struct {
	Status        Status
	File          Handle
	Attr, DirAttr PostOpAttr
}

// Append implements [Message].
func (r *LookupResult) Append(dst []byte) []byte {
	if dst = xdr.AppendUint32(dst, r.Status); r.Status == OK {
		dst = r.Attr.append(xdr.AppendOpaque(dst, r.File))
	}
	return r.DirAttr.append(dst)
}

// Parse implements [Message].
func (r *LookupResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (LookupResult{Status: Status(d.Uint32())}); r.Status == OK {
		r.File, r.Attr = decodeHandle(&d), decodePostOpAttr(&d)
	}
	r.DirAttr = decodePostOpAttr(&d)
	return d.Err()
}

// RenameArgs is the arguments of RENAME.
type RenameArgs struct {
	From, To DirOp
}

// Append implements [Message].
func (a *RenameArgs) Append(dst []byte) []byte { return a.To.Append(a.From.Append(dst)) }

// Parse implements [Message].
func (a *RenameArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = RenameArgs{From: decodeDirOp(&d), To: decodeDirOp(&d)}
	return d.Err()
}

// RenameResult is the results of RENAME.
type RenameResult struct {
	Status         Status
	FromWCC, ToWCC WCC
}

// Append implements [Message].
func (r *RenameResult) Append(dst []byte) []byte {
	return r.ToWCC.append(r.FromWCC.append(xdr.AppendUint32(dst, r.Status)))
}

// Parse implements [Message].
func (r *RenameResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*r = RenameResult{Status: Status(d.Uint32()), FromWCC: decodeWCC(&d), ToWCC: decodeWCC(&d)}
	return d.Err()
}

// LinkArgs is the arguments of LINK.
type LinkArgs struct {
	File Handle
	Link DirOp
}

// Append implements [Message].
func (a *LinkArgs) Append(dst []byte) []byte { return a.Link.Append(xdr.AppendOpaque(dst, a.File)) }

// Parse implements [Message].
func (a *LinkArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = LinkArgs{File: decodeHandle(&d), Link: decodeDirOp(&d)}
	return d.Err()
}

// LinkResult is the results of LINK.
type LinkResult struct {
	Status Status
	Attr   PostOpAttr
	DirWCC WCC
}

// Append implements [Message].
func (r *LinkResult) Append(dst []byte) []byte {
	return r.DirWCC.append(r.Attr.append(xdr.AppendUint32(dst, r.Status)))
}

// Parse implements [Message].
func (r *LinkResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*r = LinkResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d), DirWCC: decodeWCC(&d)}
	return d.Err()
}
