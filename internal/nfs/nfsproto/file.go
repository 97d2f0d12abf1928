package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// A Handle names a file. It has 1 to MaxHandle bytes.
type Handle []byte

func decodeHandle(d *xdr.Decoder) Handle {
	h := d.Opaque(MaxHandle)
	if len(h) == 0 {
		d.Fail(xdr.ErrValue)
	}
	return h
}

// appendOptionalHandle takes an empty handle as absent.
func appendOptionalHandle(dst []byte, h Handle) []byte {
	if dst = xdr.AppendBool(dst, len(h) > 0); len(h) == 0 {
		return dst
	}
	return xdr.AppendOpaque(dst, h)
}

func decodeOptionalHandle(d *xdr.Decoder) Handle {
	if !d.Bool() {
		return nil
	}
	return decodeHandle(d)
}

// HandleArgs is the arguments of GETATTR, READLINK, FSSTAT, FSINFO and PATHCONF.
type HandleArgs struct {
	File Handle
}

// Append implements [Message].
func (a *HandleArgs) Append(dst []byte) []byte { return xdr.AppendOpaque(dst, a.File) }

// Parse implements [Message].
func (a *HandleArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	a.File = decodeHandle(&d)
	return d.Err()
}

// GetattrResult is the results of GETATTR.
type GetattrResult struct {
	Status Status
	Attr   Attr
}

// Append implements [Message].
func (r *GetattrResult) Append(dst []byte) []byte {
	if dst = xdr.AppendUint32(dst, r.Status); r.Status != OK {
		return dst
	}
	return r.Attr.append(dst)
}

// Parse implements [Message].
func (r *GetattrResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (GetattrResult{Status: Status(d.Uint32())}); r.Status == OK {
		r.Attr = decodeAttr(&d)
	}
	return d.Err()
}

// SetattrArgs is the arguments of SETATTR.
type SetattrArgs struct {
	File Handle
	Attr SetAttr
	// Guard is the ctime that the file must have, or the call fails with ErrNotSync.
	Guard Optional[Time]
}

// Append implements [Message].
func (a *SetattrArgs) Append(dst []byte) []byte {
	dst = a.Attr.append(xdr.AppendOpaque(dst, a.File))
	if dst = xdr.AppendBool(dst, a.Guard.Present); !a.Guard.Present {
		return dst
	}
	return a.Guard.Value.append(dst)
}

// Parse implements [Message].
func (a *SetattrArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = SetattrArgs{File: decodeHandle(&d), Attr: decodeSetAttr(&d)}
	if d.Bool() {
		a.Guard = Some(decodeTime(&d))
	}
	return d.Err()
}

// WCCResult is the results of SETATTR, for the file, and of REMOVE and RMDIR,
// for the directory.
type WCCResult struct {
	Status Status
	WCC    WCC
}

// Append implements [Message].
func (r *WCCResult) Append(dst []byte) []byte { return r.WCC.append(xdr.AppendUint32(dst, r.Status)) }

// Parse implements [Message].
func (r *WCCResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*r = WCCResult{Status: Status(d.Uint32()), WCC: decodeWCC(&d)}
	return d.Err()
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

// Append implements [Message].
func (a *AccessArgs) Append(dst []byte) []byte {
	return xdr.AppendUint32(xdr.AppendOpaque(dst, a.File), a.Access)
}

// Parse implements [Message].
func (a *AccessArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = AccessArgs{File: decodeHandle(&d), Access: Access(d.Uint32())}
	return d.Err()
}

// AccessResult is the results of ACCESS.
type AccessResult struct {
	Status Status
	Attr   PostOpAttr
	Access Access
}

// Append implements [Message].
func (r *AccessResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	return xdr.AppendUint32(dst, r.Access)
}

// Parse implements [Message].
func (r *AccessResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (AccessResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}); r.Status == OK {
		r.Access = Access(d.Uint32())
	}
	return d.Err()
}

// ReadlinkResult is the results of READLINK. The target is a bulk item.
type ReadlinkResult struct {
	Status    Status
	Attr      PostOpAttr
	TargetLen uint32
}

// Append implements [Message].
func (r *ReadlinkResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	return xdr.AppendUint32(dst, r.TargetLen)
}

// Parse implements [Message].
func (r *ReadlinkResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (ReadlinkResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}); r.Status == OK {
		r.TargetLen = d.Uint32()
	}
	return d.Err()
}
