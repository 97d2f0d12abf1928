package svcrdma_test

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const mebibyte = 1 << 20

func words(values ...uint32) (b []byte) {
	for _, v := range values {
		b = xdr.AppendUint32(b, v)
	}
	return b
}

func segments(n, length int) []int { return slices.Repeat([]int{length}, n) }

func TestNullOnTheWire(t *testing.T) {
	p := start(t, svcrdma.Config{}).dial(linux)
	if want := []byte{0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3}; !bytes.Equal(p.info.PrivateData, want) {
		t.Errorf("private data % x, want % x", p.info.PrivateData, want)
	}
	p.send(words(77, 1, 128, 0, 0, 0, 0, 77, 0, 2, uint32(testProgram), 1, 0, 0, 0, 0, 0))
	m, err := p.receive()
	p.must(err)
	if want := words(77, 1, 7, 0, 0, 0, 0, 77, 1, 0, 0, 0, 0); !bytes.Equal(m.raw, want) {
		t.Errorf("reply % x, want % x", m.raw, want)
	}
}

func TestChunks(t *testing.T) {
	type used struct{ read, write, reply uint64 }
	for _, test := range []struct {
		name string
		call call
		used used
	}{
		{"all inline", call{filler: 3, argument: 101, small: 5, result: 203}, used{}},
		{"Read chunk without its pad", call{argument: 4097, read: []int{}}, used{read: 1}},
		{"Read chunk with its pad", call{argument: 4097, read: []int{}, readPad: true}, used{read: 1}},
		{"Read chunk with a pad segment", call{argument: 4097, read: []int{4097}, readPad: true}, used{read: 1}},
		{"Read chunk with empty segments", call{argument: 900, read: []int{0, 1, 0, 0, 899, 0}}, used{read: 1}},
		{"Read chunk of no bytes", call{read: []int{0}}, used{}},
		{"Read chunk of more segments than ORD", call{argument: mebibyte, read: segments(128, 8192)}, used{read: 1}},
		{"Write chunk", call{result: mebibyte, write: segments(9, 128<<10)}, used{write: 1}},
		{"Write chunk of pages", call{result: 200 * 4096, write: segments(200, 4096)}, used{write: 1}},
		{"Write chunk with Linux's pad segment", call{result: 4099, write: []int{4099, 4}}, used{write: 1}},
		{"Write chunk, unused", call{write: []int{4096, 4}}, used{}},
		{"Write chunk of no segments", call{result: 99, write: []int{}}, used{}},
		{"Reply chunk", call{small: 9001, reply: []int{120, 9000, 4}}, used{reply: 1}},
		{"Reply chunk with the bulk result", call{small: 1, result: 5001, reply: []int{1, 2, 8000}}, used{reply: 1}},
		{"Reply chunk, unused", call{small: 10, reply: []int{9000}}, used{}},
		{"Write and Reply chunks", call{small: 5000, result: 70001, write: []int{70004}, reply: []int{5044}}, used{write: 1, reply: 1}},
		{"position zero", call{filler: 9001, argument: 7, long: []int{3, 5000}}, used{read: 1}},
		{"position zero and a Read chunk", call{filler: 9001, argument: 70001, long: []int{}, read: []int{9}}, used{read: 2}},
		{"every chunk", call{
			filler: 5000, argument: 70001, small: 6000, result: 80003,
			long: []int{41}, read: []int{1, 2}, write: []int{3, 80000}, reply: []int{7, 7000},
		}, used{2, 1, 1}},
		{"a second Write chunk", call{result: 50, write: []int{64}, spoil: func(h *rpcrdma.Header, rpc []byte) []byte {
			s := h.Chunks.Writes[0][0]
			h.Chunks.Writes = append(h.Chunks.Writes, chunk.Chunk{{Key: s.Key, Offset: s.Offset + 52, Length: 12}})
			return rpc
		}}, used{write: 1}},
	} {
		t.Run(test.name, func(t *testing.T) {
			r := start(t, svcrdma.Config{})
			test.call.proc = procWork
			r.dial(linux).do(test.call)
			s := r.server.Stats()
			if got := (used{s.ReadChunks, s.WriteChunks, s.ReplyChunks}); got != test.used || s.Bulk.Bundles != test.used.read {
				t.Errorf("used %+v and %d bundles, want %+v", got, s.Bulk.Bundles, test.used)
			}
		})
	}
}

// The peer's receives are exactly as large as it says, so an oversized Send
// would end the connection.
func TestReplyThreshold(t *testing.T) {
	for name, test := range map[string]struct {
		private        []byte
		server, wanted int
	}{
		"no private data":    {nil, 4096, 1024},
		"foreign data":       {[]byte("something else"), 4096, 1024},
		"a smaller client":   {rpcrdma.PrivateData{SendSize: 4096, RecvSize: 2048}.Append(nil), 4096, 2048},
		"a smaller server":   {rpcrdma.PrivateData{SendSize: 8192, RecvSize: 8192}.Append(nil), 4096, 4096},
		"both larger, a pad": {append(rpcrdma.PrivateData{SendSize: 8192, RecvSize: 8192}.Append(nil), make([]byte, 48)...), 16384, 8192},
	} {
		t.Run(name, func(t *testing.T) {
			p, err := start(t, svcrdma.Config{InlineSize: test.server}).tryDial(test.wanted, backend.Params{PrivateData: test.private, IRD: 1})
			if err != nil {
				t.Fatal(err)
			}
			const header = rpcrdma.MinHeaderSize + 20 // with a Reply chunk of one segment
			fits := test.wanted - header - oncrpc.ReplyHeaderSize - workResults
			if a := p.do(call{proc: procWork, result: fits, reply: []int{20000}}); len(a.raw) != test.wanted {
				t.Errorf("the largest inline reply came as a Send of %d bytes", len(a.raw))
			}
			if a := p.do(call{proc: procWork, result: fits + 1, reply: []int{20000}}); a.Type != rpcrdma.TypeNoMsg {
				t.Errorf("a reply above the threshold has type %d", a.Type)
			}
		})
	}
}

func TestRemoteInvalidation(t *testing.T) {
	for name, test := range map[string]struct {
		accepts, off, twoKeys, refused, want bool
	}{
		"one key":              {accepts: true, want: true},
		"the client says no":   {},
		"the server is told":   {accepts: true, off: true},
		"a shared pad segment": {accepts: true, twoKeys: true},
		"never with an error":  {accepts: true, refused: true},
	} {
		t.Run(name, func(t *testing.T) {
			private := linux
			private.RemoteInvalidate = test.accepts
			p := start(t, svcrdma.Config{NoRemoteInvalidation: test.off}).dial(private)
			key, err := p.qp.Domain().AllocRegion()
			p.must(err)
			key = key.Next()
			_, err = p.qp.PostSend([]backend.WorkRequest{{
				Op: backend.OpRegMR, Key: key, Access: backend.LocalWrite | backend.RemoteWrite, Local: p.arena.Span(0, mebibyte),
			}})
			p.must(err)
			c := call{proc: procWork, result: 5001, write: []int{5001, 4}, spoil: func(h *rpcrdma.Header, rpc []byte) []byte {
				if h.Chunks.Writes[0][0].Key = key; !test.twoKeys {
					h.Chunks.Writes[0][1].Key = key
				}
				return rpc
			}}
			if test.refused {
				c.result = 6000
			}
			a, err := p.try(c)
			if a.message == nil || (err != nil) != test.refused {
				t.Fatal(err)
			}
			if got := a.invalidated == key; got != test.want || !got && a.invalidated != 0 {
				t.Errorf("key %#x was invalidated; the call's is %#x", a.invalidated, key)
			}
		})
	}
}

// Calls of every shape run side by side on one connection, in reused memory.
func TestAnyValidCalls(t *testing.T) {
	p := start(t, svcrdma.Config{}).dial(linux)
	seeded.Check(t, func(t *rapid.T) {
		calls := rapid.SliceOfN(rapid.Custom(validCall), 1, 16).Draw(t, "calls")
		for _, c := range calls {
			p.start(c)
		}
		p.drain(len(calls))
	})
}

func validCall(t *rapid.T) call {
	size := rapid.OneOf(rapid.IntRange(0, 9), rapid.IntRange(0, 5000), rapid.IntRange(30000, 70000))
	split := rapid.SliceOfN(size, 0, 6)
	c := call{
		proc:   procWork + rapid.SampledFrom([]oncrpc.ProcedureNumber{0, 1, 2}).Draw(t, "proc"),
		filler: size.Draw(t, "filler"), argument: size.Draw(t, "argument"),
		small: size.Draw(t, "small"), result: size.Draw(t, "result"),
	}
	// sent and returned are generous sizes of the two Sends.
	sent, returned := 1000+c.filler+c.argument, 500+c.small+c.result
	if rapid.Bool().Draw(t, "read") && c.argument > 0 {
		c.read, c.readPad, sent = append(split.Draw(t, "split"), 0), rapid.Bool().Draw(t, "pad"), sent-c.argument
	}
	if rapid.Bool().Draw(t, "long") || sent > linux.SendSize {
		c.long = append(split.Draw(t, "split"), 0)
	}
	if rapid.Bool().Draw(t, "write") {
		c.write, returned = append(split.Draw(t, "split"), c.result), returned-c.result
	}
	if rapid.Bool().Draw(t, "reply") || returned > linux.RecvSize {
		c.reply = append(split.Draw(t, "split"), returned)
	}
	return c
}
