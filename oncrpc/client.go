package oncrpc

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// ErrClientClosed reports that a [Client]'s connection has ended. The error also
// wraps the cause, if there was one. The call may or may not have run.
var ErrClientClosed = errors.New("rpc: connection closed")

const (
	clientDefaultMaxReply   = 2 << 20
	clientDefaultRetransmit = 500 * time.Millisecond
	clientMaxBackoff        = 8
	// clientGrace is how long a cancelled call lets a half-sent record go on,
	// before it ends the connection to get its memory back.
	clientGrace = 100 * time.Millisecond
)

// ClientConfig tunes a [Client]. The zero value is ready for use.
type ClientConfig struct {
	// MaxReply bounds a record in bytes; a longer one ends the connection. The
	// default is 2 MiB.
	MaxReply int
	// Retransmit is how long a datagram waits for its reply before it is sent
	// again. The wait doubles, up to eight times this. The default is 500 ms.
	Retransmit time.Duration
}

// A Request is a call for a [Client] to make.
type Request struct {
	// CallHeader addresses the call. Leave XID zero to get a fresh one. A caller
	// that retransmits on a new connection chooses its own.
	CallHeader
	// Args holds the XDR arguments, less the bytes of a bulk item.
	Args []byte
	// Bulk is the bulk argument, whose length word ends Args. A stream sends it
	// from where it is, and adds the padding.
	Bulk []byte
	// BulkResult, if set, declares a bulk result, and returns the offset of its
	// length word. results is unchecked. It returns false if they are too short
	// to tell, or if there is no such item.
	BulkResult func(results []byte) (offset int, ok bool)
}

// LocateBulk returns where in results the bytes of the bulk result belong, and their
// number. Without a bulk result, that is none at the end.
func (req *Request) LocateBulk(results []byte) (start int, length int64) {
	if req.BulkResult != nil {
		if offset, ok := req.BulkResult(results); ok && offset >= 0 && offset <= len(results)-xdr.Unit {
			return offset + xdr.Unit, int64(binary.BigEndian.Uint32(results[offset:]))
		}
	}
	return len(results), 0
}

// A Client makes calls over one connection. It is safe for concurrent use, and
// does not reconnect.
type Client struct {
	conn     net.Conn
	config   ClientConfig
	datagram bool

	writing  chan struct{} // holds a token while a record is being written
	received chan struct{} // closed when the receiving goroutine has returned

	mu sync.Mutex
	// A call's reply is stored, and its one outcome sent, only under mu and while it is pending.
	pending map[XID]*clientCall
	lastXID XID
	err     error // set once the connection has ended
	// filling is the call into whose bulk buffer the stream is being read, without mu.
	filling *clientCall
	filled  sync.Cond
}

type clientCall struct {
	request Request
	reply   Reply
	outcome chan error

	head    []byte
	parts   [3][]byte
	buffers net.Buffers
}

var clientCalls = sync.Pool{New: func() any { return &clientCall{outcome: make(chan error, 1)} }}

// NewClient takes over conn, a connected socket. Over TCP and Unix streams it
// uses record marking. Over UDP and Unix datagrams it retransmits.
func NewClient(conn net.Conn, config ClientConfig) *Client {
	config.MaxReply = cmp.Or(max(config.MaxReply, 0), clientDefaultMaxReply)
	config.Retransmit = cmp.Or(max(config.Retransmit, 0), clientDefaultRetransmit)
	c := &Client{
		conn:     conn,
		config:   config,
		writing:  make(chan struct{}, 1),
		received: make(chan struct{}),
		pending:  make(map[XID]*clientCall),
		lastXID:  XID(rand.Uint32()),
	}
	c.filled.L = &c.mu
	if peer := conn.RemoteAddr(); peer != nil {
		c.datagram = strings.HasPrefix(peer.Network(), "udp") || peer.Network() == "unixgram"
	}
	receive := c.receiveDatagrams
	if !c.datagram {
		receive = c.receiveRecords
		_ = conn.SetWriteDeadline(time.Now().Add(clientGrace))
	}
	go func() {
		defer close(c.received)
		_ = c.end(receive())
	}()
	return c
}

// Do makes a call and waits for its reply, for as long as ctx allows. With a nil
// reply the call is one-way, and Do returns once it is sent.
//
// The results are appended to reply.Results[:0]. A bulk result is stored in the
// capacity of reply.Bulk, which is cut to its length; one that does not fit is
// [ErrMalformed]. A call that did not run gives an error as from [ParseReply].
//
// Do touches neither req nor reply after it returns. To keep that promise it
// ends the connection if ctx ends while the peer stalls in the middle of this call.
func (c *Client) Do(ctx context.Context, req *Request, reply *Reply) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	call := clientCalls.Get().(*clientCall)
	defer c.release(call)
	call.request = *req
	if err := c.begin(call, reply); err != nil {
		return err
	}
	send := c.writeRecord
	if c.datagram {
		send = c.writeDatagram
	}
	var retransmit <-chan time.Time
	for wait := c.config.Retransmit; ; wait = min(2*wait, clientMaxBackoff*c.config.Retransmit) {
		if err := send(ctx, call); err != nil || reply == nil {
			return err
		}
		if c.datagram {
			retransmit = time.After(wait)
		}
		select {
		case err := <-call.outcome:
			if err == nil {
				reply.Results, reply.Bulk = call.reply.Results, call.reply.Bulk
			}
			return err
		case <-ctx.Done():
			return ctx.Err()
		case <-retransmit:
		}
	}
}

// Close ends the connection. Calls in progress fail with [ErrClientClosed].
func (c *Client) Close() error {
	_ = c.end(nil)
	<-c.received
	return nil
}

// begin settles the call's XID and, if it waits for a reply, makes it pending.
func (c *Client) begin(call *clientCall, reply *Reply) error {
	xid := &call.request.XID
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return c.err
	}
	if c.pending[*xid] != nil {
		return fmt.Errorf("rpc: XID %#x belongs to a call in progress", *xid)
	}
	for *xid == 0 || c.pending[*xid] != nil {
		c.lastXID++
		*xid = c.lastXID
	}
	if reply != nil {
		call.reply = Reply{Results: reply.Results[:0], Bulk: reply.Bulk[:0]}
		c.pending[*xid] = call
	}
	return nil
}

// release ends a call, whether it has had its outcome or not.
func (c *Client) release(call *clientCall) {
	c.mu.Lock()
	if xid := call.request.XID; c.pending[xid] == call {
		delete(c.pending, xid)
	}
	for c.filling == call {
		if c.conn.SetReadDeadline(time.Now()) != nil {
			c.conn.Close()
		}
		c.filled.Wait()
	}
	c.mu.Unlock()
	if len(call.outcome) > 0 {
		<-call.outcome //nolint:errcheck // the caller gave up first
	}
	*call = clientCall{outcome: call.outcome, head: call.head}
	clientCalls.Put(call)
}

// deliver gives a message to the call that it answers, if any.
func (c *Client) deliver(msg []byte) {
	// A server may send calls of its own, whose XIDs are not ours.
	if len(msg) < 2*xdr.Unit || binary.BigEndian.Uint32(msg[xdr.Unit:]) != typeReply {
		return
	}
	xid, results, err := ParseReply(msg)
	// Anyone can send a datagram, so one that makes no sense ends no call.
	if c.datagram && errors.Is(err, ErrMalformed) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if call := c.pending[xid]; call != nil {
		delete(c.pending, xid)
		if err == nil {
			err = call.store(results)
		}
		call.outcome <- err
	}
}

// end closes the connection, and returns the error that calls get from now on.
func (c *Client) end(cause error) error {
	c.mu.Lock()
	if c.err == nil {
		c.err = ErrClientClosed
		if cause != nil {
			c.err = fmt.Errorf("%w: %w", ErrClientClosed, cause)
		}
	}
	err := c.err
	c.mu.Unlock()
	c.conn.Close()
	c.failPending(err)
	return err
}

func (c *Client) failPending(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, call := range c.pending {
		call.outcome <- err
	}
	clear(c.pending)
}

// store copies results into the call's reply.
func (call *clientCall) store(results []byte) error {
	start, length := call.request.LocateBulk(results)
	if length > int64(min(cap(call.reply.Bulk), len(results)-start)) {
		return ErrMalformed
	}
	call.reply.Results = append(call.reply.Results, results[:start]...)
	call.reply.Bulk = append(call.reply.Bulk, results[start:][:length]...)
	return nil
}
