package nfs4proto

import (
	"math"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A LockType is the mode of a lock, and whether its owner will wait for it.
type LockType uint32

// The types.
const (
	ReadLock LockType = 1 + iota
	WriteLock
	ReadLockWait
	WriteLockWait
)

// Writes reports whether the lock is exclusive.
func (t LockType) Writes() bool { return t == WriteLock || t == WriteLockWait }

// Waits reports whether the owner will ask again until it has the lock.
func (t LockType) Waits() bool { return t >= ReadLockWait }

// XDR implements [xdr.Value].
func (t *LockType) XDR(c *xdr.Codec) {
	xdr.Uint32(c, t)
	c.Require(*t >= ReadLock && *t <= WriteLockWait)
}

// ToEnd is the length of a range that goes on for ever.
const ToEnd = math.MaxUint64

// A Range is some bytes of a file.
type Range struct{ Offset, Length uint64 }

// XDR implements [xdr.Value].
func (r *Range) XDR(c *xdr.Codec) {
	xdr.Uint64(c, &r.Offset)
	xdr.Uint64(c, &r.Length)
}

// LockArgs are those of LOCK.
type LockArgs struct {
	Type    LockType
	Reclaim bool
	Range   Range
	// An owner's first lock of a file comes with its name, and the Stateid of an
	// open. Later ones come with the stateid that the first returned.
	First   bool
	Stateid Stateid
	Owner   Owner
}

// XDR implements [xdr.Value].
func (a *LockArgs) XDR(c *xdr.Codec) {
	a.Type.XDR(c)
	xdr.Bool(c, &a.Reclaim)
	a.Range.XDR(c)
	if xdr.Bool(c, &a.First) {
		ignored32(c)
	}
	a.Stateid.XDR(c)
	if ignored32(c); a.First {
		a.Owner.XDR(c)
	}
}

// LockTestArgs are those of LOCKT.
type LockTestArgs struct {
	Type  LockType
	Range Range
	Owner Owner
}

// XDR implements [xdr.Value].
func (a *LockTestArgs) XDR(c *xdr.Codec) {
	a.Type.XDR(c)
	a.Range.XDR(c)
	a.Owner.XDR(c)
}

// UnlockArgs are those of LOCKU.
type UnlockArgs struct {
	Stateid Stateid
	Range   Range
}

// XDR implements [xdr.Value].
func (a *UnlockArgs) XDR(c *xdr.Codec) {
	new(WriteLock).XDR(c) // any will do
	ignored32(c)
	a.Stateid.XDR(c)
	a.Range.XDR(c)
}

// A Denial is the lock that stands in the way. It follows [ErrDenied] in the results
// of LOCK and LOCKT, and as an error it wraps that.
type Denial struct {
	Range Range
	Type  LockType
	Owner Owner
}

// XDR implements [xdr.Value].
func (d *Denial) XDR(c *xdr.Codec) {
	d.Range.XDR(c)
	d.Type.XDR(c)
	d.Owner.XDR(c)
}

func (*Denial) Error() string { return ErrDenied.Error() }
func (*Denial) Unwrap() error { return ErrDenied }
