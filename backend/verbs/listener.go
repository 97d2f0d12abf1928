//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
)

const (
	// backlog bounds the requests that wait for Accept. More are rejected.
	backlog = 1024
	// relistenInterval paces a listener whose device is gone.
	relistenInterval = time.Second
)

type listener struct {
	p        *Provider
	addr     netip.AddrPort
	requests chan *conn
	closed   chan struct{}
	closing  sync.Once
	relisten sync.WaitGroup

	mu sync.Mutex // guards id, and sending on requests
	id *cmID      // nil while the device is gone, and after Close
}

// Listen implements [backend.Provider]. The unspecified address covers every
// device, present or future. Any other fails with [backend.ErrNoDevice] unless a
// device serves it; if that device goes away, listening resumes on its return.
func (p *Provider) Listen(addr netip.AddrPort) (backend.Listener, error) {
	l := &listener{p: p, requests: make(chan *conn, backlog), closed: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.bind(addr)
	// The kernel picks a port that is free for RDMA, but iWARP needs it on TCP too.
	for tries := 0; addr.Port() == 0 && errors.Is(err, unix.EADDRINUSE) && tries < 16; tries++ {
		err = l.bind(addr)
	}
	if err != nil {
		return nil, fmt.Errorf("listen for RDMA on %v: %w", addr, err)
	}
	l.addr = netip.AddrPortFrom(addr.Addr().Unmap(), addrPort(C.rdma_get_local_addr(l.id.c)).Port())
	return l, nil
}

func (l *listener) bind(addr netip.AddrPort) error {
	sa, err := sockaddr(addr)
	if err != nil {
		return err
	}
	id, err := l.p.newID(l)
	if err != nil {
		return err
	}
	err = setOption(id, C.RDMA_OPTION_ID_AFONLY, C.int(1))
	if err == nil {
		result, errno := C.rdma_bind_addr(id.c, sa)
		// The kernel says this of a taken port too, if either address is a wildcard.
		if err = callError(result, errno); errors.Is(err, unix.EADDRNOTAVAIL) && isOwn(addr.Addr()) {
			err = unix.EADDRINUSE
		}
	}
	if err == nil {
		err = l.p.watchRemoval(id)
	}
	if err == nil {
		result, errno := C.rdma_listen(id.c, backlog)
		err = callError(result, errno)
	}
	if err != nil {
		id.destroy()
		return deviceError(err)
	}
	l.id = id
	return nil
}

func (l *listener) handle(id *cmID, event cmEvent) {
	switch event.kind {
	case C.RDMA_CM_EVENT_CONNECT_REQUEST:
		peer := addrPort(C.rdma_get_peer_addr(event.request.c)).Addr()
		c, err := l.p.requested(event)
		if err != nil {
			l.p.log.Log(slog.LevelWarn, peer, "cannot take an RDMA connection", slog.String("reason", err.Error()))
		} else if !l.enqueue(c) {
			l.p.log.Log(slog.LevelWarn, peer, "RDMA connection refused: the listener is closed or its backlog is full", slog.Int("backlog", backlog))
			c.Reject()
		}
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL, C.RDMA_CM_EVENT_ADDR_CHANGE:
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.id == id {
			l.p.log.Log(slog.LevelWarn, netip.Addr{}, "RDMA listener lost its device, and waits for one", slog.String("address", l.addr.String()))
			l.id = nil
			id.destroy()
			l.p.waitingListeners.Add(1)
			l.relisten.Go(l.awaitDevice)
		}
	}
}

func (l *listener) enqueue(c *conn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.id == nil || len(l.requests) == cap(l.requests) {
		return false
	}
	l.requests <- c
	return true
}

func (l *listener) awaitDevice() {
	defer l.p.waitingListeners.Add(-1)
	for {
		select {
		case <-l.closed:
			return
		case <-time.After(relistenInterval):
		}
		l.mu.Lock()
		err := l.bind(l.addr)
		l.mu.Unlock()
		switch {
		case err == nil:
			l.p.log.Log(slog.LevelInfo, netip.Addr{}, "RDMA listener is back", slog.String("address", l.addr.String()))
			return
		case errors.Is(err, errProviderClosed):
			l.closing.Do(func() { close(l.closed) })
			return
		}
	}
}

func (l *listener) providerClosed() { l.Close() }

func (l *listener) Accept() (backend.Endpoint, error) {
	select {
	case c := <-l.requests:
		return c, nil
	case <-l.closed:
		return nil, fmt.Errorf("listener is %w", backend.ErrClosed)
	}
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	l.unbind() // so that no event starts awaitDevice
	l.relisten.Wait()
	l.unbind() // in case it was running, and succeeded
	for {
		select {
		case c := <-l.requests:
			c.Reject()
		default:
			return nil
		}
	}
}

func (l *listener) unbind() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.id != nil {
		l.id.destroy()
		l.id = nil
	}
}
