package nfs4

import (
	"encoding/binary"
	"strconv"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// An attrSource is what attributes are encoded from. Only the parts that they need are filled in.
type attrSource struct {
	localfs.Attr
	minor     nfs4proto.Minor
	lease     time.Duration
	handle    []byte
	mountedOn uint64
	err       nfs4proto.Status // why an entry of a directory has no other attributes
	usage     localfs.Usage
	limits    localfs.Limits
	xattrs    bool
	acl       nfs4proto.ACL
}

// An attrWriter appends one attribute's value.
type attrWriter func(dst []byte, s *attrSource) []byte

// cloneBlockSize is the block size of XFS and btrfs, which are the filesystems that clone.
const cloneBlockSize = 4096

// attrWriters has every attribute that can be read.
var attrWriters = [nfs4proto.AttributeLimit]attrWriter{
	nfs4proto.AttrSupported: func(b []byte, s *attrSource) []byte { return xdr.Append(b, new(supportedIn(s.minor))) },
	nfs4proto.AttrExclusiveCreate: func(b []byte, s *attrSource) []byte {
		return xdr.Append(b, new(supportedIn(s.minor).And(exclusiveAttrs)))
	},
	nfs4proto.AttrLeaseTime:    func(b []byte, s *attrSource) []byte { return xdr.AppendUint32(b, uint32(s.lease/time.Second)) },
	nfs4proto.AttrReaddirError: func(b []byte, s *attrSource) []byte { return xdr.AppendUint32(b, s.err) },
	nfs4proto.AttrHandle:       func(b []byte, s *attrSource) []byte { return xdr.AppendOpaque(b, s.handle) },
	nfs4proto.AttrMountedOn:    func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.mountedOn) },
	nfs4proto.AttrACL:          func(b []byte, s *attrSource) []byte { return xdr.Append(b, &s.acl) },

	nfs4proto.AttrType:     func(b []byte, s *attrSource) []byte { return xdr.AppendUint32(b, nfs4proto.FileType(s.Type)) },
	nfs4proto.AttrChange:   func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.Change) },
	nfs4proto.AttrSize:     func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.Size) },
	nfs4proto.AttrFSID:     func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(xdr.AppendUint64(b, s.FSID), uint64(0)) },
	nfs4proto.AttrFileID:   func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.FileID) },
	nfs4proto.AttrMode:     func(b []byte, s *attrSource) []byte { return xdr.AppendUint32(b, s.Mode) },
	nfs4proto.AttrNumLinks: func(b []byte, s *attrSource) []byte { return xdr.AppendUint32(b, s.Nlink) },
	nfs4proto.AttrOwner:    func(b []byte, s *attrSource) []byte { return appendID(b, s.UID) },
	nfs4proto.AttrGroup:    func(b []byte, s *attrSource) []byte { return appendID(b, s.GID) },
	nfs4proto.AttrRawDev: func(b []byte, s *attrSource) []byte {
		return xdr.AppendUint32(xdr.AppendUint32(b, s.Rdev.Major), s.Rdev.Minor)
	},
	nfs4proto.AttrSpaceUsed: func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.Used) },
	nfs4proto.AttrAtime:     func(b []byte, s *attrSource) []byte { return appendTime(b, s.Atime) },
	nfs4proto.AttrCtime:     func(b []byte, s *attrSource) []byte { return appendTime(b, s.Ctime) },
	nfs4proto.AttrMtime:     func(b []byte, s *attrSource) []byte { return appendTime(b, s.Mtime) },

	nfs4proto.AttrFilesAvail: func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.usage.AvailFiles) },
	nfs4proto.AttrFilesFree:  func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.usage.FreeFiles) },
	nfs4proto.AttrFilesTotal: func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.usage.TotalFiles) },
	nfs4proto.AttrSpaceAvail: func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.usage.AvailBytes) },
	nfs4proto.AttrSpaceFree:  func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.usage.FreeBytes) },
	nfs4proto.AttrSpaceTotal: func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.usage.TotalBytes) },

	nfs4proto.AttrCaseInsensitive: func(b []byte, s *attrSource) []byte { return xdr.AppendBool(b, s.limits.CaseInsensitive) },
	nfs4proto.AttrMaxFileSize:     func(b []byte, s *attrSource) []byte { return xdr.AppendUint64(b, s.limits.MaxFileSize) },
	nfs4proto.AttrMaxLink:         func(b []byte, s *attrSource) []byte { return xdr.AppendUint32(b, s.limits.LinkMax) },
	nfs4proto.AttrMaxName: func(b []byte, s *attrSource) []byte {
		return xdr.AppendUint32(b, min(s.limits.NameMax, nfsproto.MaxName))
	},
	nfs4proto.AttrXattrSupport: func(b []byte, s *attrSource) []byte { return xdr.AppendBool(b, s.xattrs) },

	nfs4proto.AttrHandleExpiry:    words(0), // never
	nfs4proto.AttrLinkSupport:     words(1),
	nfs4proto.AttrSymlinkSupport:  words(1),
	nfs4proto.AttrNamedAttr:       words(0),
	nfs4proto.AttrUniqueHandles:   words(0), // a file has one for each export
	nfs4proto.AttrACLSupport:      words(1<<nfs4proto.ACEAllow | 1<<nfs4proto.ACEDeny),
	nfs4proto.AttrCanSetTime:      words(1),
	nfs4proto.AttrCasePreserving:  words(1),
	nfs4proto.AttrChownRestricted: words(1),
	nfs4proto.AttrHomogeneous:     words(1),
	nfs4proto.AttrNoTrunc:         words(1),
	nfs4proto.AttrMaxRead:         words(0, maxTransfer),
	nfs4proto.AttrMaxWrite:        words(0, maxTransfer),
	nfs4proto.AttrTimeDelta:       words(0, 0, 1), // a nanosecond
	nfs4proto.AttrCloneBlockSize:  words(cloneBlockSize),
}

// The sets of attributes.
var (
	readable  nfs4proto.Bitmap // those of attrWriters
	writeOnly = nfs4proto.BitmapOf(nfs4proto.AttrSetAtime, nfs4proto.AttrSetMtime, nfs4proto.AttrModeUmask)
	writable  = writeOnly.Or(nfs4proto.BitmapOf(nfs4proto.AttrSize, nfs4proto.AttrACL, nfs4proto.AttrMode, nfs4proto.AttrOwner, nfs4proto.AttrGroup))
	ofMinor2  = nfs4proto.BitmapOf(nfs4proto.AttrCloneBlockSize, nfs4proto.AttrModeUmask, nfs4proto.AttrXattrSupport)
	// verifierAttrs hold the verifier of an exclusive create. Naming them in its result makes the client set them.
	verifierAttrs  = nfs4proto.BitmapOf(nfs4proto.AttrAtime, nfs4proto.AttrMtime)
	exclusiveAttrs = writable.Without(nfs4proto.BitmapOf(nfs4proto.AttrSetAtime, nfs4proto.AttrSetMtime))

	// These take more than a stat.
	usageAttrs = nfs4proto.BitmapOf(nfs4proto.AttrFilesAvail, nfs4proto.AttrFilesFree, nfs4proto.AttrFilesTotal,
		nfs4proto.AttrSpaceAvail, nfs4proto.AttrSpaceFree, nfs4proto.AttrSpaceTotal)
	limitAttrs  = nfs4proto.BitmapOf(nfs4proto.AttrCaseInsensitive, nfs4proto.AttrMaxFileSize, nfs4proto.AttrMaxLink, nfs4proto.AttrMaxName)
	costlyAttrs = usageAttrs.Or(limitAttrs).Or(nfs4proto.BitmapOf(nfs4proto.AttrACL, nfs4proto.AttrXattrSupport))
)

func init() {
	for attr, write := range attrWriters {
		if write != nil {
			readable.Add(nfs4proto.Attribute(attr))
		}
	}
}

func supportedIn(minor nfs4proto.Minor) nfs4proto.Bitmap {
	if minor < 2 {
		return readable.Or(writable).Without(ofMinor2)
	}
	return readable.Or(writable)
}

// words returns the writer of an attribute that is the same for all files.
func words(values ...uint32) attrWriter {
	return func(b []byte, _ *attrSource) []byte {
		for _, v := range values {
			b = xdr.AppendUint32(b, v)
		}
		return b
	}
}

// appendID sends a user or a group as a number, which needs the same ids on all hosts, as NFSv3 does.
func appendID(b []byte, id uint32) []byte {
	return xdr.AppendOpaque(b, strconv.AppendUint(make([]byte, 0, 10), uint64(id), 10))
}

func appendTime(b []byte, t localfs.Time) []byte {
	return xdr.AppendUint32(xdr.AppendUint64(b, uint64(t.Sec)), t.Nsec)
}

func (s *attrSource) appendValues(dst []byte, mask nfs4proto.Bitmap) []byte {
	for attr := range mask.All() {
		dst = attrWriters[attr](dst, s)
	}
	return dst
}

// encode appends an [nfs4proto.Attrs], whose values it writes in place.
func (s *attrSource) encode(out *xdr.Codec, mask nfs4proto.Bitmap) {
	mask.XDR(out)
	start := len(out.Out) + xdr.Unit
	out.Out = s.appendValues(xdr.AppendUint32(out.Out, uint32(0)), mask)
	binary.BigEndian.PutUint32(out.Out[start-xdr.Unit:], uint32(len(out.Out)-start))
}
