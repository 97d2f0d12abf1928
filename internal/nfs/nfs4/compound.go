package nfs4

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

var (
	// errWouldWait is how a hurried operation gives up.
	errWouldWait = errors.New("the answer is not in memory")
	// errReplayed is how SEQUENCE ends a call whose whole reply it has copied.
	errReplayed = errors.New("the call has been answered before")
)

// A compound is the [oncrpc.Task] of one call. Plan parses it, and Answer or ServeRPC runs it.
type compound struct {
	cfg      *Config
	pool     stepPool
	call     *oncrpc.Call
	session  *nfs4state.Session // that SEQUENCE names, if it exists
	accesses accessList
	attrs    attrSource
	planning
	running
	observation
}

// running is the state of a COMPOUND as its operations run.
type running struct {
	reply *oncrpc.Reply
	// out encodes into the reply's results or, behind the bulk result, into its tail.
	out     xdr.Codec
	inTail  bool
	flushed int // the size of the reply before out
	index   int // of the step that runs
	// hurried says that nothing may wait, and only the last step may change anything. What would, fails with errWouldWait.
	hurried bool

	turn nfs4state.Turn
	// keep says that the slot keeps the reply. uncached says that the call has run before, and it did not.
	keep, uncached bool

	current, saved cursor
	barrier        *barrier
}

// Answer implements [oncrpc.Cache].
func (c *compound) Answer(_ *oncrpc.Call, reply *oncrpc.Reply) bool {
	return !errors.Is(c.runObserved(reply, true), errWouldWait)
}

// ServeRPC implements [oncrpc.Handler].
func (c *compound) ServeRPC(_ *oncrpc.Call, reply *oncrpc.Reply) error {
	return c.runObserved(reply, false)
}

// run runs the operations in order, up to the first that fails. A call that cannot be
// parsed runs none. Its error is for RPC.
func (c *compound) run(reply *oncrpc.Reply, hurried bool) error {
	c.running = running{reply: reply, out: xdr.Encoding(reply.Results), hurried: hurried}
	defer c.finish()
	head := nfs4proto.ReplyHead{Tag: c.head.Tag}
	if c.call.TurnedAway == nil {
		c.decodeRest()
	}
	steps := c.steps
	switch {
	case !slices.Contains(c.cfg.Minors, c.head.Minor):
		head.Status = nfs4proto.ErrMinorVersMismatch
	case c.in.Decoder.Err() != nil:
		head.Status = nfs4proto.ErrBadXDR
	}
	head.XDR(&c.out)
	headSize := len(c.out.Out)
	for ; head.Status == nfs4proto.OK && c.index < len(steps); c.index++ {
		var err error
		if head.Status, err = c.runObservedStep(steps[c.index]); errors.Is(err, errReplayed) {
			reply.Results = c.out.Out
			return nil
		} else if err != nil {
			return err
		}
	}
	if (head.Status == nfs4proto.ErrStale || head.Status == nfs4proto.ErrAccess) && onlyReaches(steps[c.index-1].code) {
		if hurried {
			return errWouldWait
		}
		c.abandon(steps[c.index:])
	}
	if c.inTail {
		reply.Tail = c.out.Out
	} else {
		reply.Results = c.out.Out
	}
	binary.BigEndian.PutUint32(reply.Results, uint32(head.Status))
	binary.BigEndian.PutUint32(reply.Results[headSize-xdr.Unit:], uint32(c.index))
	if c.turn.Held() {
		c.turn.End(c.kept())
	}
	return nil
}

// finish frees the slot of a call that was hurried in vain, or that panicked.
func (c *compound) finish() {
	switch {
	case c.turn.Held() && c.hurried:
		c.turn.Cancel()
	case c.turn.Held():
		c.turn.End(nil)
	}
	c.current.leave()
	c.saved.leave()
	c.reply = nil
}

// kept returns what the slot keeps of the reply. A lone SEQUENCE is always kept (RFC 5661, 2.10.6.1.3).
func (c *compound) kept() []byte {
	switch r := c.reply; {
	case !c.keep && len(c.steps) > 1:
		return nil
	case c.inTail:
		return append(xdr.AppendFixed(slices.Clip(r.Results), r.Bulk), r.Tail...)
	default:
		return r.Results
	}
}

// runStep appends one operation's opcode, status and results. Its error ends the call without them.
func (c *compound) runStep(d decoded) (nfs4proto.Status, error) {
	code := d.code
	if !code.In(c.head.Minor) {
		code = nfs4proto.OpIllegal
	}
	c.out.Out = xdr.AppendUint32(xdr.AppendUint32(c.out.Out, code), nfs4proto.OK)
	start, wasInTail := len(c.out.Out), c.inTail
	err := c.mayRun(code, d.step)
	if err == nil {
		err = d.step.run(c)
	}
	if err == nil && wasInTail == c.inTail {
		err = c.fits(0)
	}
	if err == nil {
		return nfs4proto.OK, nil
	}
	if _, refused := errors.AsType[oncrpc.AuthStat](err); refused || errors.Is(err, errWouldWait) || errors.Is(err, errReplayed) {
		return 0, err
	}
	if errors.Is(err, export.ErrSocketClosed) && c.turn.Held() && !slices.ContainsFunc(c.steps[:c.index], decoded.changes) {
		c.turn.Cancel() // nobody reads this reply, and the retransmission is to run
	}
	status := c.report(err)
	c.out.Out = xdr.AppendUint32(c.out.Out[:start-xdr.Unit], status)
	if denial, ok := errors.AsType[*nfs4proto.Denial](err); ok {
		denial.XDR(&c.out)
	} else if code == nfs4proto.OpSetattr {
		new(nfs4proto.Bitmap).XDR(&c.out)
	}
	return status, nil
}

// mayRun applies the rules on where an operation may stand (RFC 5661, 18.46.3), and those of the session.
func (c *compound) mayRun(code nfs4proto.Opcode, s step) error {
	first := c.index == 0
	switch {
	case c.uncached:
		return nfs4proto.ErrRetryUncachedRep
	case code == nfs4proto.OpIllegal:
		return nfs4proto.ErrOpIllegal
	case code == nfs4proto.OpSequence && first:
		return nil
	case code == nfs4proto.OpSequence:
		return nfs4proto.ErrSequencePos
	case first && (s == nil || !operations[code].sessionless):
		return nfs4proto.ErrOpNotInSession
	case first && c.head.Count > 1, !first && code == nfs4proto.OpBindConnToSession:
		return nfs4proto.ErrNotOnlyOp
	case s == nil:
		return nfs4proto.ErrNotSupp
	case c.call.TurnedAway != nil:
		return c.call.TurnedAway
	case c.barrier != nil && code == nfs4proto.OpOpen:
		return c.barrier.refusal
	case operations[code].changes:
		return c.fits(operations[code].results)
	}
	return nil
}

// fits fails if the session does not allow the reply so many more bytes (RFC 5661, 2.10.6.4).
func (c *compound) fits(more int) error {
	switch {
	case c.session == nil || more <= c.roomLeft():
		return nil
	case c.keep && c.session.Limits().MaxCachedReply < c.session.Limits().MaxReply:
		return nfs4proto.ErrRepTooBigToCache
	}
	return nfs4proto.ErrRepTooBig
}

// roomLeft returns how many more bytes it allows, besides the status of a further operation.
func (c *compound) roomLeft() int {
	limits := c.session.Limits()
	room := int(limits.MaxReply)
	if c.keep {
		room = min(room, int(limits.MaxCachedReply))
	}
	if c.index+1 < len(c.steps) {
		room -= resultHeadSize
	}
	return room - oncrpc.ReplyHeaderSize - c.flushed - len(c.out.Out)
}

// hasBulk reports whether the step that runs has the call's bulk result.
func (c *compound) hasBulk() bool { return c.index == c.bulkStep }

// buffer returns where the step puts at most size bytes, for [compound.appendBulk].
func (c *compound) buffer(size int) []byte {
	if c.hasBulk() {
		return c.reply.Bulk[:size]
	}
	return make([]byte, size)
}

// appendBulk ends a step's results with data from its buffer.
func (c *compound) appendBulk(data []byte) {
	if !c.hasBulk() {
		c.out.Out = xdr.AppendOpaque(c.out.Out, data)
		return
	}
	c.reply.Bulk = data
	c.passBulk(len(data))
}

// passBulk ends the results with the length of the bulk result, and goes on in the tail.
func (c *compound) passBulk(size int) {
	c.reply.Results = xdr.AppendUint32(c.out.Out, uint32(size))
	c.out, c.inTail, c.flushed = xdr.Encoding(c.reply.Tail), true, len(c.reply.Results)+xdr.Roundup(size)
}
