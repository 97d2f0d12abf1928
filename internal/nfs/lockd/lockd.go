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
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/export/sockowner"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	program    oncrpc.ProgramNumber = 100021
	ownVersion oncrpc.Version       = 3
)

// ErrAbsent says that lockd does not run.
var ErrAbsent = portmap.ErrNotRegistered

// A Lockd finds lockd whenever it runs.
type Lockd struct {
	// PortmapPort is where this host has its port mapper.
	PortmapPort uint16
}

// port believes only root's entries, since what is done with a port takes root's rights.
func (l Lockd) port(ctx context.Context, transport oncrpc.Transport, family netip.Addr) (uint16, error) {
	return portmap.RootPort(ctx, l.PortmapPort, program, ownVersion, transport, family)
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

// A Stray is a client of this server that is connected to lockd.
type Stray struct {
	Addr netip.Addr
	// Err is why it still is, or nil if its connection has been reset.
	Err error
}

// Disconnect resets the connections on which lockd has never answered, from the
// addresses that isClient accepts. It does answer the callbacks of other servers.
//
// A client that asks the port mapper while lockd has the entry takes its calls there.
// lockd never answers them, and Linux waits on that connection for as long as it is
// open. After a reset it asks the port mapper again.
func (l Lockd) Disconnect(ctx context.Context, isClient func(netip.Addr) bool) (strays []Stray, err error) {
	for family, addr := range map[uint8]netip.Addr{unix.AF_INET: netip.IPv4Unspecified(), unix.AF_INET6: netip.IPv6Unspecified()} {
		port, err := l.port(ctx, oncrpc.TCP, addr)
		if errors.Is(err, ErrAbsent) {
			continue
		} else if err != nil {
			return strays, err
		}
		sockets, err := sockowner.OnPort(family, port)
		if err != nil {
			return strays, err
		}
		// If the entry has outlived lockd, its port may be anybody's.
		if !slices.ContainsFunc(sockets, func(s sockowner.Socket) bool { return s.Listens() && s.UID == 0 }) {
			continue
		}
		for _, s := range sockets {
			if !s.Listens() && !s.HasSent && isClient(s.Peer()) {
				strays = append(strays, Stray{s.Peer(), s.Reset()})
			}
		}
	}
	return strays, nil
}
