package nfs4state

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// A locker is the stateid of one owner's locks of one file. The locks themselves are in
// the table that NLM uses too.
type locker struct {
	stateBase
	owner ownerName
	open  *open
}

// An ownerName is the [locks.OwnerID] of NFSv4.
type ownerName string

func (ownerName) Process() uint32 { return 0 }

func (l *locker) key() locks.Key { return locks.Key(l.handle.Bytes()) }
func (l *locker) lockOwner() locks.Owner {
	return locks.Owner{Client: l.client.lockClient(), OwnerID: l.owner}
}

func (l *locker) uses() (nfs4proto.Use, error) { return l.open.uses() }

func (l *locker) drop(*cleanup) {
	if l.unlist() {
		delete(l.client.lockers, ownerKey{string(l.owner), l.handle})
		l.leaveOpen()
		l.client.account.Lockers--
	}
}

func (l *locker) leaveOpen() {
	l.open.lockers = slices.DeleteFunc(l.open.lockers, func(other *locker) bool { return other == l })
}

// moveTo makes the locks last as long as the open that their owner has used last.
func (l *locker) moveTo(o *open) {
	l.leaveOpen()
	o.lockers = append(o.lockers, l)
	l.client.mu.Lock()
	defer l.client.mu.Unlock()
	l.open = o
}

// A Target is the file of a lock, with the rights of the caller.
type Target struct {
	Handle *localfs.Handle
	locks.File
}

// rangeOf cuts a range at the last byte that a file can have.
func rangeOf(r nfs4proto.Range) (locks.Range, error) {
	switch {
	case r.Length == 0, r.Length != nfs4proto.ToEnd && r.Length > math.MaxUint64-r.Offset:
		return locks.Range{}, nfs4proto.ErrInval
	case r.Offset > locks.MaxOffset:
		return locks.Range{}, nfs4proto.ErrBadRange
	}
	return locks.Range{First: int64(r.Offset), Last: int64(r.Offset + min(r.Length-1, locks.MaxOffset-r.Offset))}, nil
}

func (c *Client) lockOf(owner ownerName, typ nfs4proto.LockType, r nfs4proto.Range) (l locks.Lock, err error) {
	l.Owner, l.Mode = locks.Owner{Client: c.lockClient(), OwnerID: owner}, locks.Shared
	if typ.Writes() {
		l.Mode = locks.Exclusive
	}
	l.Range, err = rangeOf(r)
	return l, err
}

// Lock takes a lock, or fails with an [nfs4proto.Denial]. It never waits for a holder. An
// owner that means to wait is called back once the range is free, and asks again.
func (c *Client) Lock(target Target, args *nfs4proto.LockArgs) (nfs4proto.Stateid, error) {
	t := c.table
	o, owner, err := c.mayLock(target.Handle, args)
	if err != nil {
		return nfs4proto.Invalid, err
	}
	l, err := c.lockOf(owner, args.Type, args.Range)
	if err != nil {
		return nfs4proto.Invalid, err
	}
	if target.Reclaim = args.Reclaim; args.Reclaim {
		t.grace.Reclaimed()
	}
	if c.record(0) != nil {
		return nfs4proto.Invalid, nfs4proto.ErrServerFault // nobody could be kept from it after a restart
	}
	switch holder, err := t.take(target.File, l); {
	case errors.Is(err, locks.ErrLimit):
		return nfs4proto.Invalid, errLimit
	case errors.Is(err, locks.ErrGrace):
		return nfs4proto.Invalid, nfs4proto.ErrGrace
	case errors.Is(err, locks.ErrLeftover):
		if passed, left := t.grace.Progress(); passed <= left {
			return nfs4proto.Invalid, nfs4proto.ErrDelay
		}
		return nfs4proto.Invalid, nfs4proto.ErrReclaimConflict // while the client has time for its other locks
	case err != nil:
		return nfs4proto.Invalid, err
	case holder != nil && args.Reclaim:
		return nfs4proto.Invalid, nfs4proto.ErrReclaimConflict
	case holder != nil:
		if args.Type.Waits() {
			c.watch(target, l)
		}
		return nfs4proto.Invalid, c.denial(holder)
	}
	id, ok := c.locked(o, owner)
	if !ok {
		t.cfg.Locks.UnlockAll(target.Key, l.Owner)
		return id, nfs4proto.ErrBadStateid
	}
	return id, nil
}

// mayLock returns the open and the owner that a LOCK names.
func (c *Client) mayLock(handle *localfs.Handle, args *nfs4proto.LockArgs) (o *open, owner ownerName, err error) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if args.First {
		owner = ownerName(args.Owner.Name)
		if o, err = findAs[*open](c, args.Stateid, handle); err == nil {
			err = t.within(c.who.host, "owners of locks", c.account.Lockers, t.cfg.Limits.Lockers)
		}
	} else {
		var l *locker
		if l, err = findAs[*locker](c, args.Stateid, handle); err == nil {
			o, owner = l.open, l.owner
		}
	}
	switch {
	case err != nil:
	case args.Type.Writes() && o.share.Access&nfs4proto.UseWrite == 0, !args.Type.Writes() && o.share.Access&nfs4proto.UseRead == 0:
		err = nfs4proto.ErrOpenMode
	default:
		// Nobody can reclaim an exclusive lock of a file that was delegated, so a shared one need not wait.
		err = c.mayTake(args.Reclaim, args.Type.Writes() || o.file.delegations[c] == nil)
	}
	return o, owner, err
}

// take takes l, or returns a lock that stands in its way.
func (t *Table) take(target locks.File, l locks.Lock) (*locks.Lock, error) {
	// Each further try needs a holder to leave between two of our steps.
	for range 8 {
		if err := t.cfg.Locks.Lock(target, l, nil); !errors.Is(err, locks.ErrConflict) {
			return nil, err
		}
		if holder, err := t.holder(target, l); holder != nil || err != nil {
			return holder, err
		}
	}
	return nil, nfs4proto.ErrDelay
}

// holder returns a lock that stands in the way of l, or nil. Clients whose leases have ended give way.
func (t *Table) holder(target locks.File, l locks.Lock) (*locks.Lock, error) {
	for {
		held, err := t.cfg.Locks.Test(target, l)
		if held == nil {
			return nil, err
		}
		var after cleanup
		t.mu.Lock()
		if other, ok := held.ClientID.(*Client); ok && other.expired() {
			other.expire(&after)
		}
		t.mu.Unlock()
		if after.run(); len(after) == 0 {
			return held, nil
		}
	}
}

// denial names the owner only to its own client. Its id would let another end its sessions.
func (c *Client) denial(held *locks.Lock) *nfs4proto.Denial {
	d := &nfs4proto.Denial{Type: nfs4proto.ReadLock, Range: nfs4proto.Range{Offset: uint64(held.First), Length: uint64(held.Length())}}
	if held.Mode == locks.Exclusive {
		d.Type = nfs4proto.WriteLock
	}
	if d.Range.Length == 0 {
		d.Range.Length = nfs4proto.ToEnd
	}
	if name, ok := held.OwnerID.(ownerName); ok && held.Client == c.lockClient() {
		d.Owner = nfs4proto.Owner{Client: c.id, Name: []byte(name)}
	}
	return d
}

// locked returns the stateid after a new lock. It fails if the open has ended meanwhile.
func (c *Client) locked(o *open, owner ownerName) (nfs4proto.Stateid, bool) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	key := ownerKey{string(owner), o.handle}
	if !o.listed() {
		return nfs4proto.Invalid, false
	}
	if l := c.lockers[key]; l != nil {
		l.moveTo(o)
		return l.advance(), true
	}
	l := &locker{owner: owner, open: o}
	c.add(l, &o.handle)
	c.lockers[key], o.lockers = l, append(o.lockers, l)
	c.account.Lockers++
	return l.id, true
}

// TestLock fails with an [nfs4proto.Denial] if a lock could not be had.
func (c *Client) TestLock(target Target, args *nfs4proto.LockTestArgs) error {
	t := c.table
	l, err := c.lockOf(ownerName(args.Owner.Name), args.Type, args.Range)
	if err != nil {
		return err
	}
	if t.grace.Active() {
		return nfs4proto.ErrGrace
	}
	switch holder, err := t.holder(target.File, l); {
	case errors.Is(err, locks.ErrLimit):
		return errLimit
	case holder != nil:
		return c.denial(holder)
	default:
		return err
	}
}

// Unlock frees a range.
func (c *Client) Unlock(handle *localfs.Handle, args *nfs4proto.UnlockArgs) (nfs4proto.Stateid, error) {
	t := c.table
	r, err := rangeOf(args.Range)
	if err != nil {
		return nfs4proto.Invalid, err
	}
	t.mu.Lock()
	l, err := findAs[*locker](c, args.Stateid, handle)
	t.mu.Unlock()
	if err == nil {
		err = t.cfg.Locks.Unlock(l.key(), l.lockOwner(), r)
	}
	if errors.Is(err, locks.ErrLimit) {
		err = errLimit
	}
	if err != nil {
		return nfs4proto.Invalid, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return l.advance(), nil
}

// A watch is an owner's wait for a lock. A waiter that gives up does not say so. So
// nothing is reserved for it, and it is forgotten unless it asks again within a lease,
// or within leastWatch if that is longer.
type watch struct {
	key  locks.Key
	lock locks.Lock
}

// leastWatch outlasts the 30 s for which Linux waits for the notice, whatever the lease.
const leastWatch = 45 * time.Second

func (c *Client) watch(target Target, l locks.Lock) {
	t, w := c.table, watch{target.Key, l}
	notice := nfs4proto.CallbackArgs{
		Op: nfs4proto.CallbackNotifyLock, File: nfs4proto.Handle(target.Key),
		Waiter: nfs4proto.Owner{Client: c.id, Name: []byte(l.OwnerID.(ownerName))},
	}
	// If this fails, the client still asks again by itself.
	err := t.cfg.Locks.Watch(target.File, l, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.background(func() {
			ctx, cancel := context.WithTimeout(t.ctx, t.cfg.Lease)
			defer cancel()
			c.tell(ctx, &notice, func(error) {})
		})
	})
	if err == nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.watches[w] = time.Now().Add(max(t.cfg.Lease, leastWatch))
	}
}

// CanNotify reports whether the client can be told that a lock is free.
func (c *Client) CanNotify() bool {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	return c.reachable() != nil
}
