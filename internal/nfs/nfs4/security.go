package nfs4

import (
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A call that comes to an export with the wrong flavor gets WRONGSEC, and its client then asks by
// SECINFO which to use (RFC 5661, 2.6). So the operation that puts the handle does not always
// fail: the next may be SECINFO, or leave the export.

// secinfoSize holds every flavor, as if each were one of Kerberos.
const secinfoSize = 4 + exports.MaxFlavors*28

// A barrier is a handle that was put with the wrong flavor. It is not the current file, which
// is none, so only the operations that know of barriers can make anything of it.
type barrier struct {
	handle  localfs.Handle // zero for the root
	refusal error
}

// put ends an operation that has put a handle, or has failed to with err.
func (c *compound) put(handle *localfs.Handle, err error) error {
	if c.barrier = nil; !export.WrongFlavor(err) {
		return err
	}
	if c.hurried {
		return errWouldWait
	}
	rest := c.steps[c.index+1:]
	if handle != nil && c.cleansUp(handle, rest) {
		d := c.decide(handle.Bytes(), handle.Export())
		d.refusal = c.cfg.Policy.CheckAnyFlavor(c.call, handle.Bytes(), &d.Access)
		return c.moveToFile(handle)
	}
	if len(rest) > 0 && !judgesFlavor(rest[0].code) {
		return err
	}
	if c.current.leave(); handle == nil {
		handle = new(localfs.Handle)
	}
	c.barrier = &barrier{*handle, err}
	return nil
}

// judgesFlavor reports whether it is for an operation, and not the one before, to say WRONGSEC.
func judgesFlavor(code nfs4proto.Opcode) bool {
	switch code {
	case nfs4proto.OpPutFH, nfs4proto.OpPutRootFH, nfs4proto.OpPutPubFH, nfs4proto.OpRestoreFH,
		nfs4proto.OpLookup, nfs4proto.OpLookupParent, nfs4proto.OpSecinfo, nfs4proto.OpSecinfoNoName, nfs4proto.OpOpen:
		return true
	}
	return false
}

// cleansUp reports whether the client's host is only giving up state that it has of a file, as it
// may for a user whose ticket has expired. Linux asks for the file's attributes on the way.
func (c *compound) cleansUp(handle *localfs.Handle, steps []decoded) (cleans bool) {
	if c.session == nil || c.split != nil {
		return false
	}
	for _, d := range steps {
		if c.client().MachineMay(c.call, d.code) && c.client().Has(d.givesUp(), handle) {
			cleans = true
		} else if d.code != nfs4proto.OpGetattr {
			return false
		}
	}
	return cleans
}

// pass looks a name, or "..", up from behind the barrier.
func (c *compound) pass(name []byte) (export.Place, error) {
	b := c.barrier
	c.barrier = nil
	return c.cfg.Policy.Pass(c.call, &b.handle, name, b.refusal)
}

func secinfo(c *compound, name *nfs4proto.Name) error { return c.returnFlavors(c.find(*name)) }

func secinfoNoName(c *compound, style *nfs4proto.SecinfoStyle) error {
	switch b := c.barrier; {
	case b == nil && !c.current.set():
		return nfs4proto.ErrNoFileHandle
	case *style == nfs4proto.SecinfoParent:
		return c.returnFlavors(c.findParent())
	case b != nil:
		return c.returnFlavors(export.Place{}, b.refusal)
	}
	return c.returnFlavors(export.Place{Node: c.current.node, Handle: c.current.handle}, nil)
}

// returnFlavors lists those of a place. It uses up the current handle (RFC 5661, 2.6.3.1.1.8).
func (c *compound) returnFlavors(place export.Place, err error) error {
	if err == nil {
		err = c.moveTo(place)
	}
	var flavors []oncrpc.Flavor
	switch wrong, refused := errors.AsType[*export.FlavorError](err); {
	case refused:
		flavors = wrong.Accepted
	case err != nil:
		return err
	case place.Node != nil:
		flavors = c.cfg.Policy.Flavors(c.call)
	default:
		flavors = c.current.access.Flavors()
	}
	c.current.leave()
	c.barrier = nil
	(*nfs4proto.Flavors)(&flavors).XDR(&c.out)
	return nil
}
