package nlm

import (
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The program, and the version that goes with NFSv3 (RFC 1813, appendix II).
const (
	ProgramNumber oncrpc.ProgramNumber = 100021
	Version       oncrpc.Version       = 4
)

const (
	procNull             oncrpc.ProcedureNumber = 0
	procTest             oncrpc.ProcedureNumber = 1
	procLock             oncrpc.ProcedureNumber = 2
	procCancel           oncrpc.ProcedureNumber = 3
	procUnlock           oncrpc.ProcedureNumber = 4
	procGranted          oncrpc.ProcedureNumber = 5
	procShare            oncrpc.ProcedureNumber = 20
	procUnshare          oncrpc.ProcedureNumber = 21
	procNonMonitoredLock oncrpc.ProcedureNumber = 22
	procFreeAll          oncrpc.ProcedureNumber = 23

	// Procedures 1 to 5 also have a form in which the arguments are a one-way
	// message, and the results another that goes back.
	asMessage oncrpc.ProcedureNumber = 5
	asResult  oncrpc.ProcedureNumber = 10
)

const (
	maxName   = 1024
	maxObject = 1024 // of a netobj: a cookie, a file handle or an owner

	// maxResults is the size of a cookie, a status and a holder.
	maxResults = xdr.Unit + maxObject + 8*xdr.Unit
)

// A status is nlm4_stats (RFC 1813, section 6.1.4).
type status uint32

const (
	granted status = iota
	denied
	deniedNoLocks
	blocked
	deniedGracePeriod
	deadlock
	readOnly
	staleHandle
	tooBig
	failed
)

// args are the arguments of any procedure that names a file. Each has some of
// the fields. They share no memory with the message.
type args struct {
	cookie           string
	block, exclusive bool
	caller           string // the client's host name
	handle           string
	owner            string
	process          uint32 // svid
	offset, length   uint64 // a length of 0 reaches to the end of the file
	share            locks.Share
	reclaim          bool
	state            uint32 // of the client's status monitor
}

func decodeObject(d *xdr.Decoder) string { return string(d.Opaque(maxObject)) }

func (a *args) decodeNames(d *xdr.Decoder) {
	a.caller, a.handle, a.owner = string(d.Opaque(maxName)), decodeObject(d), decodeObject(d)
}

func (a *args) decodeRange(d *xdr.Decoder) {
	a.decodeNames(d)
	a.process, a.offset, a.length = d.Uint32(), d.Uint64(), d.Uint64()
}

func (a *args) decodeTest(d *xdr.Decoder) {
	a.cookie, a.exclusive = decodeObject(d), d.Bool()
	a.decodeRange(d)
}

func (a *args) decodeCancel(d *xdr.Decoder) {
	a.cookie, a.block, a.exclusive = decodeObject(d), d.Bool(), d.Bool()
	a.decodeRange(d)
}

func (a *args) decodeLock(d *xdr.Decoder) {
	a.decodeCancel(d)
	a.reclaim, a.state = d.Bool(), d.Uint32()
}

func (a *args) decodeUnlock(d *xdr.Decoder) {
	a.cookie = decodeObject(d)
	a.decodeRange(d)
}

func (a *args) decodeShare(d *xdr.Decoder) {
	a.cookie = decodeObject(d)
	a.decodeNames(d)
	a.share.Deny, a.share.Access, a.reclaim = locks.Access(d.Uint32()), locks.Access(d.Uint32()), d.Bool()
	if a.share.Deny|a.share.Access > locks.Read|locks.Write {
		d.Fail(xdr.ErrValue)
	}
}

// appendTest appends the arguments of TEST, which are also those of GRANTED.
func (a *args) appendTest(dst []byte) []byte {
	dst = xdr.AppendBool(xdr.AppendOpaque(dst, a.cookie), a.exclusive)
	dst = xdr.AppendOpaque(xdr.AppendOpaque(xdr.AppendOpaque(dst, a.caller), a.handle), a.owner)
	return xdr.AppendUint64(xdr.AppendUint64(xdr.AppendUint32(dst, a.process), a.offset), a.length)
}

type result struct {
	cookie string
	status status
	holder *locks.Lock // only for a TEST that is denied
}

func decodeResult(d *xdr.Decoder) result {
	return result{cookie: decodeObject(d), status: status(d.Uint32())}
}

func (r result) append(dst []byte) []byte {
	dst = xdr.AppendUint32(xdr.AppendOpaque(dst, r.cookie), r.status)
	if h := r.holder; h != nil {
		dst = xdr.AppendOpaque(xdr.AppendUint32(xdr.AppendBool(dst, h.Mode == locks.Exclusive), h.Process()), "")
		dst = xdr.AppendUint64(xdr.AppendUint64(dst, uint64(h.First)), uint64(h.Length()))
	}
	return dst
}
