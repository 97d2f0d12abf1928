package localfs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// ACLTag says whom an ACLEntry is about. The values are Linux's, and NFSACL's.
type ACLTag uint16

// The tags.
const (
	ACLUserObj ACLTag = 1 << iota
	ACLUser
	ACLGroupObj
	ACLGroup
	ACLMask
	ACLOther
)

// ACLEntry is one entry of a POSIX ACL. ID counts only for ACLUser and ACLGroup.
type ACLEntry struct {
	Tag  ACLTag
	Perm uint16
	ID   uint32
}

// ACLs is a file's access ACL and, for a directory, its default ACL.
type ACLs struct{ Access, Default []ACLEntry }

// How Linux shows ACLs as extended attributes.
const (
	accessACL    = "system.posix_acl_access"
	defaultACL   = "system.posix_acl_default"
	aclVersion   = 2
	aclHeadSize  = 4
	aclEntrySize = 8
	maxXattrSize = 64 << 10
)

// GetACL returns a file's ACLs. A file without an access ACL gets the three entries of its mode.
func (f File) GetACL() (ACLs, Attr, error) {
	var acls ACLs
	attr, err := f.stat()
	if err == nil {
		acls.Access, err = f.accessACL(&attr)
	}
	if err == nil && attr.Type == Directory {
		acls.Default, err = f.readACL(defaultACL)
	}
	if err != nil {
		return ACLs{}, attr, err
	}
	return acls, attr, nil
}

// ModeOfNew returns the mode that a new file in the directory f gets, if its maker asks for
// mode and has umask. A default ACL takes the place of the umask, as on a local disk.
func (f File) ModeOfNew(mode, umask uint32) (uint32, error) {
	inherited, err := f.readACL(defaultACL)
	if len(inherited) == 0 {
		return mode &^ umask, err
	}
	perms := make(map[ACLTag]uint32)
	for _, e := range inherited {
		perms[e.Tag] = uint32(e.Perm)
	}
	group, masked := perms[ACLMask]
	if !masked {
		group = perms[ACLGroupObj]
	}
	return mode & (modeBits&^0o777 | perms[ACLUserObj]<<6 | group<<3 | perms[ACLOther]), nil
}

func (n *node) accessACL(attr *Attr) ([]ACLEntry, error) {
	if acl, err := n.readACL(accessACL); err != nil || len(acl) > 0 {
		return acl, err
	}
	mode := uint16(attr.Mode)
	return []ACLEntry{{Tag: ACLUserObj, Perm: mode >> 6 & 7}, {Tag: ACLGroupObj, Perm: mode >> 3 & 7}, {Tag: ACLOther, Perm: mode & 7}}, nil
}

func (n *node) readACL(name string) ([]ACLEntry, error) {
	if n.covered() {
		return nil, nil
	}
	buf := make([]byte, aclHeadSize+32*aclEntrySize)
	size, err := n.getxattr(name, buf)
	if errors.Is(err, unix.ERANGE) {
		buf = make([]byte, maxXattrSize)
		size, err = n.getxattr(name, buf)
	}
	switch {
	case err == nil:
		return parseACL(buf[:size])
	case errors.Is(err, unix.ENODATA), errors.Is(err, unix.EOPNOTSUPP):
		return nil, nil
	}
	return nil, err
}

// getxattr takes the longer way through /proc only for an O_PATH descriptor.
func (n *node) getxattr(name string, buf []byte) (int, error) {
	if n.readable {
		return unix.Fgetxattr(n.fd, name, buf)
	}
	return unix.Getxattr(procPath(n.fd), name, buf)
}

func parseACL(b []byte) (acl []ACLEntry, err error) {
	if len(b)%aclEntrySize != aclHeadSize || binary.LittleEndian.Uint32(b) != aclVersion {
		return nil, unix.EIO
	}
	for e := range slices.Chunk(b[aclHeadSize:], aclEntrySize) {
		entry := ACLEntry{Tag: ACLTag(binary.LittleEndian.Uint16(e)), Perm: binary.LittleEndian.Uint16(e[2:])}
		if entry.named() {
			entry.ID = binary.LittleEndian.Uint32(e[4:])
		}
		acl = append(acl, entry)
	}
	return acl, nil
}

func (e ACLEntry) named() bool { return e.Tag == ACLUser || e.Tag == ACLGroup }

// formatACL puts the entries in the order that the kernel demands.
func formatACL(acl []ACLEntry) []byte {
	b := binary.LittleEndian.AppendUint32(nil, aclVersion)
	for _, e := range slices.SortedFunc(slices.Values(acl), func(a, b ACLEntry) int {
		return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID))
	}) {
		if !e.named() {
			e.ID = noID
		}
		b = binary.LittleEndian.AppendUint16(b, uint16(e.Tag))
		b = binary.LittleEndian.AppendUint16(b, e.Perm)
		b = binary.LittleEndian.AppendUint32(b, e.ID)
	}
	return b
}

// SetACL replaces ACLs. A nil list is left alone; an empty one that is not nil is removed.
// Entries may come in any order.
func (f File) SetACL(c *Call, acls ACLs) (Attr, error) {
	if f.handle.Type() != Directory && len(acls.Default) == 0 {
		acls.Default = nil
	}
	since := f.inode.flusher.mark()
	wcc, err := f.alter(c, func(before *Attr) error {
		if acls.Default != nil && before.Type != Directory {
			return unix.EACCES // as the kernel says, but before the access ACL has changed
		}
		defer f.inode.epoch.Add(1)
		return f.asModeSetter(&c.Cred, func() error {
			if err := f.writeACL(accessACL, acls.Access); err != nil {
				return err
			}
			return f.writeACL(defaultACL, acls.Default)
		})
	})
	if err == nil {
		err = f.flush(c, since)
	}
	return wcc.After, err
}

func (n *node) writeACL(name string, acl []ACLEntry) error {
	if acl == nil {
		return nil
	}
	if len(acl) > 0 {
		return unix.Setxattr(procPath(n.fd), name, formatACL(acl), 0)
	}
	if err := unix.Removexattr(procPath(n.fd), name); !errors.Is(err, unix.ENODATA) {
		return err
	}
	return nil
}
