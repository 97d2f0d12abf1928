// Package nfs4acl translates between NFSv4 ACLs and the POSIX ACLs that files have.
//
// It follows the kernel's server, so that nfs4_getfacl shows the same entries. A POSIX ACL
// keeps its effective rights through both translations, but not its mask. An NFSv4 ACL
// can say more than a POSIX ACL, and then loses rights.
package nfs4acl

import (
	"strconv"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// The permissions of a POSIX entry.
const (
	execute uint16 = 1 << iota
	write
	read
)

const (
	// POSIX gives these to everyone and to the owner, whatever the ACL says.
	everyonesRights = nfs4proto.ACEReadAttributes | nfs4proto.ACEReadACL | nfs4proto.ACESynchronize
	ownersRights    = nfs4proto.ACEWriteAttributes | nfs4proto.ACEWriteACL

	inheritable = nfs4proto.ACEFileInherit | nfs4proto.ACEDirectoryInherit
)

// rightsOf returns the NFSv4 rights that POSIX permissions stand for.
func rightsOf(perm uint16, directory bool) (rights nfs4proto.ACEMask) {
	if perm&read != 0 {
		rights |= nfs4proto.ACEReadData
	}
	if perm&write != 0 {
		rights |= nfs4proto.ACEWriteData | nfs4proto.ACEAppendData
		if directory {
			rights |= nfs4proto.ACEDeleteChild
		}
	}
	if perm&execute != 0 {
		rights |= nfs4proto.ACEExecute
	}
	return rights
}

// FromPOSIX returns the NFSv4 form of a file's ACLs. Users and groups are named by their
// decimal ids. A directory's default ACL becomes entries that are only inherited.
func FromPOSIX(acls localfs.ACLs, directory bool) nfs4proto.ACL {
	acl := appendACEs(nil, acls.Access, 0, directory)
	if directory {
		acl = appendACEs(acl, acls.Default, inheritable|nfs4proto.ACEInheritOnly, directory)
	}
	return acl
}

// appendACEs translates one ACL. POSIX stops at the first class that a caller is in: the
// owner, named users, groups, others. NFSv4 goes on until a right is allowed or denied.
// So each class is denied what it lacks and a later class has.
func appendACEs(acl nfs4proto.ACL, entries []localfs.ACLEntry, flags nfs4proto.ACEFlags, directory bool) nfs4proto.ACL {
	owner, users, groups, others := classify(entries)
	allow := func(e localfs.ACLEntry) {
		rights := rightsOf(e.Perm, directory) | everyonesRights
		if e.Tag == localfs.ACLUserObj {
			rights |= ownersRights
		}
		acl = append(acl, aceFor(e, nfs4proto.ACEAllow, flags, rights))
	}
	deny := func(e localfs.ACLEntry, later uint16) {
		if rights := rightsOf(later&^e.Perm, directory); rights != 0 {
			acl = append(acl, aceFor(e, nfs4proto.ACEDeny, flags, rights))
		}
	}
	afterGroups := union(others)
	afterUsers := afterGroups | union(groups)
	for _, e := range owner {
		deny(e, afterUsers|union(users))
		allow(e)
	}
	for _, e := range users {
		deny(e, afterUsers)
		allow(e)
	}
	// A member of several groups has the rights of each, so no denial comes before them all.
	for _, e := range groups {
		allow(e)
	}
	for _, e := range groups {
		deny(e, afterGroups)
	}
	for _, e := range others {
		allow(e)
	}
	return acl
}

// classify sorts entries into their classes, and applies the mask.
func classify(entries []localfs.ACLEntry) (owner, users, groups, others []localfs.ACLEntry) {
	mask := read | write | execute
	for _, e := range entries {
		if e.Tag == localfs.ACLMask {
			mask = e.Perm
		}
	}
	for _, e := range entries {
		masked := e
		masked.Perm &= mask
		switch e.Tag {
		case localfs.ACLUserObj:
			owner = append(owner, e)
		case localfs.ACLUser:
			users = append(users, masked)
		case localfs.ACLGroupObj, localfs.ACLGroup:
			groups = append(groups, masked)
		case localfs.ACLOther:
			others = append(others, e)
		}
	}
	return owner, users, groups, others
}

func union(entries []localfs.ACLEntry) (perm uint16) {
	for _, e := range entries {
		perm |= e.Perm
	}
	return perm
}

func aceFor(e localfs.ACLEntry, kind nfs4proto.ACEType, flags nfs4proto.ACEFlags, rights nfs4proto.ACEMask) nfs4proto.ACE {
	ace := nfs4proto.ACE{Type: kind, Flags: flags, Mask: rights}
	switch e.Tag {
	case localfs.ACLUserObj:
		ace.Who = nfs4proto.WhoOwner
	case localfs.ACLGroupObj:
		ace.Who = nfs4proto.WhoGroup
	case localfs.ACLOther:
		ace.Who = nfs4proto.WhoEveryone
	default:
		ace.Who = strconv.FormatUint(uint64(e.ID), 10)
	}
	if e.Tag == localfs.ACLGroup {
		ace.Flags |= nfs4proto.ACEIsGroup
	}
	return ace
}
