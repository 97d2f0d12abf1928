package oncrpc

import (
	"bytes"
	"context"
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/xdr"
)

var errIneligible = errors.New("the chunk is not at the bulk argument")

func openSession(ctx context.Context, mux *Mux, origin Origin, window int) *session {
	return mux.open(origin, rpc.Link{Context: ctx, ID: bulkhead.NewConnID(), Window: window})
}

// A memoryTransfer is a transport that moves nothing.
type memoryTransfer struct {
	exchange *exchange
	// position, unless it is zero, is that of a Read chunk whose data is in the buffers.
	position int
	// provide, if set, replaces the buffers of a stream.
	provide func(rpc.Needs) rpc.Buffers

	buffers rpc.Buffers
	reply   rpc.Reply
	done    chan error
}

func newTransfer(s *session) *memoryTransfer {
	t := &memoryTransfer{done: make(chan error, 1)}
	t.exchange = s.newExchange(t)
	return t
}

// answer returns the reply to msg, as a stream would get it.
func answer(s *session, msg []byte) ([]byte, error) {
	reply, err := newTransfer(s).do(rpc.Message{Bytes: msg})
	return reply.Message, err
}

// with makes the transfer use the same buffers whatever a call needs.
func (t *memoryTransfer) with(b rpc.Buffers) *memoryTransfer {
	t.provide = func(rpc.Needs) rpc.Buffers { return b }
	return t
}

func (t *memoryTransfer) do(m rpc.Message) (rpc.Reply, error) {
	t.reply = rpc.Reply{}
	if err := t.exchange.Start(m); err != nil {
		return t.reply, err
	}
	err := <-t.done
	t.exchange.Finish()
	return t.reply, err
}

func (t *memoryTransfer) Layout(n rpc.Needs, _ rpc.Goroutine) (bulkhead.Claim, bool) {
	switch {
	case t.position != 0 && !n.Refused && t.position != n.ArgumentAt:
		t.done <- errIneligible
		return bulkhead.Claim{}, false
	case t.provide != nil:
		t.buffers = t.provide(n)
	default:
		t.buffers = rpc.Buffers{Message: bytes.Repeat([]byte{0xdd}, n.Message+xdr.Roundup(n.Result))}
	}
	return bulkhead.Claim{Credits: DefaultMaxCalls}, true
}

func (t *memoryTransfer) Inline() (rpc.Buffers, bool)                { return t.buffers, true }
func (t *memoryTransfer) Skip() rpc.Buffers                          { return t.buffers }
func (t *memoryTransfer) Fetch(_ bufpool.Priority, on rpc.Goroutine) { t.exchange.Run(t.buffers, on) }

func (t *memoryTransfer) Send(reply rpc.Reply, _ rpc.Goroutine) {
	if t.reply = reply; reply.Message == nil {
		t.done <- ErrNoReply
	} else {
		t.done <- nil
	}
}
