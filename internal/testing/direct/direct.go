// Package direct is a transport that moves nothing: it makes calls to a mux in memory.
package direct

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// Dirt fills reply memory before each call, as earlier calls would have.
const Dirt = 0xd1

// ErrOutgrown reports a reply that had to move to the heap.
var ErrOutgrown = errors.New("the reply outgrew its room")

// A Conn is a connection with the default number of credits. It is safe for concurrent use.
type Conn struct {
	session rpc.Session
	whole   bool // bulk results stay in their replies

	mu   sync.Mutex
	idle []*transfer
}

// Dial connects to mux. The connection ends with ctx.
func Dial(ctx context.Context, mux *oncrpc.Mux, from oncrpc.Origin) *Conn {
	return &Conn{session: mux.Open(from, rpc.Link{Context: ctx, ID: bulkhead.NewConnID(), Window: 1})}
}

// DialStream is Dial for a connection that is like TCP's: a bulk result stays in its reply,
// and the server can call back. answer takes such a call, and returns its reply or nil.
func DialStream(ctx context.Context, mux *oncrpc.Mux, from oncrpc.Origin, answer func(call []byte) []byte) *Conn {
	c := &Conn{whole: true}
	c.session = mux.Open(from, rpc.Link{Context: ctx, ID: bulkhead.NewConnID(), Window: 1, SendCall: func(_ context.Context, call []byte) error {
		if reply := answer(call); reply != nil {
			c.session.Deliver(reply, 1)
		}
		return nil
	}})
	return c
}

// Call sends a whole message, and returns the results and the bulk result, which last
// until the next call begins. The error is also one if the reply is larger than was planned.
func (c *Conn) Call(msg []byte) (results, bulk []byte, err error) {
	t := c.take()
	defer c.put(t)
	return t.call(msg)
}

// CallConcurrently is Call for calls that overlap: its results are the caller's to keep.
func (c *Conn) CallConcurrently(msg []byte) (results, bulk []byte, err error) {
	return c.take().call(msg) // the memory is never reused
}

func (t *transfer) call(msg []byte) (results, bulk []byte, err error) {
	if err := t.exchange.Start(rpc.Message{Bytes: msg}); err != nil {
		return nil, nil, err
	}
	reply := <-t.sent
	switch t.exchange.Finish(); {
	case reply.Message == nil:
		return nil, nil, oncrpc.ErrNoReply
	case len(reply.Message) > len(t.buffers.Message):
		return nil, nil, fmt.Errorf("%w: %d bytes were planned and %d sent", ErrOutgrown, len(t.buffers.Message), len(reply.Message))
	}
	_, results, err = oncrpc.ParseReply(reply.Message)
	return results, reply.Result, err
}

func (c *Conn) take() (t *transfer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		t, c.idle = c.idle[last], c.idle[:last]
		return t
	}
	t = &transfer{sent: make(chan rpc.Reply, 1), memory: []byte{}, whole: c.whole}
	t.exchange = c.session.NewExchange(t)
	return t
}

func (c *Conn) put(t *transfer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = append(c.idle, t)
}

type transfer struct {
	exchange rpc.Exchange
	whole    bool
	memory   []byte
	buffers  rpc.Buffers
	sent     chan rpc.Reply
}

func (t *transfer) Layout(n rpc.Needs, _ rpc.Goroutine) (bulkhead.Claim, bool) {
	if t.whole {
		n.Message, n.Result = n.Message+xdr.Roundup(n.Result), 0
	}
	for t.memory = t.memory[:0]; len(t.memory) < n.Message+n.Result; {
		t.memory = append(t.memory, Dirt)
	}
	if t.buffers = (rpc.Buffers{Message: t.memory[:n.Message], Result: t.memory[n.Message:]}); t.whole {
		t.buffers.Result = nil
	}
	return bulkhead.Claim{Credits: oncrpc.DefaultMaxCalls}, true
}

func (t *transfer) Inline() (rpc.Buffers, bool)                { return t.buffers, true }
func (t *transfer) Skip() rpc.Buffers                          { return t.buffers }
func (t *transfer) Fetch(_ bufpool.Priority, on rpc.Goroutine) { t.exchange.Run(t.buffers, on) }
func (t *transfer) Send(reply rpc.Reply, _ rpc.Goroutine)      { t.sent <- reply }
