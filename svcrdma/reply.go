package svcrdma

import (
	"errors"
	"log/slog"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/convoy"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// inlineLimit is the most memory that a call may work on while it holds up the
// connection's other calls. Copying that much takes about as long as a hand-off.
const inlineLimit = 32 << 10

var errLongReply = errors.New("the reply exceeds the inline threshold, and no Reply chunk can take it")

func (k *call) worthTryingInline() bool {
	return k.exchange.Inline() && k.layout.size() <= inlineLimit && !k.conn.convoy.Runs(convoy.Key(k.exchange.Serial()))
}

// execute runs the handler and queues the reply.
func (k *call) execute() {
	if !k.mayBlock && !k.worthTryingInline() {
		k.handOff(executing)
		return
	}
	l := k.layout
	message, result := k.part(l.replyAt(), l.reply), k.part(l.resultAt(), l.result)
	if l.reply == 0 {
		message = k.send.slice(k.header.Size(), k.inlineRoom())
	}
	buffers := oncrpc.Buffers{Argument: k.part(0, l.argument).bytes, Message: message.bytes, Result: result.bytes}
	if buffers.Stake.Credits = k.conn.grant.credits(); k.region != nil {
		buffers.Stake.Loan = k.region
	}
	reply, data, err := k.exchange.Run(buffers, !k.mayBlock)
	if errors.Is(err, oncrpc.ErrDuplicate) {
		if l.reply == 0 {
			k.releaseRegion()
		}
		reply, err = k.exchange.Await(message.bytes)
	}
	switch {
	case err == nil:
		if !k.mayBlock {
			k.conn.count.inline.Add(1)
		}
		if err := k.reply(reply, message, len(data), result); err != nil {
			k.refuse(err)
		}
	case errors.Is(err, oncrpc.ErrWouldBlock):
		k.handOff(executing)
	default:
		k.abandon()
	}
}

// reply queues the Writes and the Send. reply was built in message, unless it
// outgrew it, and the first resultLen bytes of result hold the bulk result. If
// the client's chunks cannot take them, nothing is queued.
func (k *call) reply(reply []byte, message area, resultLen int, result area) error {
	c := k.conn
	if err := k.plan.Result.Fill(resultLen); err != nil {
		return err
	}
	size, long := k.header.Size(), 0
	if size+len(reply) <= c.replyThreshold {
		k.header.Type, message = rpcrdma.TypeMsg, k.send.slice(size, len(reply))
		size += len(reply)
	} else {
		k.header.Type, long = rpcrdma.TypeNoMsg, len(reply)
	}
	// A Reply chunk that goes unused is echoed with lengths of zero.
	if len(reply) > len(message.bytes) || k.plan.Reply.Fill(long) != nil {
		return errLongReply
	}
	if &reply[0] != &message.bytes[0] {
		copy(message.bytes, reply)
	}

	k.chain = k.plan.Result.AppendTransfers(k.chain[:0], backend.OpWrite, result.span)
	k.chain = k.plan.Reply.AppendTransfers(k.chain, backend.OpWrite, message.span)
	if resultLen > 0 {
		c.count.writeChunks.Add(1)
	}
	if long > 0 {
		c.count.replyChunks.Add(1)
	}
	var invalidate backend.Key
	if c.invalidate {
		invalidate = k.plan.Invalidate
	}
	k.queueSend(size, invalidate)
	return nil
}

// refuse answers with RDMA_ERROR, which keeps the call's XID and version.
func (k *call) refuse(reason error) {
	c := k.conn
	c.count.bad.Add(1)
	c.server.log.Log(slog.LevelWarn, c.origin.Peer.Addr(), "RDMA call refused", slog.String("reason", reason.Error()))
	h := &k.header
	h.Type, h.Code = rpcrdma.TypeError, rpcrdma.ErrChunk
	if errors.Is(reason, rpcrdma.ErrVers) {
		h.Code, h.Low, h.High = rpcrdma.ErrVers, rpcrdma.Version1, rpcrdma.Version1
	}
	k.chain = k.chain[:0]
	k.queueSend(h.Size(), 0)
}

// queueSend ends the chain with a Send of the send buffer's first size bytes.
func (k *call) queueSend(size int, invalidate backend.Key) {
	c := k.conn
	send := backend.WorkRequest{ID: k.id, Op: backend.OpSend, Flags: backend.Signaled, Local: k.send.slice(0, size).span}
	if invalidate != 0 {
		send.Op, send.Key = backend.OpSendWithInv, invalidate
		c.count.invalidations.Add(1)
	}
	k.chain = append(k.chain, send)
	c.park(k, parkedReplying)
}

// abandon ends a call that gets no reply.
func (k *call) abandon() {
	c := k.conn
	c.mu.Lock()
	c.repost(k)
	c.mu.Unlock()
	k.finish()
}
