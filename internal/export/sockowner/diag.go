package sockowner

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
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
		Family        uint8
		Protocol      Protocol
		Extensions, _ uint8
		States        uint32
		ID            socketID
	}
	description struct {
		Family, State uint8
		_             [2]byte
		ID            socketID
		_             [3]uint32
		UID, Inode    uint32
	}
)

const (
	anyCookie = ^uint64(0)

	stateEstablished = 1
	stateListen      = 10

	attributeTCPInfo = 2 // INET_DIAG_INFO
)

// A Socket is one of this host's, as the kernel has described it.
type Socket struct {
	description
	// HasSent says that the peer has acknowledged data.
	HasSent bool
}

// OnPort lists the listener and the established connections of a local TCP port.
func OnPort(family uint8, port uint16) ([]Socket, error) {
	req := request{Family: family, Protocol: TCP, Extensions: 1 << (attributeTCPInfo - 1), States: 1<<stateEstablished | 1<<stateListen}
	binary.BigEndian.PutUint16(req.ID.SourcePort[:], port)
	sockets, err := ask(unix.SOCK_DIAG_BY_FAMILY, netlink.Dump, req)
	return slices.DeleteFunc(sockets, func(s Socket) bool { return s.ID.SourcePort != req.ID.SourcePort }), err
}

// Listens tells a listener from a connection.
func (s Socket) Listens() bool { return s.State == stateListen }

// Peer returns the address at the other end of a connection.
func (s Socket) Peer() netip.Addr {
	if s.Family == unix.AF_INET {
		return netip.AddrFrom4([4]byte(s.ID.Destination[:]))
	}
	return netip.AddrFrom16(s.ID.Destination).Unmap()
}

// Reset ends a TCP connection. It needs CAP_NET_ADMIN, and a kernel with CONFIG_INET_DIAG_DESTROY.
func (s Socket) Reset() error {
	_, err := ask(unix.SOCK_DESTROY, netlink.Acknowledge, request{Family: s.Family, Protocol: TCP, ID: s.ID})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESTALE) {
		return nil // it has closed meanwhile
	}
	return err
}

// ask sends one request, and returns the sockets in the reply, which the kernel gives at once.
func ask(kind netlink.HeaderType, flags netlink.HeaderFlags, req request) (sockets []Socket, err error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	data, _ := binary.Append(nil, binary.NativeEndian, req)
	reply, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data})
	for _, part := range reply {
		if part.Header.Type == unix.SOCK_DIAG_BY_FAMILY {
			s, err := decodeSocket(part.Data)
			if err != nil {
				return nil, err
			}
			sockets = append(sockets, s)
		}
	}
	return sockets, err
}

func decodeSocket(data []byte) (s Socket, err error) {
	n, err := binary.Decode(data, binary.NativeEndian, &s.description)
	if err != nil {
		return s, err
	}
	attributes, err := netlink.UnmarshalAttributes(data[n:])
	for _, a := range attributes {
		const at = int(unsafe.Offsetof(unix.TCPInfo{}.Bytes_acked))
		if a.Type == attributeTCPInfo && len(a.Data) >= at+8 {
			s.HasSent = binary.NativeEndian.Uint64(a.Data[at:]) > 0
		}
	}
	return s, err
}
