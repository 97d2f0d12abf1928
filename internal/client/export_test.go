package client

import (
	"context"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// SetCommitWindow makes a file take several COMMITs without being large.
func (v *Volume) SetCommitWindow(bytes uint64) { v.commitWindow = bytes }

// SearchMountAt replaces the well-known ports.
func (c *Client) SearchMountAt(nfs, portmap uint16) { c.search = mountSearch{nfs, portmap} }

// Only tests call the procedures below.

// Mknod calls MKNOD.
func (c *Client) Mknod(ctx context.Context, args nfsproto.MknodArgs) (nfsproto.CreateResult, error) {
	return invoke[nfsproto.CreateResult](ctx, c, nfsproto.ProcMknod, &args, nfsproto.MaxCreateResult)
}

// Rmdir calls RMDIR.
func (c *Client) Rmdir(ctx context.Context, args nfsproto.DirOp) (nfsproto.WCCResult, error) {
	return invoke[nfsproto.WCCResult](ctx, c, nfsproto.ProcRmdir, &args, nfsproto.MaxWCCResult)
}

// Link calls LINK.
func (c *Client) Link(ctx context.Context, args nfsproto.LinkArgs) (nfsproto.LinkResult, error) {
	return invoke[nfsproto.LinkResult](ctx, c, nfsproto.ProcLink, &args, nfsproto.MaxLinkResult)
}

// Fsstat calls FSSTAT.
func (c *Client) Fsstat(ctx context.Context, file nfsproto.Handle) (nfsproto.FsstatResult, error) {
	return invoke[nfsproto.FsstatResult](ctx, c, nfsproto.ProcFsstat, &nfsproto.HandleArgs{File: file}, nfsproto.MaxFsstatResult)
}

// Pathconf calls PATHCONF.
func (c *Client) Pathconf(ctx context.Context, file nfsproto.Handle) (nfsproto.PathconfResult, error) {
	return invoke[nfsproto.PathconfResult](ctx, c, nfsproto.ProcPathconf, &nfsproto.HandleArgs{File: file}, nfsproto.MaxPathconfResult)
}
