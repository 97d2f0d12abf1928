package nfs4proto

import (
	"strconv"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Status is the outcome of an operation. Any but OK is an error.
type Status uint32

// The statuses that this server sends, or acts on.
const (
	OK                       Status = 0
	ErrPerm                  Status = 1
	ErrNoEnt                 Status = 2
	ErrIO                    Status = 5
	ErrNXIO                  Status = 6
	ErrAccess                Status = 13
	ErrExist                 Status = 17
	ErrXDev                  Status = 18
	ErrNotDir                Status = 20
	ErrIsDir                 Status = 21
	ErrInval                 Status = 22
	ErrFBig                  Status = 27
	ErrNoSpace               Status = 28
	ErrROFS                  Status = 30
	ErrMLink                 Status = 31
	ErrNameTooLong           Status = 63
	ErrNotEmpty              Status = 66
	ErrDQuot                 Status = 69
	ErrStale                 Status = 70
	ErrBadHandle             Status = 10001
	ErrBadCookie             Status = 10003
	ErrNotSupp               Status = 10004
	ErrTooSmall              Status = 10005
	ErrServerFault           Status = 10006
	ErrBadType               Status = 10007
	ErrDelay                 Status = 10008
	ErrSame                  Status = 10009
	ErrDenied                Status = 10010
	ErrLocked                Status = 10012
	ErrGrace                 Status = 10013
	ErrShareDenied           Status = 10015
	ErrWrongSec              Status = 10016
	ErrClientIDInUse         Status = 10017
	ErrNoFileHandle          Status = 10020
	ErrMinorVersMismatch     Status = 10021
	ErrStaleClientID         Status = 10022
	ErrOldStateid            Status = 10024
	ErrBadStateid            Status = 10025
	ErrNotSame               Status = 10027
	ErrSymlink               Status = 10029
	ErrRestoreFH             Status = 10030
	ErrAttrNotSupp           Status = 10032
	ErrNoGrace               Status = 10033
	ErrReclaimConflict       Status = 10035
	ErrBadXDR                Status = 10036
	ErrLocksHeld             Status = 10037
	ErrOpenMode              Status = 10038
	ErrBadOwner              Status = 10039
	ErrBadName               Status = 10041
	ErrBadRange              Status = 10042
	ErrOpIllegal             Status = 10044
	ErrBadSession            Status = 10052
	ErrBadSlot               Status = 10053
	ErrCompleteAlready       Status = 10054
	ErrConnNotBoundToSession Status = 10055
	ErrSeqMisordered         Status = 10063
	ErrSequencePos           Status = 10064
	ErrReqTooBig             Status = 10065
	ErrRepTooBig             Status = 10066
	ErrRepTooBigToCache      Status = 10067
	ErrRetryUncachedRep      Status = 10068
	ErrTooManyOps            Status = 10070
	ErrOpNotInSession        Status = 10071
	ErrClientIDBusy          Status = 10074
	ErrSeqFalseRetry         Status = 10076
	ErrEncrAlgUnsupp         Status = 10079
	ErrNotOnlyOp             Status = 10081
	ErrWrongCred             Status = 10082
	ErrWrongType             Status = 10083
	ErrDelegRevoked          Status = 10087
	ErrUnionNotSupp          Status = 10090
	ErrNoXattr               Status = 10095
	ErrXattrTooBig           Status = 10096
)

var statusNames = map[Status]string{
	OK:      "OK",
	ErrPerm: "PERM", ErrNoEnt: "NOENT", ErrIO: "IO",
	ErrNXIO: "NXIO", ErrAccess: "ACCESS", ErrExist: "EXIST",
	ErrXDev: "XDEV", ErrNotDir: "NOTDIR", ErrIsDir: "ISDIR",
	ErrInval: "INVAL", ErrFBig: "FBIG", ErrNoSpace: "NOSPC",
	ErrROFS: "ROFS", ErrMLink: "MLINK", ErrNameTooLong: "NAMETOOLONG",
	ErrNotEmpty: "NOTEMPTY", ErrDQuot: "DQUOT", ErrStale: "STALE",
	ErrBadHandle: "BADHANDLE", ErrBadCookie: "BAD_COOKIE", ErrNotSupp: "NOTSUPP",
	ErrTooSmall: "TOOSMALL", ErrServerFault: "SERVERFAULT", ErrBadType: "BADTYPE",
	ErrDelay: "DELAY", ErrSame: "SAME", ErrDenied: "DENIED",
	ErrLocked: "LOCKED", ErrGrace: "GRACE", ErrShareDenied: "SHARE_DENIED",
	ErrWrongSec: "WRONGSEC", ErrClientIDInUse: "CLID_INUSE", ErrNoFileHandle: "NOFILEHANDLE",
	ErrMinorVersMismatch: "MINOR_VERS_MISMATCH", ErrStaleClientID: "STALE_CLIENTID", ErrOldStateid: "OLD_STATEID",
	ErrBadStateid: "BAD_STATEID", ErrNotSame: "NOT_SAME", ErrSymlink: "SYMLINK",
	ErrRestoreFH: "RESTOREFH", ErrAttrNotSupp: "ATTRNOTSUPP", ErrNoGrace: "NO_GRACE",
	ErrReclaimConflict: "RECLAIM_CONFLICT", ErrBadXDR: "BADXDR", ErrLocksHeld: "LOCKS_HELD",
	ErrOpenMode: "OPENMODE", ErrBadOwner: "BADOWNER", ErrBadName: "BADNAME",
	ErrBadRange: "BAD_RANGE", ErrOpIllegal: "OP_ILLEGAL", ErrBadSession: "BADSESSION",
	ErrBadSlot: "BADSLOT", ErrCompleteAlready: "COMPLETE_ALREADY", ErrConnNotBoundToSession: "CONN_NOT_BOUND_TO_SESSION",
	ErrSeqMisordered: "SEQ_MISORDERED", ErrSequencePos: "SEQUENCE_POS", ErrReqTooBig: "REQ_TOO_BIG",
	ErrRepTooBig: "REP_TOO_BIG", ErrRepTooBigToCache: "REP_TOO_BIG_TO_CACHE", ErrRetryUncachedRep: "RETRY_UNCACHED_REP",
	ErrTooManyOps: "TOO_MANY_OPS", ErrOpNotInSession: "OP_NOT_IN_SESSION", ErrClientIDBusy: "CLIENTID_BUSY",
	ErrSeqFalseRetry: "SEQ_FALSE_RETRY", ErrEncrAlgUnsupp: "ENCR_ALG_UNSUPP", ErrNotOnlyOp: "NOT_ONLY_OP",
	ErrWrongCred: "WRONG_CRED", ErrWrongType: "WRONG_TYPE", ErrDelegRevoked: "DELEG_REVOKED",
	ErrUnionNotSupp: "UNION_NOTSUPP", ErrNoXattr: "NOXATTR", ErrXattrTooBig: "XATTR2BIG",
}

// String returns the RFC's name, without its prefix.
func (s Status) String() string {
	if name, ok := statusNames[s]; ok {
		return name
	}
	return strconv.FormatUint(uint64(s), 10)
}

func (s Status) Error() string { return "NFS4ERR_" + s.String() }

// XDR implements [xdr.Value].
func (s *Status) XDR(c *xdr.Codec) { xdr.Uint32(c, (*uint32)(s)) }
