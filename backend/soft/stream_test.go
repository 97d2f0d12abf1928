package soft

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// trickle has e read each piece by itself.
func (e *end) trickle(p *peer, pieces ...[]byte) {
	e.Helper()
	received := &e.qp.provider.count.bytesReceived
	for _, piece := range pieces {
		want := received.Load() + uint64(len(piece))
		p.write(piece)
		wait.Eventually(e, "the piece is read", func() bool { return received.Load() >= want })
	}
}

func TestOutgoingMessages(t *testing.T) {
	e, p := connect(t)
	m := e.filled([]byte("abcde"), backend.LocalWrite)
	empty := work(1, backend.OpWrite, backend.Span{})
	empty.Key, empty.RemoteAddr = 1, 0
	e.post(empty, work(2, backend.OpWrite, m.Span(0, 5)), work(3, backend.OpSend, m.Span(0, 2)),
		work(4, backend.OpSendWithInv, m.Span(1, 3)), work(5, backend.OpRead, m.Span(1, 4)))
	p.wantBytes(unhex("000e c140 00000001 0000000000000000 ebd34c5f"))
	p.want(
		unhex("c140 abcdef01 1122334455667788 6162636465"),
		unhex("4143 00000000 00000000 00000001 00000000 6162"),
		unhex("4144 abcdef01 00000000 00000002 00000000 626364"),
		unhex(fmt.Sprintf("4141 00000000 00000001 00000001 00000000 %08x %016x 00000004 abcdef01 1122334455667788", uint32(m.LKey), m.Addr+1)),
	)
	e.want(1, 2, 3, 4)
}

// Segments of three messages alternate, and arrive in pieces of every kind.
func TestIncomingPieces(t *testing.T) {
	for _, size := range []int{1, 3, 19, 1448, directSize + 1, math.MaxInt32} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			g, p := newTarget(t)
			const cut = directSize + 1
			message, response, written := noise(cut+2), noise(slot), noise(cut+9)
			stream := fpdus(true,
				untagged(0x0146, g.open.Key, 0, 1, 0, message[:cut]),
				tagged(ctlResponse&^lastBit, g.sink.Key, g.sink.Addr, response[:7]),
				tagged(ctlWrite&^lastBit, g.open.Key, g.open.Addr, written[:cut]),
				tagged(ctlWrite, g.open.Key, g.open.Addr+cut, written[cut:]),
				tagged(ctlResponse&^lastBit, g.sink.Key, g.sink.Addr+7, response[7:]),
				tagged(ctlResponse, 0, 0, nil),
				untagged(0x4146, g.open.Key, 0, 1, cut, message[cut:]), // solicited, with invalidate
			)
			// Deep inside a payload, one more cut shows nothing new.
			var pieces [][]byte
			for len(stream) > 0 {
				n := min(size, len(stream))
				for _, payload := range [][]byte{message, response, written} {
					if i := bytes.Index(payload, stream[:min(len(stream), 16)]); i >= 64 && len(payload)-i > 128+n && len(stream) > 128 {
						n = len(payload) - i - 128
					}
				}
				pieces, stream = append(pieces, stream[:n]), stream[n:]
			}
			g.trickle(p, pieces...)
			g.want(2)
			if c := g.want(1); int(c.Length) != len(message) || c.Invalidated != g.open.Key {
				t.Errorf("got completion %+v", c)
			}
			want := make([]byte, 4*slot)
			copy(want, message)
			copy(want[slot:], response)
			copy(want[2*slot:], written)
			g.wantMemory(g.memory.Bytes, want)
		})
	}
}

// siw's FPDUs on loopback are above the RFC's limit.
func TestLargestIncomingFPDU(t *testing.T) {
	e, p := connect(t)
	data := noise(math.MaxUint16 - 18)
	m := e.alloc(len(data), backend.LocalWrite)
	e.recv(1, m.Span(0, len(data)))
	p.send(sendMessage(1, data))
	e.want(1)
	e.wantMemory(m.Bytes, data)
}

func TestSequenceNumbersWrap(t *testing.T) {
	e, p := connect(t)
	e.qp.mu.Lock()
	e.qp.sq.sendMSN, e.qp.rx.sendMSN = math.MaxUint32-1, math.MaxUint32-1
	e.qp.mu.Unlock()
	for _, msn := range []uint32{math.MaxUint32, 0, 1} {
		e.post(work(1, backend.OpSend, backend.Span{}))
		p.want(sendMessage(msn, nil))
		e.recv(2, backend.Span{})
		p.send(sendMessage(msn, nil))
		e.want(1, 2)
	}
}

// readTagged gathers a tagged message, whose FPDUs must fit segments of mss bytes.
func (p *peer) readTagged(control uint16, mss int) (data []byte) {
	p.Helper()
	for {
		u := p.next()
		last := be.Uint16(u)&lastBit != 0
		be.PutUint16(u, be.Uint16(u)|lastBit)
		if want := tagged(control, farKey, farAddr+uint64(len(data)), nil); !bytes.HasPrefix(u, want) {
			p.Fatalf("got the header %.14x, want %x", u, want)
		}
		if size := (len(u)+5)&^3 + 4; size > mss || len(u) > 64768 || !last && (len(u)+2)%4 != 0 {
			p.Fatalf("got a ULPDU of %d bytes at an MSS of %d", len(u), mss)
		}
		if data = append(data, u[14:]...); last {
			return data
		}
	}
}

func TestSegmentation(t *testing.T) {
	for _, mss := range []int{536, 1459, 1460, 8960, 0} {
		t.Run(fmt.Sprint(mss), func(t *testing.T) {
			e, p := connectTo(t, listen(t, New(Config{})), mss)
			if mss == 0 {
				mss = math.MaxUint16
			}
			data := noise(1<<20 + 3)
			m := e.filled(data, backend.RemoteRead)
			e.post(work(1, backend.OpWrite, m.Span(0, len(data))))
			p.send(readRequest(2, backend.Span{Key: farKey, Addr: farAddr, Length: uint32(len(data))}, m.RKey, m.Addr))
			e.wantMemory(p.readTagged(ctlWrite, mss), data)
			e.wantMemory(p.readTagged(ctlResponse, mss), data)
			e.want(1)
		})
	}
}

func TestChainTakesOneSystemCall(t *testing.T) {
	e, p := connect(t)
	m := e.alloc(4096, 0)
	before := e.qp.provider.count.writes.Load()
	e.post(work(1, backend.OpWrite, m.Span(0, 4096)), work(2, backend.OpWrite, m.Span(0, 3)), work(3, backend.OpSend, m.Span(0, 100)))
	if n := e.qp.provider.count.writes.Load() - before; n != 1 {
		t.Errorf("PostSend made %d system calls", n)
	}
	p.want(tagged(ctlWrite, farKey, farAddr, m.Bytes), tagged(ctlWrite, farKey, farAddr, m.Bytes[:3]), sendMessage(1, m.Bytes[:100]))
}

// clogged is more than a narrowed connection holds.
const clogged = 2 << 20

// connectNarrow returns a connection whose socket buffers are small. It is wrong
// about the MSS, as when the path has changed, so it stalls inside an FPDU.
func connectNarrow(t *testing.T) (*end, *peer) {
	t.Helper()
	e, p := connect(t)
	e.qp.mu.Lock()
	e.qp.tx.mss = func() int { return 10_004 }
	e.qp.mu.Unlock()
	check(t, unix.SetsockoptInt(e.qp.sock.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 100_000))
	check(t, p.conn.SetReadBuffer(100_000))
	return e, p
}

func (e *end) awaitStall() {
	e.Helper()
	wait.Eventually(e, "the socket to fill", func() bool { return e.qp.provider.count.stalls.Load() > 0 })
}

// While the peer does not read, posts return and the reader goes on.
func TestFullSocket(t *testing.T) {
	e, p := connectNarrow(t)
	data := noise(clogged)
	m, inbox := e.filled(data, backend.RemoteRead), e.alloc(8, backend.LocalWrite)
	p.send(readRequest(2, backend.Span{Key: farKey, Addr: farAddr, Length: clogged}, m.RKey, m.Addr))
	e.awaitStall()
	e.post(work(1, backend.OpWrite, m.Span(0, clogged)), work(2, backend.OpSend, m.Span(0, 3)))
	e.recv(3, inbox.Span(0, 8))
	p.send(sendMessage(1, data[:8]))
	e.want(3)

	e.wantMemory(p.readTagged(ctlResponse, math.MaxUint16), data)
	e.wantMemory(p.readTagged(ctlWrite, math.MaxUint16), data)
	p.want(sendMessage(1, data[:3]))
	e.want(1, 2)
}

// A Terminate waits for its turn behind whole FPDUs, also after Close.
func TestTerminateOnFullSocket(t *testing.T) {
	e, p := connectNarrow(t)
	e.post(work(1, backend.OpWrite, e.alloc(clogged, 0).Span(0, clogged)))
	e.awaitStall()
	p.send(sendMessage(1, nil))
	e.wantFailure(backend.StatusFlushed)
	check(t, e.qp.Close())
	u := p.next()
	for be.Uint16(u) == ctlWrite&^lastBit {
		u = p.next()
	}
	if !bytes.HasPrefix(u, untagged(ctlTerminate, 0, 2, 1, 0, unhex("1202"))) {
		t.Errorf("got %.30x, want a Terminate", u)
	}
	p.wantHangUp()
}

// A peer that stops reading cannot hold up an invalidate, and gets no byte that
// was stored after it.
func TestInvalidateDuringResponse(t *testing.T) {
	e, p := connectNarrow(t)
	m := e.alloc(clogged, 0)
	key := e.expose(m.Span(0, clogged), backend.RemoteRead)
	p.send(readRequest(2, backend.Span{Length: clogged}, key, m.Addr))
	e.awaitStall()
	e.post(localInv(1, key))
	e.want(1)
	secret := bytes.Repeat([]byte("secret.."), clogged/8)
	copy(m.Bytes, secret)

	var got bytes.Buffer
	if _, err := got.ReadFrom(p.conn); err != nil || bytes.Contains(got.Bytes(), secret[:8]) {
		t.Errorf("the peer got the new contents, or %v", err)
	}
	e.wantFailure()
}

// What has completed is delivered, although the peer is slow and still sending.
func TestCloseLingers(t *testing.T) {
	e, p := connect(t)
	check(t, unix.SetsockoptInt(e.qp.sock.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<20))
	data := noise(200_000)
	e.post(work(1, backend.OpWrite, e.filled(data, 0).Span(0, len(data))))
	e.want(1)
	e.qp.Disconnect()
	e.wantEnd()
	check(t, e.qp.Close())
	p.send(slices.Repeat([][]byte{rtrWrite}, 10)...)
	if got := p.readTagged(ctlWrite, math.MaxUint16); !bytes.Equal(got, data) {
		t.Error("the data differs")
	}
	p.wantHangUp()
}

// Peers that do not read cannot pile up sockets: the oldest are reset.
func TestLingeringIsBounded(t *testing.T) {
	const limit, extra, size = 2, 3, 200_000
	provider := New(Config{})
	provider.lingering.limit = limit
	l := listen(t, provider)
	var (
		ends  []*end
		peers []*peer
	)
	for range extra + limit {
		e, p := connectTo(t, l, 0)
		check(t, unix.SetsockoptInt(e.qp.sock.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<20))
		e.post(work(1, backend.OpWrite, e.alloc(size, 0).Span(0, size)))
		e.want(1)
		e.qp.Disconnect()
		e.wantEnd()
		ends, peers = append(ends, e), append(peers, p)
	}
	provider.lingering.mu.Lock()
	if n := provider.lingering.members.Len(); n != limit {
		t.Errorf("%d sockets linger, want %d", n, limit)
	}
	provider.lingering.mu.Unlock()
	for i, e := range ends[:extra] {
		wait.Eventually(t, "a displaced socket is closed", func() bool { return e.qp.sock.raw.Control(func(uintptr) {}) != nil })
		if _, err := io.Copy(io.Discard, peers[i].conn); !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("a displaced peer got %v, want a reset", err)
		}
	}
	for _, p := range peers[extra:] {
		if got := p.readTagged(ctlWrite, math.MaxUint16); len(got) != size {
			t.Errorf("one of the newest peers got %d bytes", len(got))
		}
	}
}

// Connections that end together, as in a shutdown, take no more sockets than they had.
func TestAllLingerWhileNoneArrives(t *testing.T) {
	const size = 200_000
	provider := New(Config{})
	provider.lingering.limit = 2
	l := listen(t, provider)
	peers := make(map[*end]*peer)
	for range 5 {
		e, p := connectTo(t, l, 0)
		check(t, unix.SetsockoptInt(e.qp.sock.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<20))
		e.post(work(1, backend.OpWrite, e.alloc(size, 0).Span(0, size)))
		e.want(1)
		peers[e] = p
	}
	for e := range peers {
		e.qp.Disconnect()
		e.wantEnd()
	}
	for _, p := range peers {
		if got := p.readTagged(ctlWrite, math.MaxUint16); len(got) != size {
			t.Errorf("a peer got %d bytes", len(got))
		}
	}
}

// A reset is a hang-up, and what came before it is delivered.
func TestPeerResets(t *testing.T) {
	e, p := connectNarrow(t)
	e.recv(1, backend.Span{})
	e.post(work(2, backend.OpWrite, e.alloc(clogged, 0).Span(0, clogged)))
	e.awaitStall()
	p.send(sendMessage(1, nil))
	check(t, p.conn.Close())
	e.want(1)
	if rest := e.wantEnd(); len(rest) != 1 || backend.Cause(e.err) != nil {
		t.Errorf("got completions %+v and %v", rest, e.err)
	}
}
