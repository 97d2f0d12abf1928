package chunk

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

func TestPlanAndEcho(t *testing.T) {
	var l Lists
	if _, err := l.Parse(allThree); err != nil {
		t.Fatal(err)
	}
	p, err := l.Plan(true, 108)
	if err != nil || p.Message.Len() != 100 || p.Argument.Position != 96 || p.Argument.Segments.Len() != 8 || p.Invalidate != 0 {
		t.Fatalf("%+v, %v", p, err)
	}
	if err := errors.Join(p.Result.Fill(4093), p.Reply.Fill(0)); err != nil {
		t.Fatal(err)
	}
	want := words(0, 1, 2, 0xb1, 4093, 0, 8, 0xb2, 0, 0, 16, 1, 0, 0, 1, 1, 0xc1, 0, 3, 4)
	if got := l.Append(nil); !bytes.Equal(got, want) {
		t.Errorf("echo %x", got)
	}
}

func TestLaterWriteChunksGoUnused(t *testing.T) {
	l := Lists{Writes: []Chunk{{}, {{1, 10, 0}, {2, 10, 0}}}}
	if p, err := l.Plan(false, 0); err != nil || len(p.Result) != 0 || !slices.Equal(l.Writes[1], Chunk{{1, 0, 0}, {2, 0, 0}}) {
		t.Errorf("%+v, %+v, %v", p, l, err)
	}
}

func TestPlanRefusals(t *testing.T) {
	at := func(position uint32, lengths ...uint32) ReadChunk {
		c := ReadChunk{Position: position}
		for _, n := range lengths {
			c.Segments = append(c.Segments, Segment{Length: n})
		}
		return c
	}
	reads := func(c ...ReadChunk) Lists { return Lists{Reads: c} }
	for name, c := range map[string]struct {
		lists Lists
		long  bool
		want  error
	}{
		"NOMSG without chunks":     {Lists{}, true, errNoMessage},
		"NOMSG with an argument":   {reads(at(40, 8)), true, errNoMessage},
		"NOMSG of no bytes":        {reads(at(0, 0, 0)), true, errNoMessage},
		"MSG with position zero":   {reads(at(0, 40)), false, errTwoBodies},
		"overlapping arguments":    {reads(at(40, 8), at(44, 8)), false, errManyItems},
		"at the limit":             {reads(at(0, 400), at(40, 600)), true, nil},
		"over the limit together":  {reads(at(0, 400), at(40, 601)), true, errTooLarge},
		"lengths wrap at 32 bits":  {reads(at(40, 0xffffffff, 2)), false, errTooLarge},
		"Reply chunk, no segments": {Lists{HasReply: true}, false, errEmptyReply},
	} {
		if _, err := c.lists.Plan(c.long, 1000); !errors.Is(err, c.want) || err != nil && !errors.Is(err, ErrInvalid) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestOnlyASoleKeyIsInvalidated(t *testing.T) {
	data, other := Segment{Key: 7, Length: 5}, Segment{Key: 8, Length: 4}
	for name, c := range map[string]struct {
		lists Lists
		want  backend.Key
	}{
		"no chunks":     {Lists{}, 0},
		"Read chunk":    {Lists{Reads: []ReadChunk{{40, Chunk{data, data}}}}, 7},
		"Write, Reply":  {Lists{Writes: []Chunk{{data}}, Reply: Chunk{data}, HasReply: true}, 7},
		"pad segment":   {Lists{Writes: []Chunk{{data, other}}}, 0},
		"across chunks": {Lists{Reads: []ReadChunk{{40, Chunk{data}}}, Reply: Chunk{other}, HasReply: true}, 0},
	} {
		if p, err := c.lists.Plan(false, 100); err != nil || p.Invalidate != c.want {
			t.Errorf("%s: key %v, %v", name, p.Invalidate, err)
		}
	}
}

// checkFill checks that n bytes go into c in order, and never past a segment's end.
func checkFill(t rapid.TB, c Chunk, n int) {
	offer := slices.Clone(c)
	if err := c.Fill(n); err != nil || int64(n) > offer.Len() {
		if !errors.Is(err, ErrInvalid) || int64(n) <= offer.Len() || !slices.Equal(c, offer) {
			t.Fatalf("%d bytes in %v: %v, %v", n, offer, c, err)
		}
		return
	}
	const base = 1 << 40
	transfers := c.AppendTransfers(nil, backend.OpWrite, backend.Span{Key: 9, Addr: base})
	moved := 0
	for i, s := range offer {
		s.Length = uint32(min(int(s.Length), n-moved))
		if c[i] != s {
			t.Fatalf("%d bytes in %v: %v", n, offer, c)
		}
		if s.Length == 0 {
			continue
		}
		if w := transfers[0]; w.Op != backend.OpWrite || w.Flags != 0 || w.Key != s.Key || w.RemoteAddr != s.Offset ||
			w.Local != (backend.Span{Key: 9, Addr: base + uint64(moved), Length: s.Length}) {
			t.Fatalf("%+v moves %v", w, s)
		}
		transfers, moved = transfers[1:], moved+int(s.Length)
	}
	if moved != n || len(transfers) > 0 {
		t.Fatalf("moved %d of %d bytes, with %v to spare", moved, n, transfers)
	}
}

func TestFill(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		c := Chunk(chunks(0, rapid.OneOf(rapid.Uint32Range(0, 9), rapid.Uint32())).Draw(t, "chunk"))
		n := rapid.IntRange(0, int(c.Len())+1).Draw(t, "n")
		checkFill(t, slices.Clone(c), n)
		checkFill(t, c, int(c.Len())+1-n)
	})
}

func TestACallDoesNotAllocate(t *testing.T) {
	var l Lists
	echo, transfers := make([]byte, 0, 256), make([]backend.WorkRequest, 0, 4)
	if allocs := testing.AllocsPerRun(100, func() {
		_, parseErr := l.Parse(allThree)
		p, err := l.Plan(true, 1000)
		if parseErr != nil || err != nil || p.Result.Fill(4100) != nil {
			t.Fatal(parseErr, err)
		}
		p.Result.AppendTransfers(transfers, backend.OpWrite, backend.Span{})
		l.Append(echo)
	}); allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func FuzzPlan(f *testing.F) {
	f.Add(allThree, true, uint32(4097))
	f.Add(words(1, 44, 7, 5, 0, 0, 0, 0, 0), false, uint32(0))
	f.Fuzz(func(t *testing.T, msg []byte, long bool, n uint32) {
		const limit = 1 << 20
		var l, echo Lists
		if _, err := l.Parse(msg); err != nil {
			return
		}
		offered := l.Size()
		p, err := l.Plan(long, limit)
		if err != nil {
			if !errors.Is(err, ErrInvalid) {
				t.Fatal(err)
			}
			return
		}
		pulled := slices.Concat(p.Message, p.Argument.Segments)
		if pulled.Len() > limit || long != (p.Message.Len() > 0) || p.Argument.Position%4 != 0 || (p.Argument.Position == 0) != (p.Argument.Segments == nil) {
			t.Fatalf("%+v", p)
		}
		for _, s := range slices.Concat(pulled, p.Result, p.Reply) {
			if p.Invalidate != 0 && s.Key != p.Invalidate {
				t.Fatalf("%+v", p)
			}
		}
		checkFill(t, p.Result, int(n))
		checkFill(t, p.Reply, int(n))
		if _, err := echo.Parse(l.Append(nil)); err != nil || len(echo.Reads) > 0 || echo.Size() != offered-24*len(pulled) ||
			!slices.Equal(echo.Reply, p.Reply) || len(echo.Writes) > 0 && !slices.Equal(echo.Writes[0], p.Result) {
			t.Fatalf("echo %+v of %+v, %v", echo, p, err)
		}
	})
}
