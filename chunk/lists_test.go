package chunk

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

func words(values ...uint32) (msg []byte) {
	for _, v := range values {
		msg = binary.BigEndian.AppendUint32(msg, v)
	}
	return msg
}

func sameLists(a, b *Lists) bool {
	sameRead := func(x, y ReadChunk) bool { return x.Position == y.Position && slices.Equal(x.Segments, y.Segments) }
	return slices.EqualFunc(a.Reads, b.Reads, sameRead) && slices.EqualFunc(a.Writes, b.Writes, slices.Equal) &&
		a.HasReply == b.HasReply && slices.Equal(a.Reply, b.Reply)
}

// allThree follows RFC 8166, section 4.7.
var allThree = words(
	1, 0, 0xa1, 100, 1, 2, // a Read segment: position, key, length, offset
	1, 96, 0xa2, 5, 0xffffffff, 0xfffffff0,
	1, 96, 0xa3, 3, 0, 0,
	0,
	1, 2, 0xb1, 4096, 0, 8, 0xb2, 4, 0, 16, // a Write chunk of two segments
	1, 0, // an empty one
	0,
	1, 1, 0xc1, 8192, 3, 4, // the Reply chunk
)

func TestListBytes(t *testing.T) {
	for _, c := range []struct {
		msg  []byte
		want Lists
	}{
		{words(0, 0, 0), Lists{}},
		{words(0, 0, 1, 0), Lists{HasReply: true}},
		{allThree, Lists{
			Reads:  []ReadChunk{{0, Chunk{{0xa1, 100, 1<<32 | 2}}}, {96, Chunk{{0xa2, 5, 1<<64 - 16}, {0xa3, 3, 0}}}},
			Writes: []Chunk{{{0xb1, 4096, 8}, {0xb2, 4, 16}}, {}},
			Reply:  Chunk{{0xc1, 8192, 3<<32 | 4}}, HasReply: true,
		}},
	} {
		var got Lists
		if rest, err := got.Parse(slices.Concat(c.msg, []byte("body"))); err != nil || string(rest) != "body" || !sameLists(&got, &c.want) {
			t.Errorf("Parse gave %+v, %q, %v", got, rest, err)
		}
		if encoded := c.want.Append(nil); !bytes.Equal(encoded, c.msg) || c.want.Size() != len(c.msg) {
			t.Errorf("Append gave %x, Size %d", encoded, c.want.Size())
		}
		for n := range c.msg {
			if _, err := got.Parse(c.msg[:n]); !errors.Is(err, ErrInvalid) || !sameLists(&got, &Lists{}) {
				t.Errorf("the first %d bytes gave %+v, %v", n, got, err)
			}
		}
	}
}

func TestReadSegmentsGroupByPositionInListOrder(t *testing.T) {
	var got Lists
	_, err := got.Parse(words(1, 8, 3, 1, 0, 0, 1, 0, 2, 1, 0, 0, 1, 8, 1, 1, 0, 0, 0, 0, 0))
	if want := (Lists{Reads: []ReadChunk{{0, Chunk{{2, 1, 0}}}, {8, Chunk{{3, 1, 0}, {1, 1, 0}}}}}); err != nil || !sameLists(&got, &want) {
		t.Errorf("%+v, %v", got, err)
	}
}

func TestListBounds(t *testing.T) {
	reads := func(n int) []byte { return append(bytes.Repeat(words(1, 4, 7, 1, 0, 0), n), words(0)...) }
	chunk := func(n int) []byte { return append(words(1, uint32(n)), make([]byte, n*16)...) }
	end := words(0)
	for name, c := range map[string]struct {
		msg  []byte
		want error
	}{
		"most Read segments":     {slices.Concat(reads(MaxSegments), end, end), nil},
		"most segments in all":   {slices.Concat(reads(60), chunk(100), end, chunk(100)), nil},
		"most Write chunks":      {slices.Concat(end, bytes.Repeat(chunk(0), 16), end, end), nil},
		"too many Read segments": {slices.Concat(reads(MaxSegments+1), end, end), errSegments},
		"too many in all":        {slices.Concat(reads(60), chunk(100), end, chunk(101)), errSegments},
		"too many Write chunks":  {slices.Concat(end, bytes.Repeat(chunk(0), 17), end, end), errChunks},
		"count times 16 wraps":   {words(0, 1, 1<<28, 0, 0), errSegments},
		"largest count":          {words(0, 0, 1, 0xffffffff), errSegments},
		"count past the message": {words(0, 1, 2, 7, 1, 0, 0, 0, 0), errTruncated},
		"discriminant of 2":      {words(0, 2, 0, 0, 0), errTruncated},
		"unaligned position":     {words(1, 98, 7, 1, 0, 0, 0, 0, 0), errUnaligned},
	} {
		if _, err := new(Lists).Parse(c.msg); !errors.Is(err, c.want) || err != nil && !errors.Is(err, ErrInvalid) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func chunks(least int, lengths *rapid.Generator[uint32]) *rapid.Generator[[]Segment] {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Segment {
		return Segment{backend.Key(rapid.Uint32().Draw(t, "key")), lengths.Draw(t, "length"), rapid.Uint64().Draw(t, "offset")}
	}), least, 20)
}

func TestListsRoundTrip(t *testing.T) {
	var got Lists // reused, as a server does
	seeded.Check(t, func(t *rapid.T) {
		var l Lists
		for i := range uint32(rapid.IntRange(0, 3).Draw(t, "reads")) {
			l.Reads = append(l.Reads, ReadChunk{i * 100, chunks(1, rapid.Uint32()).Draw(t, "read")})
		}
		for range rapid.IntRange(0, 3).Draw(t, "writes") {
			l.Writes = append(l.Writes, chunks(0, rapid.Uint32()).Draw(t, "write"))
		}
		if l.HasReply = rapid.Bool().Draw(t, "has reply"); l.HasReply {
			l.Reply = chunks(0, rapid.Uint32()).Draw(t, "reply")
		}
		msg := l.Append(nil)
		if rest, err := got.Parse(msg); err != nil || len(rest) != 0 || len(msg) != l.Size() || !sameLists(&got, &l) {
			t.Fatalf("%+v, %v", got, err)
		}
	})
}

func FuzzLists(f *testing.F) {
	f.Add(allThree)
	f.Add(words(0, 1, 1<<28, 0, 0))
	f.Fuzz(func(t *testing.T, msg []byte) {
		var l, again Lists
		rest, err := l.Parse(msg)
		if err != nil {
			if !errors.Is(err, ErrInvalid) {
				t.Fatal(err)
			}
			return
		}
		encoded := l.Append(nil)
		if _, err := again.Parse(encoded); err != nil || !sameLists(&l, &again) || len(encoded) != len(msg)-len(rest) || l.Size() != len(encoded) {
			t.Fatalf("%+v became %+v, %v", l, again, err)
		}
	})
}
