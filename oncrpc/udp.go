package oncrpc

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/xdr"
)

// maxDatagram is the largest call and reply on UDP, as in the usual C library.
const maxDatagram = 8800

// ServeUDP serves the datagrams of conn, and closes it. It is meant for small
// programs such as MOUNT: a call that exceeds 8,800 bytes is dropped, and such a
// reply becomes SYSTEM_ERR. It returns ErrServerClosed after Shutdown, or else
// why conn failed.
func (s *Server) ServeUDP(conn *net.UDPConn) error {
	defer conn.Close()
	if !s.enter() {
		return ErrServerClosed
	}
	defer s.running.Done()
	bound := addrPort(conn.LocalAddr())
	if err := reportDestinations(conn); err != nil {
		return err
	}
	var calls sync.WaitGroup
	defer calls.Wait()
	defer context.AfterFunc(s.closing, func() { _ = conn.SetReadDeadline(time.Unix(1, 0)) })()

	slots := make(chan struct{}, s.cfg.MaxCalls)
	buf, control := make([]byte, maxDatagram), make([]byte, 128)
	for {
		n, controlLen, flags, peer, err := conn.ReadMsgUDPAddrPort(buf, control)
		switch {
		case s.closing.Err() != nil:
			return ErrServerClosed
		case errors.Is(err, net.ErrClosed):
			return err
		case err != nil:
			time.Sleep(acceptPause)
			continue
		case flags&unix.MSG_TRUNC != 0:
			continue
		}
		s.otherCalls.Add(1)
		msg := slices.Clone(buf[:n])
		local, source := destinationOf(control[:controlLen], bound.Addr())
		origin := Origin{Transport: UDP, Peer: unmap(peer), Local: netip.AddrPortFrom(local, bound.Port())}
		slots <- struct{}{}
		d := &datagram{server: s, exchange: s.mux.Open(s.aborting, origin, 1).NewExchange()}
		finish := func() {
			d.exchange.session.Close()
			if d.reply != nil {
				_, _, _ = conn.WriteMsgUDPAddrPort(d.reply, source, peer) // if it is lost, the caller repeats
			}
			<-slots
		}
		if d.exchange.Decode(msg) != nil || d.exchange.ordered() && d.run(true) {
			finish()
			continue
		}
		calls.Go(func() {
			defer finish()
			d.run(false)
		})
	}
}

// A datagram is a call on UDP, which has a session of its own.
type datagram struct {
	server   *Server
	exchange *Exchange
	admitted bool   // so that a call which has been tried is not refused afterwards
	reply    []byte // nil if there is none to send
}

// run runs the decoded call. It returns false if that would block.
func (d *datagram) run(noWait bool) (finished bool) {
	s, x := d.server, d.exchange
	if d.admitted = d.admitted || s.admit(x.call.Origin) != Refused; !d.admitted {
		return true
	}
	if _, bulk := x.Size(); maxRefusalSize+xdr.Roundup(bulk) > maxDatagram {
		x.Refuse(SystemErr)
	}
	reply, _, err := x.Run(Buffers{Message: make([]byte, min(recordSize(x), maxDatagram)), Stake: Stake{Credits: s.cfg.MaxCalls}}, noWait)
	switch {
	case err != nil:
	case len(reply) > maxDatagram:
		d.reply = appendReplyHeader(nil, x.XID(), SystemErr)
	default:
		d.reply = reply
	}
	return !errors.Is(err, ErrWouldBlock)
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
