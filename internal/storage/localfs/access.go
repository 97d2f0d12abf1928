package localfs

import (
	"golang.org/x/sys/unix"
)

// A permission is a set of R_OK, W_OK and X_OK.
type permission uint32

// cachedRights is the kernel's answer to one caller or, on a volume that judges, what
// it takes to answer any. Those parts are fetched once a caller needs them.
type cachedRights struct {
	stamp
	ownership
	ctime   Time
	allowed permission

	acl     []ACLEntry
	aclRead bool
	frozen  permission // W_OK if nobody may write, as on an immutable file
	probed  bool       // frozen is known
}

// Access returns those of want that the caller has. In a call whose use is [Reading] it also
// authorises the reads that follow, if that takes no system call, so that the caches can answer them.
func (f File) Access(c *Call, want Rights) (Rights, Attr, error) {
	asked := f.stamp()
	attr, err := f.firstStat(c)
	if err != nil {
		return 0, attr, err
	}
	// The client keeps the answer until the attributes change, so it must fit these.
	allowed, err := f.permitted(c, &attr, true)
	if err == nil && c.use == Reading && f.vol.judges && f.readable && attr.Type == Regular && allowed&sufficient[forReading] != 0 {
		f.keep(&c.Cred, forReading, f.fd, opened{stamp: asked, file: ownershipOf(&attr)}).Release()
	}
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
	r := cachedRights{stamp: n.stamp(), ownership: ownershipOf(attr), ctime: attr.Ctime}
	ask := n.askKernel
	if n.vol.judges {
		ask = n.readRules
	}
	r, err := ask(&c.Cred, r)
	if err != nil {
		return 0, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stateOf(&c.Cred, now()).rights = r
	return r.allowed, nil
}

func (n *node) knownRights(c *Cred, attr *Attr, exact bool) (permission, bool) {
	allowed, r, ok := n.trustedRights(c)
	return allowed, ok && r.ownership == ownershipOf(attr) && (!exact || r.ctime == attr.Ctime)
}

// trustedRights returns c's rights, if they are known, with the answer that they follow from.
func (n *node) trustedRights(c *Cred) (permission, cachedRights, bool) {
	at := now()
	n.mu.RLock()
	defer n.mu.RUnlock()
	r := &n.peekState(c, at).rights
	allowed, ok := n.rightsIn(r, c, at)
	return allowed, *r, ok
}

// rightsIn returns c's rights, if r tells them and is still trusted.
func (n *node) rightsIn(r *cachedRights, c *Cred, at instant) (permission, bool) {
	if !n.vol.judges {
		return r.allowed, n.trusts(r.stamp, at)
	}
	allowed := r.allow(c, r.acl)
	return allowed &^ r.frozen, n.trusts(r.stamp, at) && (r.aclRead || !r.consultsACL(c)) && (r.probed || allowed&unix.W_OK == 0)
}

// readRules fills in r as far as c needs it, and as far as it was filled in before, so
// that callers who need different parts do not undo each other's work.
func (n *node) readRules(c *Cred, r cachedRights) (_ cachedRights, err error) {
	n.mu.Lock()
	r.aclRead, r.probed = n.shared.rights.aclRead || r.consultsACL(c), n.shared.rights.probed
	n.mu.Unlock()
	if r.aclRead {
		if r.acl, err = n.readACL(accessACL); err != nil {
			return r, err
		}
	}
	r.allowed = r.allow(c, r.acl)
	if r.probed = r.probed || r.allowed&unix.W_OK != 0; r.probed {
		if err := mayAccess(n.fd, unix.W_OK); transient(err) {
			return r, err
		} else if err != nil {
			r.frozen = unix.W_OK
		}
	}
	r.allowed &^= r.frozen
	return r, nil
}

// askKernel fills in r for c.
func (n *node) askKernel(c *Cred, r cachedRights) (cachedRights, error) {
	err := n.vol.fs.as(c, func() error {
		for bit, err := range [...]error{n.mayExecute(c, r.ownership), mayAccess(n.fd, unix.W_OK), mayAccess(n.fd, unix.R_OK)} {
			if transient(err) {
				return err
			} else if err == nil {
				r.allowed |= 1 << bit
			}
		}
		return nil
	})
	return r, err
}

// mayExecute runs as c. The kernel refuses everyone on a noexec mount, which
// is no concern of a client's, so there its rules are applied here.
func (n *node) mayExecute(c *Cred, o ownership) error {
	if !n.vol.noExec || o.typ != Regular {
		return mayAccess(n.fd, unix.X_OK)
	}
	if self := &n.vol.fs.self; !self.impersonates {
		c = &self.Cred
	}
	acl, err := n.readACL(accessACL)
	if err == nil && o.allow(c, acl)&unix.X_OK == 0 {
		return unix.EACCES
	}
	return err
}
