package selftest

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
)

// A privateProvider accepts only the connections that it has dialled itself. A device
// listens to its whole fabric, and does not tell one local user from another. So the
// handshake carries a secret behind its private data, where RFC 8797 lets other layers put bytes.
//
// It also keeps its queue pairs, so that a step can break the connections.
type privateProvider struct {
	backend.Provider
	secret []byte

	mu     sync.Mutex
	open   [sides][]backend.QueuePair
	latest backend.Info // of the server's side
}

type side int

const (
	serverSide side = iota
	clientSide
	sides
)

func newPrivateProvider(p backend.Provider) *privateProvider {
	return &privateProvider{Provider: p, secret: []byte(rand.Text())}
}

// cut disconnects one side of all connections.
func (p *privateProvider) cut(s side) {
	p.mu.Lock()
	open := p.open[s]
	p.open[s] = nil
	p.mu.Unlock()
	for _, qp := range open {
		qp.Disconnect()
	}
}

// describe says what the device gave the latest connection.
func (p *privateProvider) describe() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	with := map[bool]string{true: "with", false: "without"}[p.latest.SendWithInv]
	return fmt.Sprintf("%d Reads at once, queues up to %d, %s Send with Invalidate", p.latest.ORD, p.latest.MaxQueues.Send, with)
}

func (p *privateProvider) Dial(ctx context.Context, addr netip.AddrPort) (backend.Endpoint, error) {
	ep, err := p.Provider.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return privateEndpoint{ep, p, clientSide}, nil
}

func (p *privateProvider) Listen(addr netip.AddrPort) (backend.Listener, error) {
	l, err := p.Provider.Listen(addr)
	if err != nil {
		return nil, err
	}
	return privateListener{l, p}, nil
}

type privateListener struct {
	backend.Listener
	provider *privateProvider
}

func (l privateListener) Accept() (backend.Endpoint, error) {
	for {
		ep, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if bytes.Contains(ep.Info().PrivateData, l.provider.secret) {
			return privateEndpoint{ep, l.provider, serverSide}, nil
		}
		ep.Reject()
	}
}

type privateEndpoint struct {
	backend.Endpoint
	provider *privateProvider
	side     side
}

func (e privateEndpoint) Open(q backend.Queues) (backend.QueuePair, error) {
	qp, err := e.Endpoint.Open(q)
	if err != nil {
		return nil, err
	}
	return privateQueuePair{qp, e.provider, e.side}, nil
}

type privateQueuePair struct {
	backend.QueuePair
	provider *privateProvider
	side     side
}

func (q privateQueuePair) Establish(ctx context.Context, params backend.Params) (backend.Info, error) {
	p := q.provider
	if q.side == clientSide {
		params.PrivateData = slices.Concat(params.PrivateData, p.secret)
	}
	info, err := q.QueuePair.Establish(ctx, params)
	if err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.open[q.side] = append(p.open[q.side], q.QueuePair); q.side == serverSide {
			p.latest = info
		}
	}
	return info, err
}
