package activity

import (
	"strconv"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// These stand for the outcomes that have no status of NFS.
const (
	statusRPC   nfsproto.Status = 1<<32 - 1 // an answer of RPC's own
	statusOther nfsproto.Status = 1<<32 - 2 // any status that faults lacks
)

// faults names the statuses of failed calls. MOUNT and NFSACL give theirs the numbers that NFS does.
var faults = withNFS4(map[nfsproto.Status]string{
	statusRPC:               "RPC",
	statusOther:             "OTHER",
	nfsproto.ErrNoEnt:       "NOENT",
	nfsproto.ErrPerm:        "PERM",
	nfsproto.ErrIO:          "IO",
	nfsproto.ErrNXIO:        "NXIO",
	nfsproto.ErrAccess:      "ACCES",
	nfsproto.ErrExist:       "EXIST",
	nfsproto.ErrXDev:        "XDEV",
	nfsproto.ErrNoDev:       "NODEV",
	nfsproto.ErrNotDir:      "NOTDIR",
	nfsproto.ErrIsDir:       "ISDIR",
	nfsproto.ErrInval:       "INVAL",
	nfsproto.ErrFBig:        "FBIG",
	nfsproto.ErrNoSpace:     "NOSPC",
	nfsproto.ErrROFS:        "ROFS",
	nfsproto.ErrMLink:       "MLINK",
	nfsproto.ErrNameTooLong: "NAMETOOLONG",
	nfsproto.ErrNotEmpty:    "NOTEMPTY",
	nfsproto.ErrDQuot:       "DQUOT",
	nfsproto.ErrStale:       "STALE",
	nfsproto.ErrRemote:      "REMOTE",
	nfsproto.ErrBadHandle:   "BADHANDLE",
	nfsproto.ErrNotSync:     "NOT_SYNC",
	nfsproto.ErrBadCookie:   "BAD_COOKIE",
	nfsproto.ErrNotSupp:     "NOTSUPP",
	nfsproto.ErrTooSmall:    "TOOSMALL",
	nfsproto.ErrServerFault: "SERVERFAULT",
	nfsproto.ErrBadType:     "BADTYPE",
	nfsproto.ErrJukebox:     "JUKEBOX",
})

// withNFS4 adds the statuses that only NFSv4 has. The others keep one name in all
// versions, so that a query for JUKEBOX also finds DELAY.
func withNFS4(names map[nfsproto.Status]string) map[nfsproto.Status]string {
	for s := nfs4proto.ErrDelay + 1; s <= nfs4proto.ErrXattrTooBig; s++ {
		if name := s.String(); name != strconv.Itoa(int(s)) {
			names[nfsproto.Status(s)] = name
		}
	}
	return names
}

// namesExport reports whether a call with this outcome had a valid handle, so that
// the export in the handle can be trusted.
func namesExport(s nfsproto.Status) bool {
	return s != statusRPC && s != nfsproto.ErrStale && s != nfsproto.ErrBadHandle
}
