package oncrpc

import (
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/convoy"
	"github.com/nfsrdma/nfsrdma/internal/lend"
	"github.com/nfsrdma/nfsrdma/internal/xdr"
)

// A task runs one call. It holds its loan until the reply has been written or
// queued.
type task struct {
	conn     *tcpConn
	exchange *Exchange
	run      func() // kept, so that starting a goroutine allocates nothing
	inConvoy bool
	followed bool // the reader waits for it
	loan     *lend.Loan[[]byte]
	out      []byte
	own      [taskSize]byte
}

// start reads the call that begins with f into a task, and runs it.
func (c *tcpConn) start(f fragment, callSize, replySize int) error {
	t := c.task()
	buf, restricted := t.own[:], false
	if callSize+replySize > taskSize {
		if restricted = c.server.admit(c.origin) != Admitted; restricted {
			callSize = min(callSize, taskSize/2)
		} else if err := t.borrow(callSize + replySize); err != nil {
			return err
		} else {
			buf = t.loan.Buffer
		}
	}
	if f.last && f.size > callSize {
		t.finish()
		c.exchange.Refuse(AuthTooWeak)
		return c.answer(f, recordSize(c.exchange))
	}
	c.receiver.mark(true) // the waits so far were not the peer's
	msg, err := readRecord(c.in, f, buf[:callSize])
	if err == nil {
		err = t.exchange.Decode(msg)
	}
	if err != nil {
		t.finish()
		return err
	}
	t.out = buf[len(msg):]
	if _, bulk := t.exchange.Size(); markSize+maxRefusalSize+xdr.Roundup(bulk) > len(t.out) {
		if restricted {
			t.exchange.Refuse(AuthTooWeak)
		} else {
			t.out = make([]byte, recordSize(t.exchange)) // the call's start understated it
		}
	}
	if t.exchange.ordered() && t.answerAtOnce() {
		return nil
	}
	c.active.Add(1)
	c.running.Add(1)
	// Behind a call that still runs, perhaps on a slow disk, the reader does not pause.
	follow := t.exchange.Serial() != 0 && c.active.Load() == 1 && c.follower.prepare(len(msg))
	t.inConvoy, t.followed = true, follow
	if !c.convoy.Add(convoy.Key(t.exchange.Serial()), t.run) {
		t.inConvoy = false
		go t.run()
	}
	if follow {
		c.follower.wait()
	}
	return nil
}

// answerAtOnce tries the call on the reader's goroutine, and reports whether that
// has finished the task.
func (t *task) answerAtOnce() bool {
	reply, _, err := t.exchange.Run(Buffers{Message: t.out[markSize:]}, true)
	if errors.Is(err, ErrWouldBlock) {
		return false
	}
	if err == nil {
		t.conn.sender.send(markRecord(t.out, reply, 0), false)
	}
	t.finish()
	return true
}

// task returns an idle task, after waiting for one if the limit is reached.
func (c *tcpConn) task() *task {
	if len(c.idle) == 0 {
		if c.tasks < cap(c.idle) {
			c.tasks++
			t := &task{conn: c, exchange: c.session.NewExchange()}
			t.run = t.serve
			return t
		}
		c.flush()
	}
	return <-c.idle
}

func (t *task) borrow(size int) (err error) {
	c := t.conn
	if t.loan = c.account.TryBorrow(size); t.loan == nil {
		c.flush()
		t.loan, err = c.account.Borrow(c.ctx, size)
	}
	return err
}

func (t *task) serve() {
	c, x := t.conn, t.exchange
	defer c.running.Done()
	if t.followed {
		defer c.follower.finished()
	}
	defer c.active.Add(-1)
	defer t.finish()
	if x.room.Bulk >= minSplice && !x.proc.Cached && c.sender.splicer.socket != nil {
		x.pipe = c.server.pipes.get()
	}
	stake := Stake{Credits: cap(c.idle)}
	if t.loan != nil {
		stake.Loan = t.loan
	}
	reply, _, err := x.Run(Buffers{Message: t.out[markSize:], Stake: stake}, false)
	if errors.Is(err, ErrDuplicate) {
		t.loan.Return()
		t.loan, t.out = nil, t.own[:]
		reply, err = x.Await(t.out[markSize:])
	}
	if x.pipe != nil && x.pipe.held > 0 {
		c.sender.sendSpliced(markRecord(t.out, reply, xdr.Roundup(x.pipe.held)), x.pipe)
		return
	}
	t.returnPipe()
	switch {
	case err != nil:
	case t.inConvoy && t.loan == nil: // a large call takes too long for a reply to wait
		c.sender.hold(markRecord(t.out, reply, 0))
	default:
		c.sender.send(markRecord(t.out, reply, 0), !t.inConvoy && c.active.Load() > 1)
	}
}

func (t *task) returnPipe() {
	if x := t.exchange; x.pipe != nil {
		t.conn.server.pipes.put(x.pipe)
		x.pipe = nil
	}
}

func (t *task) finish() {
	t.returnPipe()
	if t.loan != nil {
		t.loan.Return()
	}
	t.loan, t.out = nil, nil
	t.conn.idle <- t
}
