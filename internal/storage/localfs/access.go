package localfs

import (
	"slices"

	"golang.org/x/sys/unix"
)

// A permission is a set of R_OK, W_OK and X_OK.
type permission uint32

type cachedRights struct {
	stamp
	allowed        permission
	mode, uid, gid uint32
	ctime          Time
}

// Access returns those of want that the caller has.
func (f File) Access(c *Call, want Rights) (Rights, Attr, error) {
	attr, err := f.stat()
	if err != nil {
		return 0, attr, err
	}
	// The client keeps the answer until the attributes change, so it must fit these.
	allowed, err := f.permitted(c, &attr, true)
	return want & rightsOf(allowed, attr.Type, c.ReadOnly), attr, err
}

func rightsOf(p permission, t Type, readOnly bool) (r Rights) {
	// What is written to a device or a FIFO stays on the client.
	if readOnly && (t == Regular || t == Directory || t == Symlink) {
		p &^= unix.W_OK
	}
	add := func(needs permission, rights Rights) {
		if p&needs == needs {
			r |= rights
		}
	}
	add(unix.R_OK, MayRead)
	if t == Directory {
		add(unix.X_OK, MayLookup)
		add(unix.W_OK|unix.X_OK, MayModify|MayExtend|MayDelete)
	} else {
		add(unix.X_OK, MayExecute)
		add(unix.W_OK, MayModify|MayExtend)
	}
	return r
}

// require fails unless c has all of need.
func (n *node) require(c *Call, attr *Attr, need permission) error {
	allowed, err := n.permitted(c, attr, false)
	if err == nil && allowed&need != need {
		return unix.EACCES
	}
	return err
}

// permitted returns what the kernel allows c. An earlier answer counts if the
// mode and the owners are the same, and with exact only if the ctime is too.
func (n *node) permitted(c *Call, attr *Attr, exact bool) (permission, error) {
	if n.covered() {
		return permission(attr.Mode & unix.S_IRWXO), nil
	}
	if allowed, ok := n.knownRights(&c.Cred, attr, exact); ok {
		return allowed, nil
	}
	return n.askRights(&c.Cred, *attr)
}

func (n *node) knownRights(c *Cred, attr *Attr, exact bool) (permission, bool) {
	var r cachedRights
	at := now()
	n.mu.Lock()
	if g := n.stateOf(c); g != nil {
		r, g.used = g.rights, at
	}
	n.mu.Unlock()
	return r.allowed, n.trusts(r.stamp, at) && r.mode == attr.Mode && r.uid == attr.UID && r.gid == attr.GID && (!exact || r.ctime == attr.Ctime)
}

func (n *node) askRights(c *Cred, attr Attr) (permission, error) {
	r := cachedRights{stamp: n.stamp(), mode: attr.Mode, uid: attr.UID, gid: attr.GID, ctime: attr.Ctime}
	err := n.vol.fs.as(c, func() error {
		for bit, err := range [...]error{n.mayExecute(c, &attr), mayAccess(n.fd, unix.W_OK), mayAccess(n.fd, unix.R_OK)} {
			if transient(err) {
				return err
			} else if err == nil {
				r.allowed |= 1 << bit
			}
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	n.updateState(c, func(g *callerState) { g.rights = r })
	return r.allowed, nil
}

// mayExecute runs as c. The kernel refuses everyone on a noexec mount, which
// is no concern of a client's, so there the rules of acl(5) are applied here.
func (n *node) mayExecute(c *Cred, attr *Attr) error {
	if !n.vol.noExec || attr.Type != Regular {
		return mayAccess(n.fd, unix.X_OK)
	}
	if self := &n.vol.fs.self; !self.impersonates {
		c = &self.Cred
	}
	acl, err := n.accessACL(attr)
	if err == nil && !executes(c, attr, acl) {
		return unix.EACCES
	}
	return err
}

// executes takes an ACL in the kernel's order, in which the first class that fits decides.
func executes(c *Cred, attr *Attr, acl []ACLEntry) bool {
	switch c.UID {
	case 0:
		return attr.Mode&0o111 != 0
	case attr.UID:
		return attr.Mode&unix.S_IXUSR != 0
	}
	member := func(gid uint32) bool { return c.GID == gid || slices.Contains(c.Groups, gid) }
	mask, inGroup := attr.Mode&unix.S_IXGRP != 0, false // the mode shows the mask in the group's place
	for _, e := range acl {
		allows := e.Perm&unix.X_OK != 0
		switch {
		case e.Tag == ACLUser && e.ID == c.UID:
			return allows && mask
		case e.Tag == ACLGroupObj && member(attr.GID), e.Tag == ACLGroup && member(e.ID):
			if inGroup = true; allows {
				return mask
			}
		}
	}
	return !inGroup && attr.Mode&unix.S_IXOTH != 0
}
