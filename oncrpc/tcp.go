package oncrpc

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// batchSize is the size of a connection's buffers for reading and for
	// replies. One system call moves as many small messages as fit.
	batchSize = 64 << 10
	// inlineSize bounds the memory of a call that the reader may answer itself.
	inlineSize = 20 << 10
	// tcpWindow is the number of replies kept for retransmissions.
	tcpWindow = 1024
)

// A tcpConn is the [rpc.Conn] of TCP. One goroutine, its reader, starts every call.
// It sends the replies that it has made itself together, when it runs out of input.
type tcpConn struct {
	server   *Server
	origin   Origin
	socket   net.Conn
	session  *session
	account  *bufpool.Account[[]byte]
	receiver receiver
	sender   sender
	calls    callPool
	drain    drainMeter
	received atomic.Uint64
	// admitted tells the reader which call to read the rest of, or nil to discard that.
	admitted chan *tcpCall

	// open ends when no more replies can be sent, with the cause. The calls' context
	// ends with it, or sooner if the peer stops sending.
	open     context.Context
	close    context.CancelCauseFunc
	endCalls context.CancelFunc

	// Only the reader uses these.
	in             *bufio.Reader
	out            []byte // replies not yet sent
	poller         poller
	lowWater       lowWater
	backlog        backlog
	receivedAtRead uint64
}

func (c *tcpConn) Peer() netip.Addr     { return c.origin.Peer.Addr() }
func (c *tcpConn) Admit() rpc.Admission { return c.server.admit(c.origin) }
func (c *tcpConn) Reject()              { c.socket.Close() }

func (c *tcpConn) HungUp() (gone bool) {
	if socket, ok := c.socket.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
				gone = n > 0
			})
		}
	}
	return gone
}

func (c *tcpConn) Open() error {
	s := c.server
	c.open, c.close = context.WithCancelCause(s.conns.Aborting)
	link := rpc.Link{ID: bulkhead.NewConnID(), Window: max(tcpWindow, 4*s.cfg.MaxCalls), SendCall: c.sendCall, Fail: c.fail}
	link.Context, c.endCalls = context.WithCancel(c.open)
	c.session, c.account = s.mux.open(c.origin, link), s.pool.Open(mapper{}, c.Peer())
	c.receiver = receiver{
		conn: c.socket, stall: s.cfg.StallTimeout, idle: s.cfg.IdleTimeout, closing: s.conns.Closing,
		busy: func() bool { return c.calls.busy.Load() > 0 },
	}
	c.sender.init(c.socket, s.cfg.StallTimeout, c.fail)
	c.poller.init(c.sender.splicer.socket)
	c.lowWater.init(c.sender.splicer.socket)
	c.drain.socket = c.sender.splicer.socket
	c.backlog.init(c.sender.splicer.socket)
	c.in, c.out, c.admitted = bufio.NewReaderSize(c, batchSize), make([]byte, 0, batchSize), make(chan *tcpCall, 1)
	return nil
}

func (c *tcpConn) Serve() error {
	err := c.receiver.start()
	defer context.AfterFunc(c.server.conns.Closing, c.receiver.interrupt)()
	defer context.AfterFunc(c.server.conns.Aborting, c.Reject)()
	for err == nil {
		err = c.next()
	}
	c.flush()
	switch {
	case errors.Is(err, errClosing):
	case errors.Is(err, io.EOF): // a peer that only closed its sending side still gets its replies
		c.endCalls()
	default:
		c.fail(err)
	}
	c.calls.await(func() bool { return c.calls.busy.Load() == 0 })
	if c.sender.wait(); errors.Is(err, errClosing) {
		c.linger()
	}
	c.fail(err)
	c.session.Close()
	c.account.Close()
	err = context.Cause(c.open)
	for _, ordinary := range []error{io.EOF, net.ErrClosed, syscall.ECONNRESET, syscall.EPIPE, context.Canceled, errIdle, errClosing} {
		if errors.Is(err, ordinary) {
			return nil
		}
	}
	return err
}

// fail ends the connection. The first cause counts.
func (c *tcpConn) fail(cause error) {
	c.close(cause)
	c.socket.Close()
}

// Read feeds c.in. The replies so far go out before it waits for more calls.
func (c *tcpConn) Read(p []byte) (int, error) {
	received := c.received.Load()
	lone := received == c.receivedAtRead+1 && len(c.out) > 0 && c.calls.active() == 0
	c.receivedAtRead = received
	c.flush()
	c.lowWater.prepare(len(p))
	if n, err := c.poller.read(p, lone); n > 0 || err != nil {
		return n, err
	}
	return c.receiver.Read(p)
}

// queue adds a record to the reader's replies. It may lie in its place already.
func (c *tcpConn) queue(record []byte) {
	if len(record) > cap(c.out)-len(c.out) {
		c.flush()
		c.sender.send(record, false)
		return
	}
	c.out = extend(c.out, record)
}

func (c *tcpConn) flush() {
	if len(c.out) > 0 {
		c.sender.send(c.out, false)
		c.out = c.out[:0]
	}
}

// next reads one message: a call, or the reply to a callback.
func (c *tcpConn) next() error {
	if err := c.open.Err(); err != nil {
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
	if limit := c.server.cfg.MaxRecord; f.size > limit {
		return errRecordSize(limit)
	}
	c.received.Add(1)
	if head, err := c.in.Peek(min(f.size, 2*xdr.Unit)); err != nil {
		return err
	} else if c.session.Awaits(head) {
		reply, err := readRecord(c.in, f, make([]byte, inlineSize))
		if err == nil {
			c.session.Deliver(reply, rpc.MaxCallbacks)
		}
		return err
	}
	t := c.idleCall()
	started, err := t.receive(f)
	if !started {
		t.finish()
	}
	return err
}

// deny answers a long call of a peer that is lent no memory, and discards the rest of it.
func (c *tcpConn) deny(xid XID, unread int) error {
	c.queue(markRecord(nil, appendReplyHeader(nil, xid, opaqueAuth{}, AuthTooWeak), 0))
	_, err := c.in.Discard(unread)
	return err
}

func (c *tcpConn) sendCall(_ context.Context, msg []byte) error {
	go c.sender.send(markRecord(nil, msg, 0), false) // a failure ends the connection
	return nil
}
