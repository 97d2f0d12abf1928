package wire

import (
	"encoding/binary"
	"fmt"
)

// A Cause is the layer, error type and error code of a Terminate message, in
// their order on the wire (RFC 5040, 4.8; RFC 5041, 7.2; RFC 6581, 8).
type Cause uint16

// The causes that we send.
const (
	ErrLocal Cause = 0x0000

	ErrSourceKey    Cause = 0x0100
	ErrSourceBounds Cause = 0x0101
	ErrRights       Cause = 0x0102
	ErrSourceStream Cause = 0x0103
	ErrSourceWrap   Cause = 0x0104
	ErrInvalidate   Cause = 0x0109

	ErrRDMAPVersion Cause = 0x0205
	ErrOpcode       Cause = 0x0206
	ErrMalformed    Cause = 0x0207

	ErrSinkKey       Cause = 0x1100
	ErrSinkBounds    Cause = 0x1101
	ErrSinkStream    Cause = 0x1102
	ErrSinkWrap      Cause = 0x1103
	ErrTaggedVersion Cause = 0x1104

	ErrQueue           Cause = 0x1201
	ErrNoBuffer        Cause = 0x1202
	ErrMSN             Cause = 0x1203
	ErrOffset          Cause = 0x1204
	ErrTooLong         Cause = 0x1205
	ErrUntaggedVersion Cause = 0x1206

	ErrCRC Cause = 0x2002
	ErrIRD Cause = 0x2006
	ErrRTR Cause = 0x2007
)

var causes = map[Cause]string{
	ErrLocal:           "local failure",
	ErrSourceKey:       "RDMA Read of an invalid key",
	ErrSourceBounds:    "RDMA Read out of bounds",
	ErrRights:          "access that the key does not grant",
	ErrSourceStream:    "RDMA Read of another connection's key",
	ErrSourceWrap:      "RDMA Read that wraps around",
	ErrInvalidate:      "key that cannot be invalidated",
	ErrRDMAPVersion:    "unknown RDMAP version",
	ErrOpcode:          "unexpected opcode",
	ErrMalformed:       "malformed message",
	ErrSinkKey:         "data for an invalid key",
	ErrSinkBounds:      "data out of bounds",
	ErrSinkStream:      "data for another connection's key",
	ErrSinkWrap:        "data that wraps around",
	ErrTaggedVersion:   "unknown DDP version",
	ErrQueue:           "wrong queue number",
	ErrNoBuffer:        "message without a posted receive, or RDMA Read beyond IRD",
	ErrMSN:             "message out of sequence",
	ErrOffset:          "segment at the wrong offset",
	ErrTooLong:         "message too long for its buffer",
	ErrUntaggedVersion: "unknown DDP version",
	ErrCRC:             "bad CRC",
	ErrIRD:             "ORD above the other end's IRD",
	ErrRTR:             "no agreed ready-to-receive message",
}

func (c Cause) Error() string {
	if text, ok := causes[c]; ok {
		return text
	}
	return fmt.Sprintf("cause %#04x", uint16(c))
}

const (
	layerMPA = 2

	hasLength      = 0x80
	hasDDPHeader   = 0x40
	hasReadRequest = 0x20

	// MaxTerminateSize is the largest payload of a Terminate.
	MaxTerminateSize = 4 + UntaggedSize + ReadRequestSize
)

// AppendTerminate encodes a whole Terminate FPDU. badFPDU is the start of the
// FPDU at fault, if any. The Terminate quotes those of its headers that are whole.
func AppendTerminate(dst []byte, c Cause, badFPDU []byte, crc bool) []byte {
	flags, quoted := byte(0), 0
	if c != ErrLocal && c>>12 != layerMPA && len(badFPDU) >= TaggedSize {
		size := min(len(badFPDU), LengthSize+int(binary.BigEndian.Uint16(badFPDU)))
		tagged := badFPDU[LengthSize]&ddpTagged != 0
		switch {
		case tagged && size >= TaggedSize:
			flags, quoted = hasLength|hasDDPHeader, TaggedSize
		case size >= UntaggedSize+ReadRequestSize && Opcode(badFPDU[LengthSize+1]&opcodeMask) == ReadRequest:
			flags, quoted = hasLength|hasDDPHeader|hasReadRequest, UntaggedSize+ReadRequestSize
		case size >= UntaggedSize:
			flags, quoted = hasLength|hasDDPHeader, UntaggedSize
		}
	}
	payload := append([]byte{byte(c >> 8), byte(c), flags, 0}, badFPDU[:quoted]...)
	return AppendFPDU(dst, Header{Op: Terminate, Last: true, MSN: 1}, payload, crc)
}

// DescribeTerminate renders the payload of a Terminate. It includes the raw
// bytes, because Linux's siw swaps layer and type on little-endian hosts.
func DescribeTerminate(payload []byte) string {
	if len(payload) < 2 {
		return "no cause given"
	}
	return fmt.Sprintf("%v (%x)", Cause(binary.BigEndian.Uint16(payload)), payload[:min(len(payload), MaxTerminateSize)])
}
