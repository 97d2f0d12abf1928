package oncrpc

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// sessionFor serves p as procedure 0.
func sessionFor(t *testing.T, p Procedure) *session {
	return openSession(t.Context(), NewMux(Program{Number: testProgram, Version: testVersion, Procedures: []Procedure{p}}), Origin{}, 8)
}

func TestRefusals(t *testing.T) {
	s := openSession(t.Context(), NewMux(newService().program()), Origin{}, 8)
	for _, c := range append(refusals(),
		refusal{name: "header cut short", call: words(1, 0, 2, 7), reply: words(1, 1, 0, 0, 0, 4)},
		refusal{name: "no bulk length", call: callOf(1, procWrite, nil), reply: words(1, 1, 0, 0, 0, 4)},
		refusal{name: "bulk data cut short", call: callOf(1, procWrite, words(5, 0)), reply: words(1, 1, 0, 0, 0, 4)},
	) {
		if got, err := answer(s, c.call); err != nil || !bytes.Equal(got, c.reply) {
			t.Errorf("%s: got %x, %v", c.name, got, err)
		}
	}
}

func TestMismatchNamesAllVersions(t *testing.T) {
	mux := NewMux(Program{Number: testProgram, Version: 4}, Program{Number: 1, Version: 9}, Program{Number: testProgram, Version: 2})
	if got, _ := answer(openSession(t.Context(), mux, Origin{}, 1), callOf(1, 0, nil)); !bytes.Equal(got, words(1, 1, 0, 0, 0, 2, 2, 4)) {
		t.Errorf("got %x", got)
	}
}

func TestNewMuxRejectsAProgramGivenTwice(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
	}()
	NewMux(Program{Number: 1}, Program{Number: 1})
}

func TestHandlerOutcomes(t *testing.T) {
	systemErr := words(1, 1, 0, 0, 0, 5)
	for name, c := range map[string]struct {
		leaves Reply
		err    error
		want   []byte
	}{
		"own memory":           {Reply{Results: words(9, 1), Bulk: []byte{7}}, nil, replyOf(1, words(9, 1, 7<<24))},
		"wrapped status":       {Reply{Results: words(9)}, fmt.Errorf("x: %w", GarbageArgs), words(1, 1, 0, 0, 0, 4)},
		"denial":               {Reply{}, AuthTooWeak, words(1, 1, 1, 1, 5)},
		"other error":          {Reply{}, io.EOF, systemErr},
		"success as an error":  {Reply{}, AcceptStat(0), systemErr},
		"tail":                 {Reply{Results: words(1), Bulk: []byte{7}, Tail: words(8)}, nil, replyOf(1, words(1, 7<<24, 8))},
		"unaligned tail":       {Reply{Tail: []byte{1}}, nil, systemErr},
		"unaligned results":    {Reply{Results: []byte{1}}, nil, systemErr},
		"bulk without length":  {Reply{Bulk: []byte{1}}, nil, systemErr},
		"wrong length":         {Reply{Results: words(2), Bulk: []byte{1}}, nil, systemErr},
		"bulk beyond its room": {Reply{Results: words(9), Bulk: make([]byte, 9)}, nil, systemErr},
	} {
		s := sessionFor(t, Procedure{
			Room:    func([]byte) Room { return Room{Results: 4, Bulk: 8} },
			Handler: HandlerFunc(func(_ *Call, reply *Reply) error { *reply = c.leaves; return c.err }),
		})
		if got, err := answer(s, callOf(1, 0, nil)); err != nil || !bytes.Equal(got, c.want) {
			t.Errorf("%s: got %x, %v", name, got, err)
		}
	}
}

func TestBrokenDeclarationsRefuseTheCall(t *testing.T) {
	for name, c := range map[string]struct {
		Procedure
		want error
	}{
		"Room panics":     {Procedure{Room: func([]byte) Room { panic(1) }}, SystemErr},
		"negative room":   {Procedure{Room: func([]byte) Room { return Room{Bulk: -1} }}, GarbageArgs},
		"huge room":       {Procedure{Room: func([]byte) Room { return Room{Results: 1 << 32} }}, GarbageArgs},
		"BulkArg panics":  {Procedure{BulkArg: func([]byte) (int, bool) { panic(1) }}, SystemErr},
		"negative offset": {Procedure{BulkArg: func([]byte) (int, bool) { return -4, true }}, GarbageArgs},
	} {
		c.Handler = Null().Handler
		reply, _ := answer(sessionFor(t, c.Procedure), callOf(1, 0, words(0)))
		if _, _, err := ParseReply(reply); !errors.Is(err, c.want) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// Whatever the size of the results, the data arrives, and nothing else is touched.
func TestResultsOfEverySizeBesideABulkResult(t *testing.T) {
	const room = 16
	for size := 4; size <= 2*room; size += 4 {
		results := append(bytes.Repeat([]byte{1}, size-4), words(5)...)
		x := newTransfer(sessionFor(t, Procedure{
			Room: func([]byte) Room { return Room{Results: room, Bulk: 6} },
			Handler: HandlerFunc(func(_ *Call, reply *Reply) error {
				reply.Bulk = append(reply.Bulk, "hello"...)
				reply.Results = append(reply.Results, results...)
				return nil
			}),
		}))
		for length := ReplyHeaderSize + refusalSize + 8; length <= ReplyHeaderSize+room+8; length += 4 {
			for _, apart := range [][]byte{nil, make([]byte, 6)} {
				memory := bytes.Repeat([]byte{0xdd}, 100)
				got, err := x.with(rpc.Buffers{Message: memory[:length], Result: apart}).do(rpc.Message{Bytes: callOf(1, 0, nil)})
				reply, result := got.Message, got.Result
				if err != nil || !bytes.Equal(xdr.AppendFixed(bytes.Clone(reply), result), replyOf(1, xdr.AppendFixed(results, "hello"))) ||
					bytes.Count(memory[length:], []byte{0xdd}) != 100-length || apart != nil && string(apart[:5]) != "hello" {
					t.Errorf("results of %d bytes in %d: %x, %x, %v; memory %x", size, length, reply, result, err, memory)
				}
			}
		}
	}
}

func TestNothingIsWrittenPastTheBuffers(t *testing.T) {
	x := newTransfer(sessionFor(t, Procedure{Cached: true, MaxResults: 16, Handler: HandlerFunc(func(call *Call, reply *Reply) error {
		call.Args = append(call.Args, 1)
		reply.Results = append(reply.Results, make([]byte, 16)...)
		return nil
	})}))
	for range 2 { // the second reply comes from the cache
		msg, memory := callOf(1, 0, words(0)), bytes.Repeat([]byte{0xdd}, 64)
		got, _ := x.with(rpc.Buffers{Message: memory[:32]}).do(rpc.Message{Bytes: msg[:40]})
		reply := got.Message
		if len(reply) != 40 || msg[40] != 0 || memory[32] != 0xdd {
			t.Errorf("reply %x, call %x, memory %x", reply, msg, memory)
		}
	}
}

func TestReadChunks(t *testing.T) {
	garbage, stored := words(1, 1, 0, 0, 0, 4), replyOf(1, words(checksum([]byte("hello"))))
	write := callOf(1, procWrite, words(5))
	for _, c := range []struct {
		name           string
		msg            []byte
		position, size int
		want           []byte // nil if the chunk is not eligible
	}{
		{"exact", write, 44, 5, stored},
		{"with padding", write, 44, 8, stored},
		{"one byte short", write, 44, 4, garbage},
		{"part of the padding", write, 44, 6, garbage},
		{"too long", write, 44, 12, garbage},
		{"empty", callOf(1, procWrite, words(0)), 44, 0, replyOf(1, words(0))},
		{"at the length word", write, 40, 5, nil},
		{"past the message", write, 48, 5, nil},
		{"no length word", callOf(1, procWrite, nil), 44, 5, garbage},
		{"no bulk argument", callOf(1, procEcho, words(5)), 44, 5, nil},
		{"refused anyway", callOf(1, procMissing, nil), 4, 5, words(1, 1, 0, 0, 0, 3)},
	} {
		x := newTransfer(openSession(t.Context(), NewMux(newService().program()), Origin{}, 8))
		x.position = c.position
		reply, _ := x.with(rpc.Buffers{Argument: []byte("hello???????")[:c.size], Message: make([]byte, 32)}).do(rpc.Message{Bytes: c.msg, Reduced: true, ChunkSize: c.size})
		got := reply.Message
		if !bytes.Equal(got, c.want) {
			t.Errorf("%s: got %x", c.name, got)
		}
	}
}

func TestExchangeDoesNotAllocate(t *testing.T) {
	x := newTransfer(openSession(t.Context(), NewMux(newService().program()), Origin{}, 16)).with(rpc.Buffers{Message: make([]byte, 8192)})
	for proc, args := range map[ProcedureNumber][]byte{procEcho: words(1), procRead: words(4095, 1), procWrite: filled(4095, 1), procWhere: words(1)} {
		h := CallHeader{Program: testProgram, Version: testVersion, Procedure: proc, Cred: Credential{Flavor: AuthSys, Groups: make([]GID, 16)}}
		msg := append(h.Append(nil), args...)
		call := func() {
			h.XID++
			xdr.AppendUint32(msg[:0], h.XID)
			reply, _ := x.do(rpc.Message{Bytes: msg})
			if _, _, err := ParseReply(reply.Message); err != nil {
				t.Fatal(err)
			}
		}
		for range 100 {
			call()
		}
		if allocs := testing.AllocsPerRun(1000, call); allocs != 0 {
			t.Errorf("procedure %d: %v allocations", proc, allocs)
		}
	}
}

// FuzzExchange takes a call as RDMA would, with a Read chunk unless position is zero.
func FuzzExchange(f *testing.F) {
	f.Add(callOf(1, procWrite, words(5)), uint8(44), uint8(5), false)
	f.Add(callOf(1, procRead, words(5, 1)), uint8(0), uint8(0), true)
	s := newService()
	s.release()
	program := s.program()
	program.Procedures[procPanic] = Null()
	f.Fuzz(func(t *testing.T, msg []byte, position, size uint8, apart bool) {
		mux := NewMux(program)
		x, bulk := newTransfer(openSession(t.Context(), mux, Origin{}, 1)), 0
		x.position, x.provide = int(position), func(n rpc.Needs) rpc.Buffers {
			b := rpc.Buffers{Argument: make([]byte, size), Message: make([]byte, n.Message+xdr.Roundup(n.Result))}
			if bulk = n.Result; apart {
				b.Message, b.Result = b.Message[:n.Message], make([]byte, bulk)
			}
			return b
		}
		got, err := x.do(rpc.Message{Bytes: msg, Reduced: position > 0, ChunkSize: int(size)})
		if errors.Is(err, ErrNoReply) || errors.Is(err, rpc.ErrNotCall) || errors.Is(err, errIneligible) {
			return
		}
		reply, result := got.Message, got.Result
		xid, _, outcome := ParseReply(reply)
		if err != nil || errors.Is(outcome, ErrMalformed) || uint32(xid) != firstWord(msg) || xdr.Pad(len(reply)) != 0 ||
			len(result) > bulk || mux.Stats().Panics > 0 {
			t.Fatalf("reply %x, %v, %+v", reply, err, mux.Stats())
		}
	})
}
