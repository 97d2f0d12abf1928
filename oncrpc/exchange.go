package oncrpc

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"runtime"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/xdr"
)

// maxRoom bounds what a procedure can declare.
const maxRoom = 256 << 20

// ErrDuplicate is how [Exchange.Run] says that the call repeats one that is still
// running, and may hang. The transport gives the call's memory back if it can, and
// calls [Exchange.Await].
var ErrDuplicate = errors.New("oncrpc: the call is running already")

var errBadReply = errors.New("the results are not XDR, or do not end with the length of the bulk result")

// An Exchange takes one call at a time from its message to its reply: Decode,
// perhaps Reduce, then Run. Only transports need it. It is made once and
// reused, so that a call allocates nothing. It is not safe for concurrent use.
type Exchange struct {
	session *Session
	call    Call
	reply   Reply
	groups  [MaxGroups]GID

	proc    *Procedure
	room    Room
	serial  SerialKey
	refusal error  // if set, the answer; the call does not run
	args    []byte // as received
	argsAt  int    // where args starts in the message
	reduced bool
	key     callKey // of a cached call
	pipe    *pipe   // if set, a bulk result may be left in it and not in the reply
}

// NewExchange returns an exchange for calls of the session.
func (s *Session) NewExchange() *Exchange {
	x := &Exchange{session: s, call: Call{Origin: s.origin, ctx: s.ctx}}
	x.call.Cred.Groups = x.groups[:0]
	return x
}

// Decode starts on the call in msg, which must stay untouched until Run has
// returned. It fails only with ErrMalformed, when no reply is possible.
func (x *Exchange) Decode(msg []byte) error {
	x.proc, x.room, x.serial, x.reduced, x.call.Args, x.call.Bulk = nil, Room{}, 0, false, nil, nil
	x.args, x.refusal = x.call.Parse(msg)
	if x.refusal == ErrMalformed { //nolint:errorlint // Parse does not wrap
		return ErrMalformed
	}
	if x.refusal == nil {
		x.proc, x.refusal = x.session.mux.find(&x.call.CallHeader)
	}
	if x.refusal == nil {
		x.argsAt = len(msg) - len(x.args)
		x.refusal = x.measure()
	}
	return nil
}

func (x *Exchange) measure() (err error) {
	defer x.recoverPanic(&err)
	room := Room{Results: x.proc.MaxResults}
	if x.proc.Room != nil {
		room = x.proc.Room(x.args)
	}
	if min(room.Results, room.Bulk) < 0 || max(room.Results, room.Bulk) > maxRoom {
		return GarbageArgs
	}
	if x.proc.Serial != nil {
		x.serial = x.proc.Serial(x.args)
	}
	x.room = room
	return nil
}

// XID returns the call's transaction identifier.
func (x *Exchange) XID() XID { return x.call.XID }

// Refuse makes err the answer, unless the call has earned a refusal already.
func (x *Exchange) Refuse(err error) {
	if x.refusal == nil {
		x.refusal, x.room, x.serial = err, Room{}, 0
	}
}

// Refused reports whether Run will answer without running the call.
func (x *Exchange) Refused() bool { return x.refusal != nil }

// Inline reports whether Run is worth trying with noWait.
func (x *Exchange) Inline() bool { return x.refusal != nil || x.proc.Inline || x.proc.Ordered }

// ordered reports whether Run must be tried with noWait before the next call is read.
func (x *Exchange) ordered() bool { return x.refusal == nil && x.proc.Ordered }

// Serial returns what [Procedure.Serial] says of the call.
func (x *Exchange) Serial() SerialKey { return x.serial }

// Size returns the largest reply message, and the largest bulk result apart.
func (x *Exchange) Size() (message, bulk int) {
	return max(ReplyHeaderSize+x.room.Results, maxRefusalSize), x.room.Bulk
}

// Reduce says that size bytes were left out of the message at position, and will
// be handed to Run. It returns false if that is not where the procedure's bulk
// argument starts. A size that contradicts the argument refuses the call.
func (x *Exchange) Reduce(position, size int) bool {
	if x.refusal != nil {
		return true
	}
	end, length, err := x.locateBulk()
	if err != nil || position != x.argsAt+end {
		return false
	}
	// The chunk may include the padding (RFC 8166, 3.4.5.2).
	if size != length && size != xdr.Roundup(length) {
		x.Refuse(GarbageArgs)
	}
	x.reduced = true
	return true
}

// locateBulk returns where the bulk argument's length word ends, and its value.
func (x *Exchange) locateBulk() (end, length int, err error) {
	defer x.recoverPanic(&err)
	if x.proc.BulkArg == nil {
		return 0, 0, GarbageArgs
	}
	offset, ok := x.proc.BulkArg(x.args)
	if !ok || offset < 0 || offset > len(x.args)-xdr.Unit {
		return 0, 0, GarbageArgs
	}
	return offset + xdr.Unit, int(binary.BigEndian.Uint32(x.args[offset:])), nil
}

// Buffers is the memory that [Exchange.Run] works in.
type Buffers struct {
	// Argument holds the bytes announced to [Exchange.Reduce].
	Argument []byte
	// Message is where the reply is built, and takes at least 32 bytes. If it is
	// shorter than [Exchange.Size] says, the reply may move to the heap.
	Message []byte
	// Result takes the bulk result, and must be as long as [Exchange.Size] says.
	// If it is nil, the bulk result stays in the reply, so Message needs that
	// much more, and 3 bytes for padding.
	Result []byte
	// Stake is passed on to the handler.
	Stake Stake
}

// Run answers the call. reply is the RPC message, and result the part of b.Result
// that holds the bulk result. The error is ErrNoReply if there is nothing to send.
// With noWait it can be ErrWouldBlock, after which Run can be called again.
// If b.Stake has a loan it can be ErrDuplicate.
func (x *Exchange) Run(b Buffers, noWait bool) (reply, result []byte, err error) {
	b.Message = slices.Clip(b.Message)
	outcome := x.refusal
	if outcome == nil {
		outcome = x.splitArgs(b.Argument)
	}
	if outcome != nil {
		return appendReplyHeader(b.Message[:0], x.call.XID, outcome), nil, nil
	}
	x.call.NoWait, x.call.Stake, x.call.tenure = noWait, b.Stake, x.session.tenure.Load()
	if !noWait {
		growStack(false)
	}
	if !x.proc.Cached {
		reply, result, outcome = x.serve(b)
		return reply, result, silence(outcome)
	}

	history := &x.session.history
	x.key = history.cache.keyOf(&x.call)
	running, reply, err := history.begin(&x.call, &x.key, b.Message[:0])
	if running == nil {
		return reply, nil, err
	}
	reply, result, outcome = x.serve(b)
	history.finish(running, reply, outcome == nil && len(result) == 0)
	return reply, result, silence(outcome)
}

// Await follows ErrDuplicate, and needs none of the call's memory. It builds the
// original's reply in message, or on the heap if that is too short. The error is
// ErrNoReply if the original left none, or the connection has ended.
func (x *Exchange) Await(message []byte) (reply []byte, err error) {
	return x.session.history.await(x.call.Context(), &x.key, slices.Clip(message)[:0])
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

// silence returns outcome if it is one that sends no reply.
func silence(outcome error) error {
	if outcome == ErrWouldBlock || outcome == ErrNoReply { //nolint:errorlint // serve unwraps these two
		return outcome
	}
	return nil
}

func (x *Exchange) splitArgs(pulled []byte) error {
	if x.proc.BulkArg == nil {
		x.call.Args = slices.Clip(x.args)
		return nil
	}
	end, length, err := x.locateBulk()
	if err != nil {
		return err
	}
	if !x.reduced {
		pulled = x.args[end:]
	}
	if length > len(pulled) {
		return GarbageArgs
	}
	x.call.Args, x.call.Bulk = x.args[:end:end], pulled[:length:length]
	return nil
}

// serve runs the handler, and builds the reply around its results.
func (x *Exchange) serve(b Buffers) (reply, result []byte, outcome error) {
	// A bulk result that stays in the message is placed right behind the
	// largest results, where it most likely belongs.
	resultsEnd, bulk := min(ReplyHeaderSize+x.room.Results, len(b.Message)), b.Result
	if bulk == nil {
		resultsEnd = min(resultsEnd, len(b.Message)-x.room.Bulk)
		bulk = b.Message[resultsEnd:]
	}
	x.reply = Reply{Results: b.Message[ReplyHeaderSize:ReplyHeaderSize:resultsEnd], Bulk: bulk[:0:x.room.Bulk], pipe: x.pipe}
	if outcome = x.invoke(); outcome != nil && x.pipe != nil {
		x.pipe.drop()
	}
	reply = b.Message[:0]
	switch {
	case outcome == nil:
	case x.call.NoWait && errors.Is(outcome, ErrWouldBlock):
		return nil, nil, ErrWouldBlock
	case errors.Is(outcome, ErrNoReply):
		return nil, nil, ErrNoReply
	default:
		outcome = x.answerFor(outcome)
		return appendReplyHeader(reply, x.call.XID, outcome), nil, outcome
	}

	results, data := x.reply.Results, x.reply.Bulk
	if b.Result == nil && len(data) > 0 && ReplyHeaderSize+len(results) > resultsEnd {
		reply = nil // the results outgrew their room, and would overwrite data
	}
	reply = extend(appendReplyHeader(reply, x.call.XID, nil), results)
	if b.Result != nil {
		return reply, extend(b.Result[:0], data), nil
	}
	return xdr.AppendPad(extend(reply, data), len(data)), nil, nil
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

func (x *Exchange) invoke() (err error) {
	defer x.recoverPanic(&err)
	if err := x.proc.Handler.ServeRPC(&x.call, &x.reply); err != nil {
		return err
	}
	results, n := x.reply.Results, len(x.reply.Bulk)
	if x.pipe != nil && x.pipe.held > 0 {
		if n > 0 {
			return errBadReply
		}
		n = x.pipe.held
	}
	if xdr.Pad(len(results)) != 0 || n > x.room.Bulk {
		return errBadReply
	}
	if n > 0 && (len(results) == 0 || binary.BigEndian.Uint32(results[len(results)-xdr.Unit:]) != uint32(n)) {
		return errBadReply
	}
	return nil
}

// answerFor logs a handler's error, unless it is an answer of RPC's own.
func (x *Exchange) answerFor(err error) error {
	_, accepted := errors.AsType[AcceptStat](err)
	_, denied := errors.AsType[AuthStat](err)
	_, mismatch := errors.AsType[MismatchError](err)
	if accepted || denied || mismatch {
		return err
	}
	x.session.mux.log.Log(slog.LevelError, x.call.Peer.Addr(), "call failed",
		slog.String("procedure", x.proc.Name), slog.String("error", err.Error()))
	return SystemErr
}

// recoverPanic confines a panic in a procedure's code to its call.
func (x *Exchange) recoverPanic(err *error) {
	cause := recover()
	if cause == nil {
		return
	}
	*err = SystemErr
	x.session.mux.panicked(x.call.Peer.Addr(), x.proc.Name, cause)
}
