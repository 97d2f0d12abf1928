// Package lockd deals with the kernel's lock manager, which runs while this host has
// an NFSv3 mount with locks.
//
// A port mapper lists one lock manager for each version, and this server takes
// version 4 for its clients. So it gets the callbacks of the servers that the host
// mounts, and has to pass them on. Version 3 stays the kernel's: rpc.statd reaches
// lockd by it, and it tells this package where lockd listens.
package lockd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	program    oncrpc.ProgramNumber = 100021
	ownVersion oncrpc.Version       = 3
)

// ErrAbsent says that lockd does not run.
var ErrAbsent = errors.New("the kernel's lockd does not run")

// A Lockd finds lockd whenever it runs.
type Lockd struct {
	// PortmapPort is where this host has its port mapper.
	PortmapPort uint16
}

// port believes only root's entries, since what is done with a port takes root's rights.
func (l Lockd) port(ctx context.Context, transport oncrpc.Transport, family netip.Addr) (uint16, error) {
	port, err := portmap.RootPort(ctx, l.PortmapPort, program, ownVersion, transport, family)
	if errors.Is(err, portmap.ErrNotRegistered) {
		err = ErrAbsent
	}
	return port, err
}

// Runs reports whether lockd is known to run.
func (l Lockd) Runs(ctx context.Context) bool {
	_, err := l.port(ctx, oncrpc.UDP, netip.IPv4Unspecified())
	return err == nil
}

// Forward sends lockd an RPC message in a datagram from the address from, to this
// host's address to. lockd takes a callback only from the server that its waiter
// asked. It so grants the message just what it would grant that host, and sends any
// answer there. The datagram itself does not leave this host.
func (l Lockd) Forward(ctx context.Context, from, to netip.Addr, message []byte) error {
	port, err := l.port(ctx, oncrpc.UDP, to)
	if err != nil {
		return err
	}
	dialer := net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), Control: func(_, _ string, raw syscall.RawConn) error {
		// Without this, binding fails unless the address is this host's own.
		return raw.Control(func(fd uintptr) { _ = allowAnySource(int(fd)) })
	}}
	conn, err := dialer.DialContext(ctx, "udp", netip.AddrPortFrom(to, port).String())
	if err != nil {
		return fmt.Errorf("send to lockd from %v, which needs CAP_NET_ADMIN: %w", from, err)
	}
	defer conn.Close()
	_, err = conn.Write(message)
	return err
}

// allowAnySource works on sockets of both families.
func allowAnySource(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1) }

// MayForward reports whether this process has the right that Forward needs.
func MayForward() bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return allowAnySource(fd) == nil
}
