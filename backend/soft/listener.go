package soft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
)

// acceptPause is the rest after a failed accept, as when descriptors run out.
const acceptPause = 50 * time.Millisecond

// A listener reads each connection's MPA request in a goroutine of its own,
// which then waits for Accept.
type listener struct {
	provider *Provider
	tcp      net.Listener
	ready    chan *endpoint
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	running  sync.WaitGroup
	pending  waitList
}

func newListener(p *Provider, tcp net.Listener) *listener {
	l := &listener{provider: p, tcp: tcp, ready: make(chan *endpoint), pending: waitList{limit: p.cfg.MaxHandshakes}}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.running.Go(l.run)
	return l
}

func (l *listener) Addr() netip.AddrPort { return addrPort(l.tcp.Addr()) }

func (l *listener) Accept() (backend.Endpoint, error) {
	select {
	case ep := <-l.ready:
		return ep, nil
	case <-l.ctx.Done():
		return nil, fmt.Errorf("listener %w", backend.ErrClosed)
	}
}

func (l *listener) Close() error {
	l.cancel()
	err := l.tcp.Close()
	l.running.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

func (l *listener) run() {
	for l.ctx.Err() == nil {
		conn, err := l.tcp.Accept()
		if err == nil {
			l.start(conn)
		} else if l.ctx.Err() == nil {
			l.provider.log.Log(slog.LevelWarn, netip.Addr{}, "cannot accept an iWARP connection", slog.String("reason", err.Error()))
			select {
			case <-time.After(acceptPause):
			case <-l.ctx.Done():
			}
		}
	}
}

func (l *listener) start(conn net.Conn) {
	p := l.provider
	l.pending.makeRoom()
	ctx, leave := l.pending.join(l.ctx)
	p.count.handshakes.Add(1)
	l.running.Go(func() {
		defer p.count.handshakes.Add(-1)
		err := l.handshake(ctx, conn)
		leave()
		if err == nil || l.ctx.Err() != nil {
			return
		}
		level := slog.LevelWarn
		if errors.Is(err, io.EOF) || hungUp(err) {
			level = slog.LevelDebug // a health check or a port scan
		}
		p.log.Log(level, addrPort(conn.RemoteAddr()).Addr(), "iWARP handshake failed", slog.String("reason", err.Error()))
	})
}

// handshake hands conn to Accept, or closes it.
func (l *listener) handshake(ctx context.Context, conn net.Conn) error {
	request, err := readHandshake(ctx, conn, wire.Request, l.provider.handshakeTimeout)
	if err != nil {
		conn.Close()
		return err
	}
	ep, err := newEndpoint(l.provider, conn, &request)
	if err != nil {
		return err
	}
	if err = supported(&request); err == nil {
		select {
		case l.ready <- ep:
			return nil
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	ep.Reject()
	return err
}

type deadlineReader interface {
	io.Reader
	SetReadDeadline(time.Time) error
}

// readHandshake waits for the peer's MPA frame. If it succeeds, r has no deadline.
func readHandshake(ctx context.Context, r deadlineReader, kind wire.Kind, timeout time.Duration) (wire.Handshake, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no MPA frame within %v: %w", timeout, os.ErrDeadlineExceeded))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = r.SetReadDeadline(longAgo) }) // fails only once r is closed
	h, err := wire.ReadHandshake(r, kind)
	if !stop() {
		return h, context.Cause(ctx)
	}
	return h, err
}
