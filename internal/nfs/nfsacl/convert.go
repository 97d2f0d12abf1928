package nfsacl

import (
	"math"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	permBits = 0o7
	// minimalEntries is the length of an ACL that says no more than a mode. On the
	// wire every ACL has a mask, so such a one gets a copy of its group's entry.
	minimalEntries = 3
)

// toWire converts an ACL of the file that has attr.
func toWire(acl []localfs.ACLEntry, attr *localfs.Attr, withEntries bool) nfsproto.ACL {
	var entries []nfsproto.ACLEntry
	for _, from := range acl {
		e := nfsproto.ACLEntry{Tag: nfsproto.ACLTag(from.Tag), Perm: uint32(from.Perm & permBits)}
		switch from.Tag {
		case localfs.ACLUserObj:
			e.ID = attr.UID
		case localfs.ACLGroupObj:
			e.ID = attr.GID
		case localfs.ACLUser, localfs.ACLGroup:
			e.ID = from.ID
		}
		entries = append(entries, e)
		if from.Tag == localfs.ACLGroupObj && len(acl) == minimalEntries {
			entries = append(entries, nfsproto.ACLEntry{Tag: nfsproto.ACLTagMask, Perm: e.Perm})
		}
	}
	if !withEntries {
		return nfsproto.ACL{Count: len(entries)}
	}
	return nfsproto.ACL{Count: len(entries), Entries: entries}
}

// fromWire converts an ACL that is to be set. The result is never nil, which to
// the filesystem would mean no change. An ACL whose entries do not add up is
// refused here, so that a call cannot set its one ACL and then fail on the other.
func fromWire(acl nfsproto.ACL) ([]localfs.ACLEntry, error) {
	entries := make([]localfs.ACLEntry, 0, len(acl.Entries))
	for _, from := range acl.Entries {
		e := localfs.ACLEntry{Tag: localfs.ACLTag(from.Tag), Perm: uint16(from.Perm & permBits)}
		// Solaris sets further bits in the mask, which mean nothing.
		if from.Perm > permBits && from.Tag != nfsproto.ACLTagMask {
			return nil, nfsproto.ErrInval
		}
		switch from.Tag {
		case nfsproto.ACLTagUser, nfsproto.ACLTagGroup:
			e.ID = from.ID
		case nfsproto.ACLTagOwner, nfsproto.ACLTagOwningGroup, nfsproto.ACLTagMask, nfsproto.ACLTagOther:
		default:
			return nil, nfsproto.ErrInval
		}
		entries = append(entries, e)
	}
	slices.SortFunc(entries, func(a, b localfs.ACLEntry) int { return int(rank(a) - rank(b)) })
	if !valid(entries) {
		return nil, nfsproto.ErrInval
	}
	const group, mask = 1, 2
	if len(entries) == minimalEntries+1 && entries[mask].Perm == entries[group].Perm {
		entries = slices.Delete(entries, mask, mask+1)
	}
	return entries, nil
}

// rank orders entries as the kernel stores them.
func rank(e localfs.ACLEntry) int64 { return int64(e.Tag)<<32 | int64(e.ID) }

// valid reports whether a sorted ACL is empty, or well formed by acl(5).
func valid(acl []localfs.ACLEntry) bool {
	const (
		required = localfs.ACLUserObj | localfs.ACLGroupObj | localfs.ACLOther
		named    = localfs.ACLUser | localfs.ACLGroup
	)
	var seen localfs.ACLTag
	for i, e := range acl {
		if e.ID == math.MaxUint32 || i > 0 && rank(acl[i-1]) == rank(e) {
			return false
		}
		seen |= e.Tag
	}
	return seen == 0 || seen&required == required && (seen&named == 0 || seen&localfs.ACLMask != 0)
}
