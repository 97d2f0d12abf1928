package nlm

import (
	"context"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// connIdle is how long an unused connection is kept. It spans the hand-overs of
// a busy lock, and is over before a client can restart on another port.
const connIdle = 2 * time.Second

// A route is the way back to a client's lock manager.
type route struct {
	nsm.Peer
	transport oncrpc.Transport
}

func peerOf(call *oncrpc.Call) nsm.Peer {
	return nsm.Peer{Client: call.Peer.Addr(), Server: call.Local.Addr()}
}

func routeOf(call *oncrpc.Call) route {
	if call.Transport == oncrpc.UDP {
		return route{peerOf(call), oncrpc.UDP}
	}
	return route{peerOf(call), oncrpc.TCP}
}

// A connPool shares one connection among the calls on a route.
type connPool struct {
	dialer nsm.Dialer

	mu   sync.Mutex
	open map[route]*conn
}

type conn struct {
	dial   sync.Once
	client *oncrpc.Client
	err    error

	// The pool's mutex guards these.
	users int
	idle  *time.Timer // set while it has no users
}

// use connects and runs f, and gives each of the two until timeout. A connection
// on which f fails is not used again.
func (p *connPool) use(ctx context.Context, r route, timeout time.Duration, f func(context.Context, *oncrpc.Client) error) (err error) {
	c := p.get(r)
	defer func() { p.put(r, c, err == nil) }()
	c.dial.Do(func() {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		c.client, c.err = p.dialer.Dial(ctx, r.Peer, ProgramNumber, Version, r.transport)
	})
	if c.err != nil {
		return c.err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return f(ctx, c.client)
}

func (p *connPool) get(r route) *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open[r] == nil {
		p.open[r] = new(conn)
	}
	c := p.open[r]
	if c.users++; c.idle != nil {
		c.idle.Stop()
		c.idle = nil
	}
	return c
}

func (p *connPool) put(r route, c *conn, keep bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !keep && p.open[r] == c {
		delete(p.open, r)
	}
	switch c.users--; {
	case c.users > 0:
	case p.open[r] == c:
		c.idle = time.AfterFunc(connIdle, func() { p.closeIdle(func(other *conn) bool { return other == c }) })
	case c.client != nil:
		c.client.Close()
	}
}

// closeIdle closes the matching connections that have no users.
func (p *connPool) closeIdle(match func(*conn) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for r, c := range p.open {
		if c.idle != nil && match(c) {
			c.idle.Stop()
			c.client.Close()
			delete(p.open, r)
		}
	}
}
