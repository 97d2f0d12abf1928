package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// A Cookie is a place in a directory. 0 is its start.
type Cookie uint64

// ReaddirArgs is the arguments of READDIR.
type ReaddirArgs struct {
	Dir      Handle
	Cookie   Cookie
	Verifier Verifier
	// Count is the most that the results may take.
	Count uint32
}

// XDR implements [xdr.Value].
func (a *ReaddirArgs) XDR(c *xdr.Codec) {
	a.Dir.pass(c)
	xdr.Uint64(c, &a.Cookie)
	xdr.Uint64(c, &a.Verifier)
	xdr.Uint32(c, &a.Count)
}

// ReaddirplusArgs is the arguments of READDIRPLUS.
type ReaddirplusArgs struct {
	Dir      Handle
	Cookie   Cookie
	Verifier Verifier
	// DirCount is the most that the entries may take without their attributes
	// and handles, and MaxCount the most that the results may take.
	DirCount, MaxCount uint32
}

// XDR implements [xdr.Value].
func (a *ReaddirplusArgs) XDR(c *xdr.Codec) {
	a.Dir.pass(c)
	xdr.Uint64(c, &a.Cookie)
	xdr.Uint64(c, &a.Verifier)
	xdr.Uint32(c, &a.DirCount)
	xdr.Uint32(c, &a.MaxCount)
}

// An Entry is a name in a listing.
type Entry struct {
	FileID FileID
	Name   Name
	// Cookie is where the listing goes on after this entry.
	Cookie Cookie
}

// Size returns the encoded size of e in a list.
func (e *Entry) Size() int { return 4 + 8 + xdr.OpaqueSize(len(e.Name)) + 8 }

// XDR implements [xdr.Value].
func (e *Entry) XDR(c *xdr.Codec) {
	xdr.Uint64(c, &e.FileID)
	e.Name.pass(c)
	xdr.Uint64(c, &e.Cookie)
}

// An EntryPlus is an entry with what LOOKUP would give, if the server sent that.
type EntryPlus struct {
	Entry
	Attr PostOpAttr
	File Handle
}

// Size returns the encoded size of e in a list.
func (e *EntryPlus) Size() int {
	size := e.Entry.Size() + 2*4
	if e.Attr.Present {
		size += attrSize
	}
	if len(e.File) > 0 {
		size += xdr.OpaqueSize(len(e.File))
	}
	return size
}

// XDR implements [xdr.Value].
func (e *EntryPlus) XDR(c *xdr.Codec) {
	e.Entry.XDR(c)
	e.Attr.pass(c)
	e.File.passOptional(c)
}

// ListingHead is what precedes the entries of a listing. A server that encodes
// entries as it reads them sends the head, true before each entry, false, and EOF.
type ListingHead struct {
	Status   Status
	DirAttr  PostOpAttr
	Verifier Verifier
}

// Encoded sizes of a successful listing's head, with attributes, and of its end.
const (
	ListingHeadSize = statusSize + postOpAttrSize + verifierSize
	ListingEndSize  = 2 * 4
)

// XDR implements [xdr.Value]. After a failure the results are then complete.
func (h *ListingHead) XDR(c *xdr.Codec) {
	h.Status.pass(c)
	h.DirAttr.pass(c)
	if h.Status == OK {
		xdr.Uint64(c, &h.Verifier)
	}
}

// ReaddirResult is the results of READDIR.
type ReaddirResult struct {
	ListingHead
	Entries []Entry
	EOF     bool
}

// XDR implements [xdr.Value].
func (r *ReaddirResult) XDR(c *xdr.Codec) {
	if r.ListingHead.XDR(c); r.Status == OK {
		xdr.List(c, &r.Entries, func(e *Entry) { e.XDR(c) })
		xdr.Bool(c, &r.EOF)
	}
}

// ReaddirplusResult is the results of READDIRPLUS.
type ReaddirplusResult struct {
	ListingHead
	Entries []EntryPlus
	EOF     bool
}

// XDR implements [xdr.Value].
func (r *ReaddirplusResult) XDR(c *xdr.Codec) {
	if r.ListingHead.XDR(c); r.Status == OK {
		xdr.List(c, &r.Entries, func(e *EntryPlus) { e.XDR(c) })
		xdr.Bool(c, &r.EOF)
	}
}
