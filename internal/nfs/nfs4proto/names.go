package nfs4proto

import (
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// CreateArgs are those of CREATE, which makes anything but a regular file.
type CreateArgs struct {
	Type         FileType
	Target       []byte // of a symbolic link
	Major, Minor uint32 // of a device
	Name         Name
	Attrs        Attrs
}

// XDR implements [xdr.Value].
func (a *CreateArgs) XDR(c *xdr.Codec) { passBulk(c, a) }

// Head implements [BulkArgs].
func (a *CreateArgs) Head(c *xdr.Codec) *[]byte {
	switch xdr.Uint32(c, &a.Type) {
	case TypeSymlink:
		return &a.Target
	case TypeBlock, TypeChar:
		xdr.Uint32(c, &a.Major)
		xdr.Uint32(c, &a.Minor)
	}
	return nil
}

// Tail implements [BulkArgs].
func (a *CreateArgs) Tail(c *xdr.Codec) {
	a.Name.XDR(c)
	a.Attrs.XDR(c)
}

// A CreateResult is that of CREATE.
type CreateResult struct {
	Dir ChangeInfo
	Set Bitmap
}

// XDR implements [xdr.Value].
func (r *CreateResult) XDR(c *xdr.Codec) {
	r.Dir.XDR(c)
	r.Set.XDR(c)
}

// RenameArgs are those of RENAME. From is in the saved directory, and To in the current one.
type RenameArgs struct{ From, To Name }

// XDR implements [xdr.Value].
func (a *RenameArgs) XDR(c *xdr.Codec) {
	a.From.XDR(c)
	a.To.XDR(c)
}

// A RenameResult is that of RENAME.
type RenameResult struct{ From, To ChangeInfo }

// XDR implements [xdr.Value].
func (r *RenameResult) XDR(c *xdr.Codec) {
	r.From.XDR(c)
	r.To.XDR(c)
}

// ReaddirArgs are those of READDIR.
type ReaddirArgs struct {
	Cookie             uint64
	Verifier           Verifier
	DirCount, MaxCount uint32
	Attrs              Bitmap
}

// XDR implements [xdr.Value].
func (a *ReaddirArgs) XDR(c *xdr.Codec) {
	xdr.Uint64(c, &a.Cookie)
	a.Verifier.XDR(c)
	xdr.Uint32(c, &a.DirCount)
	xdr.Uint32(c, &a.MaxCount)
	a.Attrs.XDR(c)
}

// An Entry is one name in a directory.
type Entry struct {
	Cookie uint64
	Name   Name
	Attrs  Attrs
}

// A ReaddirResult is that of READDIR.
type ReaddirResult struct {
	Verifier Verifier
	Entries  []Entry
	EOF      bool
}

// XDR implements [xdr.Value].
func (r *ReaddirResult) XDR(c *xdr.Codec) {
	r.Verifier.XDR(c)
	xdr.List(c, &r.Entries, func(e *Entry) {
		xdr.Uint64(c, &e.Cookie)
		e.Name.XDR(c)
		e.Attrs.XDR(c)
	})
	xdr.Bool(c, &r.EOF)
}

// A SecinfoStyle is the argument of SECINFO_NO_NAME: whose flavors are wanted.
type SecinfoStyle uint32

// The styles.
const (
	SecinfoCurrent SecinfoStyle = iota
	SecinfoParent
)

// XDR implements [xdr.Value].
func (s *SecinfoStyle) XDR(c *xdr.Codec) { c.Require(xdr.Uint32(c, s) <= SecinfoParent) }

// Flavors are the result of SECINFO and SECINFO_NO_NAME, best first.
type Flavors []oncrpc.Flavor

// XDR implements [xdr.Value].
func (f *Flavors) XDR(c *xdr.Codec) {
	xdr.Array(c, (*[]oncrpc.Flavor)(f), MaxOpaque, func(flavor *oncrpc.Flavor) {
		wire, mechanism, service := *flavor, []byte(kerberosOID), flavor.Service()
		if service != 0 {
			wire = oncrpc.AuthGSS
		}
		if *flavor = xdr.Uint32(c, &wire); wire != oncrpc.AuthGSS {
			return
		}
		xdr.Opaque(c, &mechanism, MaxOpaque)
		xdr.Uint32(c, new(uint32)) // the quality of protection
		if xdr.Uint32(c, &service); string(mechanism) == kerberosOID {
			*flavor = oncrpc.GSSFlavor(service)
		}
	})
}

// kerberosOID is 1.2.840.113554.1.2.2, the mechanism Kerberos V5.
const kerberosOID = "\x2a\x86\x48\x86\xf7\x12\x01\x02\x02"
