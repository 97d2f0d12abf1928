// Package sockowner asks the kernel which user of this host is at the other end of
// a TCP connection or a datagram, and who is connected to a port. See sock_diag(7).
package sockowner

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

var (
	// ErrNoSocket says that no process in this network namespace has such a socket.
	ErrNoSocket = errors.New("no process of this host has that socket")
	// ErrUnsupported says that the kernel lacks sock_diag for the protocol, or that
	// this process may not use it.
	ErrUnsupported = errors.New("the kernel does not tell who owns a socket")
)

// A Protocol is TCP or UDP.
type Protocol uint8

// The protocols.
const (
	TCP Protocol = unix.IPPROTO_TCP
	UDP Protocol = unix.IPPROTO_UDP
)

// Of returns the owner of the socket that is bound to peer and sends to local. The
// kernel's own sockets belong to root. It does not block. The caller knows that peer
// is an address of this host: a UDP socket that is bound to none would match any.
func Of(protocol Protocol, peer, local netip.AddrPort) (uid uint32, err error) {
	req := request{Family: unix.AF_INET6, Protocol: protocol, ID: idOf(peer, local)}
	if peer.Addr().Is4() {
		req.Family = unix.AF_INET
	}
	if protocol == UDP {
		req.ID = idOf(local, peer) // for UDP the kernel wants the ends of a datagram to that socket
	}
	found, err := ask(unix.SOCK_DIAG_BY_FAMILY, 0, req)
	if errors.Is(err, unix.ENOENT) {
		// That is also the answer for a protocol whose module is missing. A list of
		// the sockets that are in no state at all fails only in that case.
		if _, err = ask(unix.SOCK_DIAG_BY_FAMILY, netlink.Dump, req); err == nil {
			return 0, ErrNoSocket
		}
	}
	switch {
	case outOfResources(err):
		return 0, err
	case err != nil, len(found) == 0:
		return 0, ErrUnsupported
	case found[0].Inode == 0, found[0].Listens():
		// A closed socket lingers, and is said to be root's. Once it is gone, a listener
		// on its port is offered in its place.
		return 0, ErrNoSocket
	}
	return found[0].UID, nil
}

func outOfResources(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}

func idOf(source, destination netip.AddrPort) socketID {
	id := socketID{Cookie: anyCookie}
	binary.BigEndian.PutUint16(id.SourcePort[:], source.Port())
	binary.BigEndian.PutUint16(id.DestinationPort[:], destination.Port())
	copy(id.Source[:], source.Addr().AsSlice())
	copy(id.Destination[:], destination.Addr().AsSlice())
	if link, err := net.InterfaceByName(cmp.Or(destination.Addr().Zone(), source.Addr().Zone())); err == nil {
		id.Interface = uint32(link.Index)
	}
	return id
}
