package nfs4proto

import "github.com/nfsrdma/nfsrdma/xdr"

// An XattrMode says whether SETXATTR needs the attribute to exist.
type XattrMode uint32

// The modes.
const (
	XattrEither XattrMode = iota
	XattrCreate
	XattrReplace
)

// SetXattrArgs are those of SETXATTR. Its result is a [ChangeInfo].
type SetXattrArgs struct {
	Mode  XattrMode
	Key   Name
	Value Bytes
}

// XDR implements [xdr.Value].
func (a *SetXattrArgs) XDR(c *xdr.Codec) {
	xdr.Uint32(c, &a.Mode)
	a.Key.XDR(c)
	a.Value.XDR(c)
}

// ListXattrsArgs are those of LISTXATTRS.
type ListXattrsArgs struct {
	Cookie   uint64
	MaxCount uint32
}

// XDR implements [xdr.Value].
func (a *ListXattrsArgs) XDR(c *xdr.Codec) {
	xdr.Uint64(c, &a.Cookie)
	xdr.Uint32(c, &a.MaxCount)
}

// A ListXattrsResult is that of LISTXATTRS.
type ListXattrsResult struct {
	Cookie uint64
	Keys   []string
	EOF    bool
}

// XDR implements [xdr.Value].
func (r *ListXattrsResult) XDR(c *xdr.Codec) {
	xdr.Uint64(c, &r.Cookie)
	xdr.Array(c, &r.Keys, unlimited, func(key *string) { xdr.Opaque(c, key, unlimited) })
	xdr.Bool(c, &r.EOF)
}
