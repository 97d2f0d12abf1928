package oncrpc

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

var (
	// ErrNoReply is how a [Handler] ends a one-way call, whose caller expects no reply.
	ErrNoReply = errors.New("oncrpc: no reply")
	// ErrHung is wrapped by [Call.TurnedAway] if the call's volume hangs.
	ErrHung = bulkhead.ErrHung
)

// A Handler runs one procedure. Calls run concurrently. The call, the reply and
// all their slices belong to the transport, and must not be kept. An [AuthStat] denies
// the call, an [AcceptStat] is sent as it is, and any other error gives SYSTEM_ERR.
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
	// Args holds the XDR arguments, up to the length word of a bulk item.
	Args []byte
	// Bulk holds the bulk argument, exactly as long as its length word says, and
	// Tail the arguments behind it.
	Bulk, Tail []byte
	// Waited is how long the call waited for its turn on its [Plan.Volume].
	Waited time.Duration
	// TurnedAway, if set, is why it gets none. The handler then has no bulk items, must
	// not block, and should briefly say so in its program's words. It wraps EAGAIN for a
	// [Procedure.Cached] call whose client has left the connection while it waited.
	// A handler that refuses to run the call may set it, so that its reply is not cached.
	TurnedAway error

	session *session
}

// Context is cancelled when the call's connection ends.
func (c *Call) Context() context.Context {
	if c.session == nil {
		return context.Background()
	}
	return c.session.link.Context
}

// A Reply collects a procedure's results. Results and Bulk start empty, with the
// capacity that the procedure declared, in memory that the transport sends from.
// That memory is not zeroed.
type Reply struct {
	// Results is for the handler to append its XDR results to.
	Results []byte
	// Bulk is for the bulk result: fill Bulk[:n], set Bulk to that, and end
	// Results with the length word n. Or see [Reply.ReadFile].
	Bulk []byte
	// Tail is for the handler to append the results that follow the bulk result.
	Tail []byte

	pipe  *pipe // if set, ReadFile may use it
	limit int
}

// Limit returns how long the results may be, in a reply without a bulk result. Over
// RDMA that is the client's choice, and a longer reply gets it only an error.
func (r *Reply) Limit() int { return cmp.Or(r.limit, math.MaxInt) }
