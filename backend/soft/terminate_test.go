package soft

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
)

// A target is a connection that has something for every kind of message to hit.
type target struct {
	*end
	memory    *backend.Memory // with a receive and a Read outstanding, into inbox and sink
	inbox     backend.Span
	sink      backend.Span
	open      backend.Span // a region with all rights
	readOnly  backend.Key  // these are regions over open
	writeOnly backend.Key
	private   backend.Key
	foreign   backend.Key // registered by another connection of the domain
}

const slot = 2 * directSize

func newTarget(t *testing.T) (*target, *peer) {
	t.Helper()
	l := listen(t, New(Config{}))
	e, p := connectTo(t, l, 0)
	other, _ := connectTo(t, l, 0)
	m := e.alloc(4*slot, backend.LocalWrite)
	g := &target{end: e, memory: m, inbox: m.Span(0, slot), open: m.Span(2*slot, slot)}
	g.sink = through(e.expose(m.Span(slot, slot), backend.LocalWrite), m.Span(slot, slot))
	g.readOnly, g.writeOnly = e.expose(g.open, backend.RemoteRead), e.expose(g.open, allRights&^backend.RemoteRead)
	g.private, g.foreign = e.expose(g.open, backend.LocalWrite), other.expose(g.open, allRights)
	g.open.Key = e.expose(g.open, allRights)
	e.recv(1, g.inbox)
	e.post(work(2, backend.OpRead, g.sink))
	p.want(readRequest(1, g.sink, farKey, farAddr))
	return g, p
}

// Each violation gets its Terminate, changes no memory, and flushes all requests.
func TestViolations(t *testing.T) {
	const (
		flushed   = backend.StatusFlushed
		transport = backend.StatusTransport
		msn       = 2 // of the next Read Request
	)
	small, large, eight := noise(8), noise(slot+1), backend.Span{Length: 8}
	for _, c := range []struct {
		name       string
		cause      uint16
		ulpdu      func(*target) []byte
		read, recv backend.Status
	}{
		{"empty ULPDU", 0x0207, func(*target) []byte { return nil }, flushed, flushed},
		{"short tagged header", 0x0207, func(*target) []byte { return rtrWrite[:13] }, flushed, flushed},
		{"short untagged header", 0x0207, func(*target) []byte { return rtrSend[:17] }, flushed, flushed},
		{"tagged DDP version", 0x1104, func(*target) []byte { return tagged(0xc240, 1, 0, nil) }, flushed, flushed},
		{"untagged DDP version", 0x1206, func(*target) []byte { return untagged(0x4043, 0, 0, 1, 0, nil) }, flushed, flushed},
		{"RDMAP version", 0x0205, func(*target) []byte { return untagged(0x4183, 0, 0, 1, 0, nil) }, flushed, flushed},
		{"atomic opcode", 0x0206, func(*target) []byte { return untagged(0x414a, 0, 1, msn, 0, small) }, flushed, flushed},
		{"tagged Send", 0x0206, func(g *target) []byte { return tagged(0xc143, g.open.Key, g.open.Addr, small) }, flushed, flushed},
		{"untagged Write", 0x0206, func(*target) []byte { return untagged(0x4140, 0, 0, 1, 0, small) }, flushed, flushed},

		{"Send on queue 1", 0x1201, func(*target) []byte { return untagged(ctlSend, 0, 1, 1, 0, small) }, flushed, flushed},
		{"Send out of sequence", 0x1203, func(*target) []byte { return sendMessage(2, small) }, flushed, flushed},
		{"Send with a hole", 0x1204, func(*target) []byte { return untagged(ctlSend, 0, 0, 1, 4, small) }, flushed, flushed},
		{"Send too long", 0x1205, func(*target) []byte { return sendMessage(1, large) }, flushed, backend.StatusLocalLength},
		{"invalidate of memory", 0x0109, func(g *target) []byte { return untagged(ctlSendInv, g.memory.LKey, 0, 1, 0, nil) }, flushed, flushed},
		{"invalidate of a sink", 0x0109, func(g *target) []byte { return untagged(ctlSendInv, g.sink.Key, 0, 1, 0, nil) }, flushed, flushed},
		{"invalidate of a foreign key", 0x0109, func(g *target) []byte { return untagged(ctlSendInv, g.foreign, 0, 1, 0, nil) }, flushed, flushed},

		{"Write with key 0", 0x1100, func(g *target) []byte { return tagged(ctlWrite, 0, g.open.Addr, small) }, flushed, flushed},
		{"Write with another variant", 0x1100, func(g *target) []byte { return tagged(ctlWrite, g.open.Key.Next(), g.open.Addr, small) }, flushed, flushed},
		{"Write to memory", 0x1100, func(g *target) []byte { return tagged(ctlWrite, g.memory.LKey, g.open.Addr, small) }, flushed, flushed},
		{"Write to a sink", 0x1100, func(g *target) []byte { return tagged(ctlWrite, g.sink.Key, g.sink.Addr, small) }, flushed, flushed},
		{"Write before the region", 0x1101, func(g *target) []byte { return tagged(ctlWrite, g.open.Key, g.open.Addr-1, small) }, flushed, flushed},
		{"Write past the region", 0x1101, func(g *target) []byte { return tagged(ctlWrite, g.open.Key, g.open.Addr, large) }, flushed, flushed},
		{"Write with a foreign key", 0x1102, func(g *target) []byte { return tagged(ctlWrite, g.foreign, g.open.Addr, small) }, flushed, flushed},
		{"Write that wraps", 0x1103, func(g *target) []byte { return tagged(ctlWrite, g.open.Key, 1<<64-4, small) }, flushed, flushed},
		{"Write without the right", 0x0102, func(g *target) []byte { return tagged(ctlWrite, g.readOnly, g.open.Addr, small) }, flushed, flushed},

		{"Read of a private region", 0x0100, func(g *target) []byte { return readRequest(msn, eight, g.private, g.open.Addr) }, flushed, flushed},
		{"Read past the region", 0x0101, func(g *target) []byte { return readRequest(msn, eight, g.open.Key, g.open.Addr+slot-7) }, flushed, flushed},
		{"Read without the right", 0x0102, func(g *target) []byte { return readRequest(msn, eight, g.writeOnly, g.open.Addr) }, flushed, flushed},
		{"Read with a foreign key", 0x0103, func(g *target) []byte { return readRequest(msn, eight, g.foreign, g.open.Addr) }, flushed, flushed},
		{"Read that wraps", 0x0104, func(g *target) []byte { return readRequest(msn, eight, g.open.Key, 1<<64-4) }, flushed, flushed},
		{"Read out of sequence", 0x1203, func(g *target) []byte { return readRequest(1, eight, g.open.Key, g.open.Addr) }, flushed, flushed},
		{"Read Request at an offset", 0x1204, func(*target) []byte { return untagged(ctlRead, 0, 1, msn, 4, make([]byte, 28)) }, flushed, flushed},
		{"short Read Request", 0x0207, func(*target) []byte { return untagged(ctlRead, 0, 1, msn, 0, small) }, flushed, flushed},
		{"long Read Request", 0x1205, func(*target) []byte { return untagged(ctlRead, 0, 1, msn, 0, large) }, flushed, flushed},
		{"long Terminate", 0x1205, func(*target) []byte { return untagged(ctlTerminate, 0, 2, 1, 0, large) }, flushed, flushed},

		{"Response for another key", 0x1100, func(g *target) []byte { return tagged(ctlResponse, g.memory.LKey, g.sink.Addr, large[:slot]) }, transport, flushed},
		{"Response with a hole", 0x1101, func(g *target) []byte { return tagged(ctlResponse&^lastBit, g.sink.Key, g.sink.Addr+4, small) }, transport, flushed},
		{"Response too long", 0x1101, func(g *target) []byte { return tagged(ctlResponse, g.sink.Key, g.sink.Addr, large) }, transport, flushed},
		{"Response that ends early", 0x0207, func(g *target) []byte { return tagged(ctlResponse, g.sink.Key, g.sink.Addr, large[:slot-1]) }, transport, flushed},
		{"empty Response", 0x0207, func(g *target) []byte { return tagged(ctlResponse, g.sink.Key, g.sink.Addr, nil) }, transport, flushed},
	} {
		t.Run(c.name, func(t *testing.T) {
			g, p := newTarget(t)
			p.send(c.ulpdu(g))
			p.wantTerminate(c.cause)
			g.wantFailure(c.read, c.recv)
			g.wantMemory(g.memory.Bytes, make([]byte, len(g.memory.Bytes)))
			if _, err := g.qp.domain.local(through(g.foreign, g.open), 0); err != nil {
				t.Errorf("the other connection's region: %v", err)
			}
			if !strings.Contains(g.err.Error(), "the peer broke the iWARP protocol") {
				t.Errorf("Poll returned %q, want it to blame the peer", g.err)
			}
		})
	}
}

func TestTerminateQuotesHeaders(t *testing.T) {
	for _, c := range []struct {
		cause       uint16
		ulpdu       []byte
		flags, size int
	}{
		{0x1100, tagged(ctlWrite, 5, 6, noise(40)), 0xc0, 14},
		{0x1202, sendMessage(1, noise(40)), 0xc0, 18},
		{0x0206, tagged(ctlResponse, 5, 6, nil), 0xc0, 14},
		{0x0100, readRequest(2, backend.Span{Length: 1}, 5, 6), 0xe0, 46},
	} {
		e, p := connect(t)
		p.send(c.ulpdu)
		want := slices.Concat([]byte{byte(c.flags), 0}, be.AppendUint16(nil, uint16(len(c.ulpdu))), c.ulpdu[:c.size])
		if got := p.wantTerminate(c.cause); !bytes.Equal(got, want) {
			t.Errorf("the Terminate holds %x, want %x", got, want)
		}
		e.wantFailure()
	}
}

func TestBadCRC(t *testing.T) {
	for _, size := range []int{5, slot - 1} {
		for _, flipped := range []int{1, 5, 6} { // from the end: CRC, pad, payload
			g, p := newTarget(t)
			stream := fpdus(true, sendMessage(1, noise(size)))
			stream[len(stream)-flipped] ^= 1
			p.write(stream)
			p.wantTerminate(0x2002)
			g.wantFailure(backend.StatusFlushed, backend.StatusFlushed)
			if n := g.qp.provider.count.badCRCs.Load(); n != 1 {
				t.Errorf("got %d bad CRCs, want one", n)
			}
		}
	}
}

func TestReadsBeyondIRD(t *testing.T) {
	e, p := connect(t)
	var reads [][]byte
	for i := range uint32(testParams.IRD + 1) {
		reads = append(reads, readRequest(2+i, backend.Span{}, 0, 0))
	}
	p.send(reads...)
	p.wantTerminate(0x1202)
	e.wantFailure()
}

// However a Read Response is cut off, the Read does not succeed.
func TestTruncatedResponse(t *testing.T) {
	const segment = 16 + directSize + 4
	for _, cut := range []int{1, 15, 16, 1000, segment - 1, segment, segment + 20, 2*segment - 4, 2*segment - 1} {
		g, p := newTarget(t)
		data := noise(slot)
		p.write(fpdus(true,
			tagged(ctlResponse&^lastBit, g.sink.Key, g.sink.Addr, data[:directSize]),
			tagged(ctlResponse, g.sink.Key, g.sink.Addr+directSize, data[directSize:]))[:cut])
		check(t, p.conn.CloseWrite())
		rest := g.wantEnd()
		if len(rest) != 2 || rest[0].Status != backend.StatusFlushed {
			t.Errorf("cut at %d: got completions %+v", cut, rest)
		}
		if errors.Is(g.err, io.ErrUnexpectedEOF) == (cut == segment) {
			t.Errorf("cut at %d: Poll returned %v", cut, g.err)
		}
	}
}

func TestPeerTerminates(t *testing.T) {
	for payload, want := range map[string]string{
		"1202 0000": "without a posted receive",
		"2102 0100": "(21020100)", // as siw lays it out
		"":          "no cause given",
	} {
		g, p := newTarget(t)
		p.send(untagged(ctlTerminate, 0, 2, 1, 0, unhex(payload)))
		p.wantHangUp()
		g.wantFailure(backend.StatusFlushed, backend.StatusFlushed)
		if !strings.Contains(g.err.Error(), want) {
			t.Errorf("Poll returned %q, want %q in it", g.err, want)
		}
	}
}

func TestLocalFailureTerminates(t *testing.T) {
	g, p := newTarget(t)
	g.post(work(3, backend.OpSend, through(0, g.inbox)))
	p.wantTerminate(0)
	g.wantFailure(backend.StatusFlushed, backend.StatusLocalProtection, backend.StatusFlushed)
}

// Without its fence, an invalidate takes the sink from under a Read.
func TestUnfencedInvalidateKillsRead(t *testing.T) {
	g, p := newTarget(t)
	g.post(localInv(3, g.sink.Key))
	g.want(3)
	p.send(tagged(ctlResponse, g.sink.Key, g.sink.Addr, noise(slot)))
	p.wantTerminate(0)
	g.wantFailure(backend.StatusLocalProtection, backend.StatusFlushed)
	g.wantMemory(g.memory.Bytes, make([]byte, len(g.memory.Bytes)))
}

// An invalidate does not wait for the rest of a Write, which is then refused.
func TestInvalidateDuringWrite(t *testing.T) {
	g, p := newTarget(t)
	const sent = 1000
	data := noise(slot)
	stream := fpdus(true, tagged(ctlWrite, g.open.Key, g.open.Addr, data))
	g.trickle(p, stream[:32], stream[32:16+sent]) // the second piece is placed as it is read
	g.post(localInv(3, g.open.Key))
	g.want(3)
	_, _ = p.conn.Write(stream[16+sent:]) // the connection may have ended already
	p.wantTerminate(0x1100)
	g.wantFailure(backend.StatusFlushed, backend.StatusFlushed)
	g.wantMemory(g.memory.Bytes[2*slot:][:slot], append(data[:sent], make([]byte, slot-sent)...))
}
