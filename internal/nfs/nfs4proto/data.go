package nfs4proto

import "github.com/nfsrdma/nfsrdma/xdr"

// Stability says how much of a write is on stable storage.
type Stability uint32

// The levels.
const (
	Unstable Stability = iota
	DataSync
	FileSync
)

// ReadArgs are those of READ.
type ReadArgs struct {
	Stateid Stateid
	Offset  uint64
	Count   uint32
}

// XDR implements [xdr.Value].
func (a *ReadArgs) XDR(c *xdr.Codec) {
	a.Stateid.XDR(c)
	xdr.Uint64(c, &a.Offset)
	xdr.Uint32(c, &a.Count)
}

// Bytes are the result of READLINK and GETXATTR.
type Bytes []byte

// XDR implements [xdr.Value].
func (b *Bytes) XDR(c *xdr.Codec) { xdr.Opaque(c, b, unlimited) }

// A ReadResult is that of READ.
type ReadResult struct {
	EOF  bool
	Data Bytes
}

// XDR implements [xdr.Value].
func (r *ReadResult) XDR(c *xdr.Codec) {
	xdr.Bool(c, &r.EOF)
	r.Data.XDR(c)
}

// WriteArgs are those of WRITE.
type WriteArgs struct {
	Stateid Stateid
	Offset  uint64
	Stable  Stability
	Data    []byte
}

// XDR implements [xdr.Value].
func (a *WriteArgs) XDR(c *xdr.Codec) { passBulk(c, a) }

// Head implements [BulkArgs].
func (a *WriteArgs) Head(c *xdr.Codec) *[]byte {
	a.Stateid.XDR(c)
	xdr.Uint64(c, &a.Offset)
	c.Require(xdr.Uint32(c, &a.Stable) <= FileSync)
	return &a.Data
}

// Tail implements [BulkArgs].
func (*WriteArgs) Tail(*xdr.Codec) {}

// A WriteResult is that of WRITE.
type WriteResult struct {
	Count     uint32
	Committed Stability
	Verifier  Verifier
}

// XDR implements [xdr.Value].
func (r *WriteResult) XDR(c *xdr.Codec) {
	xdr.Uint32(c, &r.Count)
	xdr.Uint32(c, &r.Committed)
	r.Verifier.XDR(c)
}

// CommitArgs are those of COMMIT. Its result is a [Verifier].
type CommitArgs struct {
	Offset uint64
	Count  uint32
}

// XDR implements [xdr.Value].
func (a *CommitArgs) XDR(c *xdr.Codec) {
	xdr.Uint64(c, &a.Offset)
	xdr.Uint32(c, &a.Count)
}

// SpaceArgs are those of ALLOCATE and DEALLOCATE.
type SpaceArgs struct {
	Stateid        Stateid
	Offset, Length uint64
}

// XDR implements [xdr.Value].
func (a *SpaceArgs) XDR(c *xdr.Codec) {
	a.Stateid.XDR(c)
	xdr.Uint64(c, &a.Offset)
	xdr.Uint64(c, &a.Length)
}

// Content is what SEEK looks for.
type Content uint32

// The kinds of content.
const (
	ContentData Content = iota
	ContentHole
)

// SeekArgs are those of SEEK.
type SeekArgs struct {
	Stateid Stateid
	Offset  uint64
	What    Content
}

// XDR implements [xdr.Value].
func (a *SeekArgs) XDR(c *xdr.Codec) {
	a.Stateid.XDR(c)
	xdr.Uint64(c, &a.Offset)
	xdr.Uint32(c, &a.What)
}

// A SeekResult is that of SEEK.
type SeekResult struct {
	EOF    bool
	Offset uint64
}

// XDR implements [xdr.Value].
func (r *SeekResult) XDR(c *xdr.Codec) {
	xdr.Bool(c, &r.EOF)
	xdr.Uint64(c, &r.Offset)
}

// CloneArgs are those of CLONE. The source is the saved file, and a Count of 0 means up to its end.
type CloneArgs struct {
	From, To             Stateid
	FromOffset, ToOffset uint64
	Count                uint64
}

// XDR implements [xdr.Value].
func (a *CloneArgs) XDR(c *xdr.Codec) {
	a.From.XDR(c)
	a.To.XDR(c)
	xdr.Uint64(c, &a.FromOffset)
	xdr.Uint64(c, &a.ToOffset)
	xdr.Uint64(c, &a.Count)
}

// CopyArgs are those of COPY.
type CopyArgs struct {
	CloneArgs
	// Remote says that the source is on another server. It is never encoded.
	Remote bool
}

// XDR implements [xdr.Value].
func (a *CopyArgs) XDR(c *xdr.Codec) {
	const byAddress = 3
	a.CloneArgs.XDR(c)
	xdr.Bool(c, new(true)) // consecutive
	xdr.Bool(c, new(true)) // synchronous
	a.Remote = skipList(c, MaxOpaque, func(c *xdr.Codec) {
		if xdr.Uint32(c, new(uint32)) == byAddress {
			skipOpaque(c)
		}
		skipOpaque(c)
	}) > 0
}

// A CopyResult is that of a COPY that has run to its end before the reply.
type CopyResult struct {
	Count     uint64
	Committed Stability
	Verifier  Verifier
}

// XDR implements [xdr.Value].
func (r *CopyResult) XDR(c *xdr.Codec) {
	skipList(c, 1, func(c *xdr.Codec) { new(Stateid).XDR(c) }) // of a copy that goes on
	xdr.Uint64(c, &r.Count)
	xdr.Uint32(c, &r.Committed)
	r.Verifier.XDR(c)
	xdr.Bool(c, new(true)) // consecutive
	xdr.Bool(c, new(true)) // synchronous
}
