package client

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Mounter makes MOUNT calls. They go over TCP even beside RDMA (RFC 8267, 5.1).
// It does not reconnect.
type Mounter struct {
	rpc    *oncrpc.Client
	config *Config
}

// mountSearch holds the well-known ports at which the search for MOUNT starts.
type mountSearch struct {
	nfs, portmap uint16
}

// Mounter connects to the MOUNT service of the client's server. Unless the URL
// gives its port, it is sought on the NFS TCP port, where nfsrdmad has it, and then
// through the port mapper, as the kernel's server needs.
func (c *Client) Mounter(ctx context.Context) (*Mounter, error) {
	at := func(port uint16) netip.AddrPort { return netip.AddrPortFrom(c.addr.Addr(), port) }
	if port := c.url.MountPort; port != 0 {
		m, err := c.dialMount(ctx, at(port), c.config.Timeout)
		if err != nil {
			return nil, fmt.Errorf("no MOUNT service at %v: %w; set ?mountport=N to the server's TCP port for MOUNT", at(port), err)
		}
		return m, nil
	}

	port := c.search.nfs
	if c.url.Transport == oncrpc.TCP {
		port = c.url.Port
	}
	// A firewall may swallow either attempt.
	timeout := c.config.Timeout / 3
	m, direct := c.dialMount(ctx, at(port), timeout)
	if direct == nil {
		return m, nil
	}
	lookup, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	mapped, err := portmap.GetPort(lookup, at(c.search.portmap), nfsproto.MountProgram, nfsproto.MountVersion, oncrpc.TCP)
	if err == nil {
		if m, err = c.dialMount(ctx, at(mapped), timeout); err == nil {
			return m, nil
		}
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return nil, fmt.Errorf("no MOUNT service at %v (%w) or through the port mapper (%w); add ?mountport=N to the URL, with the server's TCP port", at(port), direct, plainNetError(err))
}

func (c *Client) dialMount(ctx context.Context, addr netip.AddrPort, timeout time.Duration) (*Mounter, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := dialTCP(ctx, addr, 0)
	if err != nil {
		return nil, plainNetError(err)
	}
	m := &Mounter{rpc: oncrpc.NewClient(conn, oncrpc.ClientConfig{}), config: &c.config}
	if err := m.call(ctx, nfsproto.MountProcNull, nil, nil); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Close ends the connection.
func (m *Mounter) Close() error { return m.rpc.Close() }

// call takes nil for arguments or results that the procedure lacks.
func (m *Mounter) call(ctx context.Context, proc oncrpc.ProcedureNumber, args, results xdr.Value) error {
	ctx, cancel := context.WithTimeout(ctx, m.config.Timeout)
	defer cancel()
	req := oncrpc.Request{CallHeader: oncrpc.CallHeader{
		Program: nfsproto.MountProgram, Version: nfsproto.MountVersion, Procedure: proc, Cred: *m.config.Credential,
	}}
	if args != nil {
		req.Args = xdr.Append(nil, args)
	}
	var reply oncrpc.Reply
	if err := m.rpc.Do(ctx, &req, &reply); err != nil || results == nil {
		return plainNetError(err)
	}
	return badReply(xdr.Parse(reply.Results, results))
}

// Mount calls MNT.
func (m *Mounter) Mount(ctx context.Context, path string) (res nfsproto.MountResult, err error) {
	if len(path) > nfsproto.MaxMountPath {
		return res, nfsproto.ErrNameTooLong
	}
	if err := m.call(ctx, nfsproto.MountProcMnt, &nfsproto.MountArgs{Path: path}, &res); err != nil {
		return res, err
	}
	return res, res.Status.Err()
}

// Unmount calls UMNT.
func (m *Mounter) Unmount(ctx context.Context, path string) error {
	return m.call(ctx, nfsproto.MountProcUmnt, &nfsproto.MountArgs{Path: path}, nil)
}

// Dump calls DUMP.
func (m *Mounter) Dump(ctx context.Context) ([]nfsproto.Mount, error) {
	var res nfsproto.DumpResult
	err := m.call(ctx, nfsproto.MountProcDump, nil, &res)
	return res.Mounts, err
}

// Exports calls EXPORT.
func (m *Mounter) Exports(ctx context.Context) ([]nfsproto.Export, error) {
	var res nfsproto.ExportResult
	err := m.call(ctx, nfsproto.MountProcExport, nil, &res)
	return res.Exports, err
}
