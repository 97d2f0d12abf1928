package nfs4

import (
	"cmp"
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// The operations of version 4.2 that keep bytes and holes off the wire (RFC 7862).

func seek(c *compound, args *nfs4proto.SeekArgs) error {
	f, call, err := c.openFor(&c.current, args.Stateid, nfs4proto.UseRead)
	switch {
	case err != nil:
		return err
	case args.What > nfs4proto.ContentHole:
		return nfs4proto.ErrUnionNotSupp
	}
	var res nfs4proto.SeekResult
	res.Offset, res.EOF, err = f.Seek(call, args.Offset, args.What == nfs4proto.ContentHole)
	res.XDR(&c.out)
	return err
}

func allocate(c *compound, args *nfs4proto.SpaceArgs) error {
	f, call, err := c.openFor(&c.current, args.Stateid, nfs4proto.UseWrite)
	if err != nil {
		return err
	}
	return f.Allocate(call, args.Offset, args.Length)
}

func deallocate(c *compound, args *nfs4proto.SpaceArgs) error {
	f, call, err := c.openFor(&c.current, args.Stateid, nfs4proto.UseWrite)
	if err != nil {
		return err
	}
	return f.Deallocate(call, args.Offset, args.Length)
}

// A transfer is the two files of a COPY or a CLONE: from the saved one to the current one.
type transfer struct {
	from, to         localfs.File
	fromCall, toCall *localfs.Call
}

func (c *compound) openTransfer(args *nfs4proto.CloneArgs) (t transfer, err error) {
	if t.from, t.fromCall, err = c.openFor(&c.saved, args.From, nfs4proto.UseRead); err == nil {
		t.to, t.toCall, err = c.openFor(&c.current, args.To, nfs4proto.UseWrite)
	}
	if errors.Is(err, nfs4proto.ErrIsDir) || errors.Is(err, nfs4proto.ErrSymlink) {
		err = nfs4proto.ErrWrongType
	}
	return t, err
}

// planCopy has a copy count against caps on bandwidth, as the data that one call copies at most.
func planCopy(c *compound, args *nfs4proto.CopyArgs) {
	c.plan.Share.Copied += int(min(cmp.Or(args.Count, localfs.MaxCopy), localfs.MaxCopy))
}

// copyRange may copy less than it is asked to, and the client then asks for the rest.
func copyRange(c *compound, args *nfs4proto.CopyArgs) error {
	if args.Remote {
		return nfs4proto.ErrNotSupp
	}
	t, err := c.openTransfer(&args.CloneArgs)
	if err != nil {
		return err
	}
	w, err := t.to.CopyFrom(t.toCall, args.ToOffset, t.from, t.fromCall, args.FromOffset, args.Count)
	res := nfs4proto.CopyResult{Count: uint64(w.Count), Committed: nfs4proto.Stability(w.Committed), Verifier: nfs4proto.Verifier(w.Verifier)}
	res.XDR(&c.out)
	return err
}

func cloneRange(c *compound, args *nfs4proto.CloneArgs) error {
	t, err := c.openTransfer(args)
	if err != nil {
		return err
	}
	return t.to.CloneFrom(t.toCall, args.ToOffset, t.from, t.fromCall, args.FromOffset, args.Count)
}
