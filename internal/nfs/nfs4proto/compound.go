package nfs4proto

import (
	"errors"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// An Op is one operation, as a client makes it. Args and Result are nil if it has none.
type Op struct {
	Code         Opcode
	Args, Result xdr.Value
}

// AppendCompound encodes a call.
func AppendCompound(dst []byte, minor Minor, ops ...Op) []byte {
	dst = xdr.Append(dst, &CompoundHead{Minor: minor, Count: uint32(len(ops))})
	for _, op := range ops {
		if dst = xdr.AppendUint32(dst, op.Code); op.Args != nil {
			dst = xdr.Append(dst, op.Args)
		}
	}
	return dst
}

var errMismatch = errors.New("the results are not those of the operations")

// ParseReply decodes each operation's results into its Result, and returns how many
// succeeded. If one failed, the error is its [Status] or its [Denial].
func ParseReply(reply []byte, ops ...Op) (done int, err error) {
	var head ReplyHead
	c := xdr.Decoding(reply)
	if head.XDR(&c); uint64(head.Count) > uint64(len(ops)) {
		return 0, errMismatch
	}
	for _, op := range ops[:head.Count] {
		code, status := xdr.Uint32(&c, new(Opcode)), xdr.Uint32(&c, new(Status))
		switch {
		case c.Decoder.Err() != nil:
			return done, c.Decoder.Err()
		case code != op.Code && code != OpIllegal, status != OK && status != head.Status:
			return done, errMismatch
		case status == ErrDenied:
			denial := new(Denial)
			denial.XDR(&c)
			return done, errors.Join(denial, c.Decoder.Err())
		case status != OK:
			return done, status
		case op.Result != nil:
			op.Result.XDR(&c)
		}
		done++
	}
	switch {
	case c.Decoder.Err() != nil:
		return done, c.Decoder.Err()
	case head.Status != OK:
		return done, head.Status
	case done < len(ops):
		return done, errMismatch
	}
	return done, nil
}
