package oncrpc

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"
)

// serveUDP adds a socket to the rig's server, and returns its port.
func (r *rig) serveUDP(network, address string) uint16 {
	r.tb.Helper()
	conn, err := net.ListenPacket(network, address)
	if err != nil {
		r.tb.Fatal(err)
	}
	served := make(chan error, 1)
	go func() { served <- r.server.ServeUDP(conn.(*net.UDPConn)) }()
	r.tb.Cleanup(func() {
		r.shutdown()
		if err := <-served; !errors.Is(err, ErrServerClosed) {
			r.tb.Errorf("ServeUDP: %v", err)
		}
	})
	return addrPort(conn.LocalAddr()).Port()
}

type udpPeer struct {
	*net.UDPConn
	t *testing.T
}

// dialUDP connects 127.0.0.from to 127.0.0.to, and so takes replies only from there.
func dialUDP(t *testing.T, from, to byte, port uint16) udpPeer {
	t.Helper()
	conn, err := net.DialUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, from)}, &net.UDPAddr{IP: net.IPv4(127, 0, 0, to), Port: int(port)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		t.Fatal(err)
	}
	return udpPeer{conn, t}
}

// call sends msg and, unless want is nil, expects that as the next datagram.
func (p udpPeer) call(msg, want []byte) {
	p.t.Helper()
	if _, err := p.Write(msg); err != nil {
		p.t.Fatal(err)
	}
	if want != nil {
		p.expect(want)
	}
}

func (p udpPeer) expect(want []byte) {
	p.t.Helper()
	got := make([]byte, 2*maxDatagram)
	if n, err := p.Read(got); err != nil || !bytes.Equal(got[:n], want) {
		p.t.Fatalf("got %.64x, %v, want %.64x", got[:n], err, want)
	}
}

func TestUDP(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 1}) // keeps the replies in order
	p := dialUDP(t, 1, 1, r.serveUDP("udp4", "127.0.0.1:0"))
	for _, c := range refusals() {
		p.call(c.call, c.reply)
	}
	for _, unanswered := range [][]byte{{}, words(1), replyOf(1, nil), callOf(1, procWrite, filled(maxDatagram, 1)), callOf(1, procOneWay, nil)} {
		p.call(unanswered, nil)
	}
	p.call(callOf(2, procCount, nil), replyOf(2, words(2)))
	p.call(callOf(2, procCount, nil), replyOf(2, words(2)))
	p.call(callOf(3, procRead, words(8001, 1)), replyOf(3, filled(8001, 1)))
	p.call(callOf(4, procRead, words(maxDatagram, 1)), words(4, 1, 0, 0, 0, 5))
	p.call(callOf(5, procPanic, nil), words(5, 1, 0, 0, 0, 5))
}

func TestUDPRepliesFromTheAddressCalled(t *testing.T) {
	for _, network := range []string{"udp4", "udp"} {
		origins := make(chan Origin, 1)
		r := newRig(t, ServerConfig{Admit: func(o Origin) Admission {
			if byHost(o) == Admitted {
				origins <- o
				return Admitted
			}
			return Refused
		}})
		port := r.serveUDP(network, ":0")
		p := dialUDP(t, 1, 9, port)
		p.call(callOf(1, procNull, nil), replyOf(1, nil))
		if got, want := <-origins, (Origin{Transport: UDP, Peer: addrPort(p.LocalAddr()), Local: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.9"), port)}); got != want {
			t.Errorf("%s: origin %v, want %v", network, got, want)
		}
	}
}

func TestUDPAnswersWhatCameBeforeItServed(t *testing.T) {
	conn, err := net.ListenUDP("udp4", nil)
	if err != nil {
		t.Fatal(err)
	}
	p := dialUDP(t, 1, 9, addrPort(conn.LocalAddr()).Port())
	p.call(callOf(1, procNull, nil), nil)
	go newRig(t, ServerConfig{}).server.ServeUDP(conn) //nolint:errcheck // the rig waits for it
	p.expect(replyOf(1, nil))
}

func TestUDPAdmission(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 1, Admit: byHost})
	port := r.serveUDP("udp4", "127.0.0.1:0")
	dialUDP(t, 2, 1, port).call(callOf(1, procCount, nil), nil)
	dialUDP(t, 3, 1, port).call(callOf(1, procCount, nil), replyOf(1, words(1)))
}

func TestUDPShutdownLetsCallsFinish(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := dialUDP(t, 1, 1, r.serveUDP("udp4", "127.0.0.1:0"))
	p.call(callOf(1, procHold, nil), nil)
	r.awaitHeld(1)
	p.call(callOf(2, procNull, nil), replyOf(2, nil))
	done := make(chan error, 1)
	go func() { done <- r.server.Shutdown(t.Context()) }()
	<-r.server.conns.Closing.Done()
	r.release()
	p.expect(replyOf(1, nil))
	if err := <-done; err != nil {
		t.Error(err)
	}
}
