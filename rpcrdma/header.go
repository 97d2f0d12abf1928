// Package rpcrdma encodes the transport header of RPC-over-RDMA version 1
// (RFC 8166) and its connection private data (RFC 8797). It does no I/O.
//
// Every Send starts with a [Header]. While connecting, each side announces in
// [PrivateData] how large a Send may be.
//
// # Bad headers
//
// A responder silently drops a message that is shorter than [MinHeaderSize], or
// whose type is [TypeDone] or [TypeError]. It answers [ErrVers] from
// [Header.Parse] with that code, and any other error with [ErrChunk]. The answer
// repeats the XID and version of the call (RFC 8166, section 4.5).
package rpcrdma

import (
	"errors"
	"strconv"

	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Version is a version of the transport protocol.
type Version uint32

// Version1 is the only version that this package speaks.
const Version1 Version = 1

// An XID repeats the transaction identifier of the RPC message.
type XID uint32

// MinHeaderSize is the size of a header with no chunks. A responder silently
// drops anything shorter (RFC 8166, 4.5).
const MinHeaderSize = 28

// fixedSize covers the four fields that every version shares.
const fixedSize = 4 * xdr.Unit

// A Type says what follows the fixed fields.
type Type uint32

// The message types.
const (
	// TypeMsg has chunk lists, then the RPC message.
	TypeMsg Type = 0
	// TypeNoMsg has chunk lists, one of which holds the RPC message.
	TypeNoMsg Type = 1
	// TypeDone is obsolete, and is silently dropped.
	TypeDone Type = 3
	// TypeError has an [ErrorCode].
	TypeError Type = 4
)

// An ErrorCode is the content of a TypeError message. It is an error.
type ErrorCode uint32

// The codes. Either one fails the call for good.
const (
	ErrVers  ErrorCode = 1
	ErrChunk ErrorCode = 2
)

func (c ErrorCode) Error() string {
	switch c {
	case ErrVers:
		return "rpcrdma: ERR_VERS: unsupported protocol version"
	case ErrChunk:
		return "rpcrdma: ERR_CHUNK: bad transport header or chunks"
	}
	return "rpcrdma: error code " + strconv.Itoa(int(c))
}

// Errors of [Header.Parse], beside ErrVers and those of package chunk.
var (
	// ErrShort reports a message that ends inside the fixed fields or an error body.
	ErrShort = errors.New("rpcrdma: message is too short")
	// ErrType reports an unknown type or error code, or the obsolete RDMA_MSGP.
	ErrType = errors.New("rpcrdma: unknown message type")
)

// A Header is the transport header.
type Header struct {
	XID     XID
	Version Version
	// Credits is the request in a call, and the grant in a reply.
	Credits uint32
	Type    Type
	// Chunks goes with TypeMsg and TypeNoMsg.
	Chunks chunk.Lists
	// Code goes with TypeError. With ErrVers, Low and High are the versions
	// that the responder speaks.
	Code      ErrorCode
	Low, High Version
}

// Parse decodes msg into h, reusing h's lists. body aliases msg. After any error
// but ErrShort the fixed fields are set, so that the message can be answered.
func (h *Header) Parse(msg []byte) (body []byte, err error) {
	h.Chunks.Reset()
	h.Code, h.Low, h.High = 0, 0, 0
	d := xdr.NewDecoder(msg)
	h.XID, h.Version, h.Credits, h.Type = XID(d.Uint32()), Version(d.Uint32()), d.Uint32(), Type(d.Uint32())
	switch {
	case d.Err() != nil:
		return nil, ErrShort
	case h.Type == TypeError: // it repeats the call's version, whatever that was
		return nil, h.parseError(&d)
	case h.Version != Version1:
		return nil, ErrVers
	case h.Type == TypeMsg, h.Type == TypeNoMsg:
		return h.Chunks.Parse(d.Rest())
	case h.Type == TypeDone:
		return nil, nil
	}
	return nil, ErrType
}

func (h *Header) parseError(d *xdr.Decoder) error {
	if h.Code = ErrorCode(d.Uint32()); h.Code == ErrVers {
		h.Low, h.High = Version(d.Uint32()), Version(d.Uint32())
	}
	if d.Err() != nil {
		return ErrShort
	}
	if h.Code != ErrVers && h.Code != ErrChunk {
		return ErrType
	}
	return nil
}

// Append appends the encoded header.
func (h *Header) Append(dst []byte) []byte {
	dst = xdr.AppendUint32(dst, h.XID)
	dst = xdr.AppendUint32(dst, h.Version)
	dst = xdr.AppendUint32(dst, h.Credits)
	dst = xdr.AppendUint32(dst, h.Type)
	switch h.Type {
	case TypeMsg, TypeNoMsg:
		dst = h.Chunks.Append(dst)
	case TypeError:
		if dst = xdr.AppendUint32(dst, h.Code); h.Code == ErrVers {
			dst = xdr.AppendUint32(xdr.AppendUint32(dst, h.Low), h.High)
		}
	}
	return dst
}

// Size returns the number of bytes that Append adds.
func (h *Header) Size() int {
	switch {
	case h.Type == TypeMsg, h.Type == TypeNoMsg:
		return fixedSize + h.Chunks.Size()
	case h.Type == TypeError && h.Code == ErrVers:
		return fixedSize + 3*xdr.Unit
	case h.Type == TypeError:
		return fixedSize + xdr.Unit
	}
	return fixedSize
}
