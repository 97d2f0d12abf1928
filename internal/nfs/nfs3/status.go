package nfs3

import (
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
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

// Report is StatusOf for a call's outcome. It logs what an administrator can do something about.
func Report(a *export.Access, err error) nfsproto.Status {
	if err == nil {
		return nfsproto.OK
	}
	status := StatusOf(err)
	switch {
	case errors.Is(err, oncrpc.ErrHung):
		a.Log("export hangs: further calls are told to try again", err)
	case status == nfsproto.ErrJukebox:
		a.Log("call told to try again", a.Explain(err))
	case status == nfsproto.ErrIO:
		a.Log("call failed with an I/O error", err)
	}
	return status
}

// StatusOf is the one translation of errors, which may also be statuses already.
func StatusOf(err error) nfsproto.Status {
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
	case export.Temporary(err), errors.Is(err, oncrpc.ErrHung):
		return nfsproto.ErrJukebox
	case errors.Is(err, localfs.ErrBadHandle):
		return nfsproto.ErrBadHandle
	case errors.Is(err, localfs.ErrNotSync):
		return nfsproto.ErrNotSync
	case errors.Is(err, exports.ErrRefused), export.WrongFlavor(err):
		return nfsproto.ErrAccess
	case errors.Is(err, export.ErrNotBelieved):
		return nfsproto.ErrPerm
	}
	return nfsproto.ErrIO
}
