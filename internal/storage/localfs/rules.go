package localfs

import (
	"slices"

	"golang.org/x/sys/unix"
)

// To ask the kernel what a caller may read or write takes a thread that acts as the
// caller, and a descriptor for each caller. On some filesystems the answer follows from
// the mode and the POSIX ACL alone, so there a volume judges by the kernel's rules, in this
// file. The kernel still judges every change of a directory or of attributes.

// An ownership is the attributes that permissions depend on.
type ownership struct {
	typ            Type
	mode, uid, gid uint32
}

func ownershipOf(a *Attr) ownership { return ownership{a.Type, a.Mode, a.UID, a.GID} }

// consultsACL reports whether an ACL could matter. The mode shows an ACL's mask in the
// group's place, and Linux ignores an ACL whose mask is empty.
func (o ownership) consultsACL(c *Cred) bool {
	return c.UID != 0 && c.UID != o.uid && o.mode&unix.S_IRWXG != 0
}

// allow returns c's permissions. acl is the access ACL in the kernel's order, or nil.
func (o ownership) allow(c *Cred, acl []ACLEntry) permission {
	const all = unix.R_OK | unix.W_OK | unix.X_OK
	member := func(gid uint32) bool { return c.GID == gid || slices.Contains(c.Groups, gid) }
	owner, group, others := permission(o.mode>>6&all), permission(o.mode>>3&all), permission(o.mode&all)
	switch {
	case c.UID == 0 && o.typ == Directory:
		return all
	case c.UID == 0:
		return unix.R_OK | unix.W_OK | (owner|group|others)&unix.X_OK
	case c.UID == o.uid:
		return owner
	case (acl == nil || !o.consultsACL(c)) && member(o.gid):
		return group
	case !o.consultsACL(c):
		return others
	}
	var ofGroups permission
	inGroup := false
	for _, e := range acl {
		switch {
		case e.Tag == ACLUser && e.ID == c.UID:
			return permission(e.Perm) & group
		case e.Tag == ACLGroupObj && member(o.gid), e.Tag == ACLGroup && member(e.ID):
			inGroup, ofGroups = true, ofGroups|permission(e.Perm)
		}
	}
	if inGroup {
		return ofGroups & group
	}
	return others
}
