package oncrpc

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// Integrity and privacy wrap the arguments, and the results, in the same way (RFC 2203, 5.3.2):
//
//	Krb5i:  length |          sequence number | body | length | checksum
//	Krb5p:  length | header | sequence number | body | trailer
//
// Both are undone and done in place: a reply is built behind room for what precedes its
// body. Its bulk result is part of that body, and never travels in a chunk of its own.

var (
	errUnprotectedChunk = errors.New("a Read chunk lies outside the protected arguments")
	errInnerSequence    = errors.New("the arguments are those of another call")
)

// maxMIC is the longest checksum of Kerberos. A longer one costs an allocation.
const maxMIC = 40

// A replyAuth is what a reply needs to be believed. The zero value is that of AUTH_NONE and AUTH_SYS.
type replyAuth struct {
	context  *gssContext // held until the call finishes
	flavor   Flavor      // zero until the call is verified
	sequence uint32
	verifier opaqueAuth
	scratch  *[xdr.Unit + maxMIC]byte // holds the verifier, and stays from call to call
}

// sign makes the verifier the checksum of a number.
func (a *replyAuth) sign(c *gssContext, number uint32) error {
	if a.scratch == nil {
		a.scratch = new([xdr.Unit + maxMIC]byte)
	}
	binary.BigEndian.PutUint32(a.scratch[:], number)
	mic, err := c.AppendMIC(a.scratch[xdr.Unit:xdr.Unit], a.scratch[:xdr.Unit])
	if err == nil {
		a.verifier = opaqueAuth{AuthGSS, mic}
	}
	return err
}

func (a *replyAuth) release() {
	if a.context != nil {
		a.context.release()
	}
	*a = replyAuth{scratch: a.scratch}
}

func (a *replyAuth) wraps() bool { return a.flavor.Service() > GSSNone }

// headerSize is what precedes the results of a successful reply.
func (a *replyAuth) headerSize() int { return a.wrapAt() + a.prefixSize() }

func (a *replyAuth) wrapAt() int { return ReplyHeaderSize + xdr.Roundup(len(a.verifier.body)) }

func (a *replyAuth) prefixSize() int {
	switch a.flavor.Service() {
	case GSSIntegrity:
		return 2 * xdr.Unit
	case GSSPrivacy:
		return 2*xdr.Unit + a.context.overhead.Header
	}
	return 0
}

// suffixSize is the most that follows the results.
func (a *replyAuth) suffixSize() int {
	switch a.flavor.Service() {
	case GSSIntegrity:
		return xdr.OpaqueSize(a.context.overhead.MIC)
	case GSSPrivacy:
		o := a.context.overhead
		return xdr.Roundup(o.Header+o.Trailer) - o.Header
	}
	return 0
}

// appendHeader appends all that precedes the results. wrap completes it.
func (a *replyAuth) appendHeader(dst []byte, xid XID) []byte {
	return append(appendReplyHeader(dst, xid, a.verifier, nil), make([]byte, a.prefixSize())...)
}

// unwrap returns the plain part of a call's arguments.
func (a *replyAuth) unwrap(args []byte) (body []byte, err error) {
	d := xdr.NewDecoder(args)
	body = d.Opaque(len(args))
	switch {
	case d.Err() != nil:
		return nil, d.Err()
	case a.flavor.Service() == GSSPrivacy:
		body, err = a.context.Unseal(body)
	default:
		err = a.context.VerifyMIC(body, d.Opaque(maxAuthBody))
	}
	if err != nil {
		return nil, err
	}
	if len(body) < xdr.Unit || binary.BigEndian.Uint32(body) != a.sequence {
		return nil, errInnerSequence
	}
	return body[xdr.Unit:], nil
}

// wrap protects the results of a successful reply.
func (a *replyAuth) wrap(message []byte) ([]byte, error) {
	const lengthSize = xdr.Unit
	start, end := a.wrapAt()+lengthSize, len(message)
	message = slices.Grow(message, a.suffixSize())
	binary.BigEndian.PutUint32(message[a.headerSize()-xdr.Unit:], a.sequence)
	if a.flavor.Service() == GSSPrivacy {
		end += a.context.overhead.Trailer
		binary.BigEndian.PutUint32(message[start-lengthSize:], uint32(end-start))
		return xdr.AppendPad(message[:end], end-start), a.context.Seal(message[start:end])
	}
	binary.BigEndian.PutUint32(message[start-lengthSize:], uint32(end-start))
	message, err := a.context.AppendMIC(xdr.AppendUint32(message, uint32(a.context.overhead.MIC)), message[start:end])
	return xdr.AppendPad(message, a.context.overhead.MIC), err
}

// hasResults reports whether a reply that was built with a is a successful one.
func (a *replyAuth) hasResults(message []byte) bool {
	const replyStatAt = 2 * xdr.Unit
	return len(message) >= a.headerSize() && binary.BigEndian.Uint32(message[replyStatAt:]) == replyAccepted &&
		AcceptStat(binary.BigEndian.Uint32(message[a.wrapAt()-xdr.Unit:])) == success
}
