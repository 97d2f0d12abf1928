package nfs4proto

import (
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// CallbackVersion is that of the program by which a server calls a client. The client
// chooses its number, and its procedure is [ProcCompound].
const CallbackVersion oncrpc.Version = 1

// A CallbackOpcode names an operation of that program.
type CallbackOpcode uint32

// The operations that this server sends.
const (
	CallbackRecall     CallbackOpcode = 4
	callbackSequence   CallbackOpcode = 11
	CallbackNotifyLock CallbackOpcode = 13
)

// CallbackArgs are a COMPOUND of CB_SEQUENCE and one more operation.
type CallbackArgs struct {
	Minor    Minor
	Position Position
	Op       CallbackOpcode
	File     Handle
	// Delegation is the one to return, and Waiter the owner that may now get its lock.
	Delegation Stateid
	Waiter     Owner
}

// XDR implements [xdr.Value].
func (a *CallbackArgs) XDR(c *xdr.Codec) {
	skipOpaque(c) // the tag
	xdr.Uint32(c, &a.Minor)
	ignored32(c)
	c.Require(xdr.Uint32(c, new(uint32(2))) == 2 && xdr.Uint32(c, new(callbackSequence)) == callbackSequence)
	a.Position.XDR(c)
	xdr.Bool(c, new(false))   // keep the reply
	skipList(c, 0, ignored32) // the calls whose replies the client should wait for
	switch xdr.Uint32(c, &a.Op) {
	case CallbackRecall:
		a.Delegation.XDR(c)
		xdr.Bool(c, new(false)) // the file will be truncated
		a.File.XDR(c)
	case CallbackNotifyLock:
		a.File.XDR(c)
		a.Waiter.XDR(c)
	default:
		c.Require(false)
	}
}

// A CallbackResult is the start of the reply to that.
type CallbackResult struct {
	ReplyHead
	// Sequence is the status of CB_SEQUENCE, if Count says that it ran.
	Sequence Status
}

// XDR implements [xdr.Value].
func (r *CallbackResult) XDR(c *xdr.Codec) {
	if r.ReplyHead.XDR(c); r.Count > 0 {
		xdr.Uint32(c, new(callbackSequence))
		r.Sequence.XDR(c)
	}
}
