package client

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// DialMount connects to the MOUNT service at addr and calls its NULL, for a
// caller that has no connection to the NFS service.
func DialMount(ctx context.Context, addr netip.AddrPort, config Config) (*Mounter, error) {
	config.Timeout = cmp.Or(max(config.Timeout, 0), DefaultTimeout)
	config.Credential = cmp.Or(config.Credential, processCredential())
	return (&Client{config: config}).dialMount(ctx, addr, config.Timeout)
}

// PaddedNull calls NULL with size bytes of arguments, which the server has to
// receive, and then ignores. It moves data to a server and touches no file.
func (c *Client) PaddedNull(ctx context.Context, size int) error {
	x := c.begin(nfsproto.ProcNull, 0)
	defer x.free()
	x.Cred, x.args.Out = oncrpc.Credential{}, make([]byte, xdr.Roundup(size))
	return c.call(ctx, x)
}
