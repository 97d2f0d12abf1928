package nfs4

import (
	"errors"
	"math"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// The client keeps the cookies 1 and 2 for "." and "..". Where a filesystem has those for
	// other names, they travel as two that are too high to be in use.
	lastReservedCookie = 2
	standInCookies     = math.MaxInt64 - 8

	listingEndSize = 2 * xdr.Unit
)

// briefAttrs are those that a directory itself knows of an entry.
var briefAttrs = nfs4proto.BitmapOf(nfs4proto.AttrType, nfs4proto.AttrReaddirError, nfs4proto.AttrMountedOn)

func planReaddir(c *compound, args *nfs4proto.ReaddirArgs) {
	*c.room += int(min(args.MaxCount, maxTransfer))
}

// A listing appends entries to the results.
type listing struct {
	*compound
	mask nfs4proto.Bitmap
	// end is how long the results may become, with the entries.
	end     int
	entries int
	err     error
}

// readdir fills MaxCount. DirCount only advises, and Linux's equals it.
func readdir(c *compound, args *nfs4proto.ReaddirArgs) error {
	l := listing{compound: c, mask: args.Attrs.And(supportedIn(c.head.Minor))}
	switch {
	case !c.current.set():
		return nfs4proto.ErrNoFileHandle
	case c.current.fileType() != localfs.Directory:
		return nfs4proto.ErrNotDir
	case l.mask.Meets(writeOnly):
		return nfs4proto.ErrInval
	case args.Cookie != 0 && args.Cookie <= lastReservedCookie:
		return nfs4proto.ErrBadCookie
	}
	l.end = len(c.out.Out) + min(int(min(args.MaxCount, maxTransfer)), c.roomLeft()) - listingEndSize
	// Cookies outlast changes to the directory, so the verifier has nothing to tell.
	args.Verifier.XDR(&c.out)
	list := l.listReal
	if c.current.node != nil {
		list = l.listPseudo
	}
	switch eof, err := list(args.Cookie); {
	case err != nil:
		return err
	case l.err != nil:
		return l.err
	case len(c.out.Out) > l.end, l.entries == 0 && !eof:
		return nfs4proto.ErrTooSmall
	default:
		c.out.Out = xdr.AppendBool(xdr.AppendBool(c.out.Out, false), eof)
		return nil
	}
}

// take appends an entry with the attributes in l.attrs, if it fits.
func (l *listing) take(cookie uint64, name []byte, mask nfs4proto.Bitmap) bool {
	before := l.out.Out
	l.out.Out = xdr.AppendOpaque(xdr.AppendUint64(xdr.AppendBool(before, true), cookie), name)
	if l.attrs.encode(&l.out, mask); len(l.out.Out) > l.end {
		l.out.Out = before // which is still in the transport's memory
		return false
	}
	l.entries++
	return true
}

// listPseudo touches no export, which may hang. The client looks those up by itself.
func (l *listing) listPseudo(cookie uint64) (eof bool, err error) {
	nodes, err := l.current.node.List(l.call)
	for i := max(cookie, lastReservedCookie) - lastReservedCookie; i < uint64(len(nodes)); i++ {
		n, mask := nodes[i], l.mask
		s := l.newAttrs(pseudoAttr(n))
		if s.handle, s.limits = n.AppendHandle(s.handle), pseudoLimits; n.Volume() != 0 {
			mask = mask.And(briefAttrs)
		}
		if !l.take(i+lastReservedCookie+1, []byte(n.Name), mask) {
			return false, nil
		}
	}
	return true, err
}

func (l *listing) listReal(cookie uint64) (eof bool, err error) {
	dir, call, err := l.open(&l.current)
	if err != nil {
		return false, err
	}
	if cookie > standInCookies && cookie <= standInCookies+lastReservedCookie {
		cookie -= standInCookies
	}
	eof, _, err = dir.ReadChildren(call, cookie, l.end-len(l.out.Out), !l.mask.Within(briefAttrs), l.takeReal)
	if errors.Is(err, syscall.EINVAL) {
		err = nfs4proto.ErrBadCookie
	}
	return eof, err
}

// takeReal gives only the brief attributes of what the client must look up by itself:
// mount points, inner exports, and the names in a directory that it may not search.
func (l *listing) takeReal(e *localfs.Entry) bool {
	s, mask, cookie := l.newAttrs(&e.Attr), l.mask, e.Cookie
	s.handle = append(s.handle, e.Handle.Bytes()...)
	switch a := l.current.access; {
	case !e.Attr.Valid() || a.MayCross(e.Name):
		if s.Type, s.mountedOn, mask = e.Kind, e.FileID, mask.And(briefAttrs); e.Kind == 0 {
			mask = mask.Without(nfs4proto.BitmapOf(nfs4proto.AttrType))
		}
	case mask.Meets(costlyAttrs):
		if err := s.gatherOf(l.cfg.Policy, a, &e.Handle, mask); errors.Is(err, syscall.ESTALE) {
			return true // it has gone since
		} else if err != nil && !mask.Has(nfs4proto.AttrReaddirError) {
			l.err = err
			return false
		} else if err != nil {
			s.err, mask = l.report(err), nfs4proto.BitmapOf(nfs4proto.AttrReaddirError)
		}
	}
	if cookie <= lastReservedCookie {
		cookie += standInCookies
	}
	return l.take(cookie, e.Name, mask)
}

func (s *attrSource) gatherOf(p *export.Policy, a *export.Access, handle *localfs.Handle, mask nfs4proto.Bitmap) error {
	f, err := p.FS().Open(&a.Call, handle)
	if err != nil {
		return err
	}
	defer f.Close()
	return s.gatherCostly(f, mask)
}
