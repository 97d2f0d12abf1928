package nfs4state

import (
	"context"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// An open is all that one owner, which for Linux is a user, has opened of one file.
type open struct {
	stateBase
	owner   string
	file    *file
	share   nfs4proto.Share
	lockers []*locker
	// pin keeps the file usable after another host has removed it. It is nil if descriptors are short.
	pin *localfs.Pin
	// note is the open's place in the journal, if it has a deny mode.
	note *note
}

// An OpenRequest asks to open a regular file, for a user who may.
type OpenRequest struct {
	File  localfs.File
	Ctime localfs.Time
	Owner []byte
	Share nfs4proto.Share
	// Reclaim says that the client had the file open before the server's restart.
	Reclaim bool
	// Prepare, if set, runs once nothing else stands in the way, and can still fail the open.
	Prepare func() error
}

// MayOpen fails if the client can open no file so. It comes before a file is made.
func (c *Client) MayOpen(share nfs4proto.Share, reclaim bool) error {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := c.mayTake(reclaim, share.Deny != 0); err != nil {
		return err
	}
	return t.within(c.who.host, "open files", c.account.Opens, t.cfg.Limits.Opens)
}

// Open follows MayOpen. It opens a file, or widens the owner's open of it.
func (c *Client) Open(ctx context.Context, r *OpenRequest) (nfs4proto.Stateid, error) {
	if r.Reclaim {
		c.table.grace.Reclaimed()
	}
	if err := c.clearWay(ctx, r); err != nil {
		return nfs4proto.Invalid, err
	}
	// Without a record the client loses only its right to reclaim. With a deny mode, others depend on it.
	var kept *note
	err := c.record(ifSet(r.Share.Deny != 0, holdsDenial))
	if r.Share.Deny != 0 {
		if err == nil {
			kept, err = c.table.journal.add(journalEntry{c.recordKey().tag(), r.File.Identity().Number(), holdsDenial})
		}
		if err != nil {
			return nfs4proto.Invalid, nfs4proto.ErrServerFault
		}
	}
	if err = nil; r.Prepare != nil {
		err = r.Prepare()
	}
	if err != nil {
		kept.remove()
		return nfs4proto.Invalid, err
	}
	return c.commitOpen(r, kept)
}

// clearWay fails if a reservation rules out the open, and waits for the delegations that do.
func (c *Client) clearWay(ctx context.Context, r *OpenRequest) error {
	var after cleanup
	t, id := c.table, r.File.Identity()
	t.mu.Lock()
	err := c.checkShare(r, &after)
	var recalled []*delegation
	if err == nil {
		recalled = c.recallFor(t.files[id], r.Share)
	}
	t.mu.Unlock()
	if after.run(); err != nil {
		return err
	}
	return awaitReturn(ctx, recalled)
}

func (c *Client) checkShare(r *OpenRequest, after *cleanup) error {
	t, id := c.table, r.File.Identity()
	switch {
	case !r.Reclaim && t.awaited.rulesOut(id, r.Ctime, r.Share):
		return nfs4proto.ErrGrace
	case !t.denied(id, r.Share, after):
		return nil
	case r.Reclaim:
		return nfs4proto.ErrReclaimConflict
	}
	return nfs4proto.ErrShareDenied
}

// commitOpen looks again, since others may have come first. It takes over kept.
func (c *Client) commitOpen(r *OpenRequest, kept *note) (nfs4proto.Stateid, error) {
	var after cleanup
	defer after.run()
	defer func() { kept.remove() }()
	t, key := c.table, ownerKey{string(r.Owner), *r.File.Handle()}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch err := c.checkShare(r, &after); {
	case c.forgotten:
		return nfs4proto.Invalid, nfs4proto.ErrDelay // its next call tells it why
	case err != nil:
		return nfs4proto.Invalid, err
	case len(c.recallFor(t.files[r.File.Identity()], r.Share)) > 0:
		return nfs4proto.Invalid, nfs4proto.ErrDelay
	}
	o := c.opens[key]
	var pin *localfs.Pin
	if o != nil {
		pin = o.pin
	}
	if pin == nil {
		pin = r.File.Pin(r.Share.Deny != 0)
	}
	if pin == nil && r.Share.Deny != 0 { // it could pass to a new file with the same inode number
		return nfs4proto.Invalid, errLimit
	}
	if o != nil {
		o.advance()
	} else {
		o = &open{owner: key.owner, file: t.fileOf(r.File.Identity())}
		c.add(o, &key.handle)
		c.opens[key], o.file.opens[o] = o, struct{}{}
		c.account.Opens++
		t.counts.Opens++
	}
	if o.pin = pin; o.note == nil {
		o.note, kept = kept, nil
	}
	o.setShare(nfs4proto.Share{Access: o.share.Access | r.Share.Access, Deny: o.share.Deny | r.Share.Deny})
	return o.id, nil
}

func (o *open) setShare(s nfs4proto.Share) {
	o.client.table.denials.Add(ifSet[int64](s.Deny != 0, 1) - ifSet[int64](o.share.Deny != 0, 1))
	o.file.count(o.share, -1)
	o.file.count(s, 1)
	o.client.mu.Lock()
	defer o.client.mu.Unlock()
	o.share = s
}

// ifSet returns value if ok, and else zero.
func ifSet[T any](ok bool, value T) (zero T) {
	if ok {
		return value
	}
	return zero
}

func (o *open) uses() (nfs4proto.Use, error) { return o.share.Access, nil }

func (o *open) drop(after *cleanup) {
	c, t := o.client, o.client.table
	if !o.unlist() {
		return
	}
	for _, l := range slices.Clone(o.lockers) {
		l.drop(after)
	}
	o.setShare(nfs4proto.Share{})
	delete(o.file.opens, o)
	t.dropIfUnused(o.file)
	delete(c.opens, ownerKey{o.owner, o.handle})
	c.account.Opens--
	t.counts.Opens--
	if o.pin.Release(); o.note != nil {
		after.add(o.note.remove)
	}
}

// finishWriting comes before o gives up writing. After the last writer the storage closes
// the file, whose descriptor would keep the next reader from getting a delegation.
func (o *open) finishWriting(after *cleanup) {
	if f := o.file; o.share.Access&nfs4proto.UseWrite != 0 && f.access.write == 1 {
		after.add(func() { o.client.table.cfg.FS.FinishWriting(f.id) })
	}
}

// Downgrade narrows an open.
func (c *Client) Downgrade(id nfs4proto.Stateid, handle *localfs.Handle, to nfs4proto.Share) (nfs4proto.Stateid, error) {
	var after cleanup
	defer after.run()
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	o, err := findAs[*open](c, id, handle)
	if err != nil {
		return id, err
	}
	if to.Access == 0 || to.Access&^o.share.Access != 0 || to.Deny&^o.share.Deny != 0 {
		return id, nfs4proto.ErrInval
	}
	if to.Access&nfs4proto.UseWrite == 0 {
		o.finishWriting(&after)
	}
	o.setShare(to)
	return o.advance(), nil
}

// Close ends an open, and frees the locks that were taken through it.
func (c *Client) Close(id nfs4proto.Stateid, handle *localfs.Handle) error {
	var after cleanup
	defer after.run()
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	o, err := findAs[*open](c, id, handle)
	if err != nil {
		return err
	}
	for _, l := range o.lockers {
		after.add(func() { t.cfg.Locks.UnlockAll(l.key(), l.lockOwner()) })
	}
	o.finishWriting(&after)
	o.drop(&after)
	return nil
}

// TryClose is Close, and never waits. It reports false, and changes nothing, unless the open is
// only for reading, has neither locks nor a deny mode, and the table is free.
func (c *Client) TryClose(id nfs4proto.Stateid, handle *localfs.Handle) bool {
	if !c.table.mu.TryLock() {
		return false
	}
	defer c.table.mu.Unlock()
	o, err := findAs[*open](c, id, handle)
	if err != nil || o.share.Access != nfs4proto.UseRead || len(o.lockers) > 0 || o.note != nil {
		return false
	}
	o.drop(new(cleanup)) // which stays empty
	return true
}
