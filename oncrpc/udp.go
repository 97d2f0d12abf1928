package oncrpc

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// maxDatagram is the largest call and reply on UDP, as in the usual C library.
const maxDatagram = 8800

// ServeUDP serves the datagrams of conn, and closes it. It is meant for small
// programs such as MOUNT: a call that exceeds 8,800 bytes is dropped, and such a
// reply becomes SYSTEM_ERR. It returns ErrServerClosed after Shutdown, or else
// why conn failed.
func (s *Server) ServeUDP(conn *net.UDPConn) error {
	defer conn.Close()
	return s.conns.Listen(ErrServerClosed, func() { _ = conn.SetReadDeadline(time.Unix(1, 0)) }, func() error { return s.receiveDatagrams(conn) })
}

func (s *Server) receiveDatagrams(conn *net.UDPConn) error {
	if err := reportDestinations(conn); err != nil {
		return err
	}
	slots := make(chan struct{}, s.cfg.MaxCalls)
	defer func() {
		for range cap(slots) {
			slots <- struct{}{}
		}
	}()
	// A socket's datagrams share its credits, and each is a connection otherwise.
	link, bound := rpc.Link{Context: s.conns.Aborting, ID: bulkhead.NewConnID(), Window: 1}, addrPort(conn.LocalAddr())
	buf, control := make([]byte, maxDatagram), make([]byte, 128)
	for {
		n, controlLen, flags, peer, err := conn.ReadMsgUDPAddrPort(buf, control)
		switch {
		case s.conns.Closing.Err() != nil, errors.Is(err, net.ErrClosed):
			return err
		case err != nil:
			time.Sleep(acceptPause)
			continue
		case flags&unix.MSG_TRUNC != 0:
			continue
		}
		s.otherCalls.Add(1)
		local, source := destinationOf(control[:controlLen], bound.Addr())
		origin := Origin{Transport: UDP, Peer: unmap(peer), Local: netip.AddrPortFrom(local, bound.Port())}
		if s.admit(origin) == rpc.Refused {
			continue
		}
		slots <- struct{}{}
		d := &datagram{socket: conn, peer: peer, source: source, slots: slots}
		d.exchange = s.mux.open(origin, link).newExchange(d)
		if d.exchange.Start(rpc.Message{Bytes: slices.Clone(buf[:n])}) != nil {
			d.Send(rpc.Reply{}, rpc.Receiver)
		}
	}
}

// A datagram is the [rpc.Transfer] of UDP. It carries one call, in memory of the heap.
type datagram struct {
	socket   *net.UDPConn
	peer     netip.AddrPort
	source   []byte // the control message that chooses the reply's address
	slots    chan struct{}
	exchange *exchange
	buffers  rpc.Buffers
}

func (d *datagram) Layout(n rpc.Needs, _ rpc.Goroutine) (bulkhead.Claim, bool) {
	if ReplyHeaderSize+refusalSize+xdr.Roundup(n.Result) > maxDatagram {
		d.exchange.refuse(SystemErr)
	}
	d.buffers.Message = make([]byte, min(n.Message+xdr.Roundup(n.Result), maxDatagram))
	return bulkhead.Claim{Credits: cap(d.slots)}, true
}

func (d *datagram) Inline() (rpc.Buffers, bool)                { return d.buffers, true }
func (d *datagram) Skip() rpc.Buffers                          { return d.buffers }
func (d *datagram) Fetch(_ bufpool.Priority, on rpc.Goroutine) { d.exchange.Run(d.buffers, on) }

func (d *datagram) Send(reply rpc.Reply, on rpc.Goroutine) {
	x := d.exchange
	if on == rpc.Foreign {
		go d.Send(reply, rpc.Own)
		return
	}
	if len(reply.Message) > maxDatagram {
		reply.Message = appendReplyHeader(nil, x.call.XID, x.auth.verifier, SystemErr)
	}
	x.Finish()
	x.session.Close()
	if reply.Message != nil {
		_, _, _ = d.socket.WriteMsgUDPAddrPort(reply.Message, d.source, d.peer) // if it is lost, the caller repeats
	}
	<-d.slots
}

// reportDestinations makes each datagram tell which of the host's addresses it
// was sent to. A caller accepts a reply only from that one.
func reportDestinations(conn *net.UDPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var err4, err6 error
	if err := raw.Control(func(fd uintptr) {
		if err6 = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1); err6 != nil {
			err4 = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
		}
	}); err != nil {
		return err
	}
	return err4
}

// destinationOf returns a datagram's local address, and the control message that
// sends a reply from it.
func destinationOf(control []byte, bound netip.Addr) (local netip.Addr, source []byte) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, m := range messages {
		switch h := m.Header; {
		case h.Level == unix.IPPROTO_IP && h.Type == unix.IP_PKTINFO && len(m.Data) >= unix.SizeofInet4Pktinfo:
			addr := [4]byte(m.Data[4:]) // ipi_spec_dst
			if addr == [4]byte{} {
				addr = [4]byte(m.Data[8:]) // it was queued before ServeUDP began: ipi_addr
			}
			return netip.AddrFrom4(addr), unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: addr})
		case h.Level == unix.IPPROTO_IPV6 && h.Type == unix.IPV6_PKTINFO && len(m.Data) >= unix.SizeofInet6Pktinfo:
			addr := [16]byte(m.Data)
			return netip.AddrFrom16(addr).Unmap(), unix.PktInfo6(&unix.Inet6Pktinfo{Addr: addr})
		}
	}
	return bound, nil
}
