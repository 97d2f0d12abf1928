//go:build gssapi && cgo

package kerberos

/*
#cgo noescape shim_get_mic
#cgo nocallback shim_get_mic
#cgo noescape shim_verify_mic
#cgo nocallback shim_verify_mic
#cgo noescape shim_seal
#cgo nocallback shim_seal
#cgo noescape shim_unseal
#cgo nocallback shim_unseal
#include "shim.h"
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The clear start of a token (RFC 4121, 4.2.6).
const (
	micTokenID  = 0x0404
	wrapTokenID = 0x0504

	offsetEC   = 4 // extra count: how much filler follows the message
	offsetRRC  = 6 // right rotation count
	clearBytes = 16
)

var (
	errDefective = errors.New("kerberos: malformed token")
	errChecksum  = errors.New("kerberos: wrong checksum")
	errNotSealed = errors.New("kerberos: the message is not encrypted")
)

type securityContext struct {
	mechanism *mechanism
	// Set by Accept.
	overhead oncrpc.Overhead
	copies   *copies
}

func (c *securityContext) Overhead() oncrpc.Overhead { return c.overhead }

func (c *securityContext) AppendMIC(dst, message []byte) ([]byte, error) {
	context, err := c.copies.get(len(message))
	if err != nil {
		return dst, err
	}
	defer c.copies.put(context, len(message))
	grown := slices.Grow(dst, c.overhead.MIC)[:len(dst)+c.overhead.MIC]
	mic := grown[len(dst):]
	err = errorOf(C.shim_get_mic(context, pointer(message), C.size_t(len(message)), pointer(mic), C.size_t(len(mic))))
	if err != nil {
		return dst, err
	}
	return grown, nil
}

func (c *securityContext) VerifyMIC(message, mic []byte) error {
	// MIT would also parse the older tokens of RFC 1964, which no AES context has.
	if len(mic) != c.overhead.MIC || binary.BigEndian.Uint16(mic) != micTokenID {
		return errDefective
	}
	context, err := c.copies.get(len(message))
	if err != nil {
		return err
	}
	defer c.copies.put(context, len(message))
	return errorOf(C.shim_verify_mic(context, pointer(message), C.size_t(len(message)), pointer(mic), C.size_t(len(mic))))
}

func (c *securityContext) Seal(token []byte) error {
	header, trailer := c.overhead.Header, c.overhead.Trailer
	if len(token) < header+trailer {
		return errDefective
	}
	context, err := c.copies.get(len(token))
	if err != nil {
		return err
	}
	defer c.copies.put(context, len(token))
	return errorOf(C.shim_seal(context, pointer(token), C.size_t(len(token)), C.size_t(header), C.size_t(trailer)))
}

// Unseal finds the parts of the token itself. MIT can do that too, but then withholds the message
// of a token that is out of order.
func (c *securityContext) Unseal(token []byte) ([]byte, error) {
	if len(token) < clearBytes || binary.BigEndian.Uint16(token) != wrapTokenID {
		return nil, errDefective
	}
	header, trailer := c.overhead.Header, int(binary.BigEndian.Uint16(token[offsetEC:]))+c.overhead.Trailer
	if len(token) < header+trailer {
		return nil, errDefective
	}
	undoRotation(token)
	context, err := c.copies.get(len(token))
	if err != nil {
		return nil, err
	}
	defer c.copies.put(context, len(token))
	err = errorOf(C.shim_unseal(context, pointer(token), C.size_t(len(token)), C.size_t(header), C.size_t(trailer)))
	if err != nil {
		return nil, err
	}
	return token[header : len(token)-trailer], nil
}

// undoRotation moves back the bytes that the sender took from the end of a wrap token to the
// front (RFC 4121, 4.2.5).
func undoRotation(token []byte) {
	body := token[clearBytes:]
	if n := int(binary.BigEndian.Uint16(token[offsetRRC:])) % len(body); n != 0 {
		slices.Reverse(body[:n])
		slices.Reverse(body[n:])
		slices.Reverse(body)
	}
	binary.BigEndian.PutUint16(token[offsetRRC:], 0)
}

func (c *securityContext) Close() {
	if c.copies != nil {
		c.copies.close()
	}
}

func errorOf(major C.OM_uint32) error {
	switch major {
	case C.GSS_S_COMPLETE:
		return nil
	case C.GSS_S_BAD_SIG:
		return errChecksum
	case C.GSS_S_DEFECTIVE_TOKEN:
		return errDefective
	case C.GSS_S_BAD_QOP:
		return errNotSealed
	}
	return fmt.Errorf("kerberos: GSS-API status %#x", uint32(major))
}
