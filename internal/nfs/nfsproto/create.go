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

// Append implements [Message].
func (a *CreateArgs) Append(dst []byte) []byte {
	if dst = xdr.AppendUint32(a.Where.Append(dst), a.How); a.How == Exclusive {
		return xdr.AppendUint64(dst, a.Verifier)
	}
	return a.Attr.append(dst)
}

// Parse implements [Message].
func (a *CreateArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *a = (CreateArgs{Where: decodeDirOp(&d), How: decodeEnum(&d, Exclusive)}); a.How == Exclusive {
		a.Verifier = Verifier(d.Uint64())
	} else {
		a.Attr = decodeSetAttr(&d)
	}
	return d.Err()
}

// MkdirArgs is the arguments of MKDIR.
type MkdirArgs struct {
	Where DirOp
	Attr  SetAttr
}

// Append implements [Message].
func (a *MkdirArgs) Append(dst []byte) []byte { return a.Attr.append(a.Where.Append(dst)) }

// Parse implements [Message].
func (a *MkdirArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = MkdirArgs{Where: decodeDirOp(&d), Attr: decodeSetAttr(&d)}
	return d.Err()
}

// SymlinkArgs is the arguments of SYMLINK. The target is a bulk item.
type SymlinkArgs struct {
	Where     DirOp
	Attr      SetAttr
	TargetLen uint32
}

// Append implements [Message].
func (a *SymlinkArgs) Append(dst []byte) []byte {
	return xdr.AppendUint32(a.Attr.append(a.Where.Append(dst)), a.TargetLen)
}

// Parse implements [Message].
func (a *SymlinkArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	a.decode(&d)
	return d.Err()
}

func (a *SymlinkArgs) decode(d *xdr.Decoder) {
	*a = SymlinkArgs{Where: decodeDirOp(d), Attr: decodeSetAttr(d), TargetLen: d.Uint32()}
}

// MknodArgs is the arguments of MKNOD. Only a device carries Device, and only a
// device, socket or FIFO carries Attr.
type MknodArgs struct {
	Where  DirOp
	Type   FileType
	Attr   SetAttr
	Device Device
}

// Append implements [Message].
func (a *MknodArgs) Append(dst []byte) []byte {
	dst = xdr.AppendUint32(a.Where.Append(dst), a.Type)
	switch a.Type {
	case TypeBlock, TypeChar:
		return a.Device.append(a.Attr.append(dst))
	case TypeSocket, TypeFIFO:
		return a.Attr.append(dst)
	}
	return dst
}

// Parse implements [Message].
func (a *MknodArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = MknodArgs{Where: decodeDirOp(&d), Type: FileType(d.Uint32())}
	switch a.Type {
	case TypeBlock, TypeChar:
		a.Attr, a.Device = decodeSetAttr(&d), decodeDevice(&d)
	case TypeSocket, TypeFIFO:
		a.Attr = decodeSetAttr(&d)
	case TypeRegular, TypeDirectory, TypeSymlink:
	default:
		d.Fail(xdr.ErrValue)
	}
	return d.Err()
}

// CreateResult is the results of CREATE, MKDIR, SYMLINK and MKNOD.
type CreateResult struct {
	Status Status
	// File is empty if the server left it out; LOOKUP then gives it.
	File   Handle
	Attr   PostOpAttr
	DirWCC WCC
}

// Append implements [Message].
func (r *CreateResult) Append(dst []byte) []byte {
	if dst = xdr.AppendUint32(dst, r.Status); r.Status == OK {
		dst = r.Attr.append(appendOptionalHandle(dst, r.File))
	}
	return r.DirWCC.append(dst)
}

// Parse implements [Message].
func (r *CreateResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (CreateResult{Status: Status(d.Uint32())}); r.Status == OK {
		r.File, r.Attr = decodeOptionalHandle(&d), decodePostOpAttr(&d)
	}
	r.DirWCC = decodeWCC(&d)
	return d.Err()
}
