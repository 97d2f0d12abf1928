package nfs4proto

import "github.com/nfsrdma/nfsrdma/xdr"

// An ACE is one entry of an access control list (RFC 5661, 6.2.1).
type ACE struct {
	Type  ACEType
	Flags ACEFlags
	Mask  ACEMask
	// Who is a user, a group if Flags says so, or one of the three special names.
	Who string
}

// The special names.
const (
	WhoOwner    = "OWNER@"
	WhoGroup    = "GROUP@"
	WhoEveryone = "EVERYONE@"
)

// An ACEType says what an entry does. The others are for auditing.
type ACEType uint32

// The types.
const (
	ACEAllow ACEType = iota
	ACEDeny
)

// ACEFlags say how an entry is inherited, and whether it names a group.
type ACEFlags uint32

// The flags.
const (
	ACEFileInherit ACEFlags = 1 << iota
	ACEDirectoryInherit
	ACENoPropagate
	ACEInheritOnly
	ACESuccessfulAccess
	ACEFailedAccess
	ACEIsGroup
	ACEInherited
)

// An ACEMask is a set of permissions.
type ACEMask uint32

// The permissions.
const (
	ACEReadData ACEMask = 1 << iota
	ACEWriteData
	ACEAppendData
	ACEReadNamedAttrs
	ACEWriteNamedAttrs
	ACEExecute
	ACEDeleteChild
	ACEReadAttributes
	ACEWriteAttributes
)

// The permissions that concern a file as a whole.
const (
	ACEDelete ACEMask = 0x10000 << iota
	ACEReadACL
	ACEWriteACL
	ACEWriteOwner
	ACESynchronize
)

// XDR implements [xdr.Value].
func (e *ACE) XDR(c *xdr.Codec) {
	xdr.Uint32(c, &e.Type)
	xdr.Uint32(c, &e.Flags)
	xdr.Uint32(c, &e.Mask)
	xdr.Opaque(c, &e.Who, MaxOpaque)
}

// An ACL is the value of [AttrACL].
type ACL []ACE

// maxACEs is what Linux's largest POSIX ACLs, of 1,024 entries, can turn into.
const maxACEs = 4096

// XDR implements [xdr.Value].
func (l *ACL) XDR(c *xdr.Codec) { xdr.Array(c, (*[]ACE)(l), maxACEs, func(e *ACE) { e.XDR(c) }) }
