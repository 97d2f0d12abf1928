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

// pass states the layout of a procedure's arguments. GRANTED has that of TEST.
func (a *args) pass(c *xdr.Codec, procedure oncrpc.ProcedureNumber) {
	isLock, isShare := procedure == procLock || procedure == procNonMonitoredLock, procedure == procShare || procedure == procUnshare
	xdr.Opaque(c, &a.cookie, maxObject)
	if isLock || procedure == procCancel {
		xdr.Bool(c, &a.block)
	}
	if !isShare && procedure != procUnlock {
		xdr.Bool(c, &a.exclusive)
	}
	xdr.Opaque(c, &a.caller, maxName)
	xdr.Opaque(c, &a.handle, maxObject)
	xdr.Opaque(c, &a.owner, maxObject)
	if isShare {
		c.Require(xdr.Uint32(c, &a.share.Deny)|xdr.Uint32(c, &a.share.Access) <= locks.Read|locks.Write)
		xdr.Bool(c, &a.reclaim)
		return
	}
	xdr.Uint32(c, &a.process)
	xdr.Uint64(c, &a.offset)
	xdr.Uint64(c, &a.length)
	if isLock {
		xdr.Bool(c, &a.reclaim)
		xdr.Uint32(c, &a.state)
	}
}

// XDR passes the arguments of TEST and GRANTED, the only ones that the server also sends.
func (a *args) XDR(c *xdr.Codec) { a.pass(c, procTest) }

type result struct {
	cookie string
	status status
	holder *locks.Lock // only for a TEST that is denied
}

func decodeResult(d *xdr.Decoder) result {
	return result{cookie: string(d.Opaque(maxObject)), status: status(d.Uint32())}
}

func (r result) append(dst []byte) []byte {
	dst = xdr.AppendUint32(xdr.AppendOpaque(dst, r.cookie), r.status)
	if h := r.holder; h != nil {
		dst = xdr.AppendOpaque(xdr.AppendUint32(xdr.AppendBool(dst, h.Mode == locks.Exclusive), h.Process()), "")
		dst = xdr.AppendUint64(xdr.AppendUint64(dst, uint64(h.First)), uint64(h.Length()))
	}
	return dst
}
