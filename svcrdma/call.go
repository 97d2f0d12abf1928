package svcrdma

import (
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A call is the [rpc.Transfer] of RDMA. It carries one message at a time from its
// receive to its reply. At any moment it is free, parked, or in the hands of one goroutine.
type call struct {
	conn     *conn
	id       backend.RequestID // its index in conn.calls, and the ID of its chains
	send     area
	exchange rpc.Exchange // nil if it only sends callbacks

	message received
	behind  int            // the messages that were left in the backlog
	header  rpcrdma.Header // of the call, then turned into that of the reply
	plan    chunk.Plan
	layout  layout
	started bool // the RPC message is there, and the exchange has it
	region  *frmr.Region
	chain   []backend.WorkRequest

	parked chainKind // guarded by conn.mu
}

// A layout says how many bytes of a call's region each part takes. They lie in
// this order, which keeps the first bulk item page-aligned.
type layout struct {
	argument, result, message int
	// reply is zero if the reply is built in the send buffer.
	reply int
}

func (l layout) resultAt() int  { return xdr.Roundup(l.argument) }
func (l layout) messageAt() int { return l.resultAt() + xdr.Roundup(l.result) }
func (l layout) replyAt() int   { return l.messageAt() + xdr.Roundup(l.message) }
func (l layout) size() int      { return l.replyAt() + l.reply }

// An area is registered memory.
type area struct {
	bytes []byte
	span  backend.Span
}

func (a area) slice(offset, length int) area {
	return area{
		a.bytes[offset : offset+length : offset+length],
		backend.Span{Key: a.span.Key, Addr: a.span.Addr + uint64(offset), Length: uint32(length)},
	}
}

// part returns a part of the call's region.
func (k *call) part(offset, length int) area {
	if length == 0 {
		return area{}
	}
	return area{k.region.Bytes(), k.region.Span(0, 0)}.slice(offset, length)
}

// inlineRoom is what the send buffer has left behind the reply's header.
func (k *call) inlineRoom() int { return len(k.send.bytes) - k.header.Size() }

// replyAreas returns where the reply and its bulk result are built.
func (k *call) replyAreas() (message, result area) {
	l := k.layout
	if message = k.part(l.replyAt(), l.reply); l.reply == 0 {
		message = k.send.slice(k.header.Size(), k.inlineRoom())
	}
	return message, k.part(l.resultAt(), l.result)
}

func (k *call) buffers() rpc.Buffers {
	message, result := k.replyAreas()
	limit := max(k.conn.replyThreshold-k.header.Size(), int(k.plan.Reply.Len()))
	return rpc.Buffers{Argument: k.part(0, k.layout.argument).bytes, Message: message.bytes, Result: result.bytes, Limit: limit}
}

// contain runs a step that works on what the peer has sent. A panic in it costs
// the connection, and the caller still has the call to end.
func (k *call) contain(step func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			k.conn.fail(err)
			rpc.LogPanic(k.conn.server.conns.Log, k.conn.Peer(), "svcrdma", cause)
		}
	}()
	return step()
}
