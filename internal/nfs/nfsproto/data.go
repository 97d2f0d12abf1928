package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// A Verifier is eight opaque bytes that tell one instance of something from
// another: a server's uptime, an exclusive create, or a directory's cookies.
type Verifier uint64

// Stability says how far written data has gone towards the disk.
type Stability uint32

// The levels, weakest first.
const (
	Unstable Stability = iota
	DataSync
	FileSync
)

// RangeArgs is the arguments of READ and COMMIT.
type RangeArgs struct {
	File   Handle
	Offset uint64
	Count  uint32
}

// Append implements [Message].
func (a *RangeArgs) Append(dst []byte) []byte {
	return xdr.AppendUint32(xdr.AppendUint64(xdr.AppendOpaque(dst, a.File), a.Offset), a.Count)
}

// Parse implements [Message].
func (a *RangeArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = RangeArgs{File: decodeHandle(&d), Offset: d.Uint64(), Count: d.Uint32()}
	return d.Err()
}

// ReadResult is the results of READ. The data is a bulk item of Count bytes.
type ReadResult struct {
	Status Status
	Attr   PostOpAttr
	Count  uint32
	EOF    bool
}

// Append implements [Message].
func (r *ReadResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	return xdr.AppendUint32(xdr.AppendBool(xdr.AppendUint32(dst, r.Count), r.EOF), r.Count)
}

// Parse implements [Message]. The length of the data must equal the count.
func (r *ReadResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	r.decode(&d)
	return d.Err()
}

func (r *ReadResult) decode(d *xdr.Decoder) {
	if *r = (ReadResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(d)}); r.Status != OK {
		return
	}
	if r.Count, r.EOF = d.Uint32(), d.Bool(); d.Uint32() != r.Count {
		d.Fail(xdr.ErrValue)
	}
}

// WriteArgs is the arguments of WRITE. The data is a bulk item of Count bytes.
type WriteArgs struct {
	File   Handle
	Offset uint64
	Count  uint32
	Stable Stability
}

// Append implements [Message].
func (a *WriteArgs) Append(dst []byte) []byte {
	dst = xdr.AppendUint64(xdr.AppendOpaque(dst, a.File), a.Offset)
	return xdr.AppendUint32(xdr.AppendUint32(xdr.AppendUint32(dst, a.Count), a.Stable), a.Count)
}

// Parse implements [Message]. The length of the data must equal the count.
func (a *WriteArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = WriteArgs{File: decodeHandle(&d), Offset: d.Uint64(), Count: d.Uint32(), Stable: decodeEnum(&d, FileSync)}
	if d.Uint32() != a.Count {
		d.Fail(xdr.ErrValue)
	}
	return d.Err()
}

// Size returns the encoded size of a, which ends with the length of the data.
func (a *WriteArgs) Size() int { return xdr.OpaqueSize(len(a.File)) + 5*xdr.Unit }

// WriteResult is the results of WRITE.
type WriteResult struct {
	Status    Status
	WCC       WCC
	Count     uint32
	Committed Stability
	Verifier  Verifier
}

// Append implements [Message].
func (r *WriteResult) Append(dst []byte) []byte {
	if dst = r.WCC.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	return xdr.AppendUint64(xdr.AppendUint32(xdr.AppendUint32(dst, r.Count), r.Committed), r.Verifier)
}

// Parse implements [Message].
func (r *WriteResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (WriteResult{Status: Status(d.Uint32()), WCC: decodeWCC(&d)}); r.Status == OK {
		r.Count, r.Committed, r.Verifier = d.Uint32(), decodeEnum(&d, FileSync), Verifier(d.Uint64())
	}
	return d.Err()
}

// CommitResult is the results of COMMIT.
type CommitResult struct {
	Status   Status
	WCC      WCC
	Verifier Verifier
}

// Append implements [Message].
func (r *CommitResult) Append(dst []byte) []byte {
	if dst = r.WCC.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	return xdr.AppendUint64(dst, r.Verifier)
}

// Parse implements [Message].
func (r *CommitResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (CommitResult{Status: Status(d.Uint32()), WCC: decodeWCC(&d)}); r.Status == OK {
		r.Verifier = Verifier(d.Uint64())
	}
	return d.Err()
}
