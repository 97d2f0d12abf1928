package selftest

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
)

// A privateProvider accepts only the connections that it has dialled itself. A device
// listens to its whole fabric, and does not tell one local user from another. So each
// handshake carries a secret before its private data, where RFC 8797 lets other layers put bytes.
//
// It also keeps its queue pairs, so that a step can break the connections.
type privateProvider struct {
	backend.Provider

	mu     sync.Mutex
	dials  map[secret]chan struct{} // not yet accepted; closed once the server's side is established
	open   [sides][]backend.QueuePair
	latest backend.Info // of the server's side
}

type secret [16]byte

type side int

const (
	serverSide side = iota
	clientSide
	sides
)

func newPrivateProvider(p backend.Provider) *privateProvider {
	return &privateProvider{Provider: p, dials: make(map[secret]chan struct{})}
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
	return privateEndpoint{ep, connectionEnd{p, clientSide, make(chan struct{})}}, nil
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
		if accepted := l.provider.claim(ep.Info().PrivateData); accepted != nil {
			return privateEndpoint{ep, connectionEnd{l.provider, serverSide, accepted}}, nil
		}
		ep.Reject()
	}
}

// offer returns a secret that is good for one connection.
func (p *privateProvider) offer(accepted chan struct{}) []byte {
	var s secret
	rand.Read(s[:])
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dials[s] = accepted
	return s[:]
}

// claim returns nil unless privateData begins with an offered secret.
func (p *privateProvider) claim(privateData []byte) (accepted chan struct{}) {
	var s secret
	copy(s[:], privateData)
	p.mu.Lock()
	defer p.mu.Unlock()
	accepted = p.dials[s]
	delete(p.dials, s)
	return accepted
}

type connectionEnd struct {
	provider *privateProvider
	side     side
	accepted chan struct{} // shared with the other end
}

type privateEndpoint struct {
	backend.Endpoint
	connectionEnd
}

func (e privateEndpoint) Open(q backend.Queues) (backend.QueuePair, error) {
	qp, err := e.Endpoint.Open(q)
	if err != nil {
		return nil, err
	}
	return privateQueuePair{qp, e.connectionEnd}, nil
}

type privateQueuePair struct {
	backend.QueuePair
	connectionEnd
}

// Establish makes the client wait for the server's side. Otherwise siw misses a first
// call that overtakes the end of its accept, as one within a host often does.
func (q privateQueuePair) Establish(ctx context.Context, params backend.Params) (backend.Info, error) {
	p := q.provider
	if q.side == serverSide {
		defer close(q.accepted)
	} else {
		params.PrivateData = slices.Concat(p.offer(q.accepted), params.PrivateData)
	}
	info, err := q.QueuePair.Establish(ctx, params)
	if err != nil {
		return info, err
	}
	if q.side == clientSide {
		select {
		case <-q.accepted:
		case <-ctx.Done():
			q.Disconnect()
			return info, ctx.Err()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open[q.side] = append(p.open[q.side], q.QueuePair); q.side == serverSide {
		p.latest = info
	}
	return info, nil
}
