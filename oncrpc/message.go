package oncrpc

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// The numbers that identify a call.
type (
	// An XID matches a reply with its call, and a retransmission with the original.
	XID uint32
	// A ProgramNumber names a program.
	ProgramNumber uint32
	// A Version names a version of a program.
	Version uint32
	// A ProcedureNumber names a procedure within a version.
	ProcedureNumber uint32
)

// ReplyHeaderSize is the size of what precedes the results of a successful
// reply, if its verifier is empty.
const ReplyHeaderSize = 24

// Discriminants from RFC 5531, section 9.
const (
	rpcVersion uint32 = 2

	typeCall  uint32 = 0
	typeReply uint32 = 1

	replyAccepted uint32 = 0
	replyDenied   uint32 = 1

	deniedVersion uint32 = 0
	deniedAuth    uint32 = 1
)

var (
	// ErrMalformed reports a message that is not the call or reply expected.
	ErrMalformed = errors.New("rpc: malformed message")
	// ErrRPCVersion reports a version of RPC itself other than 2.
	ErrRPCVersion = errors.New("rpc: protocol version mismatch")
)

// An AcceptStat is the reason why an accepted call did not run. It is an error.
type AcceptStat uint32

// The reasons. A version mismatch is a [MismatchError].
const (
	success      AcceptStat = 0
	ProgUnavail  AcceptStat = 1
	progMismatch AcceptStat = 2
	ProcUnavail  AcceptStat = 3
	GarbageArgs  AcceptStat = 4
	SystemErr    AcceptStat = 5
)

func (s AcceptStat) Error() string {
	names := [...]string{"success", "program unavailable", "program version mismatch", "procedure unavailable", "garbage arguments", "system error"}
	if int(s) >= len(names) {
		return "rpc: accept status " + strconv.Itoa(int(s))
	}
	return "rpc: " + names[s]
}

// A MismatchError reports the versions of a program that a server has.
type MismatchError struct {
	Low, High Version
}

func (e MismatchError) Error() string {
	return fmt.Sprintf("rpc: the server has only versions %d to %d of the program", e.Low, e.High)
}

// A CallHeader is what precedes the arguments of a call.
type CallHeader struct {
	XID       XID
	Program   ProgramNumber
	Version   Version
	Procedure ProcedureNumber
	Cred      Credential
}

// Append appends the header, with an empty verifier.
func (h *CallHeader) Append(dst []byte) []byte {
	dst = xdr.AppendUint32(dst, h.XID)
	dst = xdr.AppendUint32(dst, typeCall)
	dst = xdr.AppendUint32(dst, rpcVersion)
	dst = xdr.AppendUint32(dst, h.Program)
	dst = xdr.AppendUint32(dst, h.Version)
	dst = xdr.AppendUint32(dst, h.Procedure)
	return opaqueAuth{}.append(h.Cred.append(dst))
}

// Parse decodes msg into h, reusing h.Cred.Groups. args and h.Cred.Machine alias
// msg. ErrMalformed means that no reply is possible; any other error is the
// answer that the call has earned.
func (h *CallHeader) Parse(msg []byte) (args []byte, err error) {
	proof, args, err := h.parse(msg)
	if err == nil {
		err = h.Cred.accept(&proof)
	}
	if err != nil {
		return nil, err
	}
	return args, nil
}

// parse decodes all of the header but the credential, whose form depends on its flavor.
func (h *CallHeader) parse(msg []byte) (p proof, args []byte, err error) {
	d := xdr.NewDecoder(msg)
	h.XID = XID(d.Uint32())
	kind, version := d.Uint32(), d.Uint32()
	if d.Err() != nil || kind != typeCall {
		return p, nil, ErrMalformed
	}
	if version != rpcVersion {
		return p, nil, ErrRPCVersion
	}
	h.Program, h.Version, h.Procedure = ProgramNumber(d.Uint32()), Version(d.Uint32()), ProcedureNumber(d.Uint32())
	if d.Err() != nil {
		return p, nil, GarbageArgs
	}
	if p.credential = parseAuth(&d); d.Err() != nil {
		return p, nil, AuthBadCred
	}
	p.header = msg[:d.Offset()]
	if p.verifier = parseAuth(&d); d.Err() != nil {
		return p, nil, AuthBadVerf
	}
	return p, d.Rest(), nil
}

// refusalSize is the most that a reply without results adds to its header.
const refusalSize = 2 * xdr.Unit

// appendReplyHeader appends the header that stands for outcome. After any but
// nil, the reply is complete.
func appendReplyHeader(dst []byte, xid XID, verifier opaqueAuth, outcome error) []byte {
	dst = xdr.AppendUint32(xdr.AppendUint32(dst, xid), typeReply)
	accepted := func(stat AcceptStat) []byte {
		return xdr.AppendUint32(verifier.append(xdr.AppendUint32(dst, replyAccepted)), stat)
	}
	denied := func(stat uint32) []byte {
		return xdr.AppendUint32(xdr.AppendUint32(dst, replyDenied), stat)
	}
	if outcome == nil {
		return accepted(success)
	}
	if stat, ok := errors.AsType[AcceptStat](outcome); ok && stat != success && stat != progMismatch {
		return accepted(stat)
	}
	if e, ok := errors.AsType[MismatchError](outcome); ok {
		return xdr.AppendUint32(xdr.AppendUint32(accepted(progMismatch), e.Low), e.High)
	}
	if stat, ok := errors.AsType[AuthStat](outcome); ok {
		return xdr.AppendUint32(denied(deniedAuth), stat)
	}
	if errors.Is(outcome, ErrRPCVersion) {
		return xdr.AppendUint32(xdr.AppendUint32(denied(deniedVersion), rpcVersion), rpcVersion)
	}
	return accepted(SystemErr)
}

// ParseReply decodes a reply. results aliases msg. A call that did not run gives
// its XID with an [AcceptStat], [AuthStat], [MismatchError] or ErrRPCVersion.
func ParseReply(msg []byte) (xid XID, results []byte, err error) {
	d := xdr.NewDecoder(msg)
	xid = XID(d.Uint32())
	if d.Uint32() != typeReply {
		return xid, nil, ErrMalformed
	}
	switch d.Uint32() {
	case replyAccepted:
		err = parseAccepted(&d)
	case replyDenied:
		err = parseDenied(&d)
	default:
		err = ErrMalformed
	}
	if d.Err() != nil {
		err = ErrMalformed
	}
	if err != nil {
		return xid, nil, err
	}
	return xid, d.Rest(), nil
}

func parseAccepted(d *xdr.Decoder) error {
	parseAuth(d) // the verifier proves nothing under AUTH_NONE and AUTH_SYS
	switch stat := AcceptStat(d.Uint32()); stat {
	case success:
		return nil
	case progMismatch:
		return MismatchError{Low: Version(d.Uint32()), High: Version(d.Uint32())}
	default:
		return stat
	}
}

func parseDenied(d *xdr.Decoder) error {
	switch d.Uint32() {
	case deniedVersion:
		d.Fixed(2 * xdr.Unit) // the lowest and highest version
		return ErrRPCVersion
	case deniedAuth:
		return AuthStat(d.Uint32())
	}
	return ErrMalformed
}
