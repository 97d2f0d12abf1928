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

func (a *ACL) append(dst []byte, flag ACLTag) []byte {
	dst = xdr.AppendUint32(xdr.AppendUint32(dst, uint32(a.Count)), uint32(len(a.Entries)))
	for _, e := range a.Entries {
		dst = xdr.AppendUint32(xdr.AppendUint32(xdr.AppendUint32(dst, e.Tag|flag), e.ID), e.Perm)
	}
	return dst
}

func decodeACL(d *xdr.Decoder, listed bool) ACL {
	a := ACL{Count: d.Count(MaxACLEntries, 0)}
	for range d.Count(a.Count, aclEntrySize) {
		a.Entries = append(a.Entries, ACLEntry{Tag: ACLTag(d.Uint32()) &^ aclTagDefault, ID: d.Uint32(), Perm: d.Uint32()})
	}
	if listed && len(a.Entries) != a.Count {
		d.Fail(xdr.ErrValue)
	}
	return a
}

// ACLs holds the parts of a file's ACLs that Mask names.
type ACLs struct {
	Mask            ACLMask
	Access, Default ACL
}

func (a *ACLs) append(dst []byte) []byte {
	return a.Default.append(a.Access.append(xdr.AppendUint32(dst, a.Mask), 0), aclTagDefault)
}

func decodeACLs(d *xdr.Decoder) ACLs {
	mask := decodeEnum(d, ACLAll)
	return ACLs{Mask: mask, Access: decodeACL(d, mask&ACLAccess != 0), Default: decodeACL(d, mask&ACLDefault != 0)}
}

// GetACLArgs is the arguments of GETACL.
type GetACLArgs struct {
	File Handle
	Mask ACLMask
}

// Append implements [Message].
func (a *GetACLArgs) Append(dst []byte) []byte {
	return xdr.AppendUint32(xdr.AppendOpaque(dst, a.File), a.Mask)
}

// Parse implements [Message].
func (a *GetACLArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = GetACLArgs{File: decodeHandle(&d), Mask: ACLMask(d.Uint32())}
	return d.Err()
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

// Append implements [Message].
func (r *GetACLResult) Append(dst []byte) []byte {
	if dst = r.Attr.append(xdr.AppendUint32(dst, r.Status)); r.Status != OK {
		return dst
	}
	return r.append(dst)
}

// Parse implements [Message].
func (r *GetACLResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (GetACLResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}); r.Status == OK {
		r.ACLs = decodeACLs(&d)
	}
	return d.Err()
}

// SetACLArgs is the arguments of SETACL.
type SetACLArgs struct {
	File Handle
	ACLs
}

// Append implements [Message].
func (a *SetACLArgs) Append(dst []byte) []byte { return a.append(xdr.AppendOpaque(dst, a.File)) }

// Parse implements [Message].
func (a *SetACLArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = SetACLArgs{File: decodeHandle(&d), ACLs: decodeACLs(&d)}
	return d.Err()
}

// SetACLResult is the results of SETACL.
type SetACLResult struct {
	Status Status
	Attr   PostOpAttr
}

// Append implements [Message].
func (r *SetACLResult) Append(dst []byte) []byte {
	return r.Attr.append(xdr.AppendUint32(dst, r.Status))
}

// Parse implements [Message].
func (r *SetACLResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*r = SetACLResult{Status: Status(d.Uint32()), Attr: decodePostOpAttr(&d)}
	return d.Err()
}
