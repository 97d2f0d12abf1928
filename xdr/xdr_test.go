package xdr

import (
	"bytes"
	"errors"
	"io"
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

// sillyprog is the example of RFC 4506, section 7.
const sillyprog = "\x00\x00\x00\x09sillyprog\x00\x00\x00" + "\x00\x00\x00\x02" + "\x00\x00\x00\x04lisp" +
	"\x00\x00\x00\x04john" + "\x00\x00\x00\x06(quit)\x00\x00"

func appendSillyprog(dst []byte) []byte {
	dst = AppendUint32(AppendOpaque(dst, "sillyprog"), uint32(2))
	return AppendOpaque(AppendOpaque(AppendOpaque(dst, "lisp"), "john"), "(quit)")
}

func readsSillyprog(d *Decoder) bool {
	name, kind, interpreter, owner, data := d.Opaque(255), d.Uint32(), d.Opaque(255), d.Opaque(32), d.Opaque(65535)
	return string(name) == "sillyprog" && kind == 2 && string(interpreter) == "lisp" && string(owner) == "john" && string(data) == "(quit)"
}

func TestExampleOfTheRFC(t *testing.T) {
	dirty := bytes.Repeat([]byte{0xff}, 64)
	if got := appendSillyprog(dirty[:0]); string(got) != sillyprog {
		t.Errorf("got %x", got)
	}
	d := NewDecoder([]byte(sillyprog))
	if !readsSillyprog(&d) || d.Err() != nil || d.Offset() != 48 || len(d.Rest()) != 0 {
		t.Errorf("%v at %d", d.Err(), d.Offset())
	}
	for n := range len(sillyprog) {
		if d := NewDecoder([]byte(sillyprog[:n])); readsSillyprog(&d) || !errors.Is(d.Err(), ErrShort) {
			t.Errorf("the first %d bytes gave %v", n, d.Err())
		}
	}
}

func TestHyperAndBoolBytes(t *testing.T) {
	got := AppendBool(AppendBool(AppendUint64(nil, uint64(0x0102030405060708)), true), false)
	if !bytes.Equal(got, []byte{1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 1, 0, 0, 0, 0}) {
		t.Errorf("got %x", got)
	}
}

func TestFailures(t *testing.T) {
	for name, c := range map[string]struct {
		first uint32
		read  func(*Decoder)
		want  error
	}{
		"bool of 2":      {2, func(d *Decoder) { d.Bool() }, ErrValue},
		"over the limit": {5, func(d *Decoder) { d.Opaque(4) }, ErrTooLong},
		"negative limit": {1, func(d *Decoder) { d.Opaque(-1) }, ErrTooLong},
		"largest length": {math.MaxUint32, func(d *Decoder) { d.Opaque(math.MaxInt) }, ErrShort},
		"size wraps":     {1 << 28, func(d *Decoder) { d.Count(math.MaxInt, 16) }, ErrShort},
		"negative size":  {0, func(d *Decoder) { d.Fixed(-1) }, ErrShort},
		"largest size":   {0, func(d *Decoder) { d.Fixed(math.MaxInt) }, ErrShort},
		"caller's own":   {0, func(d *Decoder) { d.Fail(io.EOF) }, io.EOF},
	} {
		d := NewDecoder(append(AppendUint32(nil, c.first), sillyprog...))
		c.read(&d)
		if d.Uint32() != 0 || d.Uint64() != 0 || d.Bool() || d.Fixed(0) != nil || d.Opaque(9) != nil || len(d.Rest()) != 0 {
			t.Errorf("%s: the decoder went on", name)
		}
		if !errors.Is(d.Err(), c.want) {
			t.Errorf("%s: %v", name, d.Err())
		}
	}
}

func TestRoundTrip(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		word, hyper, flag := rapid.Uint32().Draw(t, "word"), rapid.Uint64().Draw(t, "hyper"), rapid.Bool().Draw(t, "flag")
		data := rapid.SliceOf(rapid.Byte()).Draw(t, "data")
		msg := AppendBool(AppendUint64(AppendFixed(AppendUint32(AppendOpaque(nil, data), word), data), hyper), flag)
		d := NewDecoder(msg)
		opaque := d.Opaque(len(data))
		if !bytes.Equal(opaque, data) || cap(opaque) != len(data) || d.Offset() != OpaqueSize(len(data)) || d.Uint32() != word ||
			!bytes.Equal(d.Fixed(len(data)), data) || d.Uint64() != hyper || d.Bool() != flag || d.Err() != nil || d.Offset() != len(msg) {
			t.Fatalf("%x: %v at %d", msg, d.Err(), d.Offset())
		}
	})
}

func TestCodecDoesNotAllocate(t *testing.T) {
	buf := make([]byte, 0, 64)
	if allocs := testing.AllocsPerRun(100, func() {
		if d := NewDecoder(appendSillyprog(buf)); !readsSillyprog(&d) {
			t.Fatal(d.Err())
		}
	}); allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

// FuzzDecoder reads the items that script names. Each must encode to the bytes
// that it took, but for the value of its padding.
func FuzzDecoder(f *testing.F) {
	f.Add([]byte(sillyprog), []byte{254, 0, 254, 1, 33, 2})
	f.Fuzz(func(t *testing.T, msg, script []byte) {
		d := NewDecoder(msg)
		for _, step := range script {
			var item []byte
			start, size, pad := d.Offset(), int(step/5), 0
			switch step % 5 {
			case 0:
				item = AppendUint32(nil, d.Uint32())
			case 1:
				item = AppendUint64(nil, d.Uint64())
			case 2:
				item = AppendBool(nil, d.Bool())
			case 3:
				item, pad = AppendFixed(nil, d.Fixed(size)), Pad(size)
			case 4:
				data := d.Opaque(size)
				if len(data) > size {
					t.Fatalf("%d bytes with a limit of %d", len(data), size)
				}
				item, pad = AppendOpaque(nil, data), Pad(len(data))
			}
			if d.Offset() > len(msg) || d.Offset()%Unit != 0 {
				t.Fatalf("offset %d", d.Offset())
			}
			if d.Err() == nil && !bytes.Equal(item[:len(item)-pad], msg[start:d.Offset()-pad]) {
				t.Fatalf("%x became %x", msg[start:d.Offset()], item)
			}
		}
	})
}
