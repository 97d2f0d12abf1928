package lockd

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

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
		sockets, err := socketsOn(family, port)
		if err != nil {
			return strays, err
		}
		// If the entry has outlived lockd, its port may be anybody's.
		if !slices.ContainsFunc(sockets, func(s socket) bool { return s.State == stateListen && s.UID == 0 }) {
			continue
		}
		for _, s := range sockets {
			if s.State == stateEstablished && !s.hasSent && isClient(s.peer()) {
				strays = append(strays, Stray{s.peer(), s.reset()})
			}
		}
	}
	return strays, nil
}

// The structures of <linux/inet_diag.h>; see sock_diag(7).
type (
	socketID struct {
		Port, PeerPort [2]byte
		Addr, PeerAddr [16]byte
		Interface      uint32
		Cookie         uint64
	}
	request struct {
		Family, Protocol uint8
		Extensions, _    uint8
		States           uint32
		ID               socketID
	}
	description struct {
		Family, State uint8
		_             [2]byte
		ID            socketID
		_             [3]uint32
		UID, _        uint32
	}
)

const (
	stateEstablished = 1
	stateListen      = 10

	attributeTCPInfo = 2 // INET_DIAG_INFO
)

type socket struct {
	description
	hasSent bool
}

func decodeSocket(data []byte) (s socket, err error) {
	n, err := binary.Decode(data, binary.NativeEndian, &s.description)
	for rest := data[n:]; err == nil && len(rest) >= unix.SizeofNlAttr; {
		size, kind := int(binary.NativeEndian.Uint16(rest)), binary.NativeEndian.Uint16(rest[2:])
		if size < unix.SizeofNlAttr || size > len(rest) {
			return s, unix.EPROTO
		}
		const at = unix.SizeofNlAttr + int(unsafe.Offsetof(unix.TCPInfo{}.Bytes_acked))
		if kind == attributeTCPInfo && size >= at+8 {
			s.hasSent = binary.NativeEndian.Uint64(rest[at:]) > 0
		}
		rest = rest[min(len(rest), (size+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1)):]
	}
	return s, err
}

func (s socket) peer() netip.Addr {
	if s.Family == unix.AF_INET {
		return netip.AddrFrom4([4]byte(s.ID.PeerAddr[:]))
	}
	return netip.AddrFrom16(s.ID.PeerAddr).Unmap()
}

// socketsOn lists the listener and the connections of a local TCP port.
func socketsOn(family uint8, port uint16) ([]socket, error) {
	req := request{Family: family, Protocol: unix.IPPROTO_TCP, Extensions: 1 << (attributeTCPInfo - 1), States: 1<<stateEstablished | 1<<stateListen}
	binary.BigEndian.PutUint16(req.ID.Port[:], port)
	sockets, err := ask(unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, req)
	return slices.DeleteFunc(sockets, func(s socket) bool { return s.ID.Port != req.ID.Port }), err
}

// reset needs CAP_NET_ADMIN, and a kernel with CONFIG_INET_DIAG_DESTROY.
func (s socket) reset() error {
	_, err := ask(unix.SOCK_DESTROY, unix.NLM_F_ACK, request{Family: s.Family, Protocol: unix.IPPROTO_TCP, ID: s.ID})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESTALE) {
		return nil // it has closed meanwhile
	}
	return err
}

// ask sends one request, and returns the sockets in the reply.
func ask(kind, flags uint16, req request) (sockets []socket, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + binary.Size(req)), Type: kind, Flags: unix.NLM_F_REQUEST | flags}
	msg, _ := binary.Append(nil, binary.NativeEndian, header)
	msg, _ = binary.Append(msg, binary.NativeEndian, req)
	if _, err := unix.Write(fd, msg); err != nil {
		return nil, err
	}
	for buf := make([]byte, 32<<10); ; {
		// The kernel queues each part of its reply within the call before.
		n, _, err := unix.Recvfrom(fd, buf, unix.MSG_DONTWAIT)
		if err != nil {
			return nil, err
		}
		parts, err := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil {
			return nil, err
		}
		for _, part := range parts {
			if part.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
				var status int32 // of NLMSG_ERROR or NLMSG_DONE
				if _, err := binary.Decode(part.Data, binary.NativeEndian, &status); err != nil || status == 0 {
					return sockets, err
				}
				return nil, unix.Errno(-status)
			}
			s, err := decodeSocket(part.Data)
			if err != nil {
				return nil, err
			}
			sockets = append(sockets, s)
		}
	}
}
