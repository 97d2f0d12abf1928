// Package oncrpc implements ONC RPC version 2 (RFC 5531): messages, AUTH_SYS,
// dispatch with a duplicate request cache, and the TCP and UDP transports.
//
// A [Program] lists its procedures and is registered with a [Mux]. The same Mux
// can be served by [Server] and by package svcrdma; a [Handler] sees the same
// call from each.
//
// # Bulk items
//
// The last argument of a procedure, and its last result, may each be declared a
// bulk item: variable-length opaque data that stays in the transport's memory,
// and that RDMA may move in a chunk. Its length word is the last word of
// [Call.Args] or [Reply.Results]. Its bytes are in Bulk, without padding.
// A result that comes from a file can skip that memory: see [Reply.ReadFile].
//
// # Concurrency
//
// The calls of one connection run at once, and are answered in any order. A
// small call to a procedure marked [Procedure.Inline] is first tried on the
// goroutine that receives, which saves a hand-off and lets replies share a system
// call. Calls that [Procedure.Serial] says would only wait for each other share a
// goroutine, until one of them takes more than 10 to 20 ms. A handler that panics
// costs its caller a SYSTEM_ERR, and nothing else.
//
// # Retransmissions
//
// The reply to a procedure marked [Procedure.Cached] is kept, so that the same
// call from the same address and user does not run twice, even if it comes from a
// new port. A duplicate of a running call waits for its result, unless both came
// on one TCP connection, which then gets one reply. Each connection
// keeps its latest replies, and they outlive it by five minutes. The cache is in
// memory, and does not survive a restart.
//
// # Limits
//
// The flavors are AUTH_NONE and AUTH_SYS, so nothing proves who a caller is and
// nothing is encrypted. [ServerConfig] bounds what a peer can make a server hold.
package oncrpc

import (
	"context"
	"errors"
	"net/netip"
)

// Errors with which a [Handler] chooses its answer. An [AuthStat] denies the
// call, an [AcceptStat] is sent as it is, and any other error gives SYSTEM_ERR.
var (
	// ErrWouldBlock is allowed only if [Call.NoWait] is set and nothing was
	// changed. The handler is then called again, where it may block.
	ErrWouldBlock = errors.New("oncrpc: call would block")
	// ErrNoReply ends a one-way call, whose caller expects no reply.
	ErrNoReply = errors.New("oncrpc: no reply")
)

// A Handler runs one procedure. Calls run concurrently. The call, the reply and
// all their slices belong to the transport, and must not be kept.
type Handler interface {
	ServeRPC(call *Call, reply *Reply) error
}

// HandlerFunc makes a function a [Handler].
type HandlerFunc func(call *Call, reply *Reply) error

// ServeRPC calls f.
func (f HandlerFunc) ServeRPC(call *Call, reply *Reply) error { return f(call, reply) }

// A Transport is the way that a call came.
type Transport uint8

// The transports.
const (
	TCP Transport = iota + 1
	UDP
	RDMA
)

func (t Transport) String() string {
	switch t {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case RDMA:
		return "rdma"
	}
	return "unknown"
}

// Origin says where a call came from. Its addresses are never IPv4-mapped.
type Origin struct {
	Transport   Transport
	Peer, Local netip.AddrPort
	// Device names the RDMA device, and is empty if the call came through a socket.
	Device string
}

// A Call is a request to run a procedure.
type Call struct {
	CallHeader
	Origin
	// Args holds the XDR arguments, less the bytes of a bulk item.
	Args []byte
	// Bulk holds the bulk argument, exactly as long as its length word says.
	Bulk []byte
	// NoWait says that the handler runs on the goroutine that receives for the
	// whole connection. It must answer at once, or return ErrWouldBlock.
	NoWait bool
	// Stake is for a handler that may hang. It can be empty under NoWait.
	Stake Stake

	ctx    context.Context
	tenure *tenure // nil on UDP
}

// Context is cancelled when the call's connection ends.
func (c *Call) Context() context.Context {
	if c.ctx == nil {
		return context.Background()
	}
	return c.ctx
}

// A Reply collects a procedure's results. Both slices start empty, with the
// capacity that the procedure declared, in memory that the transport sends from.
// That memory is not zeroed.
type Reply struct {
	// Results is for the handler to append its XDR results to.
	Results []byte
	// Bulk is for the bulk result: fill Bulk[:n], set Bulk to that, and end
	// Results with the length word n. Or see [Reply.ReadFile].
	Bulk []byte

	pipe *pipe // if set, ReadFile may use it
}

// Room is the most that a reply can take, in bytes.
type Room struct {
	Results, Bulk int
}

// A Procedure declares what a transport must know before it runs a call.
type Procedure struct {
	// Name is for logs and metrics.
	Name string
	// Handler runs the call. If it is nil the answer is PROC_UNAVAIL.
	Handler Handler
	// MaxResults is the size of the largest [Reply.Results].
	MaxResults int
	// Room, if set, replaces MaxResults for a procedure that has a bulk result,
	// or whose largest reply depends on its arguments. args is unchecked.
	Room func(args []byte) Room
	// BulkArg, if set, declares a bulk argument, and returns the offset of its
	// length word in the unchecked args. A chunk at any other position is
	// refused before the call runs (RFC 8166, 6.1).
	BulkArg func(args []byte) (offset int, ok bool)
	// Cached says that the procedure is not idempotent: a retransmission gets
	// the first reply, and does not run. It cannot have a bulk result.
	Cached bool
	// Inline says that the handler honours [Call.NoWait], so that a small call
	// can be tried without a hand-off to another goroutine.
	Inline bool
	// Ordered is Inline for a handler that must see calls in the order of their
	// arrival. On TCP and UDP every call is first tried with [Call.NoWait], whatever
	// its size or framing. On RDMA that holds for small calls without chunks.
	Ordered bool
	// Serial, if set, names the lock that a call will spend its time under, such as
	// that of a file, or returns zero. Calls that name the same one may be run one
	// after another. args is unchecked, and Serial must not block.
	Serial func(args []byte) SerialKey
}

// A SerialKey is a result of [Procedure.Serial]. A collision costs only speed.
type SerialKey uint64

// A Program is one version of an RPC program.
type Program struct {
	Name    string
	Number  ProgramNumber
	Version Version
	// Procedures is indexed by procedure number.
	Procedures []Procedure
}

// Null is procedure 0 of every program: it takes and returns nothing.
func Null() Procedure {
	return Procedure{Name: "NULL", Inline: true, Handler: HandlerFunc(func(*Call, *Reply) error { return nil })}
}
