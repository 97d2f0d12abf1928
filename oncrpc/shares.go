package oncrpc

import (
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/rpc/fairshare"
)

// A planned call waits for its user's caps, and then for its user's fair share, before it
// takes anything else. One kind of call differs: the bulk argument of a large call on TCP
// cannot wait in the socket, where other users' calls lie behind it. That call runs at once,
// and its reply waits for the caps, which slows its client down just as well.

// A Share says whose part of the server a call to a [Plan.Volume] takes. With the zero value
// the call is never held back for the sake of others.
type Share struct {
	Counted bool
	// User is whom the call names, and ActsAs whom it runs as.
	User, ActsAs UID
	// VolumeName is what an administrator calls the volume.
	VolumeName string
	// Copied is the data that the call moves within the server, in bytes.
	Copied int
}

// Caps is for the server of this module.
func (m *Mux) Caps() *caps.Limiter { return m.caps }

// FairShares is for the server of this module.
func (m *Mux) FairShares() *fairshare.Scheduler { return m.fairShares }

// sharing is an exchange's part in that.
type sharing struct {
	capTicket   *caps.Ticket
	shareTicket *fairshare.Ticket
	stream      *tcpCall // the transfer, if that is TCP's
}

// sharingState is what an exchange forgets of it between calls.
type sharingState struct {
	charged    bool // the call has passed its caps, for the data that it may move
	replyWaits bool // it is yet to pass them
	listed     bool // in the mux's cappedCalls
	heldReply  []byte
	// waitingSince is when it came to them.
	waitingSince time.Time
}

// schedule takes a planned call through its caps and its share, to dispatch.
func (x *exchange) schedule(on rpc.Goroutine) {
	if !x.plan.Share.Counted || x.plan.TurnAway != nil {
		x.dispatch(on)
		return
	}
	if x.capTicket.Active() && x.capTicket.Match(x.capRequest()) && !x.passCaps() {
		return
	}
	x.takeShare(x.message.Behind, on)
}

func (x *exchange) capRequest() caps.Request {
	share := &x.plan.Share
	r := caps.Request{
		Caller:     caps.Caller{User: caps.UID(share.User), ActsAs: caps.UID(share.ActsAs), Volume: bulkhead.Volume(x.plan.Volume)},
		VolumeName: share.VolumeName, Bytes: x.plan.Room.Bulk + share.Copied, Window: x.message.Window,
	}
	if x.plan.BulkAt != 0 {
		r.Bytes += x.bulkSize()
	}
	if x.plan.BulkAt != 0 || x.plan.Room.Tail > briefReply {
		r.Bytes = max(r.Bytes, 1) // data may follow an empty bulk item, and only a cap that was passed is settled
	}
	if x.plan.Window > 0 {
		r.Window = min(r.Window, x.plan.Window)
	}
	return r
}

// passCaps reports false if the call waits, and so belongs to capsPassed.
func (x *exchange) passCaps() bool {
	if x.stream != nil && x.plan.BulkAt != 0 && len(x.message.Bytes)+x.message.Unread > maxSmallCall {
		x.plan.TurnAway = x.capTicket.Check()
		x.replyWaits = x.plan.TurnAway == nil
		return true
	}
	if x.proc.Cached && !x.session.mux.capped.add(x) {
		x.refuse(ErrNoReply)
		return true
	}
	x.waitingSince = time.Now()
	x.stream.setAside(true)
	waits, err := x.capTicket.Enter()
	if waits {
		return false
	}
	x.stream.setAside(false)
	x.charged, x.plan.TurnAway = err == nil, err
	return true
}

// capsPassed goes on with a call or a reply that has waited for its caps, or was sent back with err.
func (x *exchange) capsPassed(err error) {
	if x.stream.setAside(false); x.heldReply != nil {
		x.transfer.Send(rpc.Reply{Message: x.heldReply}, rpc.Foreign)
		return
	}
	x.call.Waited += time.Since(x.waitingSince)
	if x.charged, x.plan.TurnAway = err == nil, err; err == nil {
		x.planAgain()
	}
	x.takeShare(0, rpc.Foreign)
}

// planAgain follows a wait, during which the caller may have lost its rights.
func (x *exchange) planAgain() {
	x.task.Release()
	if err := x.guard(func() (err error) {
		x.plan, err = x.task.Plan(&x.call)
		return err
	}); err != nil {
		x.refuse(err)
	}
}

// proceed ends a call's waits.
func (x *exchange) proceed(on rpc.Goroutine) {
	if x.listed && !x.session.mux.capped.remove(x) {
		x.plan.TurnAway = errClientLeft
	}
	x.dispatch(on)
}

func (x *exchange) takeShare(behind int, on rpc.Goroutine) {
	if !x.plan.Share.Counted || x.plan.TurnAway != nil || !x.shareTicket.Enter(fairshare.Caller{User: fairshare.UID(x.plan.Share.User), Volume: bulkhead.Volume(x.plan.Volume)}, behind) {
		x.proceed(on)
	}
}

// shareTaken goes on with a call that has waited for its share.
func (x *exchange) shareTaken() {
	x.call.Waited += x.shareTicket.Waited()
	x.proceed(rpc.Foreign)
}

// transmit sends a reply that is complete.
func (x *exchange) transmit(reply rpc.Reply, on rpc.Goroutine) {
	if !x.charged && !x.replyWaits || x.settle(&reply) {
		x.transfer.Send(reply, on)
	}
}

// settle charges the caps for a call that is about to be answered. It reports false if the
// reply waits, and so belongs to capsPassed.
func (x *exchange) settle(reply *rpc.Reply) bool {
	spliced := 0
	if x.pipe != nil {
		spliced = x.pipe.held
	}
	moved := len(x.call.Bulk) + len(x.reply.Bulk) + spliced + x.plan.Share.Copied
	if rest := len(x.call.Tail) + len(x.reply.Results) + len(x.reply.Tail); rest > briefReply {
		moved += rest // a call has only one bulk item each way, and any further data lies here
	}
	x.capTicket.Settle(moved)
	if !x.replyWaits || reply.Message == nil || x.call.TurnedAway != nil {
		return true
	}
	if spliced > 0 || len(reply.Message) > maxSmallCall {
		x.capTicket.Charge()
		return true
	}
	// The call gives back all that it holds, but for its place in the client's window.
	x.heldReply = slices.Clone(reply.Message)
	reply.Message, x.stream.out = x.heldReply, nil
	x.stream.release()
	if x.stream.setAside(true); x.capTicket.EnterReply() {
		return false
	}
	x.stream.setAside(false)
	return true
}
