package backendtest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
)

const (
	// readDepth is the ORD and IRD that both ends ask for.
	readDepth = 8

	remote = backend.LocalWrite | backend.RemoteRead | backend.RemoteWrite
)

var (
	roomy  = backend.Queues{Send: 128, Recv: 32}
	params = backend.Params{ORD: readDepth, IRD: readDepth}
)

// A fabric is the provider under test, within one test.
type fabric struct {
	tester
	provider backend.Provider
	addr     netip.Addr
	patience time.Duration // bounds every wait
}

func (f fabric) run(name string, test func(fabric)) {
	f.subtest(name, func(t tester) { test(fabric{t, f.provider, f.addr, f.patience}) })
}

func (f fabric) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fabric) wantErr(what string, got, want error) {
	f.Helper()
	if !errors.Is(got, want) {
		f.Fatalf("%s: got error %v, want %v", what, got, want)
	}
}

func (f fabric) wantBytes(what string, got, want []byte) {
	f.Helper()
	if bytes.Equal(got, want) {
		return
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	f.Fatalf("%s: %d bytes differ from the %d wanted, first at %d", what, len(got), len(want), i)
}

func (f fabric) context() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), f.patience)
	f.Cleanup(cancel)
	return ctx
}

// await returns the next value of c.
func await[T any](f fabric, what string, c <-chan T) T {
	f.Helper()
	timer := time.NewTimer(f.patience)
	defer timer.Stop()
	select {
	case v := <-c:
		return v
	case <-timer.C:
		f.Fatalf("timed out waiting for %s", what)
		panic("unreachable")
	}
}

// fill gives b contents that depend on seed.
func fill(b []byte, seed int) []byte {
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b) // never fails
	return b
}

func (f fabric) listen() backend.Listener {
	f.Helper()
	l, err := f.provider.Listen(netip.AddrPortFrom(f.addr, 0))
	f.must(err)
	f.Cleanup(func() { l.Close() })
	return l
}

func (f fabric) accept(l backend.Listener) backend.Endpoint {
	f.Helper()
	defer time.AfterFunc(f.patience, func() { l.Close() }).Stop()
	ep, err := l.Accept()
	f.must(err)
	return ep
}

func (f fabric) dial(l backend.Listener, q backend.Queues) *end {
	f.Helper()
	ep, err := f.provider.Dial(f.context(), l.Addr())
	f.must(err)
	return f.open(ep, q)
}

// pair returns both ends of a new connection, and polls them.
func (f fabric) pair() (server, client *end) {
	f.Helper()
	server, client = f.connect(f.listen(), roomy)
	server.startPolling()
	return server, client
}

// connect makes a connection whose server has queues q and is not yet polled.
// One message has passed, since on iWARP the side that dials must send first.
func (f fabric) connect(l backend.Listener, q backend.Queues) (server, client *end) {
	f.Helper()
	client = f.dial(l, roomy)
	established := client.establish(f.context(), params)
	server = f.open(f.accept(l), q)
	inbox, hello := server.alloc(8, backend.LocalWrite), client.alloc(8, 0)
	server.recv(0, inbox.Span(0, 8))
	f.must(await(f, "the server's Establish", server.establish(f.context(), params)))
	f.must(await(f, "the client's Establish", established))
	client.startPolling()
	client.post(send(0, hello.Span(0, 8)))

	defer time.AfterFunc(f.patience, server.qp.Disconnect).Stop()
	var first [1]backend.Completion
	_, err := server.qp.Poll(first[:])
	f.must(err)
	if want := (backend.Completion{Op: backend.OpRecv, Length: 8}); first[0] != want {
		f.Fatalf("first completion is %+v, want %+v", first[0], want)
	}
	client.wantDone(0, backend.OpSend)
	return server, client
}

// An end is a queue pair, and the goroutine that polls it.
type end struct {
	fabric
	qp   backend.QueuePair
	info backend.Info

	polling      bool
	sends, recvs chan backend.Completion // closed once Poll has failed
	ended        chan struct{}           // likewise
	err          error                   // what Poll failed with
	closed       bool
}

func (f fabric) open(ep backend.Endpoint, q backend.Queues) *end {
	f.Helper()
	qp, err := ep.Open(q)
	f.must(err)
	const backlog = 4096 // more completions than any test leaves unread
	e := &end{
		fabric: f,
		qp:     qp,
		sends:  make(chan backend.Completion, backlog),
		recvs:  make(chan backend.Completion, backlog),
		ended:  make(chan struct{}),
	}
	f.Cleanup(e.close)
	return e
}

func (e *end) close() {
	if e.closed {
		return
	}
	e.closed = true
	if e.polling {
		e.qp.Disconnect()
		await(e.fabric, "Poll to fail after Disconnect", e.ended)
	}
	if err := e.qp.Close(); err != nil {
		e.Errorf("Close: %v", err)
	}
}

func (e *end) establish(ctx context.Context, p backend.Params) <-chan error {
	done := make(chan error, 1)
	go func() {
		var err error
		e.info, err = e.qp.Establish(ctx, p)
		done <- err
	}()
	return done
}

func (e *end) startPolling() {
	e.polling = true
	go func() {
		defer close(e.ended)
		defer close(e.sends)
		defer close(e.recvs)
		var batch [5]backend.Completion // small, so that completions are left over
		for e.err == nil {
			var n int
			n, e.err = e.qp.Poll(batch[:])
			if (n == 0) != (e.err != nil) {
				e.Errorf("Poll returned %d, %v", n, e.err)
				return
			}
			for _, c := range batch[:n] {
				if c.Op == backend.OpRecv {
					e.recvs <- c
				} else {
					e.sends <- c
				}
			}
		}
	}()
}

func (e *end) alloc(size int, access backend.Access) *backend.Memory {
	e.Helper()
	m, err := e.qp.Domain().Alloc(size, access)
	e.must(err)
	return &m
}

// filled returns memory whose contents depend on seed.
func (e *end) filled(size int, access backend.Access, seed int) *backend.Memory {
	e.Helper()
	m := e.alloc(size, access)
	fill(m.Bytes, seed)
	return m
}

func (e *end) region() backend.Key {
	e.Helper()
	k, err := e.qp.Domain().AllocRegion()
	e.must(err)
	return k
}

func (e *end) post(reqs ...backend.WorkRequest) {
	e.Helper()
	if n, err := e.qp.PostSend(reqs); n != len(reqs) || err != nil {
		e.Fatalf("PostSend took %d of %d requests: %v", n, len(reqs), err)
	}
}

func (e *end) recv(id int, local backend.Span) {
	e.Helper()
	if n, err := e.qp.PostRecv([]backend.RecvRequest{{ID: backend.RequestID(id), Local: local}}); n != 1 || err != nil {
		e.Fatalf("PostRecv returned %d, %v", n, err)
	}
}

func (e *end) next(c <-chan backend.Completion) backend.Completion {
	e.Helper()
	got := await(e.fabric, "a completion", c)
	if got.Op == 0 {
		e.Fatalf("no completion, and Poll returned: %v", e.err)
	}
	return got
}

// wantDone requires the next completion of the send queue to be this success.
func (e *end) wantDone(id int, op backend.Opcode) {
	e.Helper()
	if got := e.next(e.sends); got.ID != backend.RequestID(id) || got.Op != op || got.Status != backend.StatusOK {
		e.Fatalf("got completion %+v, want success of %v %d", got, op, id)
	}
}

// do posts reqs, and requires the signalled ones to succeed in order.
func (e *end) do(reqs ...backend.WorkRequest) {
	e.Helper()
	e.post(reqs...)
	for _, r := range reqs {
		if r.Flags&backend.Signaled != 0 {
			e.wantDone(int(r.ID), r.Op)
		}
	}
}

func (e *end) wantRecv(id, length int) {
	e.Helper()
	want := backend.Completion{ID: backend.RequestID(id), Op: backend.OpRecv, Length: uint32(length)}
	if got := e.next(e.recvs); got != want {
		e.Fatalf("got completion %+v, want %+v", got, want)
	}
}

// wantEnd waits for the connection to end. It returns the unread completions.
func (e *end) wantEnd() (sends, recvs []backend.Completion) {
	e.Helper()
	await(e.fabric, "the connection to end", e.ended)
	e.wantErr("Poll", e.err, backend.ErrClosed)
	for c := range e.sends {
		sends = append(sends, c)
	}
	for c := range e.recvs {
		recvs = append(recvs, c)
	}
	return sends, recvs
}

// wantQuiet hangs up, and requires that no request was left or completed twice.
func (e *end) wantQuiet() {
	e.Helper()
	e.qp.Disconnect()
	if sends, recvs := e.wantEnd(); len(sends)+len(recvs) > 0 {
		e.Fatalf("unexpected completions: %+v %+v", sends, recvs)
	}
}

// wantRefused requires a signalled request to fail, in either way that a bad
// key may. It reports whether the connection is still up.
func (e *end) wantRefused(r backend.WorkRequest) (alive bool) {
	e.Helper()
	n, err := e.qp.PostSend([]backend.WorkRequest{r})
	if n == 0 {
		e.wantErr("PostSend", err, backend.ErrInvalid)
		return true
	}
	if got := e.next(e.sends); got.ID != r.ID || got.Op != r.Op || got.Status == backend.StatusOK {
		e.Fatalf("got completion %+v, want failure of %+v", got, r)
	}
	e.wantEnd()
	if backend.Cause(e.err) == nil {
		e.Errorf("Poll gives no cause after the failure of %+v", r)
	}
	return false
}

// tell passes an empty message to peer. Earlier Writes are then in place.
func (e *end) tell(peer *end) {
	e.Helper()
	const id = 9999
	peer.recv(id, backend.Span{})
	e.do(send(id, backend.Span{}))
	peer.wantRecv(id, 0)
}

// These build signalled requests.

func send(id int, local backend.Span) backend.WorkRequest {
	return backend.WorkRequest{ID: backend.RequestID(id), Op: backend.OpSend, Flags: backend.Signaled, Local: local}
}

func write(id int, local backend.Span, to *backend.Memory, offset int) backend.WorkRequest {
	r := send(id, local)
	r.Op, r.Key, r.RemoteAddr = backend.OpWrite, to.RKey, to.Addr+uint64(offset)
	return r
}

func read(id int, local backend.Span, from *backend.Memory, offset int) backend.WorkRequest {
	r := write(id, local, from, offset)
	r.Op = backend.OpRead
	return r
}

func regMR(id int, key backend.Key, local backend.Span, access backend.Access) backend.WorkRequest {
	r := send(id, local)
	r.Op, r.Key, r.Access = backend.OpRegMR, key, access
	return r
}

func localInv(id int, key backend.Key) backend.WorkRequest {
	r := send(id, backend.Span{})
	r.Op, r.Key = backend.OpLocalInv, key
	return r
}

func unsignalled(r backend.WorkRequest) backend.WorkRequest {
	r.Flags &^= backend.Signaled
	return r
}

func fenced(r backend.WorkRequest) backend.WorkRequest {
	r.Flags |= backend.Fence
	return r
}

// through returns local as seen through a region.
func through(key backend.Key, local backend.Span) backend.Span {
	local.Key = key
	return local
}

// bundle pulls into sink through a region. Only its last request, which has
// the given id, is signalled.
func bundle(id int, key backend.Key, sink backend.Span, from *backend.Memory, offset int) []backend.WorkRequest {
	return []backend.WorkRequest{
		unsignalled(regMR(id+1000, key, sink, backend.LocalWrite)),
		unsignalled(read(id+2000, through(key, sink), from, offset)),
		fenced(localInv(id, key)),
	}
}
