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

// Append implements [Message].
func (a *ReaddirArgs) Append(dst []byte) []byte {
	dst = xdr.AppendUint64(xdr.AppendOpaque(dst, a.Dir), a.Cookie)
	return xdr.AppendUint32(xdr.AppendUint64(dst, a.Verifier), a.Count)
}

// Parse implements [Message].
func (a *ReaddirArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = ReaddirArgs{Dir: decodeHandle(&d), Cookie: Cookie(d.Uint64()), Verifier: Verifier(d.Uint64()), Count: d.Uint32()}
	return d.Err()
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

// Append implements [Message].
func (a *ReaddirplusArgs) Append(dst []byte) []byte {
	dst = xdr.AppendUint64(xdr.AppendUint64(xdr.AppendOpaque(dst, a.Dir), a.Cookie), a.Verifier)
	return xdr.AppendUint32(xdr.AppendUint32(dst, a.DirCount), a.MaxCount)
}

// Parse implements [Message].
func (a *ReaddirplusArgs) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	*a = ReaddirplusArgs{
		Dir: decodeHandle(&d), Cookie: Cookie(d.Uint64()), Verifier: Verifier(d.Uint64()),
		DirCount: d.Uint32(), MaxCount: d.Uint32(),
	}
	return d.Err()
}

// An Entry is a name in a listing.
type Entry struct {
	FileID FileID
	Name   Name
	// Cookie is where the listing goes on after this entry.
	Cookie Cookie
}

// Size returns how many bytes Append adds.
func (e *Entry) Size() int { return 4 + 8 + xdr.OpaqueSize(len(e.Name)) + 8 }

// Append appends the entry to a listing.
func (e *Entry) Append(dst []byte) []byte {
	dst = xdr.AppendUint64(xdr.AppendBool(dst, true), e.FileID)
	return xdr.AppendUint64(xdr.AppendOpaque(dst, e.Name), e.Cookie)
}

func decodeEntry(d *xdr.Decoder) Entry {
	return Entry{FileID: FileID(d.Uint64()), Name: decodeName(d), Cookie: Cookie(d.Uint64())}
}

// An EntryPlus is an entry with what LOOKUP would give, if the server sent that.
type EntryPlus struct {
	Entry
	Attr PostOpAttr
	File Handle
}

// Size returns how many bytes Append adds.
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

// Append appends the entry to a listing.
func (e *EntryPlus) Append(dst []byte) []byte {
	return appendOptionalHandle(e.Attr.append(e.Entry.Append(dst)), e.File)
}

// ListingHead is what precedes the entries of a listing. A server that encodes
// entries as it reads them appends the head, the entries, and the end.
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

// AppendHead appends the head. After a failure the results are then complete.
func (h *ListingHead) AppendHead(dst []byte) []byte {
	if dst = h.DirAttr.append(xdr.AppendUint32(dst, h.Status)); h.Status != OK {
		return dst
	}
	return xdr.AppendUint64(dst, h.Verifier)
}

// AppendListingEnd appends what follows the entries.
func AppendListingEnd(dst []byte, eof bool) []byte {
	return xdr.AppendBool(xdr.AppendBool(dst, false), eof)
}

func decodeListingHead(d *xdr.Decoder) ListingHead {
	h := ListingHead{Status: Status(d.Uint32()), DirAttr: decodePostOpAttr(d)}
	if h.Status == OK {
		h.Verifier = Verifier(d.Uint64())
	}
	return h
}

// ReaddirResult is the results of READDIR.
type ReaddirResult struct {
	ListingHead
	Entries []Entry
	EOF     bool
}

// Append implements [Message].
func (r *ReaddirResult) Append(dst []byte) []byte {
	if dst = r.AppendHead(dst); r.Status != OK {
		return dst
	}
	for i := range r.Entries {
		dst = r.Entries[i].Append(dst)
	}
	return AppendListingEnd(dst, r.EOF)
}

// Parse implements [Message]. It reuses r.Entries.
func (r *ReaddirResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (ReaddirResult{ListingHead: decodeListingHead(&d), Entries: r.Entries[:0]}); r.Status == OK {
		for d.Bool() {
			r.Entries = append(r.Entries, decodeEntry(&d))
		}
		r.EOF = d.Bool()
	}
	return d.Err()
}

// ReaddirplusResult is the results of READDIRPLUS.
type ReaddirplusResult struct {
	ListingHead
	Entries []EntryPlus
	EOF     bool
}

// Append implements [Message].
func (r *ReaddirplusResult) Append(dst []byte) []byte {
	if dst = r.AppendHead(dst); r.Status != OK {
		return dst
	}
	for i := range r.Entries {
		dst = r.Entries[i].Append(dst)
	}
	return AppendListingEnd(dst, r.EOF)
}

// Parse implements [Message]. It reuses r.Entries.
func (r *ReaddirplusResult) Parse(msg []byte) error {
	d := xdr.NewDecoder(msg)
	if *r = (ReaddirplusResult{ListingHead: decodeListingHead(&d), Entries: r.Entries[:0]}); r.Status == OK {
		for d.Bool() {
			r.Entries = append(r.Entries, EntryPlus{Entry: decodeEntry(&d), Attr: decodePostOpAttr(&d), File: decodeOptionalHandle(&d)})
		}
		r.EOF = d.Bool()
	}
	return d.Err()
}
