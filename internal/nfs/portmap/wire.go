// Package portmap implements the binding protocols of RFC 1833: the port mapper
// (version 2) and rpcbind (versions 3 and 4).
//
// [GetPort] asks a host where a program listens. [Announce] makes this server's
// programs known, through the host's rpcbind or a built-in port mapper.
package portmap

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// Port is where a port mapper listens, on TCP and UDP.
const Port = 111

const (
	program oncrpc.ProgramNumber = 100000

	version2 oncrpc.Version = 2
	version3 oncrpc.Version = 3
	version4 oncrpc.Version = 4
)

// Version 2 ends at procCallIt, and version 3 at procTransportToUniversal.
const (
	procNull oncrpc.ProcedureNumber = iota
	procSet
	procUnset
	procGet // GETPORT in version 2, GETADDR later
	procDump
	procCallIt
	procGetTime
	procUniversalToTransport
	procTransportToUniversal
	procGetVersionAddress
	procIndirect
	procGetAddressList
)

// maxString bounds the strings of a binding in a call. The longest in use is the path of a
// Unix socket.
const maxString = 128

// A netid names a transport and an address family (RFC 5665, section 5.1).
type netid string

const (
	tcp4 netid = "tcp"
	udp4 netid = "udp"
	tcp6 netid = "tcp6"
	udp6 netid = "udp6"
)

func netidOf(t oncrpc.Transport, addr netip.Addr) netid {
	id := tcp4
	if t == oncrpc.UDP {
		id = udp4
	}
	if addr.Unmap().Is6() {
		id += "6"
	}
	return id
}

func (n netid) isIP() bool { return n == tcp4 || n == udp4 || n.is6() }
func (n netid) is6() bool  { return n == tcp6 || n == udp6 }

// network is "tcp" or "udp".
func (n netid) network() string { return strings.TrimSuffix(string(n), "6") }

// A protocol is version 2's name for a transport. It implies IPv4.
type protocol uint32

const (
	protocolTCP protocol = 6
	protocolUDP protocol = 17
)

var (
	netidFor    = map[protocol]netid{protocolTCP: tcp4, protocolUDP: udp4}
	protocolFor = map[netid]protocol{tcp4: protocolTCP, udp4: protocolUDP}
)

// A mapping is version 2's registration.
type mapping struct {
	program  oncrpc.ProgramNumber
	version  oncrpc.Version
	protocol protocol
	port     uint32
}

const mappingSize = 4 * xdr.Unit

func (m *mapping) XDR(c *xdr.Codec) {
	xdr.Uint32(c, &m.program)
	xdr.Uint32(c, &m.version)
	xdr.Uint32(c, &m.protocol)
	xdr.Uint32(c, &m.port)
}

// A key is what at most one server can register.
type key struct {
	program oncrpc.ProgramNumber
	version oncrpc.Version
	netid   netid
}

// A binding is the registration of versions 3 and 4, struct rpcb.
type binding struct {
	key
	address string // universal
	owner   string
}

func (b *binding) XDR(c *xdr.Codec) { b.pass(c, maxString) }

func (b *binding) pass(c *xdr.Codec, longest int) {
	xdr.Uint32(c, &b.program)
	xdr.Uint32(c, &b.version)
	xdr.Opaque(c, &b.netid, longest)
	xdr.Opaque(c, &b.address, longest)
	xdr.Opaque(c, &b.owner, longest)
}

// universal spells an address with the two bytes of its port appended in decimal
// (RFC 5665, section 5.2.3).
func universal(a netip.AddrPort) string {
	return fmt.Sprintf("%s.%d.%d", a.Addr().WithZone(""), a.Port()>>8, a.Port()&0xff)
}

func parseUniversal(s string) (a netip.AddrPort, ok bool) {
	var port uint16
	for _, shift := range []int{0, 8} {
		dot := strings.LastIndexByte(s, '.')
		n, err := strconv.ParseUint(s[dot+1:], 10, 8)
		if dot < 0 || err != nil {
			return netip.AddrPort{}, false
		}
		port, s = port|uint16(n)<<shift, s[:dot]
	}
	addr, err := netip.ParseAddr(s)
	return netip.AddrPortFrom(addr.WithZone(""), port), err == nil
}
