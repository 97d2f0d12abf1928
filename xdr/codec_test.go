package xdr

import (
	"errors"
	"reflect"
	"testing"
)

type record struct {
	kind   uint32
	size   uint64
	owned  bool
	owner  string // if owned
	blocks []uint32
	names  [][]byte
}

func (r *record) XDR(c *Codec) {
	c.Require(Uint32(c, &r.kind) < 3)
	Uint64(c, &r.size)
	if Bool(c, &r.owned) {
		Opaque(c, &r.owner, 5)
	}
	Array(c, &r.blocks, 2, func(block *uint32) { Uint32(c, block) })
	List(c, &r.names, func(name *[]byte) { Opaque(c, name, 4) })
}

func TestOneMethodEncodesAndDecodes(t *testing.T) {
	const wire = "\x00\x00\x00\x02" + "\x00\x00\x00\x01\x00\x00\x00\x00" + "\x00\x00\x00\x01\x00\x00\x00\x03ann\x00" +
		"\x00\x00\x00\x01\x00\x00\x00\x07" + "\x00\x00\x00\x01\x00\x00\x00\x01a\x00\x00\x00" + "\x00\x00\x00\x00"
	want := record{2, 1 << 32, true, "ann", []uint32{7}, [][]byte{[]byte("a")}}
	if got := string(Append(nil, &want)); got != wire {
		t.Errorf("encoded %q, want %q", got, wire)
	}
	var got record
	if err := Parse([]byte(wire), &got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("decoded %+v, %v; want %+v", got, err, want)
	}
	for n := range len(wire) {
		if err := Parse([]byte(wire[:n]), new(record)); !errors.Is(err, ErrShort) {
			t.Errorf("cut to %d bytes: %v", n, err)
		}
	}
}

func TestOnlyDecodingChecksLimits(t *testing.T) {
	for name, c := range map[string]struct {
		sent record
		want error
	}{
		"enum":   {record{kind: 3}, ErrValue},
		"string": {record{owned: true, owner: "sixsix"}, ErrTooLong},
		"array":  {record{blocks: []uint32{1, 2, 3}}, ErrTooLong},
	} {
		if err := Parse(Append(nil, &c.sent), new(record)); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
