package nfs4

import (
	"bytes"
	"math"
	"math/bits"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4acl"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	// maxAttrSize is that of any attribute but the handle and the ACL.
	maxAttrSize = 16
	maxACLSize  = 128 << 10
	// pseudoFSID is that of the pseudo filesystem. Real ones have a hash.
	pseudoFSID = 1
)

var pseudoLimits = localfs.Limits{NameMax: nfsproto.MaxName, LinkMax: math.MaxInt32, MaxFileSize: math.MaxInt64}

func planGetattr(c *compound, mask *nfs4proto.Bitmap) {
	*c.room += bitmapSize + maxAttrSize*(1+bits.OnesCount32(mask[0])+bits.OnesCount32(mask[1])+bits.OnesCount32(mask[2]))
	if mask.Has(nfs4proto.AttrHandle) {
		*c.room += handleSize
	}
	if mask.Has(nfs4proto.AttrACL) {
		*c.room += maxACLSize
	}
}

// getattr leaves out what is not supported.
func getattr(c *compound, asked *nfs4proto.Bitmap) error {
	mask := asked.And(supportedIn(c.head.Minor))
	if err := c.gather(&c.current, mask); err != nil {
		return err
	}
	c.attrs.encode(&c.out, mask)
	return nil
}

// newAttrs begins c.attrs for a file.
func (c *compound) newAttrs(attr *localfs.Attr) *attrSource {
	c.attrs = attrSource{Attr: *attr, minor: c.head.Minor, lease: c.cfg.State.Lease(), handle: c.attrs.handle[:0], mountedOn: attr.FileID}
	return &c.attrs
}

func pseudoAttr(n *export.Node) *localfs.Attr {
	at := localfs.Time{Sec: n.Loaded.Unix(), Nsec: uint32(n.Loaded.Nanosecond())}
	// One link says that the number of subdirectories is not known.
	return &localfs.Attr{
		Type: localfs.Directory, Mode: 0o555, Nlink: 1, Size: 4096, FSID: pseudoFSID, FileID: uint64(n.ID),
		Atime: at, Mtime: at, Ctime: at, Change: uint64(n.Loaded.UnixNano()),
	}
}

// gather fills in as much of c.attrs as mask needs.
func (c *compound) gather(cur *cursor, mask nfs4proto.Bitmap) error {
	switch {
	case !cur.set():
		return nfs4proto.ErrNoFileHandle
	case mask.Meets(writeOnly):
		return nfs4proto.ErrInval
	}
	attr, err := c.attrOf(cur)
	if err != nil {
		return err
	}
	s := c.newAttrs(&attr)
	if s.handle = cur.appendHandle(s.handle); cur.node != nil {
		s.limits = pseudoLimits
		return nil
	}
	if n := cur.access.MountedOn(&cur.handle); n != nil {
		s.mountedOn = uint64(n.ID)
	}
	if !mask.Meets(costlyAttrs) {
		return nil
	}
	f, _, err := c.open(cur)
	if err != nil {
		return err
	}
	return s.gatherCostly(f, mask)
}

// attrOf uses up what the last operation has read.
func (c *compound) attrOf(cur *cursor) (attr localfs.Attr, err error) {
	var ok bool
	switch {
	case cur.node != nil:
		attr = *pseudoAttr(cur.node)
	case cur.attr.Valid():
		attr, cur.attr = cur.attr, localfs.Attr{}
	case c.hurried:
		if attr, ok = c.cfg.Policy.FS().CachedAttr(&cur.access.Call, &cur.handle); !ok {
			err = errWouldWait
		}
	default:
		f, call, err := c.open(cur)
		if err != nil {
			return attr, err
		}
		return f.AttrFor(call)
	}
	return attr, err
}

func (s *attrSource) gatherCostly(f localfs.File, mask nfs4proto.Bitmap) (err error) {
	if mask.Meets(usageAttrs) {
		s.usage, _, err = f.StatFS()
	}
	if err == nil && mask.Meets(limitAttrs) {
		s.limits, _, err = f.PathConf()
	}
	if err == nil && mask.Has(nfs4proto.AttrACL) {
		var acls localfs.ACLs
		acls, _, err = f.GetACL()
		s.acl = nfs4acl.FromPOSIX(acls, s.Type == localfs.Directory)
	}
	s.xattrs = mask.Has(nfs4proto.AttrXattrSupport) && f.HasXattrs()
	return err
}

// same reports whether the current file has the given attributes.
func (c *compound) same(args *nfs4proto.Attrs) (bool, error) {
	switch {
	case c.current.set() && !args.Mask.Within(supportedIn(c.head.Minor)):
		return false, nfs4proto.ErrAttrNotSupp
	case c.current.set() && args.Mask.Has(nfs4proto.AttrReaddirError):
		return false, nfs4proto.ErrInval
	}
	if err := c.gather(&c.current, args.Mask); err != nil {
		return false, err
	}
	return bytes.Equal(c.attrs.appendValues(nil, args.Mask), args.Values), nil
}

func verify(c *compound, args *nfs4proto.Attrs) error {
	if same, err := c.same(args); err != nil || same {
		return err
	}
	return nfs4proto.ErrNotSame
}

func verifyChanged(c *compound, args *nfs4proto.Attrs) error {
	if same, err := c.same(args); err != nil || !same {
		return err
	}
	return nfs4proto.ErrSame
}

func access(c *compound, asked *nfs4proto.Access) error {
	rights, err := c.rights()
	if err != nil {
		return err
	}
	known := nfs4proto.AccessRead | nfs4proto.AccessModify | nfs4proto.AccessExtend | nfs4proto.AccessExecute
	if c.current.fileType() == localfs.Directory {
		known ^= nfs4proto.AccessExecute | nfs4proto.AccessLookup | nfs4proto.AccessDelete
	}
	granted := nfs4proto.Access(rights)
	if c.head.Minor >= 2 {
		known |= nfs4proto.AccessXattrRead | nfs4proto.AccessXattrWrite | nfs4proto.AccessXattrList
		if rights&localfs.MayRead != 0 {
			granted |= nfs4proto.AccessXattrRead | nfs4proto.AccessXattrList
		}
		if rights&localfs.MayModify != 0 {
			granted |= nfs4proto.AccessXattrWrite
		}
	}
	res := nfs4proto.AccessResult{Supported: *asked & known, Granted: *asked & known & granted}
	res.XDR(&c.out)
	return nil
}

// rights returns all that the caller may do with the current file.
func (c *compound) rights() (rights localfs.Rights, err error) {
	const all = ^localfs.Rights(0)
	cur := &c.current
	var ok bool
	switch {
	case cur.node != nil:
		rights = localfs.MayRead | localfs.MayLookup
	case c.hurried && cur.set():
		if rights, cur.attr, ok = c.cfg.Policy.FS().CachedAccess(&cur.access.Call, &cur.handle, all); !ok {
			err = errWouldWait
		}
	default:
		f, call, err := c.open(cur)
		if err == nil {
			rights, cur.attr, err = f.Access(call, all)
		}
		return rights, err
	}
	return rights, err
}
