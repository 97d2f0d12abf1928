package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// lockTarget returns the current file, for the table of locks.
func (c *compound) lockTarget() (nfs4state.Target, error) {
	f, call, err := c.openAs(&c.current, localfs.Regular)
	return nfs4state.Target{Handle: &c.current.handle, File: locks.File{
		Key: locks.Key(c.current.handle.Bytes()), Privileged: true,
		Open: func(write bool) (locks.Descriptor, error) { return f.OpenPrivate(call, write) },
	}}, err
}

func lock(c *compound, args *nfs4proto.LockArgs) error {
	target, err := c.lockTarget()
	if err != nil {
		return err
	}
	args.Stateid = c.current.resolve(args.Stateid)
	return c.returnStateid(c.client().Lock(target, args))
}

func testLock(c *compound, args *nfs4proto.LockTestArgs) error {
	target, err := c.lockTarget()
	if err == nil {
		err = c.current.file.MayLock(&c.current.access.Call, false)
	}
	if err != nil {
		return err
	}
	return c.client().TestLock(target, args)
}

func unlock(c *compound, args *nfs4proto.UnlockArgs) error {
	handle, err := c.stateHandle()
	if err != nil {
		return err
	}
	args.Stateid = c.current.resolve(args.Stateid)
	return c.returnStateid(c.client().Unlock(handle, args))
}
