//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"context"
	"fmt"
	"net/netip"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
)

// resolveMillis bounds the lookups of a peer's hardware address and route.
const resolveMillis = 10_000

// A conn is one end of a connection. It implements [backend.Endpoint].
type conn struct {
	p        *Provider
	id       *cmID
	accepted bool    // the peer dialled
	dev      *device // nil until the address is resolved
	info     backend.Info

	progress chan cmEvent  // steps of the handshake that succeeded
	lost     chan struct{} // closed by lose
	released sync.Once

	mu     sync.Mutex // guards the rest
	qp     *queuePair
	isLost bool
	cause  error // why it was lost; nil if the peer hung up
}

func (p *Provider) newConn() *conn {
	return &conn{p: p, progress: make(chan cmEvent, 1), lost: make(chan struct{})}
}

// requested returns the endpoint for a connection request, or rejects it.
func (p *Provider) requested(event cmEvent) (*conn, error) {
	c := p.newConn()
	c.id, c.accepted = event.request, true
	err := p.watchRemoval(c.id)
	if err == nil {
		err = c.attach()
	}
	if err != nil {
		c.Reject()
		return nil, err
	}
	c.info.PrivateData, c.info.PeerIRD = event.privateData, event.initiatorDepth
	c.id.setHandler(c)
	return c, nil
}

// Dial implements [backend.Provider]. It fails with [backend.ErrNoDevice] if
// the route to addr leaves through an interface that has no RDMA device.
func (p *Provider) Dial(ctx context.Context, addr netip.AddrPort) (backend.Endpoint, error) {
	c := p.newConn()
	if err := c.resolve(ctx, addr); err != nil {
		c.Reject()
		return nil, fmt.Errorf("dial RDMA %v: %w", addr, err)
	}
	return c, nil
}

func (c *conn) resolve(ctx context.Context, addr netip.AddrPort) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	sa, err := sockaddr(addr)
	if err != nil {
		return err
	}
	if c.id, err = c.p.newID(c); err != nil {
		return err
	}
	if result, errno := C.rdma_resolve_addr(c.id.c, nil, sa, resolveMillis); result != 0 {
		return deviceError(orEIO(errno))
	}
	if _, err := c.await(ctx, nil); err != nil {
		return err
	}
	if err := c.p.watchRemoval(c.id); err != nil {
		return err
	}
	if result, errno := C.rdma_resolve_route(c.id.c, resolveMillis); result != 0 {
		return fmt.Errorf("resolve route: %w", orEIO(errno))
	}
	if _, err := c.await(ctx, nil); err != nil {
		return err
	}
	return c.attach()
}

// attach takes note of the device and addresses that the identifier is bound to.
func (c *conn) attach() (err error) {
	if c.dev, err = acquireDevice(c.id.c.verbs, c.p); err != nil {
		return err
	}
	c.info = backend.Info{
		Local:       addrPort(C.rdma_get_local_addr(c.id.c)),
		Peer:        addrPort(C.rdma_get_peer_addr(c.id.c)),
		Device:      c.dev.name,
		MaxQueues:   c.dev.maxQueues,
		SendWithInv: c.dev.sendWithInv,
	}
	return nil
}

// await waits for the next step of the handshake, or for ended to be closed.
func (c *conn) await(ctx context.Context, ended <-chan struct{}) (cmEvent, error) {
	select {
	case event := <-c.progress:
		return event, nil
	case <-ctx.Done():
		return cmEvent{}, ctx.Err()
	case <-c.lost:
	case <-ended:
	}
	// A peer may connect, send and hang up before we look.
	if len(c.progress) > 0 {
		return <-c.progress, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return cmEvent{}, c.cause
	}
	return cmEvent{}, &backend.ClosedError{}
}

func (c *conn) handle(_ *cmID, event cmEvent) {
	switch event.kind {
	case C.RDMA_CM_EVENT_ADDR_RESOLVED, C.RDMA_CM_EVENT_ROUTE_RESOLVED, C.RDMA_CM_EVENT_ESTABLISHED:
		select {
		case c.progress <- event:
		default: // nobody waits any more
		}
	case C.RDMA_CM_EVENT_DISCONNECTED:
		c.lose(nil)
	default:
		if err := event.failure(); err != nil {
			c.lose(err)
		}
	}
}

func (c *conn) providerClosed() { c.lose(errProviderClosed) }

func (c *conn) lose(cause error) {
	c.mu.Lock()
	if !c.isLost {
		c.isLost, c.cause = true, cause
		close(c.lost)
	}
	qp := c.qp
	c.mu.Unlock()
	if qp != nil {
		qp.End(cause)
	}
}

func (c *conn) Info() backend.Info { return c.info }

func (c *conn) Open(depth backend.Queues) (backend.QueuePair, error) {
	qp, err := newQueuePair(c, depth)
	if err != nil {
		c.Reject()
		return nil, fmt.Errorf("create queue pair on %s: %w", c.info.Device, err)
	}
	c.mu.Lock()
	c.qp = qp
	lost, cause := c.isLost, c.cause
	c.mu.Unlock()
	if lost {
		qp.End(cause)
	}
	return qp, nil
}

func (c *conn) Reject() { c.release(c.accepted) }

func (c *conn) release(reject bool) {
	c.released.Do(func() {
		if reject {
			c.id.reject()
		}
		// The identifier is what keeps the library's device open.
		if c.dev != nil {
			c.dev.release()
		}
		if c.id != nil {
			c.id.destroy()
		}
	})
}
