// Package xdr is an XDR codec (RFC 4506) that works in the caller's memory:
// encoding appends to a slice, and decoding returns parts of its input.
package xdr

import "encoding/binary"

// Unit is the size that every item is a multiple of.
const Unit = 4

// Pad returns how many zero bytes follow an item of n bytes.
func Pad(n int) int { return -n & (Unit - 1) }

// Roundup returns the encoded size of n bytes.
func Roundup(n int) int { return n + Pad(n) }

// OpaqueSize returns the encoded size of n bytes with their length word.
func OpaqueSize(n int) int { return Unit + Roundup(n) }

// AppendUint32 appends an unsigned int or an enum.
func AppendUint32[T ~uint32](dst []byte, v T) []byte {
	return binary.BigEndian.AppendUint32(dst, uint32(v))
}

// AppendUint64 appends an unsigned hyper.
func AppendUint64[T ~uint64](dst []byte, v T) []byte {
	return binary.BigEndian.AppendUint64(dst, uint64(v))
}

// AppendBool appends a boolean, or the discriminant of optional data.
func AppendBool(dst []byte, v bool) []byte {
	if v {
		return append(dst, 0, 0, 0, 1)
	}
	return append(dst, 0, 0, 0, 0)
}

// AppendPad appends the zeros that follow an item of n bytes.
func AppendPad(dst []byte, n int) []byte {
	return append(dst, "\x00\x00\x00"[:Pad(n)]...)
}

// AppendFixed appends fixed-length opaque data.
func AppendFixed[T ~[]byte | ~string](dst []byte, v T) []byte {
	return AppendPad(append(dst, v...), len(v))
}

// AppendOpaque appends variable-length opaque data, or a string.
func AppendOpaque[T ~[]byte | ~string](dst []byte, v T) []byte {
	return AppendFixed(AppendUint32(dst, uint32(len(v))), v)
}
