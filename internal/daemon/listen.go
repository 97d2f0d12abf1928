package daemon

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
)

// portTries bounds the search for a port that is free on every address.
const portTries = 8

// A binding is what one transport listens on, with the words for its errors.
type binding struct {
	addrs []netip.Addr // empty for all
	port  uint16
	what  string
	flag  string
}

// bind calls listen for each address, with one port for all. It returns the
// listeners and their addresses, or one line on what to do.
func bind[L io.Closer](b binding, listen func(netip.AddrPort) (L, netip.AddrPort, error)) ([]L, []netip.AddrPort, error) {
	addrs := b.addrs
	if len(addrs) == 0 {
		addrs = []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	}
attempts:
	for try := 1; ; try++ {
		var listeners []L
		var bound []netip.AddrPort
		port := b.port
		for i, addr := range addrs {
			want := netip.AddrPortFrom(addr, port)
			l, got, err := listen(want)
			if err == nil {
				listeners, bound, port = append(listeners, l), append(bound, got), got.Port()
				continue
			}
			busy := errors.Is(err, syscall.EADDRINUSE)
			if len(b.addrs) == 0 && i > 0 && !busy {
				continue // this host has no IPv6
			}
			closeAll(listeners)
			if busy && b.port == 0 && try < portTries {
				continue attempts
			}
			return nil, nil, b.explain(want, err)
		}
		return listeners, bound, nil
	}
}

func closeAll[L io.Closer](listeners []L) {
	for _, l := range listeners {
		l.Close()
	}
}

func (b binding) explain(addr netip.AddrPort, err error) error {
	errno, _ := errors.AsType[syscall.Errno](err)
	var remedy string
	switch errno {
	case syscall.EADDRINUSE:
		remedy = "stop the server that has the port, such as the kernel's NFS server, or choose another with " + b.flag
	case syscall.EACCES:
		remedy = "run as root, or choose a port from 1024 up with " + b.flag
	case syscall.EADDRNOTAVAIL:
		remedy = "give --listen an address that this host has"
	default:
		return fmt.Errorf("cannot listen for %s on %v: %w", b.what, addr, err)
	}
	return fmt.Errorf("cannot listen for %s on %v: %w; %s", b.what, addr, errno, remedy)
}

// covers reports whether one of the bound listeners takes what is sent to addr.
func covers(bound []netip.AddrPort, addr netip.Addr) bool {
	return slices.ContainsFunc(bound, func(b netip.AddrPort) bool {
		return b.Addr() == addr || b.Addr().IsUnspecified() && b.Addr().Is4() == addr.Is4()
	})
}

// family keeps a wildcard socket to one address family, as RDMA listeners are.
func family(addr netip.AddrPort) string {
	if addr.Addr().Is4() {
		return "4"
	}
	return "6"
}

func listenTCP(addr netip.AddrPort) (*net.TCPListener, netip.AddrPort, error) {
	l, err := net.ListenTCP("tcp"+family(addr), net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return nil, addr, err
	}
	return l, netip.AddrPortFrom(addr.Addr(), l.Addr().(*net.TCPAddr).AddrPort().Port()), nil
}

func listenUDP(addr netip.AddrPort) (*net.UDPConn, netip.AddrPort, error) {
	conn, err := net.ListenUDP("udp"+family(addr), net.UDPAddrFromAddrPort(addr))
	return conn, addr, err
}
