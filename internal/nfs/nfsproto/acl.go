package nfsproto

import (
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The NFSACL program, which carries POSIX ACLs. It has no RFC.
const (
	ACLProgram oncrpc.ProgramNumber = 100227
	ACLVersion oncrpc.Version       = 3
)

// The procedures of NFSACL, with their arguments and results.
const (
	ACLProcNull oncrpc.ProcedureNumber = iota
	ACLProcGet                         // GetACLArgs, GetACLResult
	ACLProcSet                         // SetACLArgs, SetACLResult
)

const (
	// MaxACLEntries is the length of the longest ACL.
	MaxACLEntries = 1024
	// MaxSetACLResult is the largest encoded size of a SetACLResult.
	MaxSetACLResult = statusSize + postOpAttrSize

	aclEntrySize = 3 * 4
)

// An ACLMask says which parts of a file's ACLs a message is about.
type ACLMask uint32

// The parts: each ACL's entries, and their number.
const (
	ACLAccess ACLMask = 1 << iota
	ACLAccessCount
	ACLDefault
	ACLDefaultCount

	ACLAll = ACLAccess | ACLAccessCount | ACLDefault | ACLDefaultCount
)

// An ACLTag says whom an entry is about.
type ACLTag uint32

// The tags.
const (
	ACLTagOwner ACLTag = 1 << iota
	ACLTagUser
	ACLTagOwningGroup
	ACLTagGroup
	ACLTagMask
	ACLTagOther

	// aclTagDefault is added on the wire to the tags of a default ACL.
	aclTagDefault ACLTag = 0x1000
)

// An ACLEntry gives the user or group ID the rights Perm, as a digit of a mode.
type ACLEntry struct {
	Tag      ACLTag
	ID, Perm uint32
}

// An ACL has Count entries. Entries lists them if the message's mask says so.
type ACL struct {
	Count   int
	Entries []ACLEntry
}

// pass adds flag to each tag on the wire. listed says that all the entries must be there.
func (a *ACL) pass(c *xdr.Codec, flag ACLTag, listed bool) {
	a.Count = int(xdr.Uint32(c, new(uint32(a.Count))))
	c.Require(a.Count <= MaxACLEntries)
	xdr.Array(c, &a.Entries, a.Count, func(e *ACLEntry) {
		e.Tag = xdr.Uint32(c, new(e.Tag|flag)) &^ aclTagDefault
		xdr.Uint32(c, &e.ID)
		xdr.Uint32(c, &e.Perm)
	})
	c.Require(!listed || len(a.Entries) == a.Count)
}

// ACLs holds the parts of a file's ACLs that Mask names.
type ACLs struct {
	Mask            ACLMask
	Access, Default ACL
}

func (a *ACLs) pass(c *xdr.Codec) {
	c.Require(xdr.Uint32(c, &a.Mask) <= ACLAll)
	a.Access.pass(c, 0, a.Mask&ACLAccess != 0)
	a.Default.pass(c, aclTagDefault, a.Mask&ACLDefault != 0)
}

// GetACLArgs is the arguments of GETACL.
type GetACLArgs struct {
	File Handle
	Mask ACLMask
}

// XDR implements [xdr.Value].
func (a *GetACLArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	xdr.Uint32(c, &a.Mask)
}

// MaxResult returns the largest encoded size of the call's results.
func (a *GetACLArgs) MaxResult() int {
	size := statusSize + postOpAttrSize + 5*4
	for _, listed := range [...]ACLMask{ACLAccess, ACLDefault} {
		if a.Mask&listed != 0 {
			size += MaxACLEntries * aclEntrySize
		}
	}
	return size
}

// GetACLResult is the results of GETACL.
type GetACLResult struct {
	Status Status
	Attr   PostOpAttr
	ACLs
}

// XDR implements [xdr.Value].
func (r *GetACLResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
	if r.Status == OK {
		r.pass(c)
	}
}

// SetACLArgs is the arguments of SETACL.
type SetACLArgs struct {
	File Handle
	ACLs
}

// XDR implements [xdr.Value].
func (a *SetACLArgs) XDR(c *xdr.Codec) {
	a.File.pass(c)
	a.pass(c)
}

// SetACLResult is the results of SETACL.
type SetACLResult struct {
	Status Status
	Attr   PostOpAttr
}

// XDR implements [xdr.Value].
func (r *SetACLResult) XDR(c *xdr.Codec) {
	r.Status.pass(c)
	r.Attr.pass(c)
}
