package localfs

import (
	"math"

	"golang.org/x/sys/unix"
)

// The methods in this file answer from memory alone, so they never wait. They report
// false where they cannot, and for every failure, and have then changed nothing.

// cached returns the node of h for the caller to release, or nil.
func (fs *FS) cached(c *Call, h *Handle) *node {
	if c.check(h) != nil {
		return nil
	}
	at := now()
	n := fs.nodes.get(h, at)
	if n != nil && (!n.vol.local || !n.vol.current(at) || n.covered()) {
		n.release()
		return nil
	}
	return n
}

// CachedAttr is [File.GetAttr].
func (fs *FS) CachedAttr(c *Call, h *Handle) (Attr, bool) {
	n := fs.cached(c, h)
	if n == nil {
		return Attr{}, false
	}
	defer n.release()
	attr, err := n.fstat()
	return attr, err == nil
}

// CachedAccess is [File.Access].
func (fs *FS) CachedAccess(c *Call, h *Handle, want Rights) (Rights, Attr, bool) {
	n := fs.cached(c, h)
	if n == nil {
		return 0, Attr{}, false
	}
	defer n.release()
	if _, _, ok := n.trustedRights(&c.Cred); !ok {
		return 0, Attr{}, false
	}
	attr, err := n.fstat()
	allowed, ok := n.knownRights(&c.Cred, &attr, true)
	return want & rightsOf(allowed, attr.Type, c.ReadOnly), attr, ok && err == nil
}

// CachedRead is [File.Read], from the page cache.
func (fs *FS) CachedRead(c *Call, h *Handle, off uint64, buf []byte) (count int, eof bool, attr Attr, ok bool) {
	n := fs.cached(c, h)
	if n == nil {
		return 0, false, Attr{}, false
	}
	defer n.release()
	l := n.acquireCached(&c.Cred, forReading)
	if l.Descriptor == nil {
		return 0, false, Attr{}, false
	}
	defer l.Release()
	if len(buf) == 0 || off > math.MaxInt64 {
		return 0, false, Attr{}, false
	}
	read := preadCached
	if n.vol.memory {
		read = unix.Pread // tmpfs knows no RWF_NOWAIT
	}
	count, err := read(l.fd, buf, int64(off))
	if err == nil {
		attr, err = n.fstat()
	}
	eof = off+uint64(count) >= attr.Size
	return count, eof, attr, err == nil && (eof || count == len(buf))
}
