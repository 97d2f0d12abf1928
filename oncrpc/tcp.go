package oncrpc

import (
	"bufio"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/convoy"
	"github.com/nfsrdma/nfsrdma/internal/lend"
	"github.com/nfsrdma/nfsrdma/internal/xdr"
)

const (
	// batchSize is the size of a connection's buffers for reading and for
	// replies. One system call moves as many small messages as fit.
	batchSize = 64 << 10
	// inlineSize bounds a call, and a reply, that the reader may handle itself.
	inlineSize = 20 << 10
	// taskSize is a task's own memory, for a call and its reply together. It takes
	// a page of data, so that such a call needs nothing that connections share.
	taskSize = 5 << 10
	// tcpWindow is the number of replies kept for retransmissions.
	tcpWindow = 1024
)

// A tcpConn serves one connection. Its reader answers small calls that cannot
// block itself, and sends those replies together when it runs out of input.
// Every other call becomes a task, with memory of its own, and with a goroutine or
// a place in the convoy.
type tcpConn struct {
	server   *Server
	origin   Origin
	ctx      context.Context
	cancel   context.CancelFunc
	session  *Session
	account  *lend.Account[[]byte]
	receiver receiver
	sender   sender
	calls    atomic.Uint64

	idle     chan *task   // tasks that have finished
	active   atomic.Int32 // tasks that run
	running  sync.WaitGroup
	convoy   convoy.Convoy
	follower follower

	// Only the reader uses these.
	in          *bufio.Reader
	out         []byte // replies not yet sent
	exchange    *Exchange
	tasks       int
	poller      poller
	lowWater    lowWater
	callsAtRead uint64
}

func newTCPConn(s *Server, nc net.Conn, origin Origin) *tcpConn {
	c := &tcpConn{
		server: s, origin: origin,
		account: s.pool.Open(mapper{}, origin.Peer.Addr()),
		idle:    make(chan *task, s.cfg.MaxCalls),
		out:     make([]byte, 0, batchSize),
	}
	c.ctx, c.cancel = context.WithCancel(s.aborting)
	c.session = s.mux.Open(c.ctx, origin, max(tcpWindow, 4*s.cfg.MaxCalls))
	c.exchange = c.session.NewExchange()
	c.receiver = receiver{
		conn: nc, stall: s.cfg.StallTimeout, idle: s.cfg.IdleTimeout, closing: s.closing,
		busy: func() bool { return c.active.Load() > 0 },
	}
	c.sender = sender{conn: nc, stall: s.cfg.StallTimeout, fail: c.fail, turn: make(chan struct{}, 1)}
	c.sender.splicer.init(nc)
	c.convoy.Init(&c.running, c.sender.flush)
	c.follower.init()
	c.poller.init(c.sender.splicer.socket)
	c.lowWater.init(c.sender.splicer.socket)
	c.in = bufio.NewReaderSize(c, batchSize)
	return c
}

func (c *tcpConn) serve() {
	nc := c.receiver.conn
	err := c.receiver.start()
	defer context.AfterFunc(c.server.closing, c.receiver.interrupt)()
	defer context.AfterFunc(c.server.aborting, func() { nc.Close() })()
	for err == nil {
		err = c.next()
	}
	c.report(err)
	c.flush()
	if !errors.Is(err, errClosing) {
		c.cancel()
	}
	// A peer that only closed its sending side still gets its replies.
	if !errors.Is(err, errClosing) && !errors.Is(err, io.EOF) {
		nc.Close()
	}
	c.running.Wait()
	if errors.Is(err, errClosing) {
		c.linger()
	}
	nc.Close()
	c.cancel()
	c.session.Close()
	c.account.Close()
}

// fail ends a connection whose replies cannot be sent.
func (c *tcpConn) fail(err error) {
	c.report(err)
	c.cancel()
	c.sender.conn.Close()
}

// report logs why the connection ends, unless that is ordinary.
func (c *tcpConn) report(err error) {
	for _, ordinary := range []error{io.EOF, net.ErrClosed, syscall.ECONNRESET, syscall.EPIPE, context.Canceled, errIdle, errClosing} {
		if errors.Is(err, ordinary) {
			return
		}
	}
	c.server.log.Log(slog.LevelWarn, c.origin.Peer.Addr(), "TCP connection dropped", slog.String("reason", err.Error()))
}

// Read feeds c.in. The replies so far go out before it waits for more calls.
func (c *tcpConn) Read(p []byte) (int, error) {
	calls := c.calls.Load()
	lone := calls == c.callsAtRead+1 && len(c.out) > 0 && c.active.Load() == 0
	c.callsAtRead = calls
	c.flush()
	c.lowWater.prepare(len(p))
	if n, err := c.poller.read(p, lone); n > 0 || err != nil {
		return n, err
	}
	return c.receiver.Read(p)
}

func (c *tcpConn) flush() {
	if len(c.out) > 0 {
		c.sender.send(c.out, false)
		c.out = c.out[:0]
	}
}

// next reads one call, and answers it or starts its task.
func (c *tcpConn) next() error {
	if err := c.ctx.Err(); err != nil {
		return err
	}
	c.receiver.mark(false)
	if _, err := c.in.Peek(1); err != nil {
		return err
	}
	c.receiver.mark(true)
	f, err := readFragment(c.in)
	if err != nil {
		return err
	}
	limit := c.server.cfg.MaxRecord
	if f.size > limit {
		return errRecordSize(limit)
	}
	c.calls.Add(1)
	if !f.last {
		return c.start(f, limit, limit) // nothing tells the sizes in advance
	}

	// The start of a large call is enough to learn the size of its reply.
	whole := f.size <= inlineSize
	head := taskSize
	if whole {
		head = f.size
	}
	msg, err := c.in.Peek(head)
	if err != nil {
		return err
	}
	if err := c.exchange.Decode(msg); err != nil {
		return err
	}
	replySize := recordSize(c.exchange)
	// An ordered call has its try in start, which takes a record of any size.
	if whole && replySize <= inlineSize && c.exchange.Inline() && !c.exchange.ordered() && !c.convoy.Runs(convoy.Key(c.exchange.Serial())) {
		if err := c.answer(f, replySize); !errors.Is(err, ErrWouldBlock) {
			return err
		}
	}
	return c.start(f, f.size, replySize)
}

// recordSize returns the memory that the reply to x's call can take.
func recordSize(x *Exchange) int {
	message, bulk := x.Size()
	return markSize + message + xdr.Roundup(bulk)
}

// answer tries the decoded call on the reader's goroutine, and consumes it.
func (c *tcpConn) answer(f fragment, replySize int) error {
	if replySize > cap(c.out)-len(c.out) {
		c.flush()
	}
	buf := c.out[len(c.out) : len(c.out)+replySize]
	reply, _, err := c.exchange.Run(Buffers{Message: buf[markSize:]}, true)
	switch {
	case err == nil:
		c.out = extend(c.out, markRecord(buf, reply, 0))
	case !errors.Is(err, ErrNoReply):
		return err
	}
	_, err = c.in.Discard(f.size)
	return err
}
