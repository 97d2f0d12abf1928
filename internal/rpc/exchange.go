// Package rpc is what the transports share, and users of the library need not see.
//
// A call takes the same steps on TCP, UDP and RDMA, each once:
//
//	receive → decode → authenticate → plan → admit → borrow → pull → run → reply
//
// A transport only moves bytes: it receives, borrows, pulls and replies, as a
// [Transfer]. Package oncrpc takes the other steps and keeps the order, as an [Exchange].
// A [Server] accepts and ends the connections of both.
package rpc

import (
	"context"
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

// MaxCallbacks is how many calls a server has outstanding to one connection's client.
const MaxCallbacks = 2

// A Link is a connection, as a transport describes it when it opens a [Session].
type Link struct {
	// Context ends with the connection.
	Context context.Context
	// ID tells connections apart, so that each has its own credits.
	ID bulkhead.ConnID
	// Window is how many of the latest replies the peer may still be missing when
	// the connection breaks. That many are kept for its retransmissions.
	Window int
	// SendCall sends a call to the client, and may block. It is nil without a connection.
	SendCall func(ctx context.Context, msg []byte) error
	// Fail ends the connection, so that the client sends its calls again on a new one.
	// It runs on an [Own] goroutine, and is nil without a connection.
	Fail func(cause error)
}

// A Session is the RPC side of a connection.
type Session interface {
	// NewExchange returns the partner of a transfer. Both serve one call after another.
	NewExchange(Transfer) Exchange
	// Awaits reports whether a message that starts with head is the reply to a callback.
	Awaits(head []byte) bool
	// Deliver takes such a reply, and the credits for callbacks that it grants.
	Deliver(msg []byte, credits int)
	// Close ends a session whose exchanges have all finished.
	Close()
}

// A Goroutine says where a step runs, and so what it may do.
type Goroutine uint8

const (
	// Receiver is the goroutine that receives for the whole connection. It must not
	// block, and sends the replies that it has gathered before it waits for more calls.
	Receiver Goroutine = iota
	// Own is a goroutine of the call's own, which may block.
	Own
	// Foreign is any other: it must not block, nor touch the connection. A thread
	// that has acted as a user, for one, is refused by an RDMA device.
	Foreign
)

// A Message is an RPC call, as far as it has arrived.
type Message struct {
	// Bytes must stay untouched until [Transfer.Send].
	Bytes []byte
	// Unread is how much of it is still in the stream.
	Unread int
	// Reduced says that a Read chunk of ChunkSize bytes holds the bulk argument.
	Reduced   bool
	ChunkSize int
	// Window is how many calls the client can have outstanding, and Behind about how
	// many more of them have arrived.
	Window, Behind int
}

// The errors of [Exchange.Start], after which the exchange is idle.
var (
	ErrNotCall    = errors.New("the message is not an RPC call")
	ErrIncomplete = errors.New("the call cannot be planned until all of it has arrived")
)

// An Exchange is the RPC side of one call. None of its methods blocks, but for Run on [Own].
type Exchange interface {
	// Start runs on the [Receiver]. The transfer's methods are then called, at once
	// or later: Layout, then Inline, Fetch or Skip, and last Send.
	Start(Message) error
	// Deny comes before Run, if the peer is lent no memory. A call that cannot do
	// without is then refused.
	Deny()
	// Run follows [Transfer.Fetch]. A handler that never blocks runs on the [Receiver],
	// so a transport passes [Foreign] in its place if the call is large.
	Run(Buffers, Goroutine)
	// Finish ends a started call, once its memory is back.
	Finish()
}

// A Transfer is the transport's side of one call.
type Transfer interface {
	// Layout works out the memory for a call that has been planned. If it returns
	// false, the transport has refused the call, and no other method follows.
	Layout(Needs, Goroutine) (_ bulkhead.Claim, ok bool)
	// Inline returns the buffers of a small call, if they can be had without waiting.
	// It runs on the [Receiver]. Fetch or Skip follows if the call gets no answer there.
	Inline() (_ Buffers, ok bool)
	// Fetch borrows the memory, pulls the bulk argument, and calls [Exchange.Run].
	Fetch(bufpool.Priority, Goroutine)
	// Skip does without both, and returns room for a brief reply.
	Skip() Buffers
	// Send sends the reply, and calls [Exchange.Finish].
	Send(Reply, Goroutine)
}

// Needs is what a planned call asks of its transport. Sizes are in bytes.
type Needs struct {
	// Refused says that the answer is known, and is brief. The rest is then void.
	Refused bool
	// ArgumentAt is where in the message the bytes of the bulk argument begin, or zero.
	ArgumentAt int
	// Message is the largest reply without its bulk result, and Result the largest of those.
	Message, Result int
	// Whole says that the bulk result stays in the reply, which is signed or sealed with it.
	Whole bool
}

// Buffers is the memory that a call runs in.
type Buffers struct {
	// Argument holds the bulk argument, unless the whole of it is in [Message.Bytes].
	// On a stream it goes on to the end of the call.
	Argument []byte
	// Message is where the reply is built. A reply that outgrows it moves to the heap.
	Message []byte
	// Result takes the bulk result. If it is nil, the bulk result stays in the
	// reply, so Message needs that much more, with its padding.
	Result []byte
	// Limit, if not zero, is the longest reply that the client can take.
	Limit int
}

// A Reply is an RPC reply. Message is nil if the call gets none.
type Reply struct {
	Message []byte
	// Result is the part of [Buffers.Result] that holds the bulk result.
	Result []byte
}
