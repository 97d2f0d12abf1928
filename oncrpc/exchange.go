package oncrpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// maxRoom bounds what a procedure can declare.
	maxRoom = 256 << 20
	// briefReply is the size of reply that any transport can send without borrowing.
	briefReply = 512
)

var errClientLeft = fmt.Errorf("the client left the connection while the call waited: %w", syscall.EAGAIN)

// An exchange takes one call at a time from its message to its reply, whichever
// the transport. This file has the steps in their order.
type exchange struct {
	session  *session
	transfer rpc.Transfer
	ticket   *bulkhead.Ticket
	// Method values, made once since each would allocate.
	onOwn, onWorker, onAuthenticate func()
	groups                          [MaxGroups]GID
	auth                            replyAuth

	sharing
	exchangeState
}

// exchangeState is what an exchange forgets between calls.
type exchangeState struct {
	message    rpc.Message
	call       Call
	proof      proof
	refusal    error // if set, the answer; the handler does not run
	proc       *procedure
	task       Task
	plan       Plan
	argsAt     int
	key        callKey // of a cached call
	entered    bool    // the ticket must leave
	buffers    rpc.Buffers
	reply      Reply
	resultsEnd int   // where in buffers.Message the room for the results ends
	pipe       *pipe // if set, a bulk result may be left in it and not in the reply
	sharingState
}

// Start decodes the RPC header, and authenticates the caller.
func (x *exchange) Start(m rpc.Message) error {
	s := x.session
	x.exchangeState = exchangeState{message: m, reply: Reply{Tail: x.reply.Tail[:0]}}
	x.call.Origin, x.call.Cred.Groups, x.call.session = s.origin, x.groups[:0], s
	var err error
	if x.proof, x.call.Args, err = x.call.parse(m.Bytes); errors.Is(err, ErrMalformed) {
		return rpc.ErrNotCall
	}
	x.call.Args, x.argsAt = slices.Clip(x.call.Args), len(m.Bytes)-len(x.call.Args)
	if err == nil && x.proof.credential.flavor == AuthGSS && s.mux.contexts.mechanism != nil && s.link.Fail != nil {
		if m.Unread > 0 {
			return rpc.ErrIncomplete
		}
		go x.onAuthenticate()
		return nil
	}
	if err == nil {
		err = x.call.Cred.accept(&x.proof)
	}
	x.makePlan(err)
	if m.Unread > 0 && x.proc != nil && (x.refusal != nil || x.plan.BulkAt == 0) {
		x.releaseTask()
		return rpc.ErrIncomplete
	}
	x.schedule(rpc.Receiver)
	return nil
}

// makePlan finds the procedure and has it parse the arguments, unless err refuses the call.
func (x *exchange) makePlan(err error) {
	if err == nil {
		x.proc, err = x.session.mux.find(&x.call.CallHeader)
	}
	if err == nil {
		x.task = x.proc.tasks.Get().(Task)
		err = x.guard(func() (err error) {
			x.plan, err = x.task.Plan(&x.call)
			return err
		})
	}
	if r := x.plan.Room; err == nil && (min(r.Results, r.Bulk, r.Tail) < 0 || max(r.Results, r.Bulk, r.Tail) > maxRoom) {
		err = GarbageArgs
	}
	if err == nil && x.plan.BulkAt != 0 {
		err = x.splitArgs()
	}
	if err != nil {
		x.refuse(err)
	}
}

// splitArgs cuts the arguments at the bulk item, whose bytes may be yet to come.
func (x *exchange) splitArgs() error {
	args, at := x.call.Args, x.plan.BulkAt
	if at < xdr.Unit || at > len(args) {
		return GarbageArgs
	}
	x.call.Args, x.call.Tail = args[:at:at], args[at:]
	// A chunk may include the padding (RFC 8166, 3.4.5.2).
	m, size := &x.message, x.bulkSize()
	if m.Reduced && m.ChunkSize != size && m.ChunkSize != xdr.Roundup(size) || !m.Reduced && size > len(args)-at+m.Unread {
		return GarbageArgs
	}
	return nil
}

func (x *exchange) bulkSize() int {
	return int(binary.BigEndian.Uint32(x.call.Args[len(x.call.Args)-xdr.Unit:]))
}

func (x *exchange) refuse(err error) { x.refusal, x.plan = err, Plan{} }

// dispatch answers a call that needs no worker, and admits any other to its volume.
func (x *exchange) dispatch(on rpc.Goroutine) {
	needs := rpc.Needs{
		Refused: x.refusal != nil || x.plan.TurnAway != nil, Result: x.plan.Room.Bulk, Whole: x.auth.wraps(),
		Message: x.auth.headerSize() + max(x.plan.Room.Results+x.plan.Room.Tail, refusalSize) + x.auth.suffixSize(),
	}
	if x.plan.BulkAt != 0 {
		needs.ArgumentAt = x.argsAt + x.plan.BulkAt
	}
	claim, ok := x.transfer.Layout(needs, on)
	switch {
	case !ok:
	case x.refusal != nil:
		x.turnAway(nil, on)
	case x.proc.Cached && x.answerDuplicate(needs, on):
	case x.plan.TurnAway != nil:
		x.turnAway(x.plan.TurnAway, on)
	case on == rpc.Receiver && x.answerInline():
	case x.plan.Volume == 0:
		x.transfer.Fetch(bufpool.Ordinary, on)
	default:
		if x.entered = true; x.plan.Window > 0 {
			claim.Credits = min(claim.Credits, x.plan.Window)
		}
		if waits, err := x.ticket.Enter(bulkhead.Volume(x.plan.Volume), claim); !waits {
			x.admitted(err, on)
		}
	}
}

// answerDuplicate reports whether the call repeats one whose reply it will get. Such a
// call takes neither memory nor a turn, as its original may hang.
func (x *exchange) answerDuplicate(needs rpc.Needs, on rpc.Goroutine) bool {
	replies := &x.session.replies
	x.key = replies.cache.keyOf(&x.call)
	if needs.Message > briefReply {
		return false
	}
	switch original, results := replies.find(&x.key, &x.auth, x.plan.BulkAt != 0); original {
	case noOriginal:
		return false
	case runsElsewhere:
		x.transfer.Skip()
		go func() { x.send(x.repeat(replies.await(x.call.Context(), &x.key)), rpc.Own) }()
	default:
		x.transfer.Skip()
		x.send(x.repeat(results), on)
	}
	return true
}

// answerInline reports whether the goroutine that receives has answered the call.
func (x *exchange) answerInline() (answered bool) {
	if !x.plan.Inline && x.plan.Cache == nil {
		return false
	}
	if x.buffers, answered = x.transfer.Inline(); !answered {
		return false
	}
	if x.plan.Inline {
		x.Run(x.buffers, rpc.Receiver)
		return true
	}
	x.startReply()
	err := x.guard(func() error {
		answered = x.plan.Cache.Answer(&x.call, &x.reply)
		return nil
	})
	if answered {
		reply, _ := x.buildReply(err)
		x.send(reply, rpc.Receiver)
	}
	return answered
}

// admitted goes on with a call whose volume has admitted it, or has turned it away with err.
func (x *exchange) admitted(err error, on rpc.Goroutine) {
	x.call.Waited += x.ticket.Waited()
	switch {
	case err != nil:
		x.session.mux.turnedAway.Add(1)
		x.turnAway(err, on)
	case x.proc.Cached && x.call.Waited > 0 && x.call.Context().Err() != nil:
		// The cache does not know a waiting call. Its copy on a new connection may have
		// been turned away by now, or have run so long ago that its reply is gone.
		x.turnAway(errClientLeft, on)
	case x.ticket.Alone():
		x.transfer.Fetch(bufpool.Essential, on)
	default:
		x.transfer.Fetch(bufpool.Admitted, on)
	}
}

// turnAway sends a refusal, or what the handler says to a call that cannot run for the
// given reason. Neither is worth keeping for a retransmission.
func (x *exchange) turnAway(reason error, on rpc.Goroutine) {
	x.call.TurnedAway, x.call.Tail, x.plan.Room.Bulk, x.buffers = reason, nil, 0, x.transfer.Skip()
	reply, _ := x.invoke()
	x.send(reply, on)
}

// Deny implements [rpc.Exchange].
func (x *exchange) Deny() {
	if x.plan.Room.Bulk > 0 || x.message.ChunkSize > 0 || x.message.Unread > 0 {
		x.refuse(AuthTooWeak)
	}
}

// Run is the one hand-off: it takes a call whose memory is there to where its handler runs.
func (x *exchange) Run(b rpc.Buffers, on rpc.Goroutine) {
	if x.buffers = b; x.plan.BulkAt != 0 {
		x.joinBulk()
	}
	if x.entered {
		x.ticket.SetRunning(true)
	}
	switch {
	case x.refusal != nil, x.plan.Inline && on == rpc.Receiver:
		x.work(on)
	case x.plan.Worker != nil && x.plan.Worker.Go(x.onWorker):
	case on == rpc.Own:
		x.work(on)
	default:
		go x.onOwn()
	}
}

func (x *exchange) joinBulk() {
	data, size := x.buffers.Argument, x.bulkSize()
	if !x.message.Reduced {
		if x.message.Unread == 0 {
			data = x.call.Tail
		}
		x.call.Tail = slices.Clip(data[min(xdr.Roundup(size), len(data)):])
	}
	x.call.Bulk = data[:size:size]
}

func (x *exchange) work(on rpc.Goroutine) {
	if on == rpc.Own {
		growStack(false)
	}
	reply := x.serve()
	if x.entered {
		x.ticket.SetRunning(false)
	}
	x.send(reply, on)
}

// serve runs the handler, unless a copy of the call has run since it arrived.
func (x *exchange) serve() rpc.Reply {
	if x.refusal != nil || !x.proc.Cached {
		reply, _ := x.invoke()
		return reply
	}
	running, kept := x.session.replies.begin(&x.call, &x.key, &x.auth, x.ticket)
	if running == nil {
		return x.repeat(kept)
	}
	reply, err := x.invoke()
	var results []byte
	if err == nil && len(reply.Result) == 0 {
		results = reply.Message[x.auth.headerSize():]
	}
	if latest := x.session.replies.finish(running, results, x.call.TurnedAway == nil); latest.context != nil {
		x.auth.release()
		if x.auth = latest; err != nil {
			reply, _ = x.buildReply(err)
		} else {
			reply = x.repeat(results)
		}
	}
	return reply
}

func (x *exchange) invoke() (rpc.Reply, error) {
	x.startReply()
	if x.refusal != nil {
		return x.buildReply(x.refusal)
	}
	return x.buildReply(x.guard(func() error { return x.task.ServeRPC(&x.call, &x.reply) }))
}

func (x *exchange) send(reply rpc.Reply, on rpc.Goroutine) {
	x.releaseTask()
	switch {
	case !x.auth.wraps() || !x.auth.hasResults(reply.Message):
		x.transmit(reply, on)
	case on == rpc.Own:
		x.sendWrapped(reply.Message)
	default:
		go x.sendWrapped(reply.Message)
	}
}

// sendWrapped ends the connection if the mechanism fails, since the call then gets no reply.
func (x *exchange) sendWrapped(message []byte) {
	if err := x.guard(func() (err error) {
		message, err = x.auth.wrap(message)
		return err
	}); err != nil {
		message = nil
		x.session.link.Fail(fmt.Errorf("protecting a reply: %w", err))
	}
	x.transmit(rpc.Reply{Message: message}, rpc.Own)
}

// Finish implements [rpc.Exchange].
func (x *exchange) Finish() {
	x.auth.release()
	if x.releaseTask(); x.entered {
		x.entered = false
		x.ticket.Leave()
	}
	x.shareTicket.Leave()
}

func (x *exchange) releaseTask() {
	if x.task != nil {
		x.task.Release()
		x.proc.tasks.Put(x.task)
		x.task = nil
	}
}

// guard confines a panic in a program's code to its call.
func (x *exchange) guard(f func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = SystemErr
			x.session.mux.panics.Add(1)
			rpc.LogPanic(x.session.mux.log, x.call.Peer.Addr(), x.name(), cause)
		}
	}()
	return f()
}

func (x *exchange) name() string {
	if x.proc == nil {
		return "RPCSEC_GSS"
	}
	return x.proc.Name
}
