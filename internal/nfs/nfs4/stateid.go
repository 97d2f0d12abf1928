package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// resolve replaces the stateid that stands for an earlier operation's.
func (cur *cursor) resolve(id nfs4proto.Stateid) nfs4proto.Stateid {
	switch {
	case id != nfs4proto.Current:
		return id
	case cur.stateid == nfs4proto.Anonymous:
		return nfs4proto.Invalid
	}
	return cur.stateid
}

// checkUse fails unless a stateid allows the use of a cursor's file, which is a regular one.
func (c *compound) checkUse(cur *cursor, id nfs4proto.Stateid, use nfs4proto.Use) error {
	switch id = cur.resolve(id); {
	case id != nfs4proto.Anonymous && id != nfs4proto.Bypass:
		return c.client().Check(id, &cur.handle, use)
	case id == nfs4proto.Bypass && use == nfs4proto.UseRead, c.cfg.State.Unreserved():
		return nil
	}
	f, _, err := c.open(cur)
	if err != nil {
		return err
	}
	return c.cfg.State.CheckAnonymous(f, use)
}

// returnStateid makes id an operation's result, and the current stateid.
func (c *compound) returnStateid(id nfs4proto.Stateid, err error) error {
	if err == nil {
		c.current.stateid = id
		id.XDR(&c.out)
	}
	return err
}

func planTestStateids(c *compound, ids *nfs4proto.Stateids) { *c.room += (1 + len(*ids)) * xdr.Unit }

func testStateids(c *compound, ids *nfs4proto.Stateids) error {
	res := make(nfs4proto.Statuses, len(*ids))
	for i, id := range *ids {
		res[i] = c.client().Test(id)
	}
	res.XDR(&c.out)
	return nil
}

func freeStateid(c *compound, id *nfs4proto.Stateid) error {
	return c.client().Free(c.current.resolve(*id))
}

// givesUp returns the stateid of an operation that ends or narrows a file's state, and else an invalid one.
func (d decoded) givesUp() nfs4proto.Stateid {
	switch s := d.step.(type) {
	case *stepOf[nfs4proto.CloseArgs, *nfs4proto.CloseArgs]:
		return s.args.Stateid
	case *stepOf[nfs4proto.DowngradeArgs, *nfs4proto.DowngradeArgs]:
		return s.args.Stateid
	case *stepOf[nfs4proto.UnlockArgs, *nfs4proto.UnlockArgs]:
		return s.args.Stateid
	case *stepOf[nfs4proto.Stateid, *nfs4proto.Stateid]:
		if d.code == nfs4proto.OpDelegReturn {
			return s.args
		}
	}
	return nfs4proto.Invalid
}
