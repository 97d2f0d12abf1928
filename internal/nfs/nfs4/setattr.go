package nfs4

import (
	"context"
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4acl"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	modeBits       = 0o7777
	permissionBits = 0o777
)

// A setting is the attributes that a client wants a file to have.
type setting struct {
	localfs.Change
	mask nfs4proto.Bitmap
	// umask is to be applied unless the directory has a default ACL (RFC 8275).
	umask uint32
	acls  *localfs.ACLs
}

// parseSetting checks all of the attributes, for a file of type t, before any is set.
func (c *compound) parseSetting(attrs *nfs4proto.Attrs, t localfs.Type) (s setting, err error) {
	switch s.mask = attrs.Mask; {
	case !s.mask.Within(supportedIn(c.head.Minor)):
		return s, nfs4proto.ErrAttrNotSupp
	case !s.mask.Within(writable), s.mask.Has(nfs4proto.AttrMode) && s.mask.Has(nfs4proto.AttrModeUmask):
		return s, nfs4proto.ErrInval
	}
	in := xdr.Decoding(attrs.Values)
	for attr := range s.mask.All() {
		if err == nil {
			err = s.parse(c.call.Context(), &in, attr, t)
		}
	}
	if in.Decoder.Err() != nil || err == nil && len(in.Decoder.Rest()) > 0 {
		return s, nfs4proto.ErrBadXDR
	}
	return s, err
}

func (s *setting) parse(ctx context.Context, in *xdr.Codec, attr nfs4proto.Attribute, t localfs.Type) (err error) {
	d := &in.Decoder
	switch attr {
	case nfs4proto.AttrSize:
		s.Set, s.Size = s.Set|localfs.SetSize, d.Uint64()
	case nfs4proto.AttrMode:
		s.Set, s.Mode = s.Set|localfs.SetMode, d.Uint32()&modeBits
	case nfs4proto.AttrModeUmask:
		if s.Set, s.Mode, s.umask = s.Set|localfs.SetMode, d.Uint32()&modeBits, d.Uint32(); s.umask&^permissionBits != 0 {
			err = nfs4proto.ErrInval
		}
	case nfs4proto.AttrOwner:
		s.Set |= localfs.SetUID
		s.UID, err = idOf(ctx, string(d.Opaque(nfs4proto.MaxOpaque)), false)
	case nfs4proto.AttrGroup:
		s.Set |= localfs.SetGID
		s.GID, err = idOf(ctx, string(d.Opaque(nfs4proto.MaxOpaque)), true)
	case nfs4proto.AttrSetAtime:
		err = s.parseTime(d, &s.Atime, localfs.SetAtime, localfs.SetAtimeNow)
	case nfs4proto.AttrSetMtime:
		err = s.parseTime(d, &s.Mtime, localfs.SetMtime, localfs.SetMtimeNow)
	case nfs4proto.AttrACL:
		var acl nfs4proto.ACL
		acl.XDR(in)
		s.acls = new(localfs.ACLs)
		*s.acls, err = nfs4acl.ToPOSIX(acl, t == localfs.Directory, func(who string, group bool) (uint32, error) { return idOf(ctx, who, group) })
	}
	return err
}

func (s *setting) parseTime(d *xdr.Decoder, t *localfs.Time, given, now localfs.Field) error {
	if !d.Bool() {
		s.Set |= now
		return nil
	}
	if s.Set, *t = s.Set|given, (localfs.Time{Sec: int64(d.Uint64()), Nsec: d.Uint32()}); t.Nsec >= 1e9 {
		return nfs4proto.ErrInval
	}
	return nil
}

func idOf(ctx context.Context, who string, group bool) (uint32, error) {
	id, err := export.IDOf(ctx, who, group)
	switch {
	case who == "":
		return 0, nfs4proto.ErrInval
	case errors.Is(err, export.ErrNoSuchOwner):
		return 0, nfs4proto.ErrBadOwner
	}
	return id, err
}

// setACLs comes last, since a new mode would change them.
func (s *setting) setACLs(f localfs.File, call *localfs.Call) error {
	if s.acls == nil {
		return nil
	}
	_, err := f.SetACL(call, *s.acls)
	if errors.Is(err, syscall.EOPNOTSUPP) {
		return nfs4proto.ErrAttrNotSupp
	}
	return err
}

func setattr(c *compound, args *nfs4proto.SetattrArgs) error {
	cur := &c.current
	f, call, err := c.open(cur)
	if err != nil {
		return err
	}
	s, err := c.parseSetting(&args.Attrs, cur.fileType())
	switch {
	case err != nil:
	case s.mask.Has(nfs4proto.AttrModeUmask):
		err = nfs4proto.ErrInval // it is only for new files
	case s.mask.Has(nfs4proto.AttrSize) && cur.fileType() == localfs.Regular:
		err = c.checkUse(cur, args.Stateid, nfs4proto.UseWrite)
	}
	if err == nil && s.Set != 0 {
		var wcc localfs.WCC
		if wcc, err = f.SetAttr(call, &s.Change, nil); s.acls == nil {
			cur.attr = wcc.After
		}
	}
	if err == nil {
		err = s.setACLs(f, call)
	}
	s.mask.XDR(&c.out)
	return err
}
