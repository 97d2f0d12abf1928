package svcrdma_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/internal/testing/gsstest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// This file shows one small program what package oncrpc promises, over soft and over TCP.

const (
	// procSwap stores its bulk argument in a file, and returns that as its bulk result.
	// The word that follows the one, plus one, follows the other.
	procSwap oncrpc.ProcedureNumber = 1 + iota
	// procRegister gives the test its backchannel.
	procRegister
	// procWho returns the caller's flavor, user and name. procOnce is cached, and returns the number of runs.
	procWho
	procOnce
)

type contract struct {
	file                  *os.File
	plans, runs, releases atomic.Int32
	kerberos              gsstest.Mechanism
	backchannel           chan *oncrpc.Backchannel
}

type swapTask struct {
	*contract
	size int
}

func (t *swapTask) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	t.plans.Add(1)
	d := xdr.NewDecoder(call.Args)
	t.size = int(d.Uint32())
	return oncrpc.Plan{Room: oncrpc.Room{Results: xdr.Unit, Bulk: t.size, Tail: xdr.Unit}, BulkAt: d.Offset(), Cache: t, Volume: 1}, d.Err()
}

func (*swapTask) Answer(*oncrpc.Call, *oncrpc.Reply) bool { return false }
func (t *swapTask) Release()                              { t.releases.Add(1) }

func (t *swapTask) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	t.runs.Add(1)
	if _, err := t.file.WriteAt(call.Bulk, 0); err != nil {
		return err
	}
	n, err := reply.ReadFile(int(t.file.Fd()), 0, t.size)
	reply.Results = xdr.AppendUint32(reply.Results, uint32(n))
	reply.Tail = xdr.AppendUint32(reply.Tail, binary.BigEndian.Uint32(call.Tail)+1)
	return err
}

// A wire carries RPC messages, as the stream of XDR that they stand for.
type wire interface {
	// send sends head, data and tail. A reply with such data has replyHead bytes before it.
	send(head, data, tail []byte)
	receive(replyHead int) []byte
	// swap sends a message of any size as a whole, and returns the reply.
	swap(msg []byte) []byte
	// wantClosed fails unless the connection ends with no further message.
	wantClosed()
}

type tcpWire struct {
	*testing.T
	net.Conn
}

func (w tcpWire) send(head, data, tail []byte) {
	msg := append(xdr.AppendFixed(head, data), tail...)
	if _, err := w.Write(append(xdr.AppendUint32(nil, 1<<31|uint32(len(msg))), msg...)); err != nil {
		w.Fatal(err)
	}
}

func (w tcpWire) receive(int) []byte {
	var mark uint32
	err := binary.Read(w, binary.BigEndian, &mark)
	msg := make([]byte, mark&^(1<<31))
	if _, rest := io.ReadFull(w, msg); errors.Join(err, rest) != nil {
		w.Fatal(err, rest)
	}
	return msg
}

func (w tcpWire) swap(msg []byte) []byte {
	w.send(msg, nil, nil)
	return w.receive(0)
}

func (w tcpWire) wantClosed() {
	if n, err := w.Read(make([]byte, 1)); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		w.Fatalf("the connection goes on: %d, %v", n, err)
	}
}

// An rdmaWire moves data of a kibibyte or more in chunks.
type rdmaWire struct {
	*peer
	offered []chunk.Chunk
}

func (w *rdmaWire) send(head, data, tail []byte) {
	h := rpcrdma.Header{XID: rpcrdma.XID(binary.BigEndian.Uint32(head)), Version: rpcrdma.Version1, Credits: 128}
	if w.offered = nil; len(data) >= 1024 {
		w.offered = []chunk.Chunk{w.offer([]int{len(data)})}
		h.Chunks.Reads, h.Chunks.Writes, data = []chunk.ReadChunk{{Position: uint32(len(head)), Segments: w.expose(data, nil)}}, w.offered, nil
	}
	w.peer.send(append(xdr.AppendFixed(append(h.Append(nil), head...), data), tail...))
}

func (w *rdmaWire) receive(replyHead int) []byte {
	m, err := w.peer.receive()
	if w.must(err); m.Type != rpcrdma.TypeMsg {
		w.Fatalf("got %+v", m.Header)
	}
	if len(m.Chunks.Writes) == 0 {
		return m.body
	}
	return slices.Concat(m.body[:replyHead], xdr.AppendFixed(nil, w.gather(w.offered[0], m.Chunks.Writes[0])), m.body[replyHead:])
}

// swap also offers a Write chunk, which must stay unused.
func (w *rdmaWire) swap(msg []byte) []byte {
	h := rpcrdma.Header{XID: rpcrdma.XID(binary.BigEndian.Uint32(msg)), Version: rpcrdma.Version1, Credits: 128}
	w.offered = []chunk.Chunk{w.offer([]int{len(msg)})}
	room := w.offer([]int{len(msg) + 256})
	if h.Chunks.Writes, h.Chunks.Reply, h.Chunks.HasReply = w.offered, room, true; len(msg) >= 1024 {
		h.Type, h.Chunks.Reads, msg = rpcrdma.TypeNoMsg, []chunk.ReadChunk{{Segments: w.expose(msg, nil)}}, nil
	}
	w.peer.send(append(h.Append(nil), msg...))
	m, err := w.peer.receive()
	if w.must(err); m.Type == rpcrdma.TypeError || m.Chunks.Writes[0].Len() > 0 {
		w.Fatalf("got %+v", m.Header)
	}
	return append(m.body, w.gather(room, m.Chunks.Reply)...)
}

func overBothTransports(t *testing.T, test func(t *testing.T, c *contract, w wire, hangUp func())) {
	serve := func(t *testing.T) (*contract, *oncrpc.Mux) {
		file, err := os.Create(filepath.Join(t.TempDir(), "file"))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { file.Close() })
		c := &contract{file: file, backchannel: make(chan *oncrpc.Backchannel, 1)}
		c.kerberos.Users = map[string]*oncrpc.User{"ada@LAB": {UID: 1000}}
		cfg := oncrpc.MuxConfig{Kerberos: &c.kerberos}
		return c, cfg.NewMux(oncrpc.Program{Number: testProgram, Version: 1, Procedures: []oncrpc.Procedure{
			procNull: oncrpc.Null(),
			procSwap: {NewTask: func() oncrpc.Task { return &swapTask{contract: c} }},
			procRegister: {Handler: oncrpc.HandlerFunc(func(call *oncrpc.Call, _ *oncrpc.Reply) error {
				c.backchannel <- call.Backchannel()
				return nil
			})},
			procWho: {Inline: true, MaxResults: 64, Handler: oncrpc.HandlerFunc(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
				reply.Results = xdr.AppendOpaque(append(reply.Results, words(uint32(call.Cred.Flavor), uint32(call.Cred.UID))...), call.Cred.Name())
				return nil
			})},
			procOnce: {Cached: true, MaxResults: xdr.Unit, Handler: oncrpc.HandlerFunc(func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
				reply.Results = xdr.AppendUint32(reply.Results, uint32(c.runs.Add(1)))
				return nil
			})},
		}})
	}
	t.Run("soft", func(t *testing.T) {
		c, mux := serve(t)
		r := newRig(t)
		r.serveMux(mux, svcrdma.Config{})
		p := r.dial(linux)
		test(t, c, &rdmaWire{peer: p}, p.close)
	})
	t.Run("tcp", func(t *testing.T) {
		c, mux := serve(t)
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		server := oncrpc.NewServer(mux, oncrpc.ServerConfig{})
		go func() { _ = server.Serve(l) }()
		conn, err := net.Dial("tcp", l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.SetDeadline(time.Now().Add(patience))
		test(t, c, tcpWire{t, conn}, func() { conn.Close() })
		conn.Close()
		if err := server.Shutdown(t.Context()); err != nil || server.Stats().OnLoan != 0 {
			t.Errorf("%v, %+v", err, server.Stats())
		}
	})
}

func callHeader(xid oncrpc.XID, proc oncrpc.ProcedureNumber) []byte {
	return (&oncrpc.CallHeader{XID: xid, Program: testProgram, Version: 1, Procedure: proc}).Append(nil)
}

func success(xid oncrpc.XID) []byte { return words(uint32(xid), 1, 0, 0, 0, 0) }

func wantMessage(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes: %.80x\nwant %d bytes: %.80x", len(got), got, len(want), want)
	}
}

func TestBulkItemsHaveTailsAndHandlersRunOnce(t *testing.T) {
	overBothTransports(t, func(t *testing.T, c *contract, w wire, _ func()) {
		sizes := []int{0, 1, 5, 1023, 1025, 4097, 20_001, 100_002, mebibyte}
		for i, size := range sizes {
			xid, data := oncrpc.XID(i), pattern(make([]byte, size), uint32(i))
			w.send(append(callHeader(xid, procSwap), words(uint32(size))...), data, words(41))
			wantMessage(t, w.receive(oncrpc.ReplyHeaderSize+xdr.Unit), slices.Concat(success(xid), xdr.AppendOpaque(nil, data), words(42)))
		}
		if n := int32(len(sizes)); c.plans.Load() != n || c.runs.Load() != n || c.releases.Load() != n {
			t.Errorf("%d calls took %d plans, %d runs and %d releases", n, c.plans.Load(), c.runs.Load(), c.releases.Load())
		}
	})
}

func TestCallsGoBothWays(t *testing.T) {
	overBothTransports(t, func(t *testing.T, c *contract, w wire, hangUp func()) {
		w.send(callHeader(1, procRegister), nil, nil)
		wantMessage(t, w.receive(0), success(1))
		back, results := <-c.backchannel, make(chan string)
		callBack := func(ctx context.Context, args []byte) {
			res, err := back.Call(ctx, oncrpc.CallHeader{Program: 0x40000000, Version: 1, Procedure: 3}, args)
			if err != nil {
				res = []byte(err.Error())
			}
			results <- string(res)
		}
		// expectCallbacks takes n, and shows that no more are on their way by a call with the same XID.
		expectCallbacks := func(n int) (xids []oncrpc.XID) {
			t.Helper()
			for range n {
				var h oncrpc.CallHeader
				if args, err := h.Parse(w.receive(0)); err != nil || h.Program != 0x40000000 || string(args) != "ping" {
					t.Fatalf("got %+v with %q: %v", h, args, err)
				}
				xids = append(xids, h.XID)
			}
			w.send(callHeader(xids[0], procNull), nil, nil)
			wantMessage(t, w.receive(0), success(xids[0]))
			return xids
		}
		for range 4 {
			go callBack(t.Context(), []byte("ping"))
		}
		for _, credits := range []int{1, 2} {
			for _, xid := range expectCallbacks(credits) {
				w.send(append(success(xid), "pong"...), nil, nil)
				if got := <-results; got != "pong" {
					t.Fatalf("got %q", got)
				}
			}
		}
		expectCallbacks(1)
		if _, isRDMA := w.(*rdmaWire); isRDMA {
			go callBack(t.Context(), make([]byte, 8192))
			if got := <-results; !strings.Contains(got, "inline threshold") {
				t.Errorf("a large callback got %q", got)
			}
		}
		hangUp()
		if got := <-results; got != oncrpc.ErrClientClosed.Error() {
			t.Errorf("after the hang-up: %q", got)
		}
	})
}
