// Package sockowner asks the kernel which user of this host is at the other end of
// a TCP connection or a datagram. See sock_diag(7).
package sockowner

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"syscall"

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

// The structures of <linux/inet_diag.h>.
type (
	socketID struct {
		SourcePort, DestinationPort [2]byte
		Source, Destination         [16]byte
		Interface                   uint32
		Cookie                      uint64
	}
	request struct {
		Family   uint8
		Protocol Protocol
		_        [2]byte
		States   uint32
		ID       socketID
	}
	answer struct {
		Family, State uint8
		_             [2]byte
		ID            socketID
		_             [3]uint32
		UID, Inode    uint32
	}
)

const (
	anyCookie   = ^uint64(0)
	stateListen = 10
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
	found, err := ask(&req, 0)
	if errors.Is(err, unix.ENOENT) {
		// That is also the answer for a protocol whose module is missing. A list of
		// the sockets that are in no state at all fails only in that case.
		if _, err = ask(&req, unix.NLM_F_DUMP); err == nil {
			return 0, ErrNoSocket
		}
	}
	switch {
	case outOfResources(err):
		return 0, err
	case err != nil:
		return 0, ErrUnsupported
	case found.Inode == 0, found.State == stateListen:
		// A closed socket lingers, and is said to be root's. Once it is gone, a listener
		// on its port is offered in its place.
		return 0, ErrNoSocket
	}
	return found.UID, nil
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
	for _, zone := range []string{source.Addr().Zone(), destination.Addr().Zone()} {
		if zone == "" {
			continue
		}
		if link, err := net.InterfaceByName(zone); err == nil {
			id.Interface = uint32(link.Index)
		}
	}
	return id
}

// ask sends one request, and returns the first message of the reply.
func ask(req *request, flags uint16) (found answer, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return found, err
	}
	defer unix.Close(fd)
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + binary.Size(req)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | flags}
	msg, _ := binary.Append(nil, binary.NativeEndian, header)
	msg, _ = binary.Append(msg, binary.NativeEndian, req)
	if _, err := unix.Write(fd, msg); err != nil {
		return found, err
	}
	buf := make([]byte, 4096)
	n, _, err := unix.Recvfrom(fd, buf, unix.MSG_DONTWAIT) // the kernel answers within the write
	if err != nil {
		return found, err
	}
	reply, err := syscall.ParseNetlinkMessage(buf[:n])
	if err != nil || len(reply) == 0 {
		return found, unix.EPROTO
	}
	if reply[0].Header.Type == unix.SOCK_DIAG_BY_FAMILY {
		_, err = binary.Decode(reply[0].Data, binary.NativeEndian, &found)
		return found, err
	}
	var status int32 // of NLMSG_ERROR or NLMSG_DONE
	if _, err := binary.Decode(reply[0].Data, binary.NativeEndian, &status); err != nil || status == 0 {
		return found, err
	}
	return found, unix.Errno(-status)
}
