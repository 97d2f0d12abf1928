package oncrpc

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// clientPair returns a client and the socket at its other end.
func clientPair(t *testing.T, network string, config ClientConfig) (*Client, net.Conn) {
	t.Helper()
	address := "127.0.0.1:0"
	if network == "unix" {
		address = filepath.Join(t.TempDir(), "s")
	}
	l, err := net.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	near, err := net.Dial(network, l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	far, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	c := NewClient(near, config)
	t.Cleanup(func() { c.Close(); far.Close() })
	return c, far
}

func clientStart(ctx context.Context, c *Client, req *Request, reply *Reply) <-chan error {
	done := make(chan error, 1)
	go func() { done <- c.Do(ctx, req, reply) }()
	return done
}

func clientReadCall(t *testing.T, peer net.Conn) (XID, []byte) {
	t.Helper()
	var mark uint32
	if err := binary.Read(peer, binary.BigEndian, &mark); err != nil {
		t.Fatal(err)
	}
	msg := make([]byte, mark&^lastFragment)
	if _, err := io.ReadFull(peer, msg); err != nil {
		t.Fatal(err)
	}
	var h CallHeader
	args, err := h.Parse(msg)
	if err != nil {
		t.Fatal(err)
	}
	return h.XID, args
}

func clientAnswer(xid XID, results []byte) []byte {
	return append(appendReplyHeader(nil, xid, opaqueAuth{}, nil), results...)
}

// clientFrame marks msg as a record, in fragments of at most size bytes.
func clientFrame(msg []byte, size int) (record []byte) {
	for ; len(msg) > size; msg = msg[size:] {
		record = append(xdr.AppendUint32(record, uint32(size)), msg[:size]...)
	}
	return append(xdr.AppendUint32(record, lastFragment|uint32(len(msg))), msg...)
}

func clientBulkAt(offset int) func([]byte) (int, bool) {
	return func([]byte) (int, bool) { return offset, true }
}

func clientPattern(n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte(i ^ i>>8)
	}
	return data
}

func TestClientMovesBulkItems(t *testing.T) {
	for _, network := range []string{"tcp", "unix"} {
		c, peer := clientPair(t, network, ClientConfig{})
		for _, tc := range []struct{ prefix, size, fragment int }{
			{0, 0, 100}, {8, 1, 1}, {8, 989, 7}, {8, 70001, 4099}, {2048, 5001, 1000}, {4, 1 << 20, 2 << 20},
		} {
			data := clientPattern(tc.size)
			args := xdr.AppendUint32(clientPattern(tc.prefix), uint32(tc.size))
			sink := make([]byte, tc.size+1)
			reply := Reply{Bulk: sink}
			done := clientStart(t.Context(), c, &Request{Args: args, Bulk: data, BulkResult: clientBulkAt(tc.prefix)}, &reply)
			xid, got := clientReadCall(t, peer)
			if !bytes.Equal(got, xdr.AppendOpaque(clientPattern(tc.prefix), data)) {
				t.Fatalf("%s %+v: the arguments arrived changed", network, tc)
			}
			_, _ = peer.Write(clientFrame(clientAnswer(xid, got), tc.fragment))
			if err := <-done; err != nil || !bytes.Equal(reply.Results, args) || !bytes.Equal(reply.Bulk, data) || &reply.Bulk[:1][0] != &sink[0] {
				t.Fatalf("%s %+v: got %d and %d bytes, %v", network, tc, len(reply.Results), len(reply.Bulk), err)
			}
		}
	}
}

func TestClientMatchesRepliesInAnyOrder(t *testing.T) {
	c, peer := clientPair(t, "tcp", ClientConfig{})
	var replies [16]Reply
	var done []<-chan error
	var answers []byte
	for i := range replies {
		done = append(done, clientStart(t.Context(), c, &Request{Args: xdr.AppendUint32(nil, uint32(i))}, &replies[i]))
		xid, args := clientReadCall(t, peer)
		ownCall := (&CallHeader{XID: xid}).Append(nil)
		answers = bytes.Join([][]byte{clientFrame(ownCall, 99), clientFrame(clientAnswer(xid, args), 99), answers}, nil)
	}
	_, _ = peer.Write(answers)
	for i := range replies {
		if err := <-done[i]; err != nil || !bytes.Equal(replies[i].Results, xdr.AppendUint32(nil, uint32(i))) {
			t.Errorf("call %d got %x, %v", i, replies[i].Results, err)
		}
	}
}

func TestClientSurvivesBadReplies(t *testing.T) {
	c, peer := clientPair(t, "tcp", ClientConfig{})
	for _, tc := range []struct {
		answer []byte
		want   error
	}{
		{appendReplyHeader(nil, 7, opaqueAuth{}, ProcUnavail), ProcUnavail},
		{appendReplyHeader(nil, 7, opaqueAuth{}, AuthTooWeak), AuthTooWeak},
		{clientAnswer(7, nil)[:12], ErrMalformed},
		{clientAnswer(7, xdr.AppendOpaque(nil, clientPattern(5000))), ErrMalformed}, // more than the buffer holds
		{clientAnswer(7, xdr.AppendUint32(nil, uint32(8))), ErrMalformed},           // less than announced
		{clientAnswer(7, xdr.AppendOpaque(nil, "fine")), nil},
	} {
		done := clientStart(t.Context(), c, &Request{CallHeader: CallHeader{XID: 7}, BulkResult: clientBulkAt(0)}, &Reply{Bulk: make([]byte, 16)})
		clientReadCall(t, peer)
		_, _ = peer.Write(clientFrame(tc.answer, 64))
		if err := <-done; !errors.Is(err, tc.want) {
			t.Errorf("got %v, want %v", err, tc.want)
		}
	}
}

func TestClientBoundsRecords(t *testing.T) {
	for name, stream := range map[string][]byte{
		"one fragment":    xdr.AppendUint32(nil, ^uint32(0)),
		"many fragments":  clientFrame(make([]byte, 5000), 100),
		"empty fragments": make([]byte, 5000),
	} {
		c, peer := clientPair(t, "tcp", ClientConfig{MaxReply: 4096})
		done := clientStart(t.Context(), c, &Request{}, &Reply{})
		clientReadCall(t, peer)
		_, _ = peer.Write(stream)
		if err := <-done; !errors.Is(err, ErrClientClosed) || !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestClientGivesUpABufferThatIsBeingFilled(t *testing.T) {
	const size = 4 * clientReadAhead
	near, peer := net.Pipe()
	c := NewClient(near, ClientConfig{})
	defer c.Close()
	ctx, cancel := context.WithCancel(t.Context())
	sink, data := make([]byte, size+1), clientPattern(size+1)
	done := clientStart(ctx, c, &Request{BulkResult: clientBulkAt(0)}, &Reply{Bulk: sink})
	xid, _ := clientReadCall(t, peer)
	record := clientFrame(clientAnswer(xid, xdr.AppendOpaque(nil, data)), 1<<20)
	_, _ = peer.Write(record[:size/2])
	cancel()
	if err := <-done; !errors.Is(err, context.Canceled) || !bytes.Equal(sink[:size/4], data[:size/4]) {
		t.Fatalf("got %v, or the data went elsewhere", err)
	}
	clear(sink)
	_, _ = peer.Write(record[size/2:])
	if bytes.Count(sink, []byte{0}) != len(sink) {
		t.Error("the buffer was written after the call had returned")
	}

	reply := Reply{Bulk: sink}
	done = clientStart(t.Context(), c, &Request{BulkResult: clientBulkAt(0)}, &reply)
	xid, _ = clientReadCall(t, peer)
	_, _ = peer.Write(clientFrame(clientAnswer(xid, xdr.AppendOpaque(nil, data)), 1<<20))
	if err := <-done; err != nil || !bytes.Equal(reply.Bulk, data) {
		t.Errorf("the next call got %v, and %d bytes", err, len(reply.Bulk))
	}
}

func TestClientCancellation(t *testing.T) {
	t.Run("before the reply", func(t *testing.T) {
		c, peer := clientPair(t, "tcp", ClientConfig{})
		ctx, cancel := context.WithCancel(t.Context())
		sink := make([]byte, 4)
		done := clientStart(ctx, c, &Request{BulkResult: clientBulkAt(0)}, &Reply{Bulk: sink})
		late, _ := clientReadCall(t, peer)
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
		done = clientStart(t.Context(), c, &Request{}, &Reply{})
		xid, _ := clientReadCall(t, peer)
		_, _ = peer.Write(append(clientFrame(clientAnswer(late, xdr.AppendOpaque(nil, "late")), 99), clientFrame(clientAnswer(xid, nil), 99)...))
		if err := <-done; err != nil || sink[0] != 0 {
			t.Errorf("the next call got %v, and the cancelled one's buffer holds %q", err, sink)
		}
	})
	t.Run("within the call", func(t *testing.T) {
		// A pipe has no buffer, so the peer knows how far the client has come.
		near, peer := net.Pipe()
		c := NewClient(near, ClientConfig{})
		defer c.Close()
		ctx, cancel := context.WithCancel(t.Context())
		done := clientStart(ctx, c, &Request{}, &Reply{})
		_, _ = peer.Read(make([]byte, 1))
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		if err := c.Do(t.Context(), &Request{}, &Reply{}); !errors.Is(err, ErrClientClosed) {
			t.Errorf("the next call got %v", err)
		}
	})
	t.Run("within the reply", func(t *testing.T) {
		near, peer := net.Pipe()
		c := NewClient(near, ClientConfig{})
		defer c.Close()
		ctx, cancel := context.WithCancel(t.Context())
		sink := make([]byte, 9000)
		done := clientStart(ctx, c, &Request{BulkResult: clientBulkAt(0)}, &Reply{Bulk: sink})
		xid, _ := clientReadCall(t, peer)
		record := clientFrame(clientAnswer(xid, xdr.AppendOpaque(nil, clientPattern(9000))), 1<<20)
		_, _ = peer.Write(record[:2000])
		_, _ = peer.Write(record[2000:3000])
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		_, _ = peer.Write(record[3000:])
		done = clientStart(t.Context(), c, &Request{}, &Reply{})
		xid, _ = clientReadCall(t, peer)
		_, _ = peer.Write(clientFrame(clientAnswer(xid, nil), 99))
		if err := <-done; err != nil || !bytes.Equal(sink, make([]byte, 9000)) {
			t.Errorf("the next call got %v, or the cancelled one's buffer has changed", err)
		}
	})
}

func TestClientOneWayDuplicateAndClose(t *testing.T) {
	c, peer := clientPair(t, "tcp", ClientConfig{})
	req := &Request{CallHeader: CallHeader{XID: 9}}
	if err := c.Do(t.Context(), req, nil); err != nil {
		t.Fatal(err)
	}
	clientReadCall(t, peer)
	done := clientStart(t.Context(), c, req, &Reply{})
	clientReadCall(t, peer)
	if err := c.Do(t.Context(), req, &Reply{}); err == nil {
		t.Error("two calls in progress share an XID")
	}
	c.Close()
	if err := <-done; !errors.Is(err, ErrClientClosed) {
		t.Errorf("got %v", err)
	}
}

func TestClientRetransmitsDatagrams(t *testing.T) {
	peer, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer peer.Close()
	conn, err := net.Dial("udp", peer.LocalAddr().String())
	if err != nil {
		t.Fatal(err)
	}
	c := NewClient(conn, ClientConfig{Retransmit: 5 * time.Millisecond})
	defer c.Close()

	reply := Reply{Bulk: make([]byte, 8)}
	done := clientStart(t.Context(), c, &Request{BulkResult: clientBulkAt(0)}, &reply)
	first, second := make([]byte, 100), make([]byte, 100)
	_, _, _ = peer.ReadFrom(first)
	_, from, _ := peer.ReadFrom(second)
	if !bytes.Equal(first, second) {
		t.Fatalf("sent %x, then %x", first, second)
	}
	answer := clientAnswer(XID(binary.BigEndian.Uint32(first)), xdr.AppendOpaque(nil, "hello"))
	_, _ = peer.WriteTo(answer[:10], from)
	_, _ = peer.WriteTo(answer, from)
	if err := <-done; err != nil || string(reply.Bulk) != "hello" {
		t.Errorf("got %q, %v", reply.Bulk, err)
	}

	peer.Close()
	if err := c.Do(t.Context(), &Request{}, &reply); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a closed port gave %v", err)
	}
}

// FuzzClientRecords checks that any stream stays within the bounds, and that a
// reply reads the same in fragments as in one piece.
func FuzzClientRecords(f *testing.F) {
	f.Add(xdr.AppendOpaque(nil, "data"), uint16(3), uint8(0))
	f.Add(xdr.AppendOpaque(make([]byte, 8), clientPattern(2000)), uint16(500), uint8(8))
	f.Add(clientFrame(clientPattern(100), 9), uint16(0), uint8(200))
	f.Fuzz(func(t *testing.T, data []byte, fragment uint16, offset uint8) {
		newCall := func() *clientCall {
			return &clientCall{request: Request{BulkResult: clientBulkAt(int(offset))}, reply: Reply{Bulk: make([]byte, 0, 3000)}}
		}
		read := func(stream []byte, limit int) (Reply, error) {
			record, err := appendRecord(nil, bufio.NewReader(bytes.NewReader(stream)), limit)
			call := newCall()
			if err == nil {
				err = call.store(record)
			}
			return call.reply, err
		}
		if got, _ := read(data, 200); len(got.Results) > 200 || cap(got.Bulk) != 3000 {
			t.Fatalf("a raw stream gave %d bytes of results, and moved its bulk buffer", len(got.Results))
		}
		whole := newCall()
		want := whole.store(data)
		got, err := read(clientFrame(data, int(fragment)+1), 5*len(data)+4)
		if !errors.Is(err, want) || err == nil && (!bytes.Equal(got.Results, whole.reply.Results) || !bytes.Equal(got.Bulk, whole.reply.Bulk)) {
			t.Fatalf("in fragments: %v, %v; whole: %v, %v", got, err, whole.reply, want)
		}
	})
}
