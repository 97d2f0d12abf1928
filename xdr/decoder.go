package xdr

import (
	"encoding/binary"
	"errors"
)

// The ways in which decoding fails.
var (
	ErrShort   = errors.New("xdr: message ends early")
	ErrTooLong = errors.New("xdr: item is longer than its limit")
	ErrValue   = errors.New("xdr: value is out of range")
)

// A Decoder reads items from a message. After the first failure every method
// returns zero values, so a caller checks Err once, at the end.
type Decoder struct {
	msg    []byte
	offset int
	err    error
}

// NewDecoder starts at the beginning of msg.
func NewDecoder(msg []byte) Decoder { return Decoder{msg: msg} }

// Err returns the first failure.
func (d *Decoder) Err() error { return d.err }

// Fail records err, unless there was an earlier failure.
func (d *Decoder) Fail(err error) {
	if d.err == nil {
		d.err = err
		d.msg = d.msg[:d.offset]
	}
}

// Offset returns the number of bytes consumed.
func (d *Decoder) Offset() int { return d.offset }

// Rest returns the bytes not yet consumed.
func (d *Decoder) Rest() []byte { return d.msg[d.offset:] }

// Uint32 reads an unsigned int or an enum.
func (d *Decoder) Uint32() uint32 {
	rest := d.Rest()
	if len(rest) < 4 {
		d.Fail(ErrShort)
		return 0
	}
	d.offset += 4
	return binary.BigEndian.Uint32(rest)
}

// Uint64 reads an unsigned hyper.
func (d *Decoder) Uint64() uint64 {
	rest := d.Rest()
	if len(rest) < 8 {
		d.Fail(ErrShort)
		return 0
	}
	d.offset += 8
	return binary.BigEndian.Uint64(rest)
}

// Bool reads a boolean, or the discriminant of optional data.
func (d *Decoder) Bool() bool {
	v := d.Uint32()
	if v > 1 {
		d.Fail(ErrValue)
	}
	return v == 1
}

// Count reads the length of an array of at most limit elements, and checks
// that the message can hold them at size bytes each.
func (d *Decoder) Count(limit, size int) int {
	n := uint64(d.Uint32())
	switch {
	case n > uint64(max(limit, 0)):
		d.Fail(ErrTooLong)
	case n*uint64(size) > uint64(len(d.Rest())):
		d.Fail(ErrShort)
	default:
		return int(n)
	}
	return 0
}

// Fixed reads n bytes and their padding. The result aliases the message.
func (d *Decoder) Fixed(n int) []byte {
	rest := d.Rest()
	if d.err != nil || n < 0 || n > len(rest)-Pad(n) {
		d.Fail(ErrShort)
		return nil
	}
	d.offset += Roundup(n)
	return rest[:n:n]
}

// Opaque reads opaque data or a string of at most limit bytes. The result
// aliases the message.
func (d *Decoder) Opaque(limit int) []byte { return d.Fixed(d.Count(limit, 1)) }
