package svcrdma_test

import (
	"bytes"
	"errors"
	"math"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

var nullCall = words(9, 0, 2, uint32(testProgram), 1, 0, 0, 0, 0, 0)

// badHeaders have XID 9. A nil reply means that the message is dropped.
var badHeaders = map[string]struct{ msg, reply []byte }{
	"empty":                {nil, nil},
	"under 28 bytes":       {words(9, 1, 1, 0, 0, 0), nil},
	"DONE":                 {words(9, 1, 1, 3, 0, 0, 0), nil},
	"ERROR":                {words(9, 1, 1, 4, 1, 1, 1), nil},
	"version 2":            {append(words(9, 2, 1, 0, 0, 0, 0), nullCall...), words(9, 2, 64, 4, 1, 1, 1)},
	"version 0":            {append(words(9, 0, 1, 0, 0, 0, 0), nullCall...), words(9, 0, 64, 4, 1, 1, 1)},
	"MSGP":                 {append(words(9, 1, 1, 2, 0, 0, 0, 0, 0), nullCall...), errChunk},
	"unknown type":         {append(words(9, 1, 1, 5, 0, 0, 0), nullCall...), errChunk},
	"NOMSG with no chunk":  {words(9, 1, 1, 1, 0, 0, 0), errChunk},
	"MSG with no call":     {words(9, 1, 1, 0, 0, 0, 0), errChunk},
	"a reply, not a call":  {words(9, 1, 1, 0, 0, 0, 0, 9, 1, 0, 0, 0, 0), errChunk},
	"XIDs that differ":     {append(words(9, 1, 1, 0, 0, 0, 0, 8), nullCall[4:]...), errChunk},
	"Read list cut short":  {words(9, 1, 1, 0, 1, 4, 7, 7), errChunk},
	"Write list cut short": {words(9, 1, 1, 0, 0, 1, 2, 7, 7, 0, 0), errChunk},
	"a huge segment count": {append(words(9, 1, 1, 0, 0, 1, 0x10000001, 7, 7, 0, 0, 0, 0), nullCall...), errChunk},
	"an empty Reply chunk": {append(words(9, 1, 1, 0, 0, 0, 1, 0), nullCall...), errChunk},
	"a boolean of 2":       {append(words(9, 1, 1, 0, 0, 0, 2), nullCall...), errChunk},
}

var errChunk = words(9, 1, 64, 4, 2)

func TestBadHeaders(t *testing.T) {
	for name, test := range badHeaders {
		t.Run(name, func(t *testing.T) {
			p := start(t, svcrdma.Config{}).dial(linux)
			p.fullGrant()
			// More than the receives, so that a receive or a call that leaked would show.
			const times = 2*svcrdma.DefaultCredits + 16
			for range times {
				p.send(test.msg)
				if test.reply != nil {
					m, err := p.receive()
					if p.must(err); !bytes.Equal(m.raw, test.reply) {
						t.Fatalf("got % x, want % x", m.raw, test.reply)
					}
				}
				p.do(call{})
			}
			if got := p.server.Stats().BadMessages; got != times {
				t.Errorf("%d bad messages were counted", got)
			}
		})
	}
}

func spoilReads(f func(l *chunk.Lists)) func(*rpcrdma.Header, []byte) []byte {
	return func(h *rpcrdma.Header, rpc []byte) []byte {
		f(&h.Chunks)
		return rpc
	}
}

func TestBadChunks(t *testing.T) {
	pulled := func(f func(l *chunk.Lists)) call {
		return call{proc: procWork, filler: 16, argument: 5000, read: []int{100}, spoil: spoilReads(f)}
	}
	for name, test := range map[string]struct {
		call call
		want error
		runs bool // the fault shows only once the result's size is known
	}{
		"an unaligned position":        {call: pulled(func(l *chunk.Lists) { l.Reads[0].Position-- }), want: rpcrdma.ErrChunk},
		"a position past the end":      {call: pulled(func(l *chunk.Lists) { l.Reads[0].Position += 4 }), want: rpcrdma.ErrChunk},
		"a position of another item":   {call: pulled(func(l *chunk.Lists) { l.Reads[0].Position -= 20 }), want: rpcrdma.ErrChunk},
		"position zero in a MSG":       {call: pulled(func(l *chunk.Lists) { l.Reads[0].Position = 0 }), want: rpcrdma.ErrChunk},
		"a procedure without an item":  {call: call{proc: procCount, argument: 8, read: []int{}}, want: rpcrdma.ErrChunk},
		"a segment above the limit":    {call: pulled(func(l *chunk.Lists) { l.Reads[0].Segments[0].Length = 2 * mebibyte }), want: rpcrdma.ErrChunk},
		"a Read chunk one byte short":  {call: pulled(func(l *chunk.Lists) { l.Reads[0].Segments[1].Length-- }), want: oncrpc.GarbageArgs},
		"a Read chunk a word too long": {call: pulled(func(l *chunk.Lists) { l.Reads[0].Segments[1].Length += 4 }), want: oncrpc.GarbageArgs},
		"lengths that wrap 32 bits": {call: pulled(func(l *chunk.Lists) {
			l.Reads[0].Segments[0].Length, l.Reads[0].Segments[1].Length = math.MaxUint32, 5001
		}), want: rpcrdma.ErrChunk},
		"overlapping chunks": {call: pulled(func(l *chunk.Lists) {
			l.Reads = append(l.Reads, chunk.ReadChunk{Position: l.Reads[0].Position + 4, Segments: l.Reads[0].Segments})
		}), want: rpcrdma.ErrChunk},
		"a position past a long call": {
			call: call{proc: procWork, argument: 8, long: []int{}, read: []int{}, spoil: spoilReads(func(l *chunk.Lists) { l.Reads[1].Position += 4 })},
			want: rpcrdma.ErrChunk,
		},
		"an inline item cut short": {
			call: call{proc: procWork, argument: 100, spoil: func(_ *rpcrdma.Header, rpc []byte) []byte { return rpc[:len(rpc)-4] }},
			want: oncrpc.GarbageArgs,
		},
		"an unknown procedure":      {call: call{proc: 99, argument: 5000, read: []int{}, write: []int{9}}, want: oncrpc.ProcUnavail},
		"a small Write chunk":       {call{proc: procWork, result: 5000, write: []int{4000, 999}}, rpcrdma.ErrChunk, true},
		"a small Reply chunk":       {call{proc: procWork, small: 5000, result: 8, write: []int{8}, reply: []int{5036}}, rpcrdma.ErrChunk, true},
		"a long reply and no chunk": {call{proc: procWork, result: 5000}, rpcrdma.ErrChunk, true},
	} {
		t.Run(name, func(t *testing.T) {
			p := start(t, svcrdma.Config{}).dial(linux)
			p.start(test.call)
			before := bytes.Clone(p.arena.Bytes[:p.used])
			if _, err := p.next(); !errors.Is(err, test.want) {
				t.Fatalf("got %v, want %v", err, test.want)
			}
			if !bytes.Equal(p.arena.Bytes[:len(before)], before) {
				t.Error("the server wrote to a chunk")
			}
			if ran := p.worked.Load()+p.counted.Load() > 0; ran != test.runs {
				t.Errorf("the handler ran: %v", ran)
			}
			if bundles := p.server.Stats().Bulk.Bundles; bundles > 0 && test.call.long == nil {
				t.Errorf("%d chunks were pulled for a call that is refused", bundles)
			}
			p.do(call{proc: procWork, argument: 5000, read: []int{}})
		})
	}
}

func TestFailedTransferCostsOnlyItsConnection(t *testing.T) {
	for name, c := range map[string]call{
		"a bad key in a Read chunk":   {argument: 9000, read: []int{100}, spoil: spoilReads(func(l *chunk.Lists) { l.Reads[0].Segments[1].Key++ })},
		"a bad offset in a long call": {long: []int{8}, spoil: spoilReads(func(l *chunk.Lists) { l.Reads[0].Segments[1].Offset += arenaSize })},
		"a bad key in a Write chunk":  {result: 9000, write: []int{9000}, spoil: spoilReads(func(l *chunk.Lists) { l.Writes[0][0].Key++ })},
		"an oversized Send":           {argument: 4096},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, svcrdma.Config{})
			other, p := r.dial(linux), r.dial(linux)
			other.do(call{})
			c.proc = procWork
			p.start(c)
			p.wantClosed()
			wait.Eventually(r, "all is given back", func() bool { s := r.server.Stats(); return s.Open == 1 && s.Bulk.OnLoan == 0 })
			if c.write == nil && r.worked.Load() > 0 {
				t.Error("a call ran that had not arrived whole")
			}
			other.do(call{proc: procWork, argument: 9000, read: []int{}})
		})
	}
}

func TestCreditOverrunEndsTheConnection(t *testing.T) {
	const credits = 4
	p := start(t, svcrdma.Config{Credits: credits}).dial(linux)
	for range 2*credits + 1 { // one more than the spare receives take
		p.start(call{proc: procWait})
	}
	p.wantClosed()
}

func TestPeerThatServesNoReadsIsRefused(t *testing.T) {
	r := start(t, svcrdma.Config{})
	if _, err := r.tryDial(4096, backend.Params{}); !errors.Is(err, backend.ErrRejected) {
		t.Fatalf("got %v, want a rejection", err)
	}
}

// Whatever a message holds, it earns at most one reply, or costs its connection.
func FuzzMessage(f *testing.F) {
	for _, test := range badHeaders {
		f.Add(test.msg)
	}
	work := words(9, 0, 2, uint32(testProgram), 1, uint32(procWork), 0, 0, 0, 0, 5000, 300, 0, 64)
	f.Add(append(words(9, 1, 1, 0, 1, 56, 7, 64, 0, 0, 0, 1, 1, 7, 300, 0, 100, 0, 1, 1, 7, 6000, 0, 1000), work...))
	f.Add(words(9, 1, 1, 1, 1, 0, 7, 64, 0, 0, 0, 0, 0))
	f.Fuzz(func(t *testing.T, msg []byte) {
		p := start(t, svcrdma.Config{}).dial(linux)
		// Key 7 stands for the peer's memory, which the fuzzer could not guess.
		var h rpcrdma.Header
		if body, err := h.Parse(msg); err == nil && h.Type <= rpcrdma.TypeNoMsg {
			chunks := append([]chunk.Chunk{h.Chunks.Reply}, h.Chunks.Writes...)
			for _, c := range h.Chunks.Reads {
				chunks = append(chunks, c.Segments)
			}
			for _, c := range chunks {
				for i := range c {
					if c[i].Key == 7 {
						c[i].Key, c[i].Offset = p.arena.RKey, c[i].Offset%mebibyte+p.arena.Addr+mebibyte
					}
				}
			}
			msg = append(h.Append(nil), body...)
		}
		p.release()
		p.send(msg)
		p.xid = uint32(h.XID)
		p.start(call{})
		for replies := 0; ; replies++ {
			m, err := p.receive()
			if err != nil || m.XID == h.XID+1 {
				return
			}
			if m.XID != h.XID || replies > 0 {
				t.Fatalf("an unsolicited message: % x", m.raw)
			}
		}
	})
}
