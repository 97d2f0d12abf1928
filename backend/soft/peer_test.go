package soft

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// patience bounds every wait.
const patience = 30 * time.Second

// Control fields of last segments. Clearing lastBit gives the others.
const (
	ctlWrite     = 0xc140
	ctlRead      = 0x4141
	ctlResponse  = 0xc142
	ctlSend      = 0x4143
	ctlSendInv   = 0x4144
	ctlTerminate = 0x4147
	lastBit      = 0x4000
)

const allRights = backend.LocalWrite | backend.RemoteRead | backend.RemoteWrite

var be = binary.BigEndian

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b) // never fails
	return b
}

// These build ULPDUs and FPDUs by hand, so that package wire is not its own judge.

func tagged(control uint16, key backend.Key, addr uint64, payload []byte) []byte {
	return append(be.AppendUint64(be.AppendUint32(be.AppendUint16(nil, control), uint32(key)), addr), payload...)
}

func untagged(control uint16, key backend.Key, queue, msn, offset uint32, payload []byte) []byte {
	b := be.AppendUint16(nil, control)
	for _, word := range []uint32{uint32(key), queue, msn, offset} {
		b = be.AppendUint32(b, word)
	}
	return append(b, payload...)
}

func sendMessage(msn uint32, payload []byte) []byte { return untagged(ctlSend, 0, 0, msn, 0, payload) }

func readRequest(msn uint32, sink backend.Span, key backend.Key, addr uint64) []byte {
	b := be.AppendUint64(be.AppendUint32(nil, uint32(sink.Key)), sink.Addr)
	b = be.AppendUint64(be.AppendUint32(be.AppendUint32(b, sink.Length), uint32(key)), addr)
	return untagged(ctlRead, 0, 1, msn, 0, b)
}

func fpdus(crc bool, ulpdus ...[]byte) (stream []byte) {
	for _, u := range ulpdus {
		b := append(be.AppendUint16(nil, uint16(len(u))), u...)
		b = append(b, make([]byte, (4-len(b)%4)%4)...)
		var sum uint32
		if crc {
			sum = crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli))
		}
		stream = binary.LittleEndian.AppendUint32(append(stream, b...), sum)
	}
	return stream
}

func mpaRequest(rest string) []byte { return append([]byte("MPA ID Req Frame"), unhex(rest)...) }
func mpaReply(rest string) []byte   { return append([]byte("MPA ID Rep Frame"), unhex(rest)...) }

// A peer is the far end of a connection, scripted byte by byte.
type peer struct {
	testing.TB
	conn    *net.TCPConn
	crc     bool
	readMSN uint32
}

func newPeer(tb testing.TB, conn net.Conn) *peer {
	tb.Cleanup(func() { conn.Close() })
	check(tb, conn.SetDeadline(time.Now().Add(patience)))
	return &peer{TB: tb, conn: conn.(*net.TCPConn), crc: true}
}

// dialPeer connects to l. An mss of 0 leaves the system's.
func dialPeer(tb testing.TB, l backend.Listener, mss int) *peer {
	tb.Helper()
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, mss) }), err)
	}}
	conn, err := dialer.Dial("tcp", l.Addr().String())
	check(tb, err)
	return newPeer(tb, conn)
}

func (p *peer) write(b []byte) {
	p.Helper()
	check(p, p.conn.SetDeadline(time.Now().Add(patience)))
	_, err := p.conn.Write(b)
	check(p, err)
}

func (p *peer) send(ulpdus ...[]byte) {
	p.Helper()
	p.write(fpdus(p.crc, ulpdus...))
}

func (p *peer) read(n int) []byte {
	p.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(p.conn, b)
	check(p, err)
	return b
}

func (p *peer) wantBytes(want []byte) {
	p.Helper()
	if got := p.read(len(want)); !bytes.Equal(got, want) {
		p.Fatalf("the peer got\n%x, want\n%x", got, want)
	}
}

// next returns the next ULPDU, once its pad and CRC have been checked.
func (p *peer) next() []byte {
	p.Helper()
	head := p.read(2)
	n := int(be.Uint16(head))
	fpdu := slices.Concat(head, p.read((n+5)&^3+2))
	if !bytes.Equal(fpdu, fpdus(p.crc, fpdu[2:2+n])) {
		p.Fatalf("bad pad or CRC in the FPDU that starts with %x", fpdu[:min(n, 20)])
	}
	return fpdu[2 : 2+n]
}

func (p *peer) want(ulpdus ...[]byte) {
	p.Helper()
	for _, want := range ulpdus {
		if got := p.next(); !bytes.Equal(got, want) {
			p.Fatalf("the peer got the ULPDU\n%.60x, want\n%.60x", got, want)
		}
	}
}

// wantNothingMore proves that no FPDU is on its way: the response to an empty
// Read would queue behind it. All that the peer sent before has then been handled.
func (p *peer) wantNothingMore() {
	p.Helper()
	p.readMSN++
	p.send(readRequest(p.readMSN, backend.Span{Key: 7}, 0, 0))
	p.want(tagged(ctlResponse, 7, 0, nil))
}

func (p *peer) wantHangUp() {
	p.Helper()
	if rest, err := io.ReadAll(p.conn); len(rest) > 0 || err != nil && !hungUp(err) {
		p.Fatalf("the peer got %.60x and %v, want the end of the stream", rest, err)
	}
}

// wantTerminate returns what follows the cause.
func (p *peer) wantTerminate(cause uint16) []byte {
	p.Helper()
	got, want := p.next(), untagged(ctlTerminate, 0, 2, 1, 0, be.AppendUint16(nil, cause))
	if !bytes.HasPrefix(got, want) {
		p.Fatalf("the peer got %.60x, want a Terminate with cause %04x", got, cause)
	}
	p.wantHangUp()
	return got[len(want):]
}

// An end is a queue pair under test, and the goroutine that polls it.
type end struct {
	testing.TB
	qp          *queuePair
	completions chan backend.Completion // closed once Poll has failed
	err         error
}

var (
	testQueues = backend.Queues{Send: 64, Recv: 8}
	testParams = backend.Params{ORD: 4, IRD: 4}
)

func listen(tb testing.TB, p *Provider) backend.Listener {
	tb.Helper()
	l, err := p.Listen(netip.AddrPortFrom(loopback, 0))
	check(tb, err)
	tb.Cleanup(func() { l.Close() })
	return l
}

func accept(tb testing.TB, l backend.Listener) backend.Endpoint {
	tb.Helper()
	defer time.AfterFunc(patience, func() { l.Close() }).Stop()
	ep, err := l.Accept()
	check(tb, err)
	return ep
}

func open(tb testing.TB, ep backend.Endpoint) *end {
	tb.Helper()
	qp, err := ep.Open(testQueues)
	check(tb, err)
	e := &end{TB: tb, qp: qp.(*queuePair), completions: make(chan backend.Completion, 1024)}
	go func() {
		defer close(e.completions)
		var batch [4]backend.Completion
		for e.err == nil {
			var n int
			n, e.err = qp.Poll(batch[:])
			for _, c := range batch[:n] {
				e.completions <- c
			}
		}
	}()
	tb.Cleanup(func() {
		qp.Disconnect()
		e.wantEnd()
		check(tb, qp.Close())
	})
	return e
}

func (e *end) establish(p backend.Params) backend.Info {
	e.Helper()
	info, err := e.qp.Establish(context.Background(), p)
	check(e, err)
	return info
}

// connect returns an accepted connection with CRCs, on which either side may send.
func connect(tb testing.TB) (*end, *peer) {
	tb.Helper()
	return connectTo(tb, listen(tb, New(Config{})), 0)
}

func connectTo(tb testing.TB, l backend.Listener, mss int) (*end, *peer) {
	tb.Helper()
	p := dialPeer(tb, l, mss)
	p.write(mpaRequest("50 02 0004 8004 8004"))
	e := open(tb, accept(tb, l))
	e.establish(testParams)
	p.wantBytes(mpaReply("50 02 0004 8004 8004"))
	p.send(tagged(ctlWrite, 1, 0, nil))
	p.wantNothingMore()
	wait.Eventually(tb, "the writer rests", func() bool {
		e.qp.mu.Lock()
		defer e.qp.mu.Unlock()
		return !e.qp.writing
	})
	return e, p
}

func (e *end) alloc(size int, access backend.Access) *backend.Memory {
	e.Helper()
	m, err := e.qp.Domain().Alloc(size, access)
	check(e, err)
	return &m
}

func (e *end) filled(data []byte, access backend.Access) *backend.Memory {
	e.Helper()
	m := e.alloc(len(data), access)
	copy(m.Bytes, data)
	return m
}

func (e *end) region() backend.Key {
	e.Helper()
	key, err := e.qp.Domain().AllocRegion()
	check(e, err)
	return key.Next()
}

// expose maps span into a new region.
func (e *end) expose(span backend.Span, access backend.Access) backend.Key {
	e.Helper()
	key := e.region()
	e.post(regMR(99, key, span, access))
	e.want(99)
	return key
}

func (e *end) post(reqs ...backend.WorkRequest) {
	e.Helper()
	_, err := e.qp.PostSend(reqs)
	check(e, err)
}

func (e *end) recv(id backend.RequestID, span backend.Span) {
	e.Helper()
	_, err := e.qp.PostRecv([]backend.RecvRequest{{ID: id, Local: span}})
	check(e, err)
}

func (e *end) next() (c backend.Completion, ok bool) {
	e.Helper()
	select {
	case c, ok = <-e.completions:
	case <-time.After(patience):
		e.Fatal("timed out waiting for Poll")
	}
	return c, ok
}

// want requires the next completions to be these successes, and returns the last.
func (e *end) want(ids ...backend.RequestID) (c backend.Completion) {
	e.Helper()
	for _, id := range ids {
		var ok bool
		if c, ok = e.next(); !ok {
			e.Fatalf("Poll failed before request %d completed: %v", id, e.err)
		} else if c.ID != id || c.Status != backend.StatusOK {
			e.Fatalf("got completion %+v, want success of request %d", c, id)
		}
	}
	return c
}

// wantEnd returns the remaining completions.
func (e *end) wantEnd() (rest []backend.Completion) {
	e.Helper()
	for c, ok := e.next(); ok; c, ok = e.next() {
		rest = append(rest, c)
	}
	return rest
}

// wantFailure requires the connection to fail, with just these completions.
func (e *end) wantFailure(statuses ...backend.Status) {
	e.Helper()
	rest := e.wantEnd()
	if !slices.EqualFunc(rest, statuses, func(c backend.Completion, s backend.Status) bool { return c.Status == s }) {
		e.Fatalf("got completions %+v, want the statuses %v", rest, statuses)
	}
	if backend.Cause(e.err) == nil {
		e.Fatal("Poll gives no cause")
	}
}

func (e *end) wantMemory(got, want []byte) {
	e.Helper()
	if !bytes.Equal(got, want) {
		e.Fatalf("memory holds %d bytes\n%.40x, want %d bytes\n%.40x", len(got), got, len(want), want)
	}
}

// These build signalled requests. Transfers name farKey and farAddr at the peer.

const (
	farKey  backend.Key = 0xabcdef01
	farAddr uint64      = 0x1122334455667788
)

func work(id backend.RequestID, op backend.Opcode, local backend.Span) backend.WorkRequest {
	return backend.WorkRequest{ID: id, Op: op, Flags: backend.Signaled, Local: local, Key: farKey, RemoteAddr: farAddr}
}

func regMR(id backend.RequestID, key backend.Key, span backend.Span, access backend.Access) backend.WorkRequest {
	return backend.WorkRequest{ID: id, Op: backend.OpRegMR, Flags: backend.Signaled, Local: span, Key: key, Access: access}
}

func localInv(id backend.RequestID, key backend.Key) backend.WorkRequest {
	return backend.WorkRequest{ID: id, Op: backend.OpLocalInv, Flags: backend.Signaled, Key: key}
}

func fenced(r backend.WorkRequest) backend.WorkRequest {
	r.Flags |= backend.Fence
	return r
}

func through(key backend.Key, span backend.Span) backend.Span {
	span.Key = key
	return span
}
