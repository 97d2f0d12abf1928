package gate

import (
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/exports"
	"github.com/nfsrdma/nfsrdma/internal/localfs"
	"github.com/nfsrdma/nfsrdma/internal/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var errnoStatus = map[syscall.Errno]nfsproto.Status{
	syscall.EPERM:        nfsproto.ErrPerm,
	syscall.ENOKEY:       nfsproto.ErrPerm,
	syscall.ENOENT:       nfsproto.ErrNoEnt,
	syscall.ENXIO:        nfsproto.ErrNXIO,
	syscall.EACCES:       nfsproto.ErrAccess,
	syscall.EEXIST:       nfsproto.ErrExist,
	syscall.EXDEV:        nfsproto.ErrXDev,
	syscall.ENODEV:       nfsproto.ErrNoDev,
	syscall.ENOTDIR:      nfsproto.ErrNotDir,
	syscall.EISDIR:       nfsproto.ErrIsDir,
	syscall.EINVAL:       nfsproto.ErrInval,
	syscall.EFBIG:        nfsproto.ErrFBig,
	syscall.E2BIG:        nfsproto.ErrFBig,
	syscall.ENOSPC:       nfsproto.ErrNoSpace,
	syscall.EROFS:        nfsproto.ErrROFS,
	syscall.EMLINK:       nfsproto.ErrMLink,
	syscall.ENAMETOOLONG: nfsproto.ErrNameTooLong,
	syscall.ENOTEMPTY:    nfsproto.ErrNotEmpty,
	syscall.EDQUOT:       nfsproto.ErrDQuot,
	syscall.ESTALE:       nfsproto.ErrStale,
	syscall.EOPNOTSUPP:   nfsproto.ErrNotSupp,

	// These pass, and overload must slow a client down without failing its job.
	syscall.EAGAIN:    nfsproto.ErrJukebox,
	syscall.EINTR:     nfsproto.ErrJukebox,
	syscall.ENOMEM:    nfsproto.ErrJukebox,
	syscall.EMFILE:    nfsproto.ErrJukebox,
	syscall.ENFILE:    nfsproto.ErrJukebox,
	syscall.ETIMEDOUT: nfsproto.ErrJukebox,
}

// statusOf is the one translation of errors, which may also be statuses already.
func statusOf(err error) nfsproto.Status {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		if status, ok := errnoStatus[errno]; ok {
			return status
		}
		return nfsproto.ErrIO
	}
	if status, ok := errors.AsType[nfsproto.Status](err); ok {
		return status
	}
	switch {
	case errors.Is(err, localfs.ErrWouldBlock), errors.Is(err, exports.ErrWouldBlock), errors.Is(err, oncrpc.ErrWouldBlock),
		errors.Is(err, exports.ErrLookup), errors.Is(err, exports.ErrLeftOut), errors.Is(err, errGroups), errors.Is(err, errHung):
		return nfsproto.ErrJukebox
	case errors.Is(err, localfs.ErrBadHandle):
		return nfsproto.ErrBadHandle
	case errors.Is(err, localfs.ErrNotSync):
		return nfsproto.ErrNotSync
	case errors.Is(err, exports.ErrRefused):
		return nfsproto.ErrAccess
	case errors.Is(err, errNotBelieved):
		return nfsproto.ErrPerm
	}
	return nfsproto.ErrIO
}

// PostOp converts attributes for the wire. Unknown ones are absent.
func PostOp(a *localfs.Attr) nfsproto.PostOpAttr {
	if !a.Valid() {
		return nfsproto.PostOpAttr{}
	}
	return nfsproto.PostOpAttr{Present: true, Attr: nfsproto.Attr{
		Type: nfsproto.FileType(a.Type), Mode: nfsproto.Mode(a.Mode), Nlink: a.Nlink,
		UID: oncrpc.UID(a.UID), GID: oncrpc.GID(a.GID),
		Size: a.Size, Used: a.Used, Rdev: nfsproto.Device(a.Rdev),
		FSID: a.FSID, FileID: nfsproto.FileID(a.FileID),
		Atime: wireTime(a.Atime), Mtime: wireTime(a.Mtime), Ctime: wireTime(a.Ctime),
	}}
}

// WCC converts the attributes around a change for the wire.
func WCC(w *localfs.WCC) nfsproto.WCC {
	wcc := nfsproto.WCC{After: PostOp(&w.After)}
	if b := &w.Before; b.Valid() {
		wcc.Before = nfsproto.PreOpAttr{Present: true, Size: b.Size, Mtime: wireTime(b.Mtime), Ctime: wireTime(b.Ctime)}
	}
	return wcc
}

func wireTime(t localfs.Time) nfsproto.Time { return nfsproto.UnixTime(t.Sec, t.Nsec) }
