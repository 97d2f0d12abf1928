package soft

import (
	"context"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

const (
	// handshakeTimeout bounds the wait for the peer's MPA frame.
	handshakeTimeout     = 10 * time.Second
	defaultMaxHandshakes = 1024
)

// A Provider makes iWARP connections. It holds nothing that needs closing.
type Provider struct {
	cfg    Config
	log    *lograte.Logger
	count  counters
	owners atomic.Uint64 // the last keys.Owner given out

	lingering waitList

	// Tests shorten these.
	handshakeTimeout, firstNudge time.Duration

	mu     sync.Mutex // also guards domain.users
	shared *domain    // of the accepted connections; nil while there are none
}

// counters let tests find leaks, and see what the sockets have done.
type counters struct {
	queuePairs, handshakes, registeredBytes atomic.Int64 // what exists now

	writes, stalls         atomic.Uint64 // system calls that sent, and those that found the socket full
	bytesReceived, badCRCs atomic.Uint64
}

// New returns a provider.
func New(cfg Config) *Provider {
	if cfg.MaxHandshakes <= 0 {
		cfg.MaxHandshakes = defaultMaxHandshakes
	}
	return &Provider{cfg: cfg, log: lograte.New(cfg.Logger), lingering: waitList{limit: maxLingering}, handshakeTimeout: handshakeTimeout, firstNudge: firstNudge}
}

// Name returns "soft".
func (*Provider) Name() string { return "soft" }

// Listen listens on a TCP port.
func (p *Provider) Listen(addr netip.AddrPort) (backend.Listener, error) {
	config := net.ListenConfig{Control: p.setTOS}
	config.SetMultipathTCP(false) // it would not keep FPDUs aligned with segments
	tcp, err := config.Listen(context.Background(), network(addr), unmap(addr).String())
	if err != nil {
		return nil, err
	}
	return newListener(p, tcp), nil
}

// Dial makes the TCP connection. Establish must follow within the peer's
// handshake timeout, which for siw is five seconds.
func (p *Provider) Dial(ctx context.Context, addr netip.AddrPort) (backend.Endpoint, error) {
	dialer := net.Dialer{Control: p.setTOS}
	conn, err := dialer.DialContext(ctx, network(addr), unmap(addr).String())
	if err != nil {
		return nil, err
	}
	ep, err := newEndpoint(p, conn, nil)
	if err != nil {
		return nil, err
	}
	return ep, nil
}

// Wait returns once the peers of closed connections have taken all that was sent to
// them, or have had ten seconds for it. A program that exits sooner may lose Sends
// that had completed.
func (p *Provider) Wait() {
	for !p.lingering.empty() {
		time.Sleep(10 * leastLingerPause)
	}
}

// setTOS prepares a socket. Accepted ones inherit from their listener.
func (p *Provider) setTOS(network, _ string, raw syscall.RawConn) (err error) {
	if p.cfg.TOS == 0 {
		return nil
	}
	level, option := unix.IPPROTO_IP, unix.IP_TOS
	if network == "tcp6" {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_TCLASS
	}
	if err := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, int(p.cfg.TOS)) }); err != nil {
		return err
	}
	return os.NewSyscallError("setting the traffic class", err)
}

func network(addr netip.AddrPort) string {
	if addr.Addr().Unmap().Is4() {
		return "tcp4"
	}
	return "tcp6"
}

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

func addrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	return unmap(tcp.AddrPort())
}
