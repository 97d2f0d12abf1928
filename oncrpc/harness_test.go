package oncrpc

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience is how long a test waits for what must happen.
const patience = 30 * time.Second

const (
	testProgram ProgramNumber = 0x20000001
	testVersion Version       = 3
	maxTestBulk               = 1 << 20
)

// The procedures of a service.
const (
	procNull   ProcedureNumber = iota
	procEcho                   // returns its arguments
	procWhere                  // returns whether its cache answered, which an argument of 1 prevents
	procRead                   // (n, fill byte) returns n such bytes in bulk
	procWrite                  // returns the bulk argument's checksum
	procHold                   // waits for release, or for its context
	procCount                  // cached: returns the number of runs, after a hold if the argument is 1
	procOneWay                 // counts as a run, and has no reply
	procPanic                  // panics
	procFile                   // (n, offset, mishap) returns that range of the service's file in bulk
	procWorker                 // procRead, on a worker
	procMissing
)

// A service is the program that the tests call.
type service struct {
	runs, held, cancelled atomic.Int32
	released              chan struct{}
	release               func()
	file, spliced         atomic.Int32
}

func newService() *service {
	s := &service{released: make(chan struct{})}
	s.file.Store(-1)
	s.release = sync.OnceFunc(func() { close(s.released) })
	return s
}

func firstWord(args []byte) uint32 {
	d := xdr.NewDecoder(args)
	return d.Uint32()
}

// checksum is zero for data that is all zeros.
func checksum(data []byte) uint32 { return ^crc32.Update(^uint32(0), crc32.IEEETable, data) }

func (s *service) hold(call *Call) {
	s.held.Add(1)
	defer s.held.Add(-1)
	select {
	case <-s.released:
	case <-call.Context().Done():
		s.cancelled.Add(1)
	}
}

func readRoom(args []byte) Room {
	return Room{Results: 4, Bulk: int(min(firstWord(args), maxTestBulk))}
}

func serveRead(call *Call, reply *Reply) error {
	if len(call.Args) < 8 {
		return GarbageArgs
	}
	reply.Bulk = reply.Bulk[:cap(reply.Bulk)]
	for n := copy(reply.Bulk, call.Args[7:8]); n < len(reply.Bulk); {
		n += copy(reply.Bulk[n:], reply.Bulk[:n])
	}
	reply.Results = xdr.AppendUint32(reply.Results, uint32(len(reply.Bulk)))
	return nil
}

func (s *service) program() Program {
	type handler = HandlerFunc
	return Program{Name: "test", Number: testProgram, Version: testVersion, Procedures: []Procedure{
		procNull: Null(),
		procEcho: {Name: "ECHO", Inline: true, MaxResults: 64, Handler: handler(func(call *Call, reply *Reply) error {
			reply.Results = xdr.AppendFixed(reply.Results, call.Args)
			return nil
		})},
		procWhere: {Name: "WHERE", NewTask: func() Task { return where{} }},
		procRead:  {Name: "READ", Inline: true, Room: readRoom, Handler: handler(serveRead)},
		procWrite: {
			Name: "WRITE", Inline: true, Cached: true, MaxResults: 4,
			BulkArg: func([]byte) (int, bool) { return 0, true },
			Handler: handler(func(call *Call, reply *Reply) error {
				s.runs.Add(1)
				reply.Results = xdr.AppendUint32(reply.Results, checksum(call.Bulk))
				return nil
			}),
		},
		procHold: {Name: "HOLD", Handler: handler(func(call *Call, _ *Reply) error {
			s.hold(call)
			return nil
		})},
		procCount: {Name: "COUNT", Cached: true, MaxResults: 4, Handler: handler(func(call *Call, reply *Reply) error {
			reply.Results = xdr.AppendUint32(reply.Results, uint32(s.runs.Add(1)))
			if firstWord(call.Args) == 1 {
				s.held.Add(1)
				<-s.released
			}
			return nil
		})},
		procOneWay: {Name: "ONEWAY", Inline: true, Handler: handler(func(*Call, *Reply) error {
			s.runs.Add(1)
			return ErrNoReply
		})},
		procPanic: {Name: "PANIC", Inline: true, Cached: true, Handler: handler(func(*Call, *Reply) error {
			panic("on purpose")
		})},
		procFile:    {Name: "FILE", Room: readRoom, Handler: handler(s.serveFile)},
		procWorker:  {Name: "WORKER", NewTask: func() Task { return onWorker{} }},
		procMissing: {},
	}}
}

type where struct{}

func (w where) Plan(*Call) (Plan, error) { return Plan{Room: Room{Results: 4}, Cache: w}, nil }
func (where) Release()                   {}

func (where) Answer(call *Call, reply *Reply) bool {
	reply.Results = xdr.AppendBool(reply.Results, true)
	return firstWord(call.Args) != 1
}

func (where) ServeRPC(_ *Call, reply *Reply) error {
	reply.Results = xdr.AppendBool(reply.Results, false)
	return nil
}

type onWorker struct{}

func (w onWorker) Plan(call *Call) (Plan, error) {
	return Plan{Room: readRoom(call.Args), Volume: 1, Worker: w}, nil
}
func (onWorker) Go(run func()) bool                      { go run(); return true }
func (onWorker) ServeRPC(call *Call, reply *Reply) error { return serveRead(call, reply) }
func (onWorker) Release()                                {}

// words encodes XDR words.
func words(values ...uint32) (msg []byte) {
	for _, v := range values {
		msg = binary.BigEndian.AppendUint32(msg, v)
	}
	return msg
}

func fromHex(tb testing.TB, text string) []byte {
	tb.Helper()
	data, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

// callOf encodes a call to the service, with AUTH_NONE.
func callOf(xid XID, proc ProcedureNumber, args []byte) []byte {
	return append(words(uint32(xid), 0, 2, uint32(testProgram), uint32(testVersion), uint32(proc), 0, 0, 0, 0), args...)
}

// replyOf encodes a successful reply.
func replyOf(xid XID, results []byte) []byte {
	return append(words(uint32(xid), 1, 0, 0, 0, 0), results...)
}

func recordOf(msg []byte) []byte { return append(words(1<<31|uint32(len(msg))), msg...) }

func filled(n int, fill byte) []byte { return xdr.AppendOpaque(nil, bytes.Repeat([]byte{fill}, n)) }

// A logBuffer collects log lines.
type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

func (b *logBuffer) has(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Contains(b.text.String(), text)
}

// A rig is a service on a loopback port. When its test ends, it checks that the
// server shuts down with nothing open or on loan.
type rig struct {
	*service
	tb     testing.TB
	mux    *Mux
	server *Server
	addr   string
	// accepted has the server's end of the first connection.
	accepted chan *net.TCPConn
	log      logBuffer
}

func newRig(tb testing.TB, cfg ServerConfig) *rig {
	tb.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	r := &rig{service: newService(), tb: tb, addr: l.Addr().String(), accepted: make(chan *net.TCPConn, 1)}
	cfg.Logger = r.log.logger()
	cfg.StallTimeout = cmp.Or(cfg.StallTimeout, time.Hour) // the default would drop a peer within wait.Patience
	r.mux = MuxConfig{Logger: cfg.Logger}.NewMux(r.program())
	r.server = NewServer(r.mux, cfg)
	served := make(chan error, 1)
	go func() { served <- r.server.Serve(watchedListener{l, r.accepted}) }()
	tb.Cleanup(func() {
		r.shutdown()
		if err := <-served; !errors.Is(err, ErrServerClosed) {
			tb.Errorf("Serve: %v", err)
		}
		if stats := r.server.Stats(); stats.Open != 0 || stats.OnLoan != 0 || r.pipes() != 0 {
			tb.Errorf("after Shutdown: %+v, %d pipes", stats, r.pipes())
		}
	})
	return r
}

type watchedListener struct {
	net.Listener
	first chan *net.TCPConn
}

func (l watchedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil && len(l.first) == 0 {
		l.first <- conn.(*net.TCPConn)
	}
	return conn, err
}

func (r *rig) shutdown() {
	r.release()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := r.server.Shutdown(ctx); err != nil {
		r.tb.Fatalf("Shutdown: %v", err)
	}
}

func (r *rig) awaitLog(text string) {
	r.tb.Helper()
	wait.Eventually(r.tb, "the log says "+text, func() bool { return r.log.has(text) })
}

func (r *rig) awaitHeld(n int32) {
	r.tb.Helper()
	wait.Eventually(r.tb, "the handlers are held", func() bool { return r.held.Load() == n })
}

func (r *rig) awaitOpen(n int) {
	r.tb.Helper()
	wait.Eventually(r.tb, "the number of connections is right", func() bool { return r.server.Stats().Open == n })
}

// A peer speaks raw records.
type peer struct {
	net.Conn
	tb testing.TB
}

func (r *rig) dial() peer { return r.dialFrom(1) }

// dialFrom connects from 127.0.0.host.
func (r *rig) dialFrom(host byte) peer {
	r.tb.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, host)}}
	conn, err := dialer.Dial("tcp", r.addr)
	if err != nil {
		r.tb.Fatal(err)
	}
	r.tb.Cleanup(func() { conn.Close() })
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		r.tb.Fatal(err)
	}
	return peer{conn, r.tb}
}

// onFakeClock runs test where time passes only while all goroutines wait. Its rig
// does not listen, and takes connections from pipe.
func onFakeClock(t *testing.T, cfg ServerConfig, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{service: newService(), tb: t}
		r.server = NewServer(NewMux(r.program()), cfg)
		t.Cleanup(r.shutdown)
		test(r)
	})
}

// pipe connects without a socket, and so without a buffer.
func (r *rig) pipe() peer {
	near, far := net.Pipe()
	r.tb.Cleanup(func() { near.Close() })
	if err := near.SetDeadline(time.Now().Add(patience)); err != nil {
		r.tb.Fatal(err)
	}
	r.server.accept(addressed{far})
	return peer{near, r.tb}
}

// An addressed connection has a peer's address, by which limits count.
type addressed struct{ net.Conn }

func (addressed) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }

func (p peer) write(data []byte) {
	p.tb.Helper()
	_ = p.SetDeadline(time.Now().Add(patience)) // for each exchange; the write fails if this does
	if _, err := p.Write(data); err != nil {
		p.tb.Fatal(err)
	}
}

func (p peer) stopSending() {
	p.tb.Helper()
	if err := p.Conn.(*net.TCPConn).CloseWrite(); err != nil {
		p.tb.Fatal(err)
	}
}

func (p peer) send(xid XID, proc ProcedureNumber, args []byte) {
	p.tb.Helper()
	p.write(recordOf(callOf(xid, proc, args)))
}

// readReply reads a record of one fragment.
func readReply(r io.Reader) ([]byte, error) {
	var mark uint32
	if err := binary.Read(r, binary.BigEndian, &mark); err != nil {
		return nil, err
	}
	if mark>>31 == 0 || mark<<1>>1 > 2*maxTestBulk {
		return nil, errors.New("bad record mark")
	}
	msg := make([]byte, mark<<1>>1)
	_, err := io.ReadFull(r, msg)
	return msg, err
}

func (p peer) receive() []byte {
	p.tb.Helper()
	msg, err := readReply(p)
	if err != nil {
		p.tb.Fatal(err)
	}
	return msg
}

func (p peer) expect(want []byte) {
	p.tb.Helper()
	if got := p.receive(); !bytes.Equal(got, want) {
		p.tb.Fatalf("got %d bytes: %.64x\nwant %d bytes: %.64x", len(got), got, len(want), want)
	}
}

// ping shows that the connection works, and that no other reply is before its own.
func (p peer) ping() {
	p.tb.Helper()
	p.send(0xffff, procNull, nil)
	p.expect(replyOf(0xffff, nil))
}

func (p peer) expectClosed() {
	p.tb.Helper()
	if n, err := p.Read(make([]byte, 1)); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		p.tb.Fatalf("the connection is still open: read %d bytes, %v", n, err)
	}
}
