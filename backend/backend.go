// Package backend is the verbs interface that RPC-over-RDMA runs on: reliable
// connections, registered memory, work requests and completions.
//
// Two providers implement it: backend/soft (iWARP on TCP, in pure Go) and
// backend/verbs (libibverbs). Both pass the contract in backend/backendtest.
//
// Either side of a connection takes the same steps:
//
//	ep, err := listener.Accept()      // or provider.Dial
//	qp, err := ep.Open(queues)        // or ep.Reject
//	mem, err := qp.Domain().Alloc(size, backend.LocalWrite)
//	n, err := qp.PostRecv(receives)
//	info, err := qp.Establish(ctx, params)
//	...                               // PostSend and Poll
//	qp.Disconnect()                   // Poll until it fails, free mem, qp.Close
//
// The interfaces here never grow. New abilities arrive as fields of the structs.
package backend

import (
	"context"
	"errors"
	"net/netip"
)

// Errors that providers wrap, for use with [errors.Is].
var (
	// ErrClosed reports a listener or queue pair that has ended.
	ErrClosed = errors.New("closed")
	// ErrNoDevice reports that no RDMA device can serve the request.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrRejected reports that the peer refused the connection.
	ErrRejected = errors.New("connection rejected")
	// ErrNoMemory reports that no more memory can be registered.
	ErrNoMemory = errors.New("cannot register memory")
	// ErrQueueFull reports a post beyond the depth given to [Endpoint.Open].
	ErrQueueFull = errors.New("work queue is full")
	// ErrInvalid reports a malformed request, or a key that does not allow it.
	ErrInvalid = errors.New("invalid request")
)

// A Provider makes connections. Its methods are safe for concurrent use.
type Provider interface {
	// Name is "soft" or "verbs" for the providers of this module.
	Name() string
	// Listen listens on one address family: :: does not cover IPv4. Port 0
	// picks a free port. A port in use gives an error that wraps EADDRINUSE.
	Listen(addr netip.AddrPort) (Listener, error)
	// Dial finds the way to addr. The peer's consumer learns nothing until
	// [QueuePair.Establish].
	Dial(ctx context.Context, addr netip.AddrPort) (Endpoint, error)
}

// A Listener yields connection requests.
type Listener interface {
	// Accept waits for a request. A slow or malformed handshake neither delays
	// other peers nor makes Accept fail. After Close it returns ErrClosed.
	Accept() (Endpoint, error)
	// Addr is the bound address.
	Addr() netip.AddrPort
	// Close stops listening. Endpoints already returned by Accept live on.
	Close() error
}

// An Endpoint is one end of a connection that has no queues yet. Its owner
// calls exactly one of Open and Reject.
type Endpoint interface {
	// Info describes the connection. On the dialling side PrivateData and
	// PeerIRD are known only from [QueuePair.Establish].
	Info() Info
	// Open creates the queue pair. If it fails, the endpoint is rejected.
	Open(q Queues) (QueuePair, error)
	// Reject refuses or abandons the connection, without blocking on the peer.
	Reject()
}

// Info describes one end of a connection.
type Info struct {
	// Local and Peer are never IPv4-mapped.
	Local, Peer netip.AddrPort
	// Device names the RDMA device, and is empty if there is none.
	Device string
	// PrivateData is what the peer sent. IB and RoCE pad it with zeros.
	PrivateData []byte
	// PeerIRD is how many of our Reads the peer will serve at once.
	PeerIRD int
	// ORD is how many Reads we keep outstanding. Establish sets it.
	ORD int
	// MaxQueues bounds the argument of [Endpoint.Open].
	MaxQueues Queues
	// RemoteRegions says that REG_MR may grant remote rights, and hence that
	// this end can be the target of SEND_WITH_INV. Without it, only memory from
	// [Domain.Alloc] can be offered to the peer. Sending SEND_WITH_INV depends
	// on SendWithInv alone.
	RemoteRegions bool
	// SendWithInv says that this end can post SEND_WITH_INV.
	SendWithInv bool
}

// Queues gives the depths of a queue pair, in work requests.
//
// A receive holds its slot until its completion is polled. So does a signalled
// send request. An unsignalled one holds its slot until the next signalled
// request of its chain has been polled.
type Queues struct {
	Send, Recv int
}

// Params is this end's offer in the handshake.
type Params struct {
	// PrivateData is at most 56 bytes, the least that any fabric carries.
	PrivateData []byte
	// ORD is the most Reads that we want outstanding, and IRD the most that we
	// will serve. The provider lowers both to what the device and peer allow.
	ORD, IRD int
}

// A QueuePair is a reliable connection. One goroutine at a time calls Poll.
// PostSend, PostRecv and Disconnect are safe for concurrent use.
//
// # Progress
//
// Posting never waits for the peer. A provider may do its receiving inside
// Poll, so the peer's Reads and Writes are served only while someone polls.
//
// # Order
//
// Requests start in posting order. A delivered Send implies that earlier Writes
// are placed, and a Read sees earlier Writes. A later Write or Send may overtake
// a Read unless it has [Fence]. A Read beyond ORD waits, with all behind it.
//
// A key that REG_MR registers is valid for the next request. A fenced LOCAL_INV
// waits for all earlier Reads, and any later LOCAL_INV waits for it; other
// requests go on.
//
// A chain is a run of posted requests that ends with a signalled one. Each
// signalled request completes exactly once. Completions of one call to PostSend
// keep their order, and a success implies that the requests before it in its
// chain succeeded and that their memory is free again. Requests from different
// calls may complete in either order. Receives complete in the order of their
// messages, which is also their posting order.
//
// # Failure
//
// The first failure ends the connection. Every outstanding request, signalled
// or not, then completes with an error status. Posted memory belongs to the
// provider until its request has succeeded or Poll has returned an error.
type QueuePair interface {
	// Domain is where this queue pair's memory and keys come from. Queue pairs
	// whose domains are equal (==) may use one another's memory. One that was
	// dialled has a domain of its own.
	Domain() Domain
	// Establish accepts or makes the connection. Post receives first: the
	// peer may send at once. If it fails, the connection has ended.
	Establish(ctx context.Context, p Params) (Info, error)
	// PostRecv queues receives. See PostSend for the results.
	PostRecv(reqs []RecvRequest) (accepted int, err error)
	// PostSend queues requests, and does not keep the slice. The first accepted
	// of them will run or be flushed; the others had no effect, on keys either.
	// ErrInvalid and ErrQueueFull leave the connection up; any other error ends
	// it. A bad key may be reported here or by an error completion.
	PostSend(reqs []WorkRequest) (accepted int, err error)
	// Poll waits for completions and stores at least one in dst. Once the
	// connection has ended and everything is flushed, it returns 0 and an error
	// that wraps ErrClosed and, unless either side simply hung up, the cause
	// (see [Cause]). From then on the provider touches no posted memory.
	Poll(dst []Completion) (int, error)
	// Disconnect ends the connection without waiting, and wakes Poll. Requests
	// that have completed are still delivered to a peer that keeps reading.
	// It is harmless during and after Close.
	Disconnect()
	// Close disconnects and releases the queue pair. No Poll may be running.
	// A domain ends with its last queue pair, and frees what is left in it.
	Close() error
}

// ClosedError is what [QueuePair.Poll] returns once a connection has ended.
type ClosedError struct {
	// Cause is nil if either side simply hung up.
	Cause error
}

func (e *ClosedError) Error() string {
	if e.Cause == nil {
		return "connection closed"
	}
	return "connection closed: " + e.Cause.Error()
}

// Is matches ErrClosed.
func (*ClosedError) Is(target error) bool { return target == ErrClosed }

func (e *ClosedError) Unwrap() error { return e.Cause }

// Cause returns why a connection ended, or nil if either side simply hung up.
func Cause(err error) error {
	if closed, ok := errors.AsType[*ClosedError](err); ok {
		return closed.Cause
	}
	return err
}
