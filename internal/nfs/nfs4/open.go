package nfs4

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// An opening is one OPEN.
type opening struct {
	*compound
	args *nfs4proto.OpenArgs
	res  nfs4proto.OpenResult
	// dir is the directory of a file that was found by name.
	dir localfs.Handle
	// created says that this call has made the file, and repeated that an earlier copy of it may have.
	created, repeated bool
	truncate          bool
}

func planOpen(c *compound, args *nfs4proto.OpenArgs) {
	switch {
	case !args.Create && args.Share.Access == nfs4proto.UseRead:
		c.stepUse = localfs.Reading
	case !args.Create:
		c.stepUse = localfs.Asking
	case args.Mode < nfs4proto.Exclusive:
		c.stepUse = localfs.Naming
	}
}

func checkOpen(args *nfs4proto.OpenArgs) error {
	switch s := args.Share; {
	case s.Access == 0, s.Access > nfs4proto.UseBoth, s.Deny > nfs4proto.UseBoth, args.Want > nfs4proto.WantCancel, args.Create && args.Claim != nfs4proto.ClaimName:
		return nfs4proto.ErrInval
	case args.Claim == nfs4proto.ClaimOnceDelegated, args.Claim == nfs4proto.ClaimOnceDelegatedName:
		return nfs4proto.ErrNotSupp
	}
	return nil
}

func open(c *compound, args *nfs4proto.OpenArgs) error {
	o := opening{compound: c, args: args}
	if !c.current.set() {
		return nfs4proto.ErrNoFileHandle
	}
	err := checkOpen(args)
	if err == nil {
		err = c.client().MayOpen(args.Share, args.Claim == nfs4proto.ClaimReclaim)
	}
	if err == nil && (args.Claim == nfs4proto.ClaimName || args.Claim == nfs4proto.ClaimDelegatedName) {
		err = o.findOrCreate()
	}
	if err == nil {
		err = o.openCurrent()
	}
	o.res.XDR(&c.out)
	return err
}

// findOrCreate moves to the file. The client learns that it has made it from the directory's change.
func (o *opening) findOrCreate() error {
	if o.current.node != nil && !o.args.Create {
		return lookup(o.compound, &o.args.Name)
	}
	dir, call, err := o.openAs(&o.current, localfs.Directory)
	if err == nil {
		err = checkName(o.args.Name)
	}
	var s setting
	if err == nil && o.args.Create {
		s, err = o.newSetting(dir, &o.args.Attrs, localfs.Regular)
	}
	if o.dir = o.current.handle; err != nil {
		return err
	}
	if o.args.Create && o.args.Mode != nfs4proto.Unchecked {
		return o.create(dir, call, &s)
	}
	// Each further try needs someone to make the file, and remove it, between two of our steps.
	for range 8 {
		found, dirAttr, err := dir.Lookup(call, o.args.Name)
		if err = o.current.access.Outcome(err); err == nil {
			o.res.Dir = changeInfo(&localfs.WCC{Before: dirAttr, After: dirAttr})
			o.truncate = s.Set&localfs.SetSize != 0 && s.Size == 0
			return o.moveToFile(&found.Handle)
		}
		if !errors.Is(err, syscall.ENOENT) || !o.args.Create {
			return err
		}
		if err = o.create(dir, call, &s); !errors.Is(err, syscall.EEXIST) {
			return err
		}
	}
	return nfs4proto.ErrDelay
}

func (o *opening) create(dir localfs.File, call *localfs.Call, s *setting) error {
	how := localfs.CreateHow{Mode: localfs.Guarded, Attr: s.Change}
	if o.args.Mode >= nfs4proto.Exclusive {
		if !s.mask.Within(exclusiveAttrs) {
			return nfs4proto.ErrInval
		}
		how.Mode, s.mask = localfs.Exclusive, s.mask.Or(verifierAttrs)
		binary.BigEndian.PutUint64(how.Verifier[:], uint64(o.args.Verifier))
	}
	made, wcc, err := dir.Create(call, o.args.Name, &how)
	if err != nil {
		return err
	}
	err = o.moveToNew(&made, s)
	o.res.Dir, o.res.Set = changeInfo(&wcc), s.mask
	if o.created = o.res.Dir.Before != o.res.Dir.After; !o.created {
		o.repeated, o.res.Dir.Atomic, o.res.Dir.Before = true, false, o.res.Dir.After-1
	}
	return err
}

// openCurrent opens the current file, which is a new one or one that exists.
func (o *opening) openCurrent() error {
	cur, attr := &o.current, o.current.attr
	f, call, err := o.openAs(cur, localfs.Regular)
	switch {
	case errors.Is(err, nfs4proto.ErrWrongType):
		// Linux opens a FIFO or a device by itself after the status of version 4.0, and fails with EIO after the new one.
		err = nfs4proto.ErrSymlink
	case err == nil && (!o.created || !attr.Valid()):
		attr, err = o.authorize(f, call)
	}
	if err != nil {
		return err
	}
	r := nfs4state.OpenRequest{File: f, Ctime: attr.Ctime, Owner: o.args.Owner.Name, Share: o.args.Share, Reclaim: o.args.Claim == nfs4proto.ClaimReclaim}
	if o.truncate {
		o.res.Set.Add(nfs4proto.AttrSize)
		r.Prepare = func() error {
			_, err := f.SetAttr(call, &localfs.Change{Set: localfs.SetSize}, nil)
			return err
		}
	}
	if o.res.Stateid, err = o.client().Open(o.call.Context(), &r); err != nil {
		return err
	}
	cur.stateid, o.res.Flags, o.res.Delegation = o.res.Stateid, nfs4proto.OpenPOSIXLocks, o.delegate(f, call)
	if o.client().CanNotify() {
		o.res.Flags |= nfs4proto.OpenMayNotifyLock
	}
	return nil
}

// authorize checks the caller's rights, and returns the file's attributes. Who has made a file
// may open it whatever its mode, and so may its owner again after a restart.
func (o *opening) authorize(f localfs.File, call *localfs.Call) (localfs.Attr, error) {
	writes := o.args.Share.Access&nfs4proto.UseWrite != 0
	rights, attr, err := f.Access(call, localfs.MayRead|localfs.MayExecute|localfs.MayModify)
	switch claim := o.args.Claim; {
	case err != nil || o.created:
	case o.truncate && !writes:
		err = nfs4proto.ErrInval
	case writes && call.ReadOnly:
		err = nfs4proto.ErrROFS
	case claim == nfs4proto.ClaimReclaim, o.repeated:
		err = f.MayLock(call, writes)
	case !writes && (claim == nfs4proto.ClaimDelegatedName || claim == nfs4proto.ClaimDelegatedHandle):
		// A program has the file open already. The recall may be for a new mode that would refuse it.
		err = o.client().CheckDelegation(o.args.Delegation, &o.current.handle)
	case writes && rights&localfs.MayModify == 0, o.args.Share.Access&nfs4proto.UseRead != 0 && rights&(localfs.MayRead|localfs.MayExecute) == 0:
		err = nfs4proto.ErrAccess
	}
	return attr, err
}

// delegate gives a reason for a refusal only to a client that has stated a wish.
func (o *opening) delegate(f localfs.File, call *localfs.Call) nfs4proto.Delegation {
	d := nfs4proto.Delegation{Type: nfs4proto.Declined, Reason: nfs4proto.Contention}
	switch want, claim := o.args.Want, o.args.Claim; {
	case claim == nfs4proto.ClaimReclaim && o.args.Had == nfs4proto.ReadDelegation:
		d = o.client().ReclaimDelegation(f)
	case want == nfs4proto.WantNone:
		d.Reason = nfs4proto.NotWanted
	case want == nfs4proto.WantCancel:
		d.Reason = nfs4proto.Cancelled
	case want == nfs4proto.WantWrite, o.args.Share.Access != nfs4proto.UseRead:
		d.Reason = nfs4proto.NoWritesDelegated
	case claim == nfs4proto.ClaimName, claim == nfs4proto.ClaimHandle:
		d = o.client().Delegate(f, func() bool { return claim == nfs4proto.ClaimHandle || o.stillNamed(f, call) })
	}
	if d.Type == nfs4proto.Declined && o.args.Want == nfs4proto.WantUnstated {
		return nfs4proto.Delegation{}
	}
	return d
}

// stillNamed reports whether the name still leads to the file. Under a delegation, the client never asks again.
func (o *opening) stillNamed(f localfs.File, call *localfs.Call) bool {
	dir, err := o.cfg.Policy.FS().Open(call, &o.dir)
	if err != nil {
		return false
	}
	defer dir.Close()
	return dir.Names(o.args.Name, f)
}

// stateHandle returns the handle of the current file, for an operation that needs only its state.
func (c *compound) stateHandle() (*localfs.Handle, error) {
	if !c.current.set() {
		return nil, nfs4proto.ErrNoFileHandle
	}
	return &c.current.handle, nil
}

func downgrade(c *compound, args *nfs4proto.DowngradeArgs) error {
	handle, err := c.stateHandle()
	if err != nil {
		return err
	}
	return c.returnStateid(c.client().Downgrade(c.current.resolve(args.Stateid), handle, args.Share))
}

// planClose lets a reader's CLOSE be hurried, although it changes something. It must be the
// last operation, so that none can give the call up afterwards.
func planClose(c *compound, args *nfs4proto.CloseArgs) {
	var session *nfs4state.Session
	if first, ok := c.steps[0].step.(*stepOf[nfs4proto.SequenceArgs, *nfs4proto.SequenceArgs]); ok {
		session = c.cfg.State.Session(first.args.Session)
	}
	if session == nil || uint32(len(c.steps)) < c.head.Count || session.Client().Check(args.Stateid, nil, nfs4proto.UseWrite) == nil {
		c.needsWorker = true
	}
}

func closeFile(c *compound, args *nfs4proto.CloseArgs) error {
	handle, err := c.stateHandle()
	switch {
	case err != nil:
		return err
	case c.hurried && c.client().TryClose(c.current.resolve(args.Stateid), handle):
		return c.returnStateid(nfs4proto.Invalid, nil)
	case c.hurried:
		return errWouldWait
	}
	return c.returnStateid(nfs4proto.Invalid, c.client().Close(c.current.resolve(args.Stateid), handle))
}

// onlyReaches reports whether an operation fails only for a file that is out of the client's reach.
func onlyReaches(code nfs4proto.Opcode) bool {
	return code == nfs4proto.OpPutFH || code == nfs4proto.OpGetattr
}

// abandon ends the opens and delegations that a call would have, had its file not been
// out of reach. The client forgets them all the same, so nothing else would.
func (c *compound) abandon(skipped []decoded) {
	for _, d := range skipped {
		if d.code == nfs4proto.OpClose || d.code == nfs4proto.OpDelegReturn {
			c.client().Abandon(d.givesUp())
		}
	}
}

func returnDelegation(c *compound, id *nfs4proto.Stateid) error {
	handle, err := c.stateHandle()
	if err != nil {
		return err
	}
	return c.client().Return(c.current.resolve(*id), handle)
}
