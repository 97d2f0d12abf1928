package activity

import "github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"

// A fault is a call's kind of error, as an index of faults.
type fault uint8

const (
	noFault fault = iota
	faultRPC
	faultOther
	faultNoEnt
	faultCount = len(faults)
)

// MOUNT and NFSACL give their statuses the numbers that NFS does.
var faults = [...]struct {
	status nfsproto.Status
	name   string
}{
	faultRPC:   {name: "RPC"},
	faultOther: {name: "OTHER"},
	faultNoEnt: {nfsproto.ErrNoEnt, "NOENT"},
	{nfsproto.ErrPerm, "PERM"},
	{nfsproto.ErrIO, "IO"},
	{nfsproto.ErrNXIO, "NXIO"},
	{nfsproto.ErrAccess, "ACCES"},
	{nfsproto.ErrExist, "EXIST"},
	{nfsproto.ErrXDev, "XDEV"},
	{nfsproto.ErrNoDev, "NODEV"},
	{nfsproto.ErrNotDir, "NOTDIR"},
	{nfsproto.ErrIsDir, "ISDIR"},
	{nfsproto.ErrInval, "INVAL"},
	{nfsproto.ErrFBig, "FBIG"},
	{nfsproto.ErrNoSpace, "NOSPC"},
	{nfsproto.ErrROFS, "ROFS"},
	{nfsproto.ErrMLink, "MLINK"},
	{nfsproto.ErrNameTooLong, "NAMETOOLONG"},
	{nfsproto.ErrNotEmpty, "NOTEMPTY"},
	{nfsproto.ErrDQuot, "DQUOT"},
	{nfsproto.ErrStale, "STALE"},
	{nfsproto.ErrRemote, "REMOTE"},
	{nfsproto.ErrBadHandle, "BADHANDLE"},
	{nfsproto.ErrNotSync, "NOT_SYNC"},
	{nfsproto.ErrBadCookie, "BAD_COOKIE"},
	{nfsproto.ErrNotSupp, "NOTSUPP"},
	{nfsproto.ErrTooSmall, "TOOSMALL"},
	{nfsproto.ErrServerFault, "SERVERFAULT"},
	{nfsproto.ErrBadType, "BADTYPE"},
	{nfsproto.ErrJukebox, "JUKEBOX"},
}

// faultOf takes any status but OK.
func faultOf(status nfsproto.Status) fault {
	for f := range faults {
		if faults[f].status == status {
			return fault(f)
		}
	}
	return faultOther
}

func (f fault) String() string { return faults[f].name }

// namesExport reports whether a call with this outcome had a valid handle, so that
// the export in the handle can be trusted.
func (f fault) namesExport() bool {
	return f != faultRPC && faults[f].status != nfsproto.ErrStale && faults[f].status != nfsproto.ErrBadHandle
}
