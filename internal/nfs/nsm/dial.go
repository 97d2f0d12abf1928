package nsm

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Dialer connects to the programs of clients.
type Dialer struct {
	// PortmapPort is where clients have their port mapper, usually [portmap.Port].
	PortmapPort uint16
}

// Dial connects from the address by which the client knows this server, since
// that is how the client tells its servers apart. Calls are not retransmitted: a
// repeated GRANTED earns another answer than the first.
func (d Dialer) Dial(ctx context.Context, p Peer, program oncrpc.ProgramNumber, version oncrpc.Version, transport oncrpc.Transport) (*oncrpc.Client, error) {
	port, err := portmap.GetPort(ctx, netip.AddrPortFrom(p.Client, d.PortmapPort), program, version, transport)
	if err != nil {
		return nil, err
	}
	from := netip.AddrPortFrom(p.Server, 0)
	network, dialer := "tcp", net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(from)}
	if transport == oncrpc.UDP {
		network, dialer.LocalAddr = "udp", net.UDPAddrFromAddrPort(from)
	}
	conn, err := dialer.DialContext(ctx, network, netip.AddrPortFrom(p.Client, port).String())
	if err != nil {
		return nil, err
	}
	return oncrpc.NewClient(conn, oncrpc.ClientConfig{MaxReply: 8 << 10, Retransmit: time.Hour}), nil
}
