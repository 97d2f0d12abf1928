package nfs4proto

import (
	"iter"
	"math/bits"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// An Attribute is the number of one of a file's attributes.
type Attribute uint32

// The attributes that this server knows (RFC 5661, 5.6 and 5.7).
const (
	AttrSupported       Attribute = 0
	AttrType            Attribute = 1
	AttrHandleExpiry    Attribute = 2
	AttrChange          Attribute = 3
	AttrSize            Attribute = 4
	AttrLinkSupport     Attribute = 5
	AttrSymlinkSupport  Attribute = 6
	AttrNamedAttr       Attribute = 7
	AttrFSID            Attribute = 8
	AttrUniqueHandles   Attribute = 9
	AttrLeaseTime       Attribute = 10
	AttrReaddirError    Attribute = 11
	AttrACL             Attribute = 12
	AttrACLSupport      Attribute = 13
	AttrCanSetTime      Attribute = 15
	AttrCaseInsensitive Attribute = 16
	AttrCasePreserving  Attribute = 17
	AttrChownRestricted Attribute = 18
	AttrHandle          Attribute = 19
	AttrFileID          Attribute = 20
	AttrFilesAvail      Attribute = 21
	AttrFilesFree       Attribute = 22
	AttrFilesTotal      Attribute = 23
	AttrHomogeneous     Attribute = 26
	AttrMaxFileSize     Attribute = 27
	AttrMaxLink         Attribute = 28
	AttrMaxName         Attribute = 29
	AttrMaxRead         Attribute = 30
	AttrMaxWrite        Attribute = 31
	AttrMode            Attribute = 33
	AttrNoTrunc         Attribute = 34
	AttrNumLinks        Attribute = 35
	AttrOwner           Attribute = 36
	AttrGroup           Attribute = 37
	AttrRawDev          Attribute = 41
	AttrSpaceAvail      Attribute = 42
	AttrSpaceFree       Attribute = 43
	AttrSpaceTotal      Attribute = 44
	AttrSpaceUsed       Attribute = 45
	AttrAtime           Attribute = 47
	AttrSetAtime        Attribute = 48
	AttrTimeDelta       Attribute = 51
	AttrCtime           Attribute = 52
	AttrMtime           Attribute = 53
	AttrSetMtime        Attribute = 54
	AttrMountedOn       Attribute = 55
	AttrExclusiveCreate Attribute = 75 // those that an exclusive create may set

	// These belong to minor version 2.
	AttrCloneBlockSize Attribute = 77
	AttrModeUmask      Attribute = 81
	AttrXattrSupport   Attribute = 82

	// AttributeLimit is above all of those.
	AttributeLimit Attribute = 83
)

// A Bitmap is a set of attributes, and the argument of GETATTR. Its last word
// collects those above 95, of which none is defined.
type Bitmap [4]uint32

// maxBitmapWords is far more than any version needs.
const maxBitmapWords = 1000

// BitmapOf returns a set of attributes.
func BitmapOf(attrs ...Attribute) (b Bitmap) {
	for _, a := range attrs {
		b.Add(a)
	}
	return b
}

// Add puts a into the set.
func (b *Bitmap) Add(a Attribute) { b[a/32] |= 1 << (a % 32) }

// Has reports whether a is in the set.
func (b Bitmap) Has(a Attribute) bool { return b[a/32]&(1<<(a%32)) != 0 }

// And returns the attributes that are in both sets.
func (b Bitmap) And(o Bitmap) Bitmap {
	return Bitmap{b[0] & o[0], b[1] & o[1], b[2] & o[2], b[3] & o[3]}
}

// Or returns the attributes that are in either set.
func (b Bitmap) Or(o Bitmap) Bitmap {
	return Bitmap{b[0] | o[0], b[1] | o[1], b[2] | o[2], b[3] | o[3]}
}

// Without returns the attributes that o lacks.
func (b Bitmap) Without(o Bitmap) Bitmap { return b.And(Bitmap{^o[0], ^o[1], ^o[2], ^o[3]}) }

// Meets reports whether the sets have an attribute in common.
func (b Bitmap) Meets(o Bitmap) bool { return b.And(o) != Bitmap{} }

// Within reports whether o has all of the attributes.
func (b Bitmap) Within(o Bitmap) bool { return b.And(o) == b }

// All yields the attributes in the order of their values on the wire.
func (b Bitmap) All() iter.Seq[Attribute] {
	return func(yield func(Attribute) bool) {
		for i, word := range b {
			for ; word != 0; word &= word - 1 {
				if !yield(Attribute(32*i + bits.TrailingZeros32(word))) {
					return
				}
			}
		}
	}
}

// XDR implements [xdr.Value].
func (b *Bitmap) XDR(c *xdr.Codec) {
	count := uint32(len(b))
	for count > 0 && b[count-1] == 0 {
		count--
	}
	c.Require(xdr.Uint32(c, &count) <= maxBitmapWords)
	for i := range int(min(count, maxBitmapWords)) {
		kept := &b[min(i, len(b)-1)]
		word := *kept
		*kept |= xdr.Uint32(c, &word)
	}
}

// Attrs are some attributes and their encoded values. They are the result of
// GETATTR, and the argument of VERIFY and NVERIFY.
type Attrs struct {
	Mask   Bitmap
	Values []byte
}

// XDR implements [xdr.Value].
func (a *Attrs) XDR(c *xdr.Codec) {
	a.Mask.XDR(c)
	xdr.Opaque(c, &a.Values, unlimited)
}

// SetattrArgs are those of SETATTR. Its result is a [Bitmap], even if it fails.
type SetattrArgs struct {
	Stateid Stateid
	Attrs   Attrs
}

// XDR implements [xdr.Value].
func (a *SetattrArgs) XDR(c *xdr.Codec) {
	a.Stateid.XDR(c)
	a.Attrs.XDR(c)
}

// A FileType is the value of [AttrType].
type FileType uint32

// The types.
const (
	TypeRegular FileType = 1 + iota
	TypeDirectory
	TypeBlock
	TypeChar
	TypeSymlink
	TypeSocket
	TypeFIFO
)

// Access is a set of rights, and the argument of ACCESS.
type Access uint32

// The rights. Those to extended attributes belong to minor version 2.
const (
	AccessRead Access = 1 << iota
	AccessLookup
	AccessModify
	AccessExtend
	AccessDelete
	AccessExecute
	AccessXattrRead
	AccessXattrWrite
	AccessXattrList
)

// XDR implements [xdr.Value].
func (a *Access) XDR(c *xdr.Codec) { xdr.Uint32(c, a) }

// An AccessResult has the rights that the server could check, and those that it grants.
type AccessResult struct{ Supported, Granted Access }

// XDR implements [xdr.Value].
func (r *AccessResult) XDR(c *xdr.Codec) {
	r.Supported.XDR(c)
	r.Granted.XDR(c)
}
