// Package nfs4proto holds the wire types of NFS versions 4.1 and 4.2 (RFC 5661, 7862, 8275
// and 8276), for server and client alike.
//
// A call is a COMPOUND: a [CompoundHead], and then each operation's [Opcode] and arguments.
// Its reply is a [ReplyHead], and then each operation's opcode, [Status] and results, up to
// the first that fails. Every type of arguments or results is an xdr.Value.
package nfs4proto

import (
	"math"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The program has the number of NFS version 3, and one procedure besides NULL.
const (
	Program      oncrpc.ProgramNumber   = 100003
	Version      oncrpc.Version         = 4
	ProcCompound oncrpc.ProcedureNumber = 1
)

// A Minor is the number after the dot in 4.1 and 4.2.
type Minor uint32

// Limits, in bytes.
const (
	MaxHandle = 128
	MaxOpaque = 1024 // of owners and scopes
	// unlimited is for items that the protocol does not bound. The message does.
	unlimited = math.MaxInt32
)

// A CompoundHead comes before the operations of a call.
type CompoundHead struct {
	Tag   []byte
	Minor Minor
	Count uint32
}

// XDR implements [xdr.Value].
func (h *CompoundHead) XDR(c *xdr.Codec) {
	xdr.Opaque(c, &h.Tag, MaxOpaque)
	xdr.Uint32(c, &h.Minor)
	xdr.Uint32(c, &h.Count)
}

// A ReplyHead comes before the results. Its Status is that of the last of them.
type ReplyHead struct {
	Status Status
	Tag    []byte
	Count  uint32
}

// XDR implements [xdr.Value].
func (h *ReplyHead) XDR(c *xdr.Codec) {
	h.Status.XDR(c)
	xdr.Opaque(c, &h.Tag, MaxOpaque)
	xdr.Uint32(c, &h.Count)
}

// BulkArgs are arguments with an item that RDMA may move in a chunk (RFC 8267, 6.1),
// so that a server must be able to parse around it.
type BulkArgs interface {
	// Head passes the fields before the item, and returns it, or nil if there is none.
	Head(*xdr.Codec) *[]byte
	// Tail passes the fields behind it.
	Tail(*xdr.Codec)
}

func passBulk(c *xdr.Codec, args BulkArgs) {
	if item := args.Head(c); item != nil {
		xdr.Opaque(c, item, unlimited)
	}
	args.Tail(c)
}

// Void stands for the arguments or results of an operation that has none.
type Void struct{}

// XDR implements [xdr.Value].
func (*Void) XDR(*xdr.Codec) {}

// A Handle names a file. It is the argument of PUTFH, and the result of GETFH.
type Handle []byte

// XDR implements [xdr.Value].
func (h *Handle) XDR(c *xdr.Codec) { xdr.Opaque(c, h, MaxHandle) }

// A Name is one component of a path, or the key of an extended attribute. It is the
// argument of LOOKUP, LINK, REMOVE, SECINFO, GETXATTR and REMOVEXATTR.
type Name []byte

// XDR implements [xdr.Value].
func (n *Name) XDR(c *xdr.Codec) { xdr.Opaque(c, n, unlimited) }

// A Verifier is eight bytes that are only compared.
type Verifier uint64

// XDR implements [xdr.Value].
func (v *Verifier) XDR(c *xdr.Codec) { xdr.Uint64(c, v) }

// A ChangeInfo is a file's change attribute on both sides of an operation.
type ChangeInfo struct {
	// Atomic says that nothing else changed the file between the two.
	Atomic        bool
	Before, After uint64
}

// XDR implements [xdr.Value].
func (i *ChangeInfo) XDR(c *xdr.Codec) {
	xdr.Bool(c, &i.Atomic)
	xdr.Uint64(c, &i.Before)
	xdr.Uint64(c, &i.After)
}

// ignored32 passes a word that has had no meaning since version 4.0.
func ignored32(c *xdr.Codec) { xdr.Uint32(c, new(uint32)) }

// skipList passes an array of at most limit elements that nobody reads. It encodes an empty one.
func skipList(c *xdr.Codec, limit uint32, element func(*xdr.Codec)) (count uint32) {
	c.Require(xdr.Uint32(c, &count) <= limit)
	for range min(count, limit) {
		element(c)
	}
	return count
}

func skipOpaque(c *xdr.Codec) { xdr.Opaque(c, new([]byte), unlimited) }
