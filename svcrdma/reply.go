package svcrdma

import (
	"errors"
	"log/slog"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

var errLongReply = errors.New("the reply exceeds the inline threshold, and no Reply chunk can take it")

// Send implements [rpc.Transfer].
func (k *call) Send(reply rpc.Reply, on rpc.Goroutine) {
	if reply.Message == nil {
		k.drop(on)
		return
	}
	if on == rpc.Receiver {
		k.conn.count.inline.Add(1)
	}
	if err := k.contain(func() error { return k.chainReply(reply.Message, len(reply.Result)) }); err != nil {
		k.refuse(err, on)
		return
	}
	k.conn.park(k, replyChain, on)
}

// chainReply makes the chain of Writes and the Send, or fails if the client's chunks
// cannot take the reply. That lies where it was built, unless it outgrew the room.
func (k *call) chainReply(reply []byte, resultLen int) error {
	c := k.conn
	message, result := k.replyAreas()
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
	k.chainSend(size, invalidate)
	return nil
}

// refuse answers with RDMA_ERROR, which keeps the call's XID and version.
func (k *call) refuse(reason error, on rpc.Goroutine) {
	_ = k.contain(func() error { k.chainError(reason); return nil }) // if that fails, nothing is posted any more
	k.conn.park(k, replyChain, on)
}

func (k *call) chainError(reason error) {
	c := k.conn
	c.count.bad.Add(1)
	c.log(slog.LevelWarn, "RDMA call refused", slog.String("reason", reason.Error()))
	h := &k.header
	h.Type, h.Code = rpcrdma.TypeError, rpcrdma.ErrChunk
	if errors.Is(reason, rpcrdma.ErrVers) {
		h.Code, h.Low, h.High = rpcrdma.ErrVers, rpcrdma.Version1, rpcrdma.Version1
	}
	k.chain = k.chain[:0]
	k.chainSend(h.Size(), 0)
}

// chainSend ends the chain with a Send of the send buffer's first size bytes.
func (k *call) chainSend(size int, invalidate backend.Key) {
	c := k.conn
	send := backend.WorkRequest{ID: k.id, Op: backend.OpSend, Flags: backend.Signaled, Local: k.send.slice(0, size).span}
	if invalidate != 0 {
		send.Op, send.Key = backend.OpSendWithInv, invalidate
		c.count.invalidations.Add(1)
	}
	k.chain = append(k.chain, send)
}

// drop ends a call that gets no reply.
func (k *call) drop(on rpc.Goroutine) {
	if on == rpc.Foreign {
		go k.drop(rpc.Own)
		return
	}
	c := k.conn
	c.users.Add(1)
	c.mu.Lock()
	c.repost(k.message)
	c.mu.Unlock()
	k.finish()
	c.advanceFrom(on)
}
