package rdma

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T) backend.Listener {
	l, err := soft.New(soft.Config{}).Listen(netip.MustParseAddrPort("127.0.0.1:0"))
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// plainKeys makes a provider one without remote regions, as the verbs backend is.
type plainKeys struct{ backend.Provider }

func (p plainKeys) Dial(ctx context.Context, addr netip.AddrPort) (backend.Endpoint, error) {
	ep, err := p.Provider.Dial(ctx, addr)
	return plainEndpoint{ep}, err
}

type plainEndpoint struct{ backend.Endpoint }

func (ep plainEndpoint) Info() backend.Info {
	info := ep.Endpoint.Info()
	info.RemoteRegions = false
	return info
}

func (ep plainEndpoint) Open(q backend.Queues) (backend.QueuePair, error) {
	qp, err := ep.Endpoint.Open(q)
	return plainQueuePair{qp}, err
}

type plainQueuePair struct{ backend.QueuePair }

func (qp plainQueuePair) Establish(ctx context.Context, p backend.Params) (backend.Info, error) {
	info, err := qp.QueuePair.Establish(ctx, p)
	info.RemoteRegions = false
	return info, err
}

func lastWord(msg []byte) (int, bool) { return len(msg) - xdr.Unit, true }

// TestEveryForm echoes arguments and a bulk item, each small or large.
func TestEveryForm(t *testing.T) {
	for name, provider := range map[string]backend.Provider{"regions": soft.New(soft.Config{}), "plain keys": plainKeys{soft.New(soft.Config{})}} {
		t.Run(name, func(t *testing.T) {
			for _, head := range []int{4, 20_000} {
				for _, size := range []int{0, 5, 70_001} {
					echo(t, provider, head, size)
				}
			}
		})
	}
}

func echo(t *testing.T, provider backend.Provider, head, size int) {
	atHead := func([]byte) (int, bool) { return head, true }
	server := svcrdma.NewServer(oncrpc.NewMux(oncrpc.Program{Procedures: []oncrpc.Procedure{{
		BulkArg: atHead, Room: func([]byte) oncrpc.Room { return oncrpc.Room{Results: head + xdr.Unit, Bulk: size} },
		Handler: oncrpc.HandlerFunc(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
			reply.Results, reply.Bulk = append(reply.Results, call.Args...), append(reply.Bulk, call.Bulk...)
			return nil
		}),
	}}}), svcrdma.Config{})
	l := listen(t)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	defer serving.Wait()
	defer func() { must(t, server.Shutdown(t.Context())) }()
	c, err := Dial(t.Context(), provider, l.Addr(), Config{})
	must(t, err)
	defer c.Close()

	const calls = 300 // more than a key has variants
	for i := range calls {
		req := oncrpc.Request{Args: xdr.AppendUint32(bytes.Repeat([]byte{byte(i)}, head), uint32(size)), Bulk: bytes.Repeat([]byte{^byte(i)}, size), BulkResult: atHead}
		req.XID = oncrpc.XID(i + 1)
		reply := oncrpc.Reply{Bulk: make([]byte, 0, size)}
		if err := c.Do(t.Context(), &req, &reply, len(req.Args)); err != nil || !bytes.Equal(reply.Results, req.Args) || !bytes.Equal(reply.Bulk, req.Bulk) {
			t.Fatalf("%d and %d bytes come back as %d and %d, %v", head, size, len(reply.Results), len(reply.Bulk), err)
		}
	}
	if st := server.Stats(); (st.ReadChunks == calls && st.ReplyChunks == calls) != (head > defaultInline) || (st.WriteChunks == calls) != (size > 0 && head+size > defaultInline) {
		t.Errorf("%d and %d bytes: %+v", head, size, st)
	}
}

// A peer is a server whose every message the test writes.
type peer struct {
	t      *testing.T
	qp     backend.QueuePair
	memory backend.Memory
	sent   int
}

const peerBuffers = 8

func connect(t *testing.T) (*Conn, *peer) {
	l, p := listen(t), &peer{t: t}
	dialed := make(chan *Conn, 1)
	go func() {
		c, _ := Dial(t.Context(), soft.New(soft.Config{}), l.Addr(), Config{})
		dialed <- c
	}()
	ep, err := l.Accept()
	must(t, err)
	p.qp, err = ep.Open(backend.Queues{Send: peerBuffers, Recv: peerBuffers})
	must(t, err)
	p.memory, err = p.qp.Domain().Alloc(2*peerBuffers*rpcrdma.MinInline, backend.LocalWrite)
	must(t, err)
	for i := range peerBuffers {
		_, err = p.qp.PostRecv([]backend.RecvRequest{{ID: backend.RequestID(i), Local: p.memory.Span(i*rpcrdma.MinInline, rpcrdma.MinInline)}})
		must(t, err)
	}
	_, err = p.qp.Establish(t.Context(), backend.Params{ORD: 1})
	must(t, err)
	c := <-dialed
	if c == nil {
		t.Fatal("cannot connect")
	}
	t.Cleanup(func() { c.Close(); p.qp.Close() })
	return c, p
}

// receive returns the next call's header, which with no change makes a reply's.
func (p *peer) receive() *rpcrdma.Header {
	for completions := make([]backend.Completion, 1); ; {
		_, err := p.qp.Poll(completions)
		must(p.t, err)
		if c := completions[0]; c.Op == backend.OpRecv {
			var h rpcrdma.Header
			_, err := h.Parse(p.memory.Bytes[int(c.ID)*rpcrdma.MinInline:][:c.Length])
			must(p.t, err)
			return &h
		}
	}
}

// post sends msg, as the request says.
func (p *peer) post(wr backend.WorkRequest, msg []byte) {
	offset := (peerBuffers + p.sent) * rpcrdma.MinInline
	p.sent++
	wr.Flags, wr.Local = backend.Signaled, p.memory.Span(offset, copy(p.memory.Bytes[offset:], msg))
	_, err := p.qp.PostSend([]backend.WorkRequest{wr})
	must(p.t, err)
}

// reply sends h, and an RPC reply whose only result is the length of its bulk item.
func (p *peer) reply(h *rpcrdma.Header, xid rpcrdma.XID, length uint32) {
	msg := h.Append(nil)
	for _, word := range []uint32{uint32(xid), 1, 0, 0, 0, 0, length} {
		msg = xdr.AppendUint32(msg, word)
	}
	p.post(backend.WorkRequest{Op: backend.OpSend}, msg)
}

const sinkSize = 4096

// read makes a call that offers a Write chunk.
func read(t *testing.T, c *Conn, xid oncrpc.XID) <-chan error {
	done := make(chan error, 1)
	go func() {
		req := oncrpc.Request{CallHeader: oncrpc.CallHeader{XID: xid}, BulkResult: lastWord}
		done <- c.Do(t.Context(), &req, &oncrpc.Reply{Bulk: make([]byte, 0, sinkSize)}, xdr.Unit)
	}()
	return done
}

func TestBadReplyFailsOnlyItsCall(t *testing.T) {
	for name, tc := range map[string]struct {
		edit func(*rpcrdma.Header)
		want error
	}{
		"none":            {func(*rpcrdma.Header) {}, nil},
		"no credit":       {func(h *rpcrdma.Header) { h.Credits = 0 }, nil},
		"endless credit":  {func(h *rpcrdma.Header) { h.Credits = 1<<32 - 1 }, nil},
		"ERR_CHUNK":       {func(h *rpcrdma.Header) { h.Type, h.Code = rpcrdma.TypeError, rpcrdma.ErrChunk }, rpcrdma.ErrChunk},
		"another version": {func(h *rpcrdma.Header) { h.Version = 2 }, ErrProtocol},
		"no echo":         {func(h *rpcrdma.Header) { h.Chunks.Writes = nil }, errWriteEcho},
		"grown chunk":     {func(h *rpcrdma.Header) { h.Chunks.Writes[0][0].Length++ }, errWriteEcho},
		"shrunk chunk":    {func(h *rpcrdma.Header) { h.Chunks.Writes[0][0].Length-- }, errBulkLength},
		"another key":     {func(h *rpcrdma.Header) { h.Chunks.Writes[0][0].Key++ }, errWriteEcho},
		"no message":      {func(h *rpcrdma.Header) { h.Type = rpcrdma.TypeNoMsg }, ErrProtocol},
		"a Reply chunk":   {func(h *rpcrdma.Header) { h.Chunks.Reply, h.Chunks.HasReply = h.Chunks.Writes[0], true }, errReplyEcho},
		"a Read list": {func(h *rpcrdma.Header) {
			h.Chunks.Reads = []chunk.ReadChunk{{Position: 4, Segments: h.Chunks.Writes[0]}}
		}, errReadList},
	} {
		t.Run(name, func(t *testing.T) {
			c, p := connect(t)
			done, h := read(t, c, 1), p.receive()
			tc.edit(h)
			p.reply(h, 1, sinkSize)
			if err := <-done; !errors.Is(err, tc.want) {
				t.Errorf("got %v, want %v", err, tc.want)
			}
			done = read(t, c, 2)
			p.reply(p.receive(), 2, sinkSize)
			must(t, <-done)
		})
	}
}

func TestStrayMessagesAreIgnored(t *testing.T) {
	c, p := connect(t)
	done, h := read(t, c, 1), p.receive()
	p.post(backend.WorkRequest{Op: backend.OpSend}, []byte{0, 0})
	p.reply(&rpcrdma.Header{XID: 9, Version: rpcrdma.Version1}, 9, 0)
	p.reply(h, 1, sinkSize)
	must(t, <-done)
}

func TestWindowClosesWithItsCall(t *testing.T) {
	c, p := connect(t)
	done, h := read(t, c, 1), p.receive()
	p.reply(h, 1, sinkSize)
	must(t, <-done)
	old := h.Chunks.Writes[0][0]
	p.post(backend.WorkRequest{Op: backend.OpWrite, Key: old.Key, RemoteAddr: old.Offset}, []byte("late"))
	if err := <-read(t, c, 2); !errors.Is(err, oncrpc.ErrClientClosed) {
		t.Errorf("after a late Write: %v", err)
	}
}

func TestCallsKeepWithinTheGrant(t *testing.T) {
	c, p := connect(t)
	var calls []<-chan error
	for xid := range oncrpc.XID(6) {
		calls = append(calls, read(t, c, xid+1))
	}
	for _, round := range []struct{ calls, grant uint32 }{{1, 3}, {3, 1}, {1, 1}, {1, 1}} {
		var headers []*rpcrdma.Header
		for range round.calls {
			headers = append(headers, p.receive())
		}
		c.mu.Lock()
		pending := len(c.pending)
		c.mu.Unlock()
		if pending != int(round.calls) {
			t.Fatalf("%d calls are in progress, want %d", pending, round.calls)
		}
		for _, h := range headers {
			h.Credits = round.grant
			p.reply(h, h.XID, sinkSize)
		}
	}
	for _, done := range calls {
		must(t, <-done)
	}
}
