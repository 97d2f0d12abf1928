package oncrpc

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// ownSize is a call's own memory, for its message and its reply together. It takes
	// a page of data, so that such a call needs nothing that connections share.
	ownSize = 5 << 10
	// maxSmallCall leaves room there for a brief reply.
	maxSmallCall = ownSize - markSize - briefReply
	// headSize is how much of a larger call is read to plan it.
	headSize = 2 << 10
	// maxAside is how many of a connection's calls can wait for a cap, besides those that may
	// run. It is the most slots that a Linux client uses.
	maxAside = 1024
)

// A tcpCall is the [rpc.Transfer] of TCP. It carries one call at a time.
type tcpCall struct {
	conn     *tcpConn
	exchange *exchange
	own      [ownSize]byte

	msg       []byte
	unread    int    // bytes of the call that are still in the stream
	argument  []byte // what msg has of the bulk argument, if there is more
	spare     []byte // for the reply, unless that needs a loan
	out       []byte // where the reply is built, behind its record mark
	replySize int
	size      int // of the loan that the call needs
	priority  bufpool.Priority
	class     replyClass
	loan      *bufpool.Loan[[]byte]
}

// receive reads the call that begins with f, as far as its plan needs, and starts it.
func (t *tcpCall) receive(f fragment) (started bool, err error) {
	c, head := t.conn, f.size
	if head > maxSmallCall {
		head = headSize
	}
	if _, err := io.ReadFull(c.in, t.own[:head]); err != nil {
		return false, err
	}
	if f.size -= head; f.last {
		if err = t.start(t.own[:], head, f.size); err == nil && f.size > 0 {
			return true, c.receiveRest(f.size)
		}
		if !errors.Is(err, rpc.ErrIncomplete) {
			return err == nil, err
		}
	}
	// Nothing tells the size of a long call's reply in advance, nor of a call in fragments.
	buf, limit := t.own[:], c.server.cfg.MaxRecord
	size := limit
	if f.last {
		size = head + f.size
	}
	switch {
	case c.Admit() == rpc.Admitted:
		if err := t.borrow(size + limit); err != nil {
			return false, err
		}
		buf = t.loan.Buffer
		copy(buf, t.own[:head])
	case f.last:
		return false, c.deny(t.exchange.call.XID, f.size)
	default:
		size = maxSmallCall
	}
	rest, err := readRecord(c.in, f, buf[head:size])
	if err == nil {
		c.backlog.afterLargeCall()
		err = t.start(buf, head+len(rest), 0)
	}
	return err == nil, err
}

// start starts the call whose first n bytes are in buf.
func (t *tcpCall) start(buf []byte, n, unread int) error {
	t.msg, t.spare, t.unread = buf[:n:n], buf[n:], unread
	return t.exchange.Start(rpc.Message{Bytes: t.msg, Unread: unread, Window: maxAside, Behind: t.conn.backlog.behind(n+unread, t.conn.in.Buffered())})
}

// borrow runs on the reader.
func (t *tcpCall) borrow(size int) (err error) {
	c := t.conn
	if t.loan = c.account.TryBorrow(size, t.priority); t.loan == nil {
		c.flush()
		t.loan, err = c.account.Borrow(c.open, size, t.priority)
	}
	c.receiver.mark(true) // the waits so far were not the peer's
	return err
}

// receiveRest waits until the call that was just started has its turn, and then reads its
// bulk argument. Meanwhile the data stays in the socket, and slows the client down.
func (c *tcpConn) receiveRest(unread int) (err error) {
	if len(c.admitted) == 0 {
		c.flush()
	}
	t := <-c.admitted
	if c.receiver.mark(true); t == nil {
		_, err = c.in.Discard(unread)
		return err
	}
	if err = t.borrow(t.size); err == nil {
		argument := t.loan.Buffer[:len(t.argument)+unread]
		if _, err = io.ReadFull(c.in, argument[copy(argument, t.argument):]); err == nil {
			c.backlog.afterLargeCall()
			t.run(argument, rpc.Receiver)
			return nil
		}
	}
	t.finish()
	return err
}

// Layout implements [rpc.Transfer].
func (t *tcpCall) Layout(n rpc.Needs, _ rpc.Goroutine) (bulkhead.Claim, bool) {
	cfg := &t.conn.server.cfg
	t.replySize, t.size, t.argument = markSize+n.Message+xdr.Roundup(n.Result), 0, nil
	if t.replySize > len(t.spare) {
		t.size = t.replySize
	}
	if t.unread > 0 && !n.Refused {
		t.argument = t.msg[n.ArgumentAt:]
		t.size += len(t.argument) + t.unread
	}
	claim := bulkhead.Claim{Credits: cfg.MaxCalls, Memory: bulkhead.SocketMemory, Bytes: bufpool.SizeOf(t.size), Limit: cfg.BulkMemory}
	if t.loan != nil {
		// A call must not wait for memory while it holds some.
		if claim.Bytes = len(t.loan.Buffer); t.size > 0 {
			t.spare, t.size = make([]byte, t.size), 0
		}
	} else if n.Result >= minSplice && t.exchange.plan.Volume != 0 {
		t.classify()
		claim.Single = t.class == singleReply
	}
	return claim, true
}

// Inline builds the reply among those that the reader will send together.
func (t *tcpCall) Inline() (rpc.Buffers, bool) {
	c := t.conn
	if t.unread > 0 || t.replySize > inlineSize {
		return rpc.Buffers{}, false
	}
	if t.replySize > cap(c.out)-len(c.out) {
		c.flush()
	}
	t.out = c.out[len(c.out) : len(c.out)+t.replySize]
	return rpc.Buffers{Message: t.out[markSize:]}, true
}

// Skip implements [rpc.Transfer].
func (t *tcpCall) Skip() rpc.Buffers {
	if t.out = t.spare; t.unread > 0 {
		t.conn.admitted <- nil
	}
	return rpc.Buffers{Message: t.out[markSize:]}
}

// Fetch implements [rpc.Transfer].
func (t *tcpCall) Fetch(priority bufpool.Priority, on rpc.Goroutine) {
	c := t.conn
	if on == rpc.Receiver {
		c.keepLimit()
	}
	switch t.priority = priority; {
	case t.size > 0 && c.Admit() != rpc.Admitted:
		t.exchange.Deny()
		t.exchange.Run(t.Skip(), on)
	case t.unread > 0:
		c.admitted <- t
	case t.class == singleReply && c.open.Err() != nil:
		go t.finish() // nobody will read the result; a goroutine, as that starts the next such call
	case t.size == 0:
		t.run(nil, on)
	default:
		if t.loan = c.account.TryBorrow(t.size, priority); t.loan != nil {
			t.run(nil, on)
			return
		}
		go func() {
			var err error
			if t.loan, err = c.account.Borrow(c.open, t.size, priority); err != nil {
				c.fail(err)
				t.finish()
				return
			}
			t.run(nil, rpc.Own)
		}()
	}
}

// run hands on a call that has its memory, of which argument is the start.
func (t *tcpCall) run(argument []byte, on rpc.Goroutine) {
	c, x := t.conn, t.exchange
	if t.out = t.spare; t.replySize > len(t.spare) {
		t.out = t.loan.Buffer[len(argument):]
	}
	if x.plan.Room.Bulk >= minSplice && !x.proc.Cached && !x.auth.wraps() && t.class.maySplice() && c.sender.splicer.socket != nil {
		x.pipe = c.server.pipes.get()
	}
	if on == rpc.Receiver && t.size > inlineSize {
		on = rpc.Foreign
	}
	x.Run(rpc.Buffers{Argument: argument, Message: t.out[markSize:]}, on)
}

// Send implements [rpc.Transfer].
func (t *tcpCall) Send(reply rpc.Reply, on rpc.Goroutine) {
	c, x := t.conn, t.exchange
	switch spliced := x.pipe != nil && x.pipe.held > 0; {
	case reply.Message == nil:
	case spliced && on == rpc.Own:
		size := xdr.Roundup(x.pipe.held) + len(x.reply.Tail)
		c.sender.sendSpliced(markRecord(t.out, reply.Message, size), x.pipe, x.reply.Tail)
		c.drain.sent(size)
	case on == rpc.Own && len(reply.Message) >= minSplice:
		t.leaveToPeer()
		c.sender.send(markRecord(t.out, reply.Message, 0), false)
		c.drain.sent(len(reply.Message))
	case on == rpc.Own:
		c.sender.send(markRecord(t.out, reply.Message, 0), c.calls.active() > 1)
	case on == rpc.Receiver:
		c.queue(markRecord(t.out, reply.Message, 0))
	case spliced || !c.sender.post(markRecord(t.out, reply.Message, 0)):
		go t.Send(reply, rpc.Own)
		return
	}
	t.finish()
}

func (t *tcpCall) finish() {
	t.release()
	t.conn.calls.put(t)
}

// release gives back what the call holds of the server.
func (t *tcpCall) release() {
	if x := t.exchange; x.pipe != nil {
		t.conn.server.pipes.put(x.pipe)
		x.pipe = nil
	}
	if t.loan != nil {
		t.loan.Return()
	}
	t.declassify()
	t.exchange.Finish()
	t.loan, t.priority, t.msg, t.argument, t.spare, t.out = nil, bufpool.Ordinary, nil, nil, nil, nil
}

// setAside brackets a call's wait for a cap, during which it leaves its place to another. t may be nil.
func (t *tcpCall) setAside(is bool) {
	if t == nil {
		return
	}
	p, change := &t.conn.calls, int32(-1)
	if is {
		change = 1
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.aside.Add(change)
	p.freed.Signal()
}

// A callPool bounds a connection's calls in progress.
type callPool struct {
	// These change with mu held. aside is those of the busy calls that wait for a cap.
	busy, aside atomic.Int32

	mu    sync.Mutex
	freed sync.Cond // only the reader waits
	idle  []*tcpCall
}

// keepLimit has the reader wait while more calls are in progress than may run.
func (c *tcpConn) keepLimit() {
	if limit := c.server.cfg.MaxCalls; c.calls.active() > limit {
		c.flush()
		c.calls.await(func() bool { return c.calls.active() <= limit })
		c.receiver.mark(true) // the wait was not the peer's
	}
}

// idleCall returns a call to fill. It may be one over the limit, as the reader may answer it.
func (c *tcpConn) idleCall() (t *tcpCall) {
	c.keepLimit()
	p := &c.calls
	p.mu.Lock()
	defer p.mu.Unlock()
	p.busy.Add(1)
	if last := len(p.idle) - 1; last >= 0 {
		t, p.idle = p.idle[last], p.idle[:last]
		return t
	}
	t = &tcpCall{conn: c}
	t.exchange = c.session.newExchange(t)
	t.exchange.stream = t
	return t
}

func (p *callPool) put(t *tcpCall) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, t)
	p.busy.Add(-1)
	p.freed.Signal()
}

// active returns the calls in progress that count against the connection's limit.
func (p *callPool) active() int { return int(p.busy.Load() - min(p.aside.Load(), maxAside)) }

// await returns once enough calls have ended or were set aside.
func (p *callPool) await(enough func() bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.freed.L = &p.mu; !enough(); {
		p.freed.Wait()
	}
}
