package soft

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

var (
	rtrWrite = tagged(ctlWrite, 1, 0, nil)
	rtrRead  = readRequest(1, backend.Span{Key: 1}, 1, 0)
	rtrSend  = sendMessage(1, nil)
)

func TestResponder(t *testing.T) {
	for _, c := range []struct {
		name           string
		cfg            Config
		request, reply string // without private data, which is aabb and then cc
		ord            int
		rtr            []byte
	}{
		{"siw", Config{}, "10 02 0006 0080 0000", "50 02 0005 0000 0080", 128, nil},
		{"siw with optional CRC", Config{OptionalCRC: true}, "10 02 0006 0080 0000", "10 02 0005 0000 0080", 128, nil},
		{"CRC at the peer's wish", Config{OptionalCRC: true}, "50 02 0006 0003 0000", "50 02 0005 0000 0003", 3, nil},
		{"revision 1", Config{}, "40 01 0002", "40 01 0001", 1, nil},
		{"revision 1 with reserved bits", Config{}, "7f 01 0002", "40 01 0001", 1, nil},
		{"revision 2 unenhanced", Config{}, "48 02 0002", "40 02 0001", 1, nil},
		{"not negotiated", Config{}, "50 02 0006 3fff 3fff", "50 02 0005 3fff 3fff", 1, nil},
		{"IRD not negotiated", Config{}, "50 02 0006 3fff 0000", "50 02 0005 0000 3fff", 1, nil},
		{"large IRD", Config{}, "50 02 0006 1000 0000", "50 02 0005 0000 0080", 128, nil},
		{"RTR bits without peer-to-peer", Config{}, "50 02 0006 4020 c000", "50 02 0005 0000 0020", 32, nil},
		{"any RTR", Config{}, "50 02 0006 c020 c020", "50 02 0005 8000 8020", 32, rtrWrite},
		{"RTR by Read", Config{}, "50 02 0006 c020 4020", "50 02 0005 8001 4020", 32, rtrRead},
		{"RTR by Send", Config{}, "50 02 0006 c020 0020", "50 02 0005 c000 0020", 32, rtrSend},
		{"no RTR named", Config{}, "50 02 0006 8020 0020", "50 02 0005 8000 8020", 32, rtrWrite},
	} {
		t.Run(c.name, func(t *testing.T) {
			l := listen(t, New(c.cfg))
			p := dialPeer(t, l, 0)
			p.crc = unhex(c.reply)[0]&0x40 != 0
			for _, b := range mpaRequest(c.request + "aabb") {
				p.write([]byte{b})
			}
			e := open(t, accept(t, l))
			m := e.alloc(8, backend.LocalWrite)
			e.recv(1, m.Span(0, 8))
			info := e.establish(backend.Params{PrivateData: []byte{0xcc}, ORD: 1000})
			if info.ORD != c.ord || !bytes.Equal(info.PrivateData, unhex("aabb")) {
				t.Errorf("got %+v, want ORD %d and private data aabb", info, c.ord)
			}
			p.wantBytes(mpaReply(c.reply + "cc"))

			// The responder's Send waits for the initiator's first FPDU.
			e.post(work(2, backend.OpSend, backend.Span{}))
			if writes := e.qp.provider.count.writes.Load(); writes != 0 {
				t.Fatalf("the responder wrote %d times first", writes)
			}
			msn := uint32(1)
			if c.rtr != nil {
				p.send(c.rtr)
				p.want(sendMessage(1, nil))
				e.want(2)
			}
			if bytes.Equal(c.rtr, rtrRead) {
				p.want(tagged(ctlResponse, 1, 0, nil))
			} else if bytes.Equal(c.rtr, rtrSend) {
				msn++
			}
			p.send(sendMessage(msn, []byte("hello")))
			e.wantMemory(m.Bytes[:e.want(1).Length], []byte("hello"))
			if c.rtr == nil {
				p.want(sendMessage(1, nil))
				e.want(2)
			}
		})
	}
}

func TestWrongRTR(t *testing.T) {
	for _, c := range []struct {
		depths string
		first  []byte
	}{
		{"8004 8004", rtrSend},
		{"8004 8004", tagged(ctlWrite, 1, 0, []byte{1})},
		{"8004 4004", rtrWrite},
		{"8004 4004", readRequest(1, backend.Span{Length: 1}, 1, 0)},
		{"c004 0004", sendMessage(1, []byte{1})},
	} {
		l := listen(t, New(Config{}))
		p := dialPeer(t, l, 0)
		p.write(mpaRequest("50 02 0004" + c.depths))
		e := open(t, accept(t, l))
		e.establish(testParams)
		p.wantBytes(mpaReply("50 02 0004" + c.depths))
		p.send(c.first)
		p.wantTerminate(0x2007)
		e.wantFailure()
	}
}

// A bad request is dropped with a line in the log, and the listener serves on.
func TestBadRequests(t *testing.T) {
	for _, c := range []struct {
		name           string
		request, reply []byte
		logged         string
	}{
		{"markers", mpaRequest("c0 01 0000"), mpaReply("20 01 0000"), "markers"},
		{"markers, enhanced", mpaRequest("d0 02 0004 0004 0004"), mpaReply("30 02 0004 0000 0000"), "markers"},
		{"revision 0", mpaRequest("40 00 0000"), mpaReply("20 01 0000"), "revision 0"},
		{"revision 3", mpaRequest("40 03 0000"), mpaReply("20 02 0000"), "revision 3"},
		{"a reply", mpaReply("40 01 0000"), nil, "does not speak iWARP"},
		{"another protocol", []byte("GET /metrics HTTP/1.1\r\n\r\n"), nil, "does not speak iWARP"},
		{"long private data", mpaRequest("40 01 0201"), nil, "513 bytes"},
		{"no room for IRD and ORD", mpaRequest("50 02 0002 0000"), nil, "2 bytes"},
		{"cut short", mpaRequest("40 01 0008"), nil, "unexpected EOF"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var log strings.Builder
			provider := New(Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
			l := listen(t, provider)
			p := dialPeer(t, l, 0)
			p.write(c.request)
			_ = p.conn.CloseWrite() // fails if the listener has hung up first
			p.wantBytes(c.reply)
			p.wantHangUp()
			wait.Eventually(t, "the handshake to end", func() bool { return provider.count.handshakes.Load() == 0 })
			if !strings.Contains(log.String(), c.logged) {
				t.Errorf("logged %q, want %q in it", &log, c.logged)
			}
			connectTo(t, l, 0)
		})
	}
}

func TestSilentPeerTimesOut(t *testing.T) {
	provider := New(Config{})
	provider.handshakeTimeout = 10 * time.Millisecond
	p := dialPeer(t, listen(t, provider), 0)
	p.wantHangUp()
}

func TestSilentPeersAreDisplaced(t *testing.T) {
	const limit = 4
	provider := New(Config{MaxHandshakes: limit})
	provider.handshakeTimeout = time.Hour
	l := listen(t, provider)
	var silent []*peer
	for range 3 * limit {
		silent = append(silent, dialPeer(t, l, 0))
	}
	connectTo(t, l, 0)
	for _, p := range silent[:2*limit+1] {
		p.wantHangUp()
	}
	wait.Eventually(t, "the newest handshakes alone", func() bool { return provider.count.handshakes.Load() == limit-1 })
	check(t, l.Close())
	silent[len(silent)-1].wantHangUp()
}

func TestOpenedAndAbandonedIsRejected(t *testing.T) {
	l := listen(t, New(Config{}))
	p := dialPeer(t, l, 0)
	p.write(mpaRequest("40 01 0000"))
	e := open(t, accept(t, l))
	if _, err := e.qp.PostSend([]backend.WorkRequest{work(1, backend.OpSend, backend.Span{})}); !errors.Is(err, backend.ErrInvalid) {
		t.Errorf("PostSend before Establish returned %v", err)
	}
	e.qp.Disconnect()
	p.wantBytes(mpaReply("20 01 0000"))
	p.wantHangUp()
}

// dialScripted dials a scripted responder, and starts Establish.
func dialScripted(t *testing.T, cfg Config, timeout time.Duration) (*end, *peer, func() (backend.Info, error)) {
	t.Helper()
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	check(t, err)
	defer l.Close()
	provider := New(cfg)
	provider.handshakeTimeout, provider.firstNudge = timeout, time.Hour
	ep, err := provider.Dial(t.Context(), addrPort(l.Addr()))
	check(t, err)
	conn, err := l.Accept()
	check(t, err)
	p, e := newPeer(t, conn), open(t, ep)
	var info backend.Info
	done := make(chan error, 1)
	go func() {
		var err error
		info, err = e.qp.Establish(context.Background(), backend.Params{PrivateData: []byte{0xaa}, ORD: 4, IRD: 2})
		done <- err
	}()
	return e, p, func() (backend.Info, error) {
		err := <-done
		return info, err
	}
}

const enhancedRequest = "50 02 0005 c002 c004 aa"

func TestInitiator(t *testing.T) {
	for _, c := range []struct {
		name           string
		cfg            Config
		request, reply string
		ord            int
		rtr            []byte
	}{
		{"RTR by Write", Config{}, enhancedRequest, "50 02 0005 c003 c002 cc", 3, rtrWrite},
		{"RTR by Read", Config{}, enhancedRequest, "50 02 0005 8001 4002 cc", 1, rtrRead},
		{"RTR by Send", Config{}, enhancedRequest, "50 02 0005 c080 0000 cc", 4, rtrSend},
		{"no peer-to-peer", Config{}, enhancedRequest, "10 02 0005 0004 0002 cc", 4, nil},
		{"not negotiated", Config{}, enhancedRequest, "50 02 0005 3fff 3fff cc", 1, nil},
		{"revision 1 in answer", Config{}, enhancedRequest, "40 01 0001 cc", 1, nil},
		{"no CRC", Config{OptionalCRC: true}, "10 02 0005 c002 c004 aa", "00 01 0001 cc", 1, nil},
		{"CRC at the peer's wish", Config{OptionalCRC: true}, "10 02 0005 c002 c004 aa", "40 01 0001 cc", 1, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			e, p, established := dialScripted(t, c.cfg, handshakeTimeout)
			p.crc = (unhex(c.request)[0]|unhex(c.reply)[0])&0x40 != 0
			p.wantBytes(mpaRequest(c.request))
			p.write(mpaReply(c.reply))
			info, err := established()
			check(t, err)
			if info.ORD != c.ord || !bytes.Equal(info.PrivateData, []byte{0xcc}) {
				t.Errorf("got %+v, want ORD %d and private data cc", info, c.ord)
			}
			sendMSN, readMSN := uint32(1), uint32(1)
			if c.rtr != nil {
				p.want(c.rtr)
			}
			m := e.alloc(2, backend.LocalWrite)
			e.post(work(1, backend.OpRead, m.Span(0, 2)), work(2, backend.OpSend, backend.Span{}))
			if bytes.Equal(c.rtr, rtrRead) {
				p.wantNothingMore() // the RTR takes up the only Read that ORD allows
				p.send(tagged(ctlResponse, 1, 0, nil))
				readMSN++
			} else if bytes.Equal(c.rtr, rtrSend) {
				sendMSN++
			}
			p.want(readRequest(readMSN, m.Span(0, 2), farKey, farAddr), sendMessage(sendMSN, nil))
			p.send(tagged(ctlResponse, m.LKey, m.Addr, []byte("ok")))
			e.want(1, 2)
			e.wantMemory(m.Bytes, []byte("ok"))
		})
	}
}

// A responder that has missed the first FPDUs gets more, until it is heard from.
func TestInitiatorNudges(t *testing.T) {
	for _, silent := range []bool{true, false} {
		e, p, established := dialScripted(t, Config{}, handshakeTimeout)
		if silent {
			e.qp.mu.Lock()
			e.qp.provider.firstNudge = time.Millisecond
			e.qp.mu.Unlock()
		}
		p.wantBytes(mpaRequest(enhancedRequest))
		p.write(mpaReply("50 02 0004 8004 8002"))
		_, err := established()
		check(t, err)
		p.want(rtrWrite)
		for i := 0; silent && i < maxNudges; i++ {
			p.want(rtrWrite)
		}
		p.wantNothingMore()
		e.qp.mu.Lock()
		if e.qp.nudger != nil {
			t.Error("it would go on nudging")
		}
		e.qp.mu.Unlock()
	}
}

func TestBadReplies(t *testing.T) {
	for _, c := range []struct {
		name      string
		reply     []byte
		err       error
		terminate uint16
	}{
		{"rejected", mpaReply("30 02 0000"), backend.ErrRejected, 0},
		{"hang-up", nil, backend.ErrRejected, 0},
		{"markers", mpaReply("d0 02 0004 0004 0002"), errMarkers, 0},
		{"a request", mpaRequest("40 01 0000"), wire.ErrHandshake, 0},
		{"ORD above our IRD", mpaReply("50 02 0004 8004 8003"), wire.ErrIRD, 0x2006},
		{"no RTR", mpaReply("50 02 0004 8004 0002"), wire.ErrRTR, 0x2007},
	} {
		t.Run(c.name, func(t *testing.T) {
			e, p, established := dialScripted(t, Config{}, handshakeTimeout)
			p.wantBytes(mpaRequest(enhancedRequest))
			p.write(c.reply)
			_ = p.conn.CloseWrite() // fails if the initiator has hung up first
			if _, err := established(); !errors.Is(err, c.err) {
				t.Errorf("Establish returned %v, want %v", err, c.err)
			}
			if c.terminate != 0 {
				p.wantTerminate(c.terminate)
			}
			p.wantHangUp()
			e.wantFailure()
		})
	}
}

func TestEstablishGivesUp(t *testing.T) {
	_, _, established := dialScripted(t, Config{}, 10*time.Millisecond)
	if _, err := established(); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("without a reply, Establish returned %v", err)
	}
	e, p, established := dialScripted(t, Config{}, time.Hour)
	p.wantBytes(mpaRequest(enhancedRequest))
	e.qp.Disconnect()
	if _, err := established(); !errors.Is(err, backend.ErrClosed) {
		t.Errorf("after Disconnect, Establish returned %v", err)
	}
	p.wantHangUp()
}

func TestTrafficClass(t *testing.T) {
	const tos = 0x60
	p := New(Config{TOS: tos})
	l := listen(t, p)
	accepted, _ := connectTo(t, l, 0)
	mapped := netip.AddrPortFrom(netip.AddrFrom16(loopback.As16()), l.Addr().Port())
	ep, err := p.Dial(t.Context(), mapped)
	check(t, err)
	for _, e := range []*end{accepted, open(t, ep)} {
		if got, err := unix.GetsockoptInt(e.qp.sock.fd, unix.IPPROTO_IP, unix.IP_TOS); got != tos {
			t.Errorf("the traffic class is %#x, %v", got, err)
		}
	}
}
