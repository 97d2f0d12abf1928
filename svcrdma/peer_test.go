package svcrdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	peerReceives = 80
	arenaSize    = 64 << 20
	// untouched fills the memory that is offered for results, and the gaps in it.
	untouched = 0xa5
	gap       = 8
)

// linux is what the Linux client announces.
var linux = rpcrdma.PrivateData{SendSize: 4096, RecvSize: 4096}

// A peer is a client that sends whatever it is told to. It serves the server's
// Reads only while it waits for a message.
type peer struct {
	*rig
	qp           backend.QueuePair
	info         backend.Info
	inbox, arena backend.Memory
	recvSize     int
	used         int // of arena
	xid          uint32
	pending      map[rpcrdma.XID]*call
	close        func()
	// consumed gets each receive buffer whose message has been copied. It starts as repost.
	consumed func(backend.RequestID)
}

func (r *rig) dial(private rpcrdma.PrivateData) *peer {
	r.Helper()
	p, err := r.tryDial(private.RecvSize, backend.Params{PrivateData: private.Append(nil), IRD: 16})
	if err != nil {
		r.Fatal(err)
	}
	return p
}

func (r *rig) tryDial(recvSize int, params backend.Params) (*peer, error) {
	return r.connect(peerReceives, recvSize, params)
}

// connect posts the first receives of the peer's inbox, and no others.
func (r *rig) connect(receives backend.RequestID, recvSize int, params backend.Params) (*peer, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	ep, err := soft.New(soft.Config{}).Dial(ctx, r.listener.Addr())
	if err != nil {
		return nil, err
	}
	p := &peer{rig: r, recvSize: recvSize, pending: make(map[rpcrdma.XID]*call)}
	p.consumed = p.repost
	p.qp, err = ep.Open(backend.Queues{Send: 256, Recv: peerReceives})
	p.must(err)
	hung := time.AfterFunc(2*patience, p.qp.Disconnect)
	p.close = sync.OnceFunc(func() {
		hung.Stop()
		p.qp.Close()
	})
	r.Cleanup(p.close)
	p.inbox, err = p.qp.Domain().Alloc(peerReceives*recvSize, backend.LocalWrite)
	p.must(err)
	p.arena, err = p.qp.Domain().Alloc(arenaSize, backend.LocalWrite|backend.RemoteRead|backend.RemoteWrite)
	p.must(err)
	for i := range receives {
		p.repost(i)
	}
	if p.info, err = p.qp.Establish(ctx, params); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *peer) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

// repost ignores failure, which shows in the next Poll.
func (p *peer) repost(id backend.RequestID) {
	_, _ = p.qp.PostRecv([]backend.RecvRequest{{ID: id, Local: p.inbox.Span(int(id)*p.recvSize, p.recvSize)}})
}

// place copies data to the arena, and returns its offset.
func (p *peer) place(data []byte) int {
	at := p.used
	p.used += copy(p.arena.Bytes[at:], data)
	p.used += copy(p.arena.Bytes[p.used:], bytes.Repeat([]byte{untouched}, gap))
	return at
}

// expose lays data out in segments of the given lengths, and one for any rest.
func (p *peer) expose(data []byte, lengths []int) chunk.Chunk {
	c := chunk.Chunk{}
	add := func(n int) {
		c = append(c, chunk.Segment{Key: p.arena.RKey, Length: uint32(n), Offset: p.arena.Addr + uint64(p.place(data[:n]))})
		data = data[n:]
	}
	for _, n := range lengths {
		add(min(n, len(data)))
	}
	if len(data) > 0 {
		add(len(data))
	}
	return c
}

func (p *peer) offer(lengths []int) chunk.Chunk {
	total := 0
	for _, n := range lengths {
		total += n
	}
	return p.expose(bytes.Repeat([]byte{untouched}, total), lengths)
}

// send ignores failure, which shows in the next Poll.
func (p *peer) send(msg []byte) {
	_, _ = p.qp.PostSend([]backend.WorkRequest{{Op: backend.OpSend, Flags: backend.Signaled, Local: p.arena.Span(p.place(msg), len(msg))}})
}

// A message is what the server sent.
type message struct {
	rpcrdma.Header
	raw, body   []byte
	invalidated backend.Key
}

func (p *peer) receive() (*message, error) {
	for {
		var wc [1]backend.Completion
		if _, err := p.qp.Poll(wc[:]); err != nil {
			return nil, err
		}
		if wc[0].Op != backend.OpRecv || wc[0].Status != backend.StatusOK {
			continue
		}
		m := &message{raw: bytes.Clone(p.inbox.Bytes[int(wc[0].ID)*p.recvSize:][:wc[0].Length]), invalidated: wc[0].Invalidated}
		p.consumed(wc[0].ID)
		var err error
		if m.body, err = m.Parse(m.raw); err != nil || m.Credits == 0 {
			p.Fatalf("the server sent % x: %v", m.raw, err)
		}
		return m, nil
	}
}

// A call describes a call of the test program. Each list of lengths that is not
// nil makes a chunk.
type call struct {
	proc oncrpc.ProcedureNumber
	// The sizes of the small and the bulk argument, and of the two results.
	filler, argument, small, result int
	// readPad puts the argument's padding in its chunk.
	readPad                  bool
	long, read, write, reply []int
	// spoil may change the header, and the RPC message.
	spoil func(h *rpcrdma.Header, rpc []byte) []byte

	header rpcrdma.Header
}

func (c *call) data() (filler, argument []byte) {
	return pattern(make([]byte, c.filler), uint32(c.header.XID)+7), pattern(make([]byte, c.argument), uint32(c.header.XID)+9)
}

func (p *peer) encode(c *call) []byte {
	p.xid++
	c.header = rpcrdma.Header{XID: rpcrdma.XID(p.xid), Version: rpcrdma.Version1, Credits: 128}
	h := &c.header
	filler, argument := c.data()
	rpc := (&oncrpc.CallHeader{XID: oncrpc.XID(p.xid), Program: testProgram, Version: 1, Procedure: c.proc}).Append(nil)
	rpc = xdr.AppendOpaque(xdr.AppendUint32(xdr.AppendUint32(rpc, uint32(c.small)), uint32(c.result)), filler)
	rpc = xdr.AppendUint32(rpc, uint32(c.argument))
	if c.read == nil || c.readPad {
		argument = xdr.AppendFixed(nil, argument)
	}
	if c.read == nil {
		rpc = append(rpc, argument...)
	} else {
		h.Chunks.Reads = []chunk.ReadChunk{{Position: uint32(len(rpc)), Segments: p.expose(argument, c.read)}}
	}
	if c.write != nil {
		h.Chunks.Writes = []chunk.Chunk{p.offer(c.write)}
	}
	if c.reply != nil {
		h.Chunks.Reply, h.Chunks.HasReply = p.offer(c.reply), true
	}
	if c.long != nil {
		h.Chunks.Reads = slices.Insert(h.Chunks.Reads, 0, chunk.ReadChunk{Segments: p.expose(rpc, c.long)})
		h.Type, rpc = rpcrdma.TypeNoMsg, nil
	}
	if c.spoil != nil {
		rpc = c.spoil(h, rpc)
	}
	p.pending[h.XID] = c
	return append(h.Append(nil), rpc...)
}

func (p *peer) start(c call) { p.send(p.encode(&c)) }

// An answer is a reply that agrees with its call.
type answer struct {
	*message
	results []byte
}

// next waits for a reply. Its error is the connection's, the transport's or RPC's.
// A reply that breaks a rule, or that holds a wrong byte, fails the test.
func (p *peer) next() (answer, error) {
	p.Helper()
	m, err := p.receive()
	if err != nil {
		return answer{}, err
	}
	a, c := answer{message: m}, p.pending[m.XID]
	if c == nil {
		p.Fatalf("a reply to XID %d, which is not outstanding", m.XID)
	}
	if delete(p.pending, m.XID); len(p.pending) == 0 {
		p.used = 0
	}
	if m.Type == rpcrdma.TypeError {
		return a, m.Code
	}
	offered := &c.header.Chunks
	if len(m.Chunks.Reads) > 0 || len(m.Chunks.Writes) != len(offered.Writes) || m.Chunks.HasReply != offered.HasReply {
		p.Fatalf("the reply has the lists %+v for %+v", m.Chunks, offered)
	}
	var bulk []byte
	for i := range offered.Writes {
		bulk = append(bulk, p.gather(offered.Writes[i], m.Chunks.Writes[i])...)
	}
	rpc := p.gather(offered.Reply, m.Chunks.Reply)
	if len(rpc) > 0 == (m.Type == rpcrdma.TypeMsg) || len(m.body) > 0 == (m.Type == rpcrdma.TypeNoMsg) {
		p.Fatalf("a reply of type %d has %d bytes inline and %d in its Reply chunk", m.Type, len(m.body), len(rpc))
	}
	xid, results, err := oncrpc.ParseReply(append(rpc, m.body...))
	if rpcrdma.XID(xid) != m.XID {
		p.Fatalf("the RPC reply has XID %d, and its header %d", xid, m.XID)
	}
	if a.results = results; err == nil && c.proc >= procWork && c.proc <= procWait {
		p.must(c.check(results, bulk))
	}
	return a, err
}

func (c *call) check(results, bulk []byte) error {
	filler, argument := c.data()
	want := xdr.AppendUint32(xdr.AppendUint32(nil, crc32.ChecksumIEEE(filler)), crc32.ChecksumIEEE(argument))
	want = xdr.AppendUint32(xdr.AppendOpaque(want, pattern(make([]byte, c.small), uint32(c.header.XID))), uint32(c.result))
	wantBulk := pattern(make([]byte, c.result), ^uint32(c.header.XID))
	if len(c.write) == 0 {
		want, wantBulk = xdr.AppendFixed(want, wantBulk), nil
	}
	if !bytes.Equal(results, want) || !bytes.Equal(bulk, wantBulk) {
		return fmt.Errorf("wrong bytes for %+v: results of %d (want %d), bulk of %d (want %d)", *c, len(results), len(want), len(bulk), len(wantBulk))
	}
	return nil
}

// gather checks the echo rule (RFC 8166, 3.4.6), and that nothing else was written.
func (p *peer) gather(offered, echoed chunk.Chunk) (data []byte) {
	p.Helper()
	if len(offered) != len(echoed) {
		p.Fatalf("offered %v, and got %v", offered, echoed)
	}
	full := true
	for i, o := range offered {
		e := echoed[i]
		if e.Key != o.Key || e.Offset != o.Offset || e.Length > o.Length || !full && e.Length > 0 {
			p.Fatalf("offered %v, and got %v", offered, echoed)
		}
		full = full && e.Length == o.Length
		memory := p.arena.Bytes[o.Offset-p.arena.Addr:][:o.Length+gap]
		if rest := memory[e.Length:]; bytes.Count(rest, []byte{untouched}) != len(rest) {
			p.Fatalf("segment %d was written past the %d bytes that the reply admits to", i, e.Length)
		}
		data = append(data, memory[:e.Length]...)
	}
	return data
}

func (p *peer) try(c call) (answer, error) {
	p.Helper()
	p.start(c)
	return p.next()
}

func (p *peer) do(c call) answer {
	p.Helper()
	a, err := p.try(c)
	p.must(err)
	return a
}

// fullGrant makes calls until the grant has stopped growing, and returns it.
func (p *peer) fullGrant() int {
	p.Helper()
	var grant uint32
	for unchanged := 0; unchanged < 4; unchanged++ {
		if a := p.do(call{}); a.Credits != grant {
			grant, unchanged = a.Credits, 0
		}
	}
	return int(grant)
}

// drain waits for n successful replies.
func (p *peer) drain(n int) {
	p.Helper()
	for range n {
		_, err := p.next()
		p.must(err)
	}
}

func (p *peer) wantClosed() {
	p.Helper()
	if a, err := p.next(); !errors.Is(err, backend.ErrClosed) {
		p.Fatalf("got %+v and %v, want the connection closed", a.message, err)
	}
}
