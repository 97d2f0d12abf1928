package svcrdma

import (
	"encoding/binary"
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// minReply is the room that any RPC-level refusal fits in.
const minReply = oncrpc.ReplyHeaderSize + 2*xdr.Unit

var (
	errXID        = errors.New("the XIDs of the transport header and the call differ")
	errIneligible = errors.New("a Read chunk is not at the position of an eligible argument")
	errLongEcho   = errors.New("the chunk lists do not fit in a reply")
	errNoRoom     = errors.New("the chunks of a long call are too small for its largest result")
)

// receive takes a message that has arrived: a call, or the reply to a callback.
func (c *conn) receive(r received) {
	c.count.calls.Add(1)
	isReply := c.deliver(c.bytesOf(r))
	c.mu.Lock()
	defer c.mu.Unlock()
	if isReply {
		c.repost(r)
	} else {
		c.backlog.push(r)
	}
}

func (c *conn) bytesOf(r received) []byte {
	start := r.buffer * c.server.cfg.InlineSize
	return c.receives.Bytes[start : start+r.length : start+r.length]
}

// begin checks a message's transport header, and sets it on its way. It never blocks.
func (k *call) begin() {
	msg := k.conn.bytesOf(k.message)
	var body []byte
	err := k.contain(func() (err error) {
		if body, err = k.header.Parse(msg); err != nil || k.header.Type == rpcrdma.TypeDone {
			return err
		}
		return k.planChunks()
	})
	switch k.started = false; {
	case len(msg) < rpcrdma.MinHeaderSize, k.header.Type == rpcrdma.TypeError, err == nil && k.header.Type == rpcrdma.TypeDone:
		k.conn.count.bad.Add(1) // RFC 8166, 4.2.4, 4.5 and 4.6.2
		k.drop(rpc.Receiver)
	case err != nil:
		k.refuse(err, rpc.Receiver)
	case k.plan.Message != nil:
		// In a long call even the RPC header is in a chunk, which is pulled first.
		k.Fetch(bufpool.Ordinary, rpc.Receiver)
	default:
		k.start(body)
	}
}

func (k *call) planChunks() (err error) {
	limit := k.conn.server.cfg.MaxMessage
	if k.plan, err = k.header.Chunks.Plan(k.header.Type == rpcrdma.TypeNoMsg, limit); err != nil {
		return err
	}
	if k.header.Size() > k.conn.replyThreshold || k.inlineRoom() < minReply {
		return errLongEcho
	}
	k.layout = layout{argument: int(k.plan.Argument.Segments.Len()), message: int(k.plan.Message.Len())}
	if k.plan.Message != nil {
		// The procedure is unknown until the message is pulled, but no reply
		// can be larger than the chunks that were offered for it.
		k.layout.result = int(min(k.plan.Result.Len(), int64(limit)))
		k.layout.reply = int(min(k.plan.Reply.Len(), int64(limit))) + k.inlineRoom()
	}
	return nil
}

// start gives the RPC message to the exchange, which comes back through Layout.
func (k *call) start(msg []byte) {
	err := errXID
	if k.started = true; len(msg) < xdr.Unit || rpcrdma.XID(binary.BigEndian.Uint32(msg)) == k.header.XID {
		err = k.exchange.Start(rpc.Message{
			Bytes: msg, Reduced: k.plan.Argument.Segments != nil, ChunkSize: k.layout.argument,
			Window: k.conn.grant.credits(), Behind: k.behind,
		})
	}
	if err != nil {
		k.refuse(err, rpc.Receiver)
	}
}

// Layout checks the chunks against the plan, and works out all the memory that the
// call needs, so that it can be borrowed at once.
func (k *call) Layout(n rpc.Needs, on rpc.Goroutine) (claim bulkhead.Claim, ok bool) {
	l, hasWriteChunk := &k.layout, len(k.plan.Result) > 0 && !n.Whole
	switch arg := k.plan.Argument; {
	case arg.Segments != nil && !n.Refused && int(arg.Position) != n.ArgumentAt:
		k.refuse(errIneligible, on)
		return claim, false
	case k.region != nil: // a long call has its memory
		if hasWriteChunk && n.Result > l.result || !hasWriteChunk && minReply+xdr.Roundup(n.Result) > l.reply {
			k.refuse(errNoRoom, on)
			return claim, false
		}
	default:
		if hasWriteChunk {
			l.result = n.Result
		} else {
			n.Message += xdr.Roundup(n.Result)
		}
		if n.Message > k.inlineRoom() {
			l.reply = n.Message
		}
	}
	c := k.conn
	return bulkhead.Claim{Credits: c.grant.credits(), Memory: bulkhead.RegisteredMemory, Bytes: bufpool.SizeOf(l.size()), Limit: c.server.cfg.Bulk.Limit}, true
}
