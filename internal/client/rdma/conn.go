// Package rdma is a client for RPC-over-RDMA version 1 (RFC 8166, 8797) on any
// provider of package backend. It knows nothing of NFS and does not reconnect.
//
// # Memory
//
// Each call in progress has a slot, which owns a send buffer and three chunk buffers:
// the memory behind a Read, a Write and a Reply chunk. Bulk data in memory from
// [Conn.Register] is offered where it lies; any other is copied through the slot's own.
//
// A call keeps its slot until the reply has come and its work requests have
// completed, or until the connection has ended and the provider has let go of all
// memory. No call is abandoned on a live connection, as it would keep its credit
// and leave the server a way into its memory.
//
// # Polling
//
// A connection has no goroutine. One of the callers that wait polls for all of them,
// and passes the role on when its own reply has come. So a lone call wakes no other
// thread, and an idle connection learns of its end only at the next call.
//
// # Trust
//
// Where the provider has remote regions, the server can reach a chunk buffer only
// while its call is in progress. Elsewhere memory keeps its remote rights while it
// lives, so a Reply chunk is copied before it is parsed.
package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

const (
	defaultCredits = 32
	// defaultInline lets 4 KiB of data travel without a chunk, if the server agrees.
	defaultInline = 8 << 10
	// wantedIRD is how many Reads we offer to serve at once, as Linux does on siw.
	wantedIRD = 128
	// requestsPerCall is a Send, with a REG_MR and a LOCAL_INV for each chunk.
	requestsPerCall = 1 + 2*chunksPerCall
	// spareReceives take messages that answer no call.
	spareReceives = 2
)

// Config tunes a connection. The zero value is ready for use.
type Config struct {
	// Credits is the most calls in progress, if the server grants as many. The
	// default is 32.
	Credits int
	// Inline is the largest Send that we offer to make and take. The default is 8 KiB.
	Inline int
}

// A Conn is a connection to a server. It is safe for concurrent use.
type Conn struct {
	qp     backend.QueuePair
	domain backend.Domain
	info   backend.Info

	inline                 int // the size of each send and receive buffer
	sendLimit, replyLimit  int // the negotiated thresholds
	sendMemory, recvMemory backend.Memory
	slots                  []slot

	credits    chan struct{} // a token for each call that may begin
	ended      chan struct{} // closed when err is set
	idlePoller chan *poller  // holds the poller while no caller polls
	closing    sync.Once

	mu      sync.Mutex
	idle    []*slot // a stack, so that few slots come to own memory
	pending map[oncrpc.XID]*slot
	buffers map[*byte]*backend.Memory // by their first byte
	grant   int                       // the server's latest, within 1 to len(slots)
	tokens  int                       // in credits, or held by calls
	users   int                       // calls, buffers and the owner; the last one frees the queue pair
	err     error                     // set once the connection has ended

	outbox      []backend.WorkRequest // queued for the one caller that is posting
	sending     []backend.WorkRequest // what that caller is posting now
	posting     bool
	expectBurst bool // the last poll finished several calls, so several new ones will probably follow
}

// Dial connects to addr.
func Dial(ctx context.Context, provider backend.Provider, addr netip.AddrPort, config Config) (*Conn, error) {
	endpoint, err := provider.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	limits := endpoint.Info().MaxQueues
	depth := cmp.Or(max(config.Credits, 0), defaultCredits)
	depth = max(1, min(depth, limits.Send/requestsPerCall, limits.Recv-spareReceives))
	qp, err := endpoint.Open(backend.Queues{Send: depth * requestsPerCall, Recv: depth + spareReceives})
	if err != nil {
		return nil, err
	}
	inline := min(max(cmp.Or(config.Inline, defaultInline), rpcrdma.MinInline), rpcrdma.MaxInline)
	c := &Conn{
		qp:         qp,
		domain:     qp.Domain(),
		info:       endpoint.Info(),
		inline:     inline - inline%rpcrdma.MinInline,
		slots:      make([]slot, depth),
		credits:    make(chan struct{}, depth),
		ended:      make(chan struct{}),
		idlePoller: make(chan *poller, 1),
		pending:    make(map[oncrpc.XID]*slot, depth),
		buffers:    make(map[*byte]*backend.Memory),
		users:      1,
	}
	for i := range c.slots {
		c.slots[i].index, c.slots[i].done = i, make(chan struct{}, 1)
		c.idle = append(c.idle, &c.slots[i])
	}
	c.idlePoller <- new(poller)
	c.setGrant(1) // until the first reply (RFC 8166, 3.3.3)
	if err := c.establish(ctx); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Conn) establish(ctx context.Context) (err error) {
	if c.sendMemory, err = c.domain.Alloc(len(c.slots)*c.inline, 0); err != nil {
		return err
	}
	receives := make([]backend.RecvRequest, len(c.slots)+spareReceives)
	if c.recvMemory, err = c.domain.Alloc(len(receives)*c.inline, backend.LocalWrite); err != nil {
		return err
	}
	for i := range receives {
		receives[i] = c.receiveRequest(backend.RequestID(i))
	}
	if _, err := c.qp.PostRecv(receives); err != nil {
		return err
	}
	offer := rpcrdma.PrivateData{SendSize: c.inline, RecvSize: c.inline, RemoteInvalidate: c.info.RemoteRegions}
	if c.info, err = c.qp.Establish(ctx, backend.Params{PrivateData: offer.Append(nil), IRD: wantedIRD}); err != nil {
		return err
	}
	c.sendLimit, c.replyLimit = offer.Thresholds(rpcrdma.ParsePrivateData(c.info.PrivateData))
	return nil
}

// Info describes this end of the connection.
func (c *Conn) Info() backend.Info { return c.info }

// Close ends the connection. Calls in progress fail with [oncrpc.ErrClientClosed].
// Memory from Register stays valid until it is freed.
func (c *Conn) Close() error {
	c.end(nil)
	p := <-c.idlePoller
	for !p.drained {
		c.poll(p)
	}
	c.idlePoller <- p
	c.closing.Do(c.leave)
	return nil
}

// end disconnects. The first cause is the one that calls report.
func (c *Conn) end(cause error) {
	c.mu.Lock()
	if c.err == nil {
		c.err = oncrpc.ErrClientClosed
		if cause != nil {
			c.err = fmt.Errorf("%w: %w", oncrpc.ErrClientClosed, cause)
		}
		close(c.ended)
	}
	c.mu.Unlock()
	c.qp.Disconnect()
}

// leave drops a user. The owner leaves only after polling has ended, so the last
// user knows that the device cannot touch the memory.
func (c *Conn) leave() {
	c.mu.Lock()
	c.users--
	last := c.users == 0
	c.mu.Unlock()
	if last {
		c.qp.Close() // which frees all that is left in its domain
	}
}

// acquire waits for a credit, and returns a slot to spend it with.
func (c *Conn) acquire(ctx context.Context) (*slot, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	select {
	case <-c.credits:
	case <-c.ended:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return nil, c.err
	}
	c.users++
	s := c.idle[len(c.idle)-1]
	c.idle = c.idle[:len(c.idle)-1]
	return s, nil
}

func (c *Conn) release(s *slot) {
	c.mu.Lock()
	s.call = call{}
	c.idle = append(c.idle, s)
	c.tokens--
	c.setGrant(uint32(c.grant))
	c.mu.Unlock()
	c.leave()
}

// setGrant makes the tokens follow the server's grant, which is a window and not
// an increment. Those that calls hold are withdrawn as they come back. The caller
// holds mu.
func (c *Conn) setGrant(grant uint32) {
	c.grant = int(min(max(grant, 1), uint32(len(c.slots))))
	for ; c.tokens < c.grant; c.tokens++ {
		c.credits <- struct{}{}
	}
	for c.tokens > c.grant {
		select {
		case <-c.credits:
			c.tokens--
		default:
			return
		}
	}
}

// ErrProtocol is wrapped by the errors that report a server which broke RFC 8166.
var ErrProtocol = errors.New("the server broke the RPC-over-RDMA protocol")

func violation(what string) error { return fmt.Errorf("%w: %s", ErrProtocol, what) }
