package nfsproto

import (
	"io/fs"
	"strconv"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Status is the outcome of an NFS procedure. Any but OK is an error.
type Status uint32

// The statuses of RFC 1813, 2.6.
const (
	OK             Status = 0
	ErrPerm        Status = 1
	ErrNoEnt       Status = 2
	ErrIO          Status = 5
	ErrNXIO        Status = 6
	ErrAccess      Status = 13
	ErrExist       Status = 17
	ErrXDev        Status = 18
	ErrNoDev       Status = 19
	ErrNotDir      Status = 20
	ErrIsDir       Status = 21
	ErrInval       Status = 22
	ErrFBig        Status = 27
	ErrNoSpace     Status = 28
	ErrROFS        Status = 30
	ErrMLink       Status = 31
	ErrNameTooLong Status = 63
	ErrNotEmpty    Status = 66
	ErrDQuot       Status = 69
	ErrStale       Status = 70
	ErrRemote      Status = 71
	ErrBadHandle   Status = 10001
	ErrNotSync     Status = 10002
	ErrBadCookie   Status = 10003
	ErrNotSupp     Status = 10004
	ErrTooSmall    Status = 10005
	ErrServerFault Status = 10006
	ErrBadType     Status = 10007
	ErrJukebox     Status = 10008
)

var statusText = map[Status]string{
	OK:             "success",
	ErrPerm:        "operation not permitted",
	ErrNoEnt:       "no such file or directory",
	ErrIO:          "input/output error",
	ErrNXIO:        "no such device or address",
	ErrAccess:      "permission denied",
	ErrExist:       "file exists",
	ErrXDev:        "link across exports or filesystems",
	ErrNoDev:       "no such device",
	ErrNotDir:      "not a directory",
	ErrIsDir:       "is a directory",
	ErrInval:       "invalid argument",
	ErrFBig:        "file too large",
	ErrNoSpace:     "no space left on device",
	ErrROFS:        "read-only export or filesystem",
	ErrMLink:       "too many links",
	ErrNameTooLong: "file name too long",
	ErrNotEmpty:    "directory not empty",
	ErrDQuot:       "disk quota exceeded",
	ErrStale:       "stale file handle",
	ErrRemote:      "object is on another server",
	ErrBadHandle:   "malformed file handle",
	ErrNotSync:     "file changed since its attributes were read",
	ErrBadCookie:   "directory cookie is no longer valid",
	ErrNotSupp:     "operation not supported",
	ErrTooSmall:    "reply buffer too small",
	ErrServerFault: "server fault",
	ErrBadType:     "file type not supported",
	ErrJukebox:     "server is not ready, try again later",
}

func (s *Status) pass(c *xdr.Codec) { _ = xdr.Uint32(c, s) }

func (s Status) Error() string {
	if text, ok := statusText[s]; ok {
		return text
	}
	return "NFS status " + strconv.FormatUint(uint64(s), 10)
}

// Is matches the errors of package fs that mean the same.
func (s Status) Is(target error) bool {
	switch target {
	case fs.ErrNotExist:
		return s == ErrNoEnt
	case fs.ErrExist:
		return s == ErrExist
	case fs.ErrPermission:
		return s == ErrPerm || s == ErrAccess
	}
	return false
}

// Err returns nil for OK, and s otherwise.
func (s Status) Err() error {
	if s == OK {
		return nil
	}
	return s
}
