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

// XDR implements [xdr.Value].
func (a *RangeArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	xdr.Uint64(c, &a.Offset)
	xdr.Uint32(c, &a.Count)
}

// ReadResult is the results of READ. The data is a bulk item of Count bytes.
type ReadResult struct {
	Status Status
	Attr   PostOpAttr
	Count  uint32
	EOF    bool
}

// XDR implements [xdr.Value].
func (r *ReadResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		xdr.Uint32(c, &r.Count)
		xdr.Bool(c, &r.EOF)
		c.Require(xdr.Uint32(c, new(r.Count)) == r.Count)
	}
}

// ReadBulk finds the length word of the data in the results of READ, which nothing has
// checked yet. ok is false if they are malformed, or are a failure, which has no data.
func ReadBulk(results []byte) (offset int, ok bool) {
	var r ReadResult
	c := xdr.Decoding(results)
	r.XDR(&c)
	return c.Decoder.Offset() - xdr.Unit, c.Decoder.Err() == nil && r.Status == OK
}

// WriteArgs is the arguments of WRITE. The data is a bulk item of Count bytes.
type WriteArgs struct {
	File   Handle
	Offset uint64
	Count  uint32
	Stable Stability
}

// XDR implements [xdr.Value].
func (a *WriteArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	xdr.Uint64(c, &a.Offset)
	xdr.Uint32(c, &a.Count)
	c.Require(xdr.Uint32(c, &a.Stable) <= FileSync)
	c.Require(xdr.Uint32(c, new(a.Count)) == a.Count)
}

// WriteResult is the results of WRITE.
type WriteResult struct {
	Status    Status
	WCC       WCC
	Count     uint32
	Committed Stability
	Verifier  Verifier
}

// XDR implements [xdr.Value].
func (r *WriteResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.WCC.pass(c)
	if r.Status == OK {
		xdr.Uint32(c, &r.Count)
		c.Require(xdr.Uint32(c, &r.Committed) <= FileSync)
		xdr.Uint64(c, &r.Verifier)
	}
}

// CommitResult is the results of COMMIT.
type CommitResult struct {
	Status   Status
	WCC      WCC
	Verifier Verifier
}

// XDR implements [xdr.Value].
func (r *CommitResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.WCC.pass(c)
	if r.Status == OK {
		xdr.Uint64(c, &r.Verifier)
	}
}
