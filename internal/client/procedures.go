package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// ErrBadReply is wrapped by the errors that report results which cannot be right.
var ErrBadReply = errors.New("bad reply from the server")

func badReply(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrBadReply, err)
}

// message constrains P to be a pointer to the results R.
type message[R any] interface {
	*R
	xdr.Value
}

// invoke runs a procedure whose speed does not matter. The results own their memory.
func invoke[R any, P message[R]](ctx context.Context, c *Client, proc oncrpc.ProcedureNumber, args xdr.Value, maxResults int) (R, error) {
	x := c.begin(proc, maxResults)
	defer x.free()
	args.XDR(&x.args)
	return finish[R, P](ctx, c, x)
}

func finish[R any, P message[R]](ctx context.Context, c *Client, x *callState) (res R, err error) {
	if err = c.call(ctx, x); err == nil {
		P(&res).XDR(&x.results)
		x.reply.Results, err = nil, badReply(x.results.Decoder.Err())
	}
	return res, err
}

// Null calls NULL.
func (c *Client) Null(ctx context.Context) error {
	x := c.begin(nfsproto.ProcNull, 0)
	defer x.free()
	x.Cred = oncrpc.Credential{}
	return c.call(ctx, x)
}

// Getattr calls GETATTR.
func (c *Client) Getattr(ctx context.Context, file nfsproto.Handle) (nfsproto.Attr, error) {
	x := c.begin(nfsproto.ProcGetattr, nfsproto.MaxGetattrResult)
	defer x.free()
	(&nfsproto.HandleArgs{File: file}).XDR(&x.args)
	var res nfsproto.GetattrResult
	err := c.call(ctx, x)
	if err == nil {
		res.XDR(&x.results)
		err = badReply(x.results.Decoder.Err())
	}
	return res.Attr, err
}

// Read calls READ for len(buf) bytes. The first Count of them are then in buf,
// whose other bytes may have changed too.
func (c *Client) Read(ctx context.Context, file nfsproto.Handle, offset uint64, buf []byte) (res nfsproto.ReadResult, err error) {
	x := c.begin(nfsproto.ProcRead, nfsproto.MaxReadResult)
	defer x.free()
	(&nfsproto.RangeArgs{File: file, Offset: offset, Count: uint32(len(buf))}).XDR(&x.args)
	x.BulkResult, x.reply.Bulk = nfsproto.ReadBulk, buf[:0:len(buf)]
	if err = c.call(ctx, x); err == nil {
		res.XDR(&x.results)
		err = badReply(x.results.Decoder.Err())
	}
	if err == nil && int(res.Count) != len(x.reply.Bulk) {
		err = badReply(errors.New("READ's count is not that of its data"))
	}
	return res, err
}

// Write calls WRITE. The server may take only the first Count bytes.
func (c *Client) Write(ctx context.Context, file nfsproto.Handle, offset uint64, data []byte, stable nfsproto.Stability) (res nfsproto.WriteResult, err error) {
	x := c.begin(nfsproto.ProcWrite, nfsproto.MaxWriteResult)
	defer x.free()
	(&nfsproto.WriteArgs{File: file, Offset: offset, Count: uint32(len(data)), Stable: stable}).XDR(&x.args)
	x.Bulk = data
	if err = c.call(ctx, x); err == nil {
		res.XDR(&x.results)
		err = badReply(x.results.Decoder.Err())
	}
	if err == nil && int(res.Count) > len(data) {
		err = badReply(errors.New("WRITE took more than was sent"))
	}
	return res, err
}

// Readlink calls READLINK. Like Linux it takes the target within the results,
// since servers are used to no Write chunk here.
func (c *Client) Readlink(ctx context.Context, symlink nfsproto.Handle) (string, error) {
	x := c.begin(nfsproto.ProcReadlink, nfsproto.MaxReadlinkResult+nfsproto.MaxPath)
	defer x.free()
	(&nfsproto.HandleArgs{File: symlink}).XDR(&x.args)
	if err := c.call(ctx, x); err != nil {
		return "", err
	}
	var res nfsproto.ReadlinkResult
	res.XDR(&x.results)
	x.results.Require(res.TargetLen <= nfsproto.MaxPath)
	target := x.results.Decoder.Fixed(int(res.TargetLen))
	return string(target), badReply(x.results.Decoder.Err())
}

// Symlink calls SYMLINK.
func (c *Client) Symlink(ctx context.Context, where nfsproto.DirOp, target string, attr nfsproto.SetAttr) (nfsproto.CreateResult, error) {
	x := c.begin(nfsproto.ProcSymlink, nfsproto.MaxCreateResult)
	defer x.free()
	(&nfsproto.SymlinkArgs{Where: where, Attr: attr, TargetLen: uint32(len(target))}).XDR(&x.args)
	x.Bulk = []byte(target)
	return finish[nfsproto.CreateResult](ctx, c, x)
}

// Readdir calls READDIR. Some servers exceed the count a little, so there is room
// to spare, here and in Readdirplus.
func (c *Client) Readdir(ctx context.Context, args nfsproto.ReaddirArgs) (nfsproto.ReaddirResult, error) {
	return invoke[nfsproto.ReaddirResult](ctx, c, nfsproto.ProcReaddir, &args, int(args.Count)+listingSlack)
}

// Readdirplus calls READDIRPLUS.
func (c *Client) Readdirplus(ctx context.Context, args nfsproto.ReaddirplusArgs) (nfsproto.ReaddirplusResult, error) {
	return invoke[nfsproto.ReaddirplusResult](ctx, c, nfsproto.ProcReaddirplus, &args, int(args.MaxCount)+listingSlack)
}

const listingSlack = 128

// Setattr calls SETATTR.
func (c *Client) Setattr(ctx context.Context, args nfsproto.SetattrArgs) (nfsproto.WCCResult, error) {
	return invoke[nfsproto.WCCResult](ctx, c, nfsproto.ProcSetattr, &args, nfsproto.MaxWCCResult)
}

// Lookup calls LOOKUP.
func (c *Client) Lookup(ctx context.Context, args nfsproto.DirOp) (nfsproto.LookupResult, error) {
	return invoke[nfsproto.LookupResult](ctx, c, nfsproto.ProcLookup, &args, nfsproto.MaxLookupResult)
}

// Access calls ACCESS.
func (c *Client) Access(ctx context.Context, args nfsproto.AccessArgs) (nfsproto.AccessResult, error) {
	return invoke[nfsproto.AccessResult](ctx, c, nfsproto.ProcAccess, &args, nfsproto.MaxAccessResult)
}

// Create calls CREATE.
func (c *Client) Create(ctx context.Context, args nfsproto.CreateArgs) (nfsproto.CreateResult, error) {
	return invoke[nfsproto.CreateResult](ctx, c, nfsproto.ProcCreate, &args, nfsproto.MaxCreateResult)
}

// Mkdir calls MKDIR.
func (c *Client) Mkdir(ctx context.Context, args nfsproto.MkdirArgs) (nfsproto.CreateResult, error) {
	return invoke[nfsproto.CreateResult](ctx, c, nfsproto.ProcMkdir, &args, nfsproto.MaxCreateResult)
}

// Remove calls REMOVE.
func (c *Client) Remove(ctx context.Context, args nfsproto.DirOp) (nfsproto.WCCResult, error) {
	return invoke[nfsproto.WCCResult](ctx, c, nfsproto.ProcRemove, &args, nfsproto.MaxWCCResult)
}

// Rename calls RENAME.
func (c *Client) Rename(ctx context.Context, args nfsproto.RenameArgs) (nfsproto.RenameResult, error) {
	return invoke[nfsproto.RenameResult](ctx, c, nfsproto.ProcRename, &args, nfsproto.MaxRenameResult)
}

// Fsinfo calls FSINFO.
func (c *Client) Fsinfo(ctx context.Context, file nfsproto.Handle) (nfsproto.FsinfoResult, error) {
	return invoke[nfsproto.FsinfoResult](ctx, c, nfsproto.ProcFsinfo, &nfsproto.HandleArgs{File: file}, nfsproto.MaxFsinfoResult)
}

// Commit calls COMMIT.
func (c *Client) Commit(ctx context.Context, args nfsproto.RangeArgs) (nfsproto.CommitResult, error) {
	return invoke[nfsproto.CommitResult](ctx, c, nfsproto.ProcCommit, &args, nfsproto.MaxCommitResult)
}
