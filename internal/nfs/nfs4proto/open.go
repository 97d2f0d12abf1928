package nfs4proto

import "github.com/nfsrdma/nfsrdma/xdr"

// A Use is a set of ways to use a file.
type Use uint32

// The ways.
const (
	UseRead Use = 1 << iota
	UseWrite
	UseBoth = UseRead | UseWrite
)

// A Want is a client's wish for a delegation.
type Want uint32

// The wishes.
const (
	WantUnstated Want = iota << 8
	WantRead
	WantWrite
	WantAny
	WantNone
	WantCancel
)

// A Share is a share reservation: what an open does with its file, and what it denies others.
type Share struct{ Access, Deny Use }

// pass passes a share, and the wish that travels in the same word as its Access.
func (s *Share) pass(c *xdr.Codec, want *Want) {
	const wantMask, hints = 0xff00, 0xffff0000
	word := uint32(s.Access) | uint32(*want)
	xdr.Uint32(c, &word)
	s.Access, *want = Use(word&^(wantMask|hints)), Want(word&wantMask)
	xdr.Uint32(c, &s.Deny)
}

// A CreateMode says what OPEN does about an existing file.
type CreateMode uint32

// The modes.
const (
	Unchecked CreateMode = iota
	Guarded
	Exclusive
	ExclusiveWithAttrs
)

// A Claim says how OPEN finds its file, and by what right.
type Claim uint32

// The claims. The last four concern a delegation, of this start of the client or of the one before.
const (
	ClaimName              Claim = 0
	ClaimReclaim           Claim = 1
	ClaimHandle            Claim = 4
	ClaimDelegatedName     Claim = 2
	ClaimDelegatedHandle   Claim = 5
	ClaimOnceDelegatedName Claim = 3
	ClaimOnceDelegated     Claim = 6
)

// OpenArgs are those of OPEN.
type OpenArgs struct {
	Share Share
	Want  Want
	Owner Owner

	Create   bool
	Mode     CreateMode
	Verifier Verifier // of an exclusive create
	Attrs    Attrs

	Claim      Claim
	Name       Name
	Delegation Stateid
	Had        DelegationType // what a client that reclaims had before the restart
}

// XDR implements [xdr.Value].
func (a *OpenArgs) XDR(c *xdr.Codec) {
	ignored32(c)
	a.Share.pass(c, &a.Want)
	a.Owner.XDR(c)
	if xdr.Bool(c, &a.Create) {
		c.Require(xdr.Uint32(c, &a.Mode) <= ExclusiveWithAttrs)
		if a.Mode >= Exclusive {
			a.Verifier.XDR(c)
		}
		if a.Mode != Exclusive {
			a.Attrs.XDR(c)
		}
	}
	switch xdr.Uint32(c, &a.Claim) {
	case ClaimName, ClaimOnceDelegatedName:
		a.Name.XDR(c)
	case ClaimReclaim:
		xdr.Uint32(c, &a.Had)
	case ClaimDelegatedName:
		a.Delegation.XDR(c)
		a.Name.XDR(c)
	case ClaimDelegatedHandle:
		a.Delegation.XDR(c)
	default:
		c.Require(a.Claim <= ClaimOnceDelegated)
	}
}

// OpenFlags tell a client how it may lock the file.
type OpenFlags uint32

// The flags.
const (
	OpenPOSIXLocks    OpenFlags = 0x04
	OpenMayNotifyLock OpenFlags = 0x20
)

// A DelegationType says what a client may do without asking.
type DelegationType uint32

// The types, without that for writing.
const (
	NoDelegation   DelegationType = 0
	ReadDelegation DelegationType = 1
	// Declined is NoDelegation, with a reason.
	Declined DelegationType = 3
)

// A Reason is why a client gets no delegation.
type Reason uint32

// The reasons.
const (
	NotWanted         Reason = 0
	Contention        Reason = 1
	NoResources       Reason = 2
	NoWritesDelegated Reason = 4
	Cancelled         Reason = 7
)

// A Delegation is the last part of the result of OPEN.
type Delegation struct {
	Type     DelegationType
	Stateid  Stateid
	Reason   Reason
	Recalled bool // it is to be returned at once
}

// XDR implements [xdr.Value].
func (d *Delegation) XDR(c *xdr.Codec) {
	switch xdr.Uint32(c, &d.Type) {
	case NoDelegation:
	case ReadDelegation:
		d.Stateid.XDR(c)
		xdr.Bool(c, &d.Recalled)
		new(ACE).XDR(c) // who needs no ACCESS: nobody
	case Declined:
		if why := xdr.Uint32(c, &d.Reason); why == Contention || why == NoResources {
			xdr.Bool(c, new(false)) // the server will offer one later
		}
	default:
		c.Require(false)
	}
}

// An OpenResult is that of OPEN.
type OpenResult struct {
	Stateid    Stateid
	Dir        ChangeInfo
	Flags      OpenFlags
	Set        Bitmap
	Delegation Delegation
}

// XDR implements [xdr.Value].
func (r *OpenResult) XDR(c *xdr.Codec) {
	r.Stateid.XDR(c)
	r.Dir.XDR(c)
	xdr.Uint32(c, &r.Flags)
	r.Set.XDR(c)
	r.Delegation.XDR(c)
}

// DowngradeArgs are those of OPEN_DOWNGRADE.
type DowngradeArgs struct {
	Stateid Stateid
	Share   Share
}

// XDR implements [xdr.Value].
func (a *DowngradeArgs) XDR(c *xdr.Codec) {
	a.Stateid.XDR(c)
	ignored32(c)
	a.Share.pass(c, new(Want))
}

// CloseArgs are those of CLOSE.
type CloseArgs struct{ Stateid Stateid }

// XDR implements [xdr.Value].
func (a *CloseArgs) XDR(c *xdr.Codec) {
	ignored32(c)
	a.Stateid.XDR(c)
}
