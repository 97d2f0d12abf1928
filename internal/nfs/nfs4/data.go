package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// openFor opens the regular file of a cursor, if a stateid allows its use.
func (c *compound) openFor(cur *cursor, id nfs4proto.Stateid, use nfs4proto.Use) (localfs.File, *localfs.Call, error) {
	if err := cur.mustBe(localfs.Regular); err != nil {
		return localfs.File{}, nil, err
	}
	if err := c.checkUse(cur, id, use); err != nil {
		return localfs.File{}, nil, err
	}
	return c.open(cur)
}

func planRead(c *compound, args *nfs4proto.ReadArgs) {
	if c.bulkStep != 0 {
		c.needsWorker = true // it has no buffer of the transport's
	}
	c.planBulkResult(int(min(args.Count, maxTransfer)))
}

func read(c *compound, args *nfs4proto.ReadArgs) error {
	cur, count := &c.current, int(min(args.Count, maxTransfer))
	err := cur.mustBe(localfs.Regular)
	if err == nil {
		err = c.checkUse(cur, args.Stateid, nfs4proto.UseRead)
	}
	if err == nil {
		err = c.fits(2*xdr.Unit + xdr.Roundup(count))
	}
	if err != nil {
		return err
	}
	var n int
	var eof bool
	buf := c.buffer(count)
	if c.hurried {
		var ok bool
		if n, eof, _, ok = c.cfg.Policy.FS().CachedRead(&cur.access.Call, &cur.handle, args.Offset, buf); !ok {
			return errWouldWait
		}
	} else {
		f, call, err := c.open(cur)
		if err != nil {
			return err
		}
		// What is spliced is read only when it is sent, so no change may follow.
		if c.hasBulk() && c.index == len(c.steps)-1 && !c.keep && c.splice(f, call, args.Offset, count) {
			return nil
		}
		if n, eof, _, err = f.Read(call, args.Offset, buf); err != nil {
			return err
		}
	}
	c.out.Out = xdr.AppendBool(c.out.Out, eof)
	c.appendBulk(buf[:n])
	return nil
}

func (c *compound) splice(f localfs.File, call *localfs.Call, offset uint64, count int) bool {
	n, attr := nfs3.Splice(c.reply, f, call, offset, count)
	if n > 0 {
		c.out.Out = xdr.AppendBool(c.out.Out, offset+uint64(n) == attr.Size)
		c.passBulk(n)
	}
	return n > 0
}

// planWrite lets unstable writes to a file queue up, if at most one operation follows. Linux's is a GETATTR.
func planWrite(c *compound, args *nfs4proto.WriteArgs) {
	if args.Stable == nfs4proto.Unstable && len(c.steps) == 3 && c.head.Count <= 4 {
		c.stepUse = localfs.UnstableWrite(args.Offset, int(min(c.bulkSize, maxTransfer)))
	}
}

func write(c *compound, args *nfs4proto.WriteArgs) error {
	f, call, err := c.openFor(&c.current, args.Stateid, nfs4proto.UseWrite)
	if err != nil {
		return err
	}
	w, err := f.Write(call, args.Offset, args.Data, localfs.Stability(args.Stable))
	c.current.attr = w.After
	res := nfs4proto.WriteResult{Count: uint32(w.Count), Committed: nfs4proto.Stability(w.Committed), Verifier: nfs4proto.Verifier(w.Verifier)}
	res.XDR(&c.out)
	return err
}

// commit syncs the whole file whatever the range.
func commit(c *compound, args *nfs4proto.CommitArgs) error {
	f, call, err := c.openAs(&c.current, localfs.Regular)
	switch {
	case err != nil:
		return err
	case args.Offset+uint64(args.Count) < args.Offset:
		return nfs4proto.ErrInval
	}
	verifier, _, err := f.Commit(call)
	c.out.Out = xdr.AppendUint64(c.out.Out, nfs4proto.Verifier(verifier))
	return err
}
