package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// maxXattr is Linux's limit on a value, and on the list of keys.
const maxXattr = 64 << 10

func getXattr(c *compound, key *nfs4proto.Name) error {
	if c.current.node != nil {
		return nfs4proto.ErrNoXattr
	}
	f, call, err := c.open(&c.current)
	if err != nil {
		return err
	}
	value, err := f.GetXattr(call, *key)
	c.out.Out = xdr.AppendOpaque(c.out.Out, value)
	// Over RDMA, Linux offers only the room that its program has, and GETXATTR has no way
	// to say that the value is longer. So the reply is cut, as that client cuts it on TCP.
	// It sees the length, and tells the program ERANGE. An error of the transport would be EIO.
	if limit := c.reply.Limit(); c.index == len(c.steps)-1 && !c.inTail && len(c.out.Out) > limit {
		c.out.Out = c.out.Out[:max(limit&^(xdr.Unit-1), len(c.out.Out)-xdr.Roundup(len(value)))]
	}
	return err
}

func setXattr(c *compound, args *nfs4proto.SetXattrArgs) error {
	f, call, err := c.open(&c.current)
	switch {
	case err != nil:
		return err
	case args.Mode > nfs4proto.XattrReplace:
		return nfs4proto.ErrInval
	}
	return c.returnChange(f.SetXattr(call, args.Key, args.Value, localfs.XattrMode(args.Mode)))
}

func removeXattr(c *compound, key *nfs4proto.Name) error {
	f, call, err := c.open(&c.current)
	if err != nil {
		return err
	}
	return c.returnChange(f.RemoveXattr(call, *key))
}

func planListXattrs(c *compound, args *nfs4proto.ListXattrsArgs) {
	*c.room += int(min(args.MaxCount, 2*maxXattr))
}

// listXattrs has the index of the next key for its cookie.
func listXattrs(c *compound, args *nfs4proto.ListXattrsArgs) error {
	var keys []string
	if c.current.node == nil {
		f, call, err := c.open(&c.current)
		if err == nil {
			keys, err = f.ListXattrs(call)
		}
		if err != nil {
			return err
		}
	}
	if args.Cookie > uint64(len(keys)) {
		return nfs4proto.ErrBadCookie
	}
	const frameSize = 16 // the cookie, the count and eof
	keys = keys[args.Cookie:]
	taken, room := 0, min(int(args.MaxCount), c.roomLeft())-frameSize
	for ; taken < len(keys) && xdr.OpaqueSize(len(keys[taken])) <= room; taken++ {
		room -= xdr.OpaqueSize(len(keys[taken]))
	}
	if room < 0 || taken == 0 && len(keys) > 0 {
		return nfs4proto.ErrTooSmall
	}
	res := nfs4proto.ListXattrsResult{Cookie: args.Cookie + uint64(taken), Keys: keys[:taken], EOF: taken == len(keys)}
	res.XDR(&c.out)
	return nil
}
