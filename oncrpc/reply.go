package oncrpc

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"runtime"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A reply is built in the memory that the transport sends from:
//
//	header | results | bulk result, unless a Write chunk takes it | tail
//
// The handler gets room for the largest results, with the bulk result right behind.
// If the results fill their room, as those of a READ do, nothing has to move.

var errBadReply = errors.New("the results are not XDR, or do not end with the length of the bulk result")

func (x *exchange) startReply() {
	if x.auth.wraps() {
		x.buffers.Result = nil
	}
	message, bulk, room := slices.Clip(x.buffers.Message), x.buffers.Result, x.plan.Room
	end := min(x.auth.headerSize()+room.Results, len(message))
	if bulk == nil {
		end = min(end, len(message)-room.Bulk)
		bulk = message[end:]
	}
	start := min(x.auth.headerSize(), end)
	x.reply = Reply{Results: message[start:start:end], Bulk: bulk[:0:room.Bulk], Tail: x.reply.Tail[:0], pipe: x.pipe}
	if x.resultsEnd = end; x.buffers.Limit > 0 {
		x.reply.limit = x.buffers.Limit - x.auth.headerSize() - x.auth.suffixSize()
	}
}

// buildReply returns the reply for a handler's outcome, and that outcome unless the reply has its results.
// What a pipe holds, and the tail behind that, are left for the transport to add.
func (x *exchange) buildReply(outcome error) (rpc.Reply, error) {
	if outcome == nil {
		outcome = x.checkReply()
	}
	message := slices.Clip(x.buffers.Message)[:0]
	if outcome != nil {
		if x.pipe != nil {
			x.pipe.drop()
		}
		if errors.Is(outcome, ErrNoReply) {
			return rpc.Reply{}, outcome
		}
		x.logFailure(outcome)
		return rpc.Reply{Message: appendReplyHeader(message, x.call.XID, x.auth.verifier, outcome)}, outcome
	}
	r, apart := &x.reply, x.buffers.Result != nil
	if !apart && len(r.Bulk) > 0 && x.auth.headerSize()+len(r.Results) > x.resultsEnd {
		message = nil // the results outgrew their room, and would overwrite the bulk result
	}
	message = extend(x.auth.appendHeader(message, x.call.XID), r.Results)
	switch {
	case x.pipe != nil && x.pipe.held > 0:
		return rpc.Reply{Message: message}, nil
	case apart:
		return rpc.Reply{Message: append(message, r.Tail...), Result: extend(x.buffers.Result[:0], r.Bulk)}, nil
	}
	return rpc.Reply{Message: append(xdr.AppendPad(extend(message, r.Bulk), len(r.Bulk)), r.Tail...)}, nil
}

// replyWith returns a successful reply, in memory of its own.
func (x *exchange) replyWith(results []byte) []byte {
	return append(x.auth.appendHeader(nil, x.call.XID), results...)
}

// repeat returns the reply for results from the cache, which is none if they are nil.
func (x *exchange) repeat(results []byte) rpc.Reply {
	if results == nil {
		return rpc.Reply{}
	}
	return rpc.Reply{Message: x.replyWith(results)}
}

func (x *exchange) checkReply() error {
	results, n := x.reply.Results, len(x.reply.Bulk)
	if x.pipe != nil && x.pipe.held > 0 {
		if n > 0 {
			return errBadReply
		}
		n = x.pipe.held
	}
	if xdr.Pad(len(results))+xdr.Pad(len(x.reply.Tail)) != 0 || n > x.plan.Room.Bulk {
		return errBadReply
	}
	if n > 0 && (len(results) == 0 || binary.BigEndian.Uint32(results[len(results)-xdr.Unit:]) != uint32(n)) {
		return errBadReply
	}
	return nil
}

// logFailure logs a program's error, unless it is an answer of RPC's own.
func (x *exchange) logFailure(err error) {
	_, accepted := errors.AsType[AcceptStat](err)
	_, denied := errors.AsType[AuthStat](err)
	_, mismatch := errors.AsType[MismatchError](err)
	if !accepted && !denied && !mismatch && !errors.Is(err, ErrRPCVersion) {
		x.session.mux.log.Log(slog.LevelError, x.call.Peer.Addr(), "call failed", slog.String("procedure", x.name()), slog.String("error", err.Error()))
	}
}

// extend is append, without the copy if src already lies right behind dst.
func extend(dst, src []byte) []byte {
	if len(src) > 0 && len(dst)+len(src) <= cap(dst) {
		if whole := dst[:len(dst)+len(src)]; &whole[len(dst)] == &src[0] {
			return whole
		}
	}
	return append(dst, src...)
}

// growStack makes a new goroutine's stack grow in one step, while there is
// little on it to move. Growing deep inside the handler took a tenth of the CPU
// time of a 4 KiB WRITE. The frame is there even if it is not touched.
//
//go:noinline
func growStack(touch bool) {
	if touch {
		var frame [10 << 10]byte
		runtime.KeepAlive(&frame)
	}
}
