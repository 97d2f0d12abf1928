package oncrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// ErrClientClosed reports that a [Client]'s connection has ended. The error also
// wraps the cause, if there was one. The call may or may not have run.
var ErrClientClosed = errors.New("rpc: connection closed")

const (
	clientDefaultMaxReply   = 2 << 20
	clientDefaultRetransmit = 500 * time.Millisecond
	// clientGrace is how long a cancelled call lets a half-moved record go on,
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
	// length word. results is unchecked and may be only their beginning. It
	// returns false if that is too short to tell, or if there is no such item.
	BulkResult func(results []byte) (offset int, ok bool)
}

// ClientStats counts what a [Client] has done.
type ClientStats struct {
	// Calls counts calls begun, and Retransmissions datagrams sent again.
	Calls, Retransmissions uint64
	// Unmatched counts messages that answered no waiting call.
	Unmatched uint64
}

// A Client makes calls over one connection. It is safe for concurrent use, and
// does not reconnect.
type Client struct {
	conn     net.Conn
	config   ClientConfig
	datagram bool

	writing  chan struct{} // holds a token while a record is being written
	received chan struct{} // closed when the receiving goroutine has returned

	calls, retransmissions, unmatched atomic.Uint64

	mu sync.Mutex
	// Whoever removes a call from pending owns its reply. Unless that is the
	// caller, it sends exactly one outcome.
	pending map[XID]*clientCall
	lastXID XID
	err     error // set once the connection has ended
}

type clientCall struct {
	bulkResult func([]byte) (int, bool)
	reply      Reply
	outcome    chan error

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
// ends the connection if ctx ends while the peer stalls in this call's record.
func (c *Client) Do(ctx context.Context, req *Request, reply *Reply) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	call := clientCalls.Get().(*clientCall)
	defer func() {
		*call = clientCall{outcome: call.outcome, head: call.head}
		clientCalls.Put(call)
	}()
	if reply != nil {
		call.bulkResult = req.BulkResult
		call.reply = Reply{Results: reply.Results[:0], Bulk: reply.Bulk[:0]}
	}
	header := req.CallHeader
	if err := c.begin(&header.XID, call, reply != nil); err != nil {
		return err
	}
	var err error
	if c.datagram {
		err = c.doDatagram(ctx, &header, req, call, reply != nil)
	} else {
		err = c.doRecord(ctx, &header, req, call, reply != nil)
	}
	if err == nil && reply != nil {
		reply.Results, reply.Bulk = call.reply.Results, call.reply.Bulk
	}
	return err
}

// Close ends the connection. Calls in progress fail with [ErrClientClosed].
func (c *Client) Close() error {
	_ = c.end(nil)
	<-c.received
	return nil
}

// Stats returns the client's counters.
func (c *Client) Stats() ClientStats {
	return ClientStats{Calls: c.calls.Load(), Retransmissions: c.retransmissions.Load(), Unmatched: c.unmatched.Load()}
}

// begin settles the call's XID and, if it waits for a reply, makes it pending.
func (c *Client) begin(xid *XID, call *clientCall, waits bool) error {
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
	if waits {
		c.pending[*xid] = call
	}
	c.calls.Add(1)
	return nil
}

// claim takes the call that a reply answers, or returns nil.
func (c *Client) claim(xid XID) *clientCall {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.pending[xid]
	if call == nil {
		c.unmatched.Add(1)
	}
	delete(c.pending, xid)
	return call
}

// abandon gives up a pending call because of cause. If its reply is already
// arriving, it returns that outcome instead.
func (c *Client) abandon(xid XID, call *clientCall, cause error) error {
	c.mu.Lock()
	mine := c.pending[xid] == call
	if mine {
		delete(c.pending, xid)
	}
	c.mu.Unlock()
	if mine {
		return cause
	}
	select {
	case err := <-call.outcome:
		return err
	case <-time.After(clientGrace):
		_ = c.end(errors.New("a call was cancelled while its reply stalled"))
		<-call.outcome //nolint:errcheck // it only says that the connection has ended
		return cause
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

// locateBulk finds the bulk item in results, or in their beginning. The item's
// bytes start at start.
func (call *clientCall) locateBulk(results []byte) (start int, length uint32, ok bool) {
	if call.bulkResult == nil {
		return 0, 0, false
	}
	offset, ok := call.bulkResult(results)
	if !ok || offset < 0 || offset > len(results)-xdr.Unit {
		return 0, 0, false
	}
	d := xdr.NewDecoder(results[offset:])
	return offset + xdr.Unit, d.Uint32(), true
}

// store keeps results that have arrived whole. They may alias call.reply.Results.
func (call *clientCall) store(results []byte) error {
	if start, length, ok := call.locateBulk(results); ok {
		if uint64(length) > uint64(min(cap(call.reply.Bulk), len(results)-start)) {
			return ErrMalformed
		}
		call.reply.Bulk = append(call.reply.Bulk[:0], results[start:start+int(length)]...)
		results = results[:start]
	}
	call.reply.Results = append(call.reply.Results[:0], results...)
	return nil
}
