package nfs4acl

import (
	"cmp"
	"maps"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// maxEntries is the size of the largest POSIX ACL that NFS carries.
const maxEntries = 1024

// A principal is whom an entry is about. EVERYONE@ has the tag of POSIX's others.
type principal struct {
	tag localfs.ACLTag
	id  uint32
}

var (
	fileOwner = principal{tag: localfs.ACLUserObj}
	fileGroup = principal{tag: localfs.ACLGroupObj}
	everyone  = principal{tag: localfs.ACLOther}
)

// A rule is an ACE whose name has been resolved.
type rule struct {
	who    principal
	allows bool
	rights nfs4proto.ACEMask
}

// ToPOSIX returns the ACLs to give a file, for [localfs.File.SetACL]. id resolves the
// names of users and groups, and its errors are passed on.
//
// An entry gets a permission only if acl allows all of its rights to each caller that the entry
// can apply to. There is one exception, which setfacl and the kernel's server make too: where a
// default ACL needs an entry for the owner, the group or others and acl has no inheritable
// one, the directory's own is taken, less what the inheritable entries deny.
//
// What POSIX cannot express gives NFS4ERR_ATTRNOTSUPP: auditing, inheritance on a file, and
// rights that only files, only directories or only one level would inherit.
func ToPOSIX(acl nfs4proto.ACL, directory bool, id func(who string, group bool) (uint32, error)) (localfs.ACLs, error) {
	var own, inherited []rule
	for _, ace := range acl {
		if !supported(ace, directory) {
			return localfs.ACLs{}, nfs4proto.ErrAttrNotSupp
		}
		who, err := resolve(ace, id)
		if err != nil {
			return localfs.ACLs{}, err
		}
		r := rule{who, ace.Type == nfs4proto.ACEAllow, ace.Mask}
		if ace.Flags&nfs4proto.ACEInheritOnly == 0 {
			own = append(own, r)
		}
		if ace.Flags&inheritable != 0 {
			inherited = append(inherited, r)
		}
	}
	var acls localfs.ACLs
	access, err := evaluate(own, nil)
	if err != nil {
		return acls, err
	}
	if len(inherited) > 0 {
		defaults, err := evaluate(inherited, access)
		if err != nil {
			return acls, err
		}
		acls.Default = defaults.entries(directory)
	} else if directory {
		acls.Default = []localfs.ACLEntry{}
	}
	acls.Access = access.entries(directory)
	return acls, nil
}

func supported(ace nfs4proto.ACE, directory bool) bool {
	const known = inheritable | nfs4proto.ACEInheritOnly | nfs4proto.ACEIsGroup
	switch {
	case ace.Type > nfs4proto.ACEDeny, ace.Flags&^known != 0:
		return false
	case ace.Flags&inheritable == 0:
		return ace.Flags&nfs4proto.ACEInheritOnly == 0 // RFC 5661, 6.2.1.4.1
	}
	// Files and directories inherit the same default ACL. A denial may reach further than it was meant to.
	return directory && (ace.Flags&inheritable == inheritable || ace.Type == nfs4proto.ACEDeny)
}

func resolve(ace nfs4proto.ACE, id func(who string, group bool) (uint32, error)) (p principal, err error) {
	switch ace.Who {
	case nfs4proto.WhoOwner:
		return fileOwner, nil
	case nfs4proto.WhoGroup:
		return fileGroup, nil
	case nfs4proto.WhoEveryone:
		return everyone, nil
	}
	group := ace.Flags&nfs4proto.ACEIsGroup != 0
	if p.tag = localfs.ACLUser; group {
		p.tag = localfs.ACLGroup
	}
	p.id, err = id(ace.Who, group)
	return p, err
}

// mayAlsoBe reports whether a caller whom POSIX judges by p's entry can match a rule about other.
func (p principal) mayAlsoBe(other principal) bool {
	switch {
	case p == other, p == fileOwner, other == everyone:
		return true
	case p == everyone:
		return false // whoever matches another rule has another entry
	}
	return other.tag == localfs.ACLGroupObj || other.tag == localfs.ACLGroup
}

// grants holds the rights of each entry of a POSIX ACL.
type grants map[principal]nfs4proto.ACEMask

// evaluate finds the rights that each principal has for certain. If fallback is not
// nil, it stands in for those of the three required entries that no rule is about.
func evaluate(rules []rule, fallback grants) (grants, error) {
	// A rule has no effect on a right that an earlier rule has decided for the same callers.
	named := make(grants)
	for i, r := range rules {
		rules[i].rights &^= named[r.who]
		named[r.who] |= r.rights
	}
	g := grants{fileOwner: 0, fileGroup: 0, everyone: 0}
	maps.Copy(g, named)
	if len(g) >= maxEntries { // the mask is one more
		return nil, nfs4proto.ErrFBig
	}
	for p := range g {
		var allowed, denied nfs4proto.ACEMask
		for _, r := range rules {
			if r.allows && (r.who == p || r.who == everyone) {
				allowed |= r.rights &^ denied
			} else if !r.allows && p.mayAlsoBe(r.who) {
				denied |= r.rights &^ allowed
			}
		}
		if _, ok := named[p]; !ok && fallback != nil {
			allowed = fallback[p] &^ denied
		}
		g[p] = allowed
	}
	return g, nil
}

// entries returns a valid POSIX ACL, in the kernel's order.
func (g grants) entries(directory bool) []localfs.ACLEntry {
	var acl []localfs.ACLEntry
	var mask uint16
	for p, rights := range g {
		e := localfs.ACLEntry{Tag: p.tag, ID: p.id, Perm: permissionsIn(rights, directory)}
		if acl = append(acl, e); p != fileOwner && p != everyone {
			mask |= e.Perm
		}
	}
	if len(acl) > 3 {
		// Linux ignores an ACL whose mask is empty, and would give those who were denied the rights of others.
		acl = append(acl, localfs.ACLEntry{Tag: localfs.ACLMask, Perm: cmp.Or(mask, permissionsIn(g[everyone], directory))})
	}
	slices.SortFunc(acl, func(a, b localfs.ACLEntry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	return acl
}

// permissionsIn returns the permissions of which rights has every part.
func permissionsIn(rights nfs4proto.ACEMask, directory bool) (perm uint16) {
	for _, p := range [...]uint16{read, write, execute} {
		if rightsOf(p, directory)&^rights == 0 {
			perm |= p
		}
	}
	return perm
}
