package nfs4

import (
	"cmp"
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// report returns the status that an error has earned, and logs what an administrator can
// do something about. NFSv4 has kept the numbers of NFSv3's statuses, with DELAY for JUKEBOX.
func (c *compound) report(err error) nfs4proto.Status {
	if status, ok := errors.AsType[nfs4proto.Status](err); ok {
		return status
	}
	switch {
	case export.WrongFlavor(err):
		return nfs4proto.ErrWrongSec
	case errors.Is(err, syscall.ENODATA):
		return nfs4proto.ErrNoXattr
	case errors.Is(err, syscall.E2BIG):
		return nfs4proto.ErrXattrTooBig
	case errors.Is(err, syscall.ENOLCK):
		return nfs4proto.ErrNoSpace
	case errors.Is(err, syscall.ETXTBSY):
		return nfs4proto.ErrAccess
	}
	status := nfs3.StatusOf(err)
	if a := cmp.Or(c.current.access, c.accesses.first()); a != nil {
		status = nfs3.Report(a, err)
	}
	if status == nfsproto.ErrNoDev {
		return nfs4proto.ErrNXIO
	}
	return nfs4proto.Status(status)
}
