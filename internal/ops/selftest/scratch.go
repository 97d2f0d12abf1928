package selftest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

const (
	bulkMemory = 64 << 20
	inlineSize = svcrdma.DefaultInlineSize
)

// A scratch is an export of the job's directory, by the server's own transport, NFSv3 and
// storage. It has no socket, port mapper or state directory, so a running server cannot notice it.
type scratch struct {
	*job
	provider *privateProvider
	server   *svcrdma.Server
	addr     netip.AddrPort
	root     nfsproto.Handle
	clients  []*client.Client
}

// onScratch runs f while the export is served.
func onScratch(f func(context.Context, *scratch) (string, error)) check {
	return func(ctx context.Context, j *job, p backend.Provider) (detail string, err error) {
		var key [32]byte
		rand.Read(key[:])
		files, err := localfs.New(localfs.Config{Key: key})
		if err != nil {
			return "", err
		}
		defer files.Close()
		s := &scratch{job: j, provider: newPrivateProvider(p)}
		mux, err := s.export(files)
		if err != nil {
			return "", fmt.Errorf("cannot export the scratch directory: %w; set TMPDIR to another filesystem", err)
		}
		l, err := s.provider.Listen(netip.AddrPortFrom(j.Addr, 0))
		if err != nil {
			return "", err
		}
		s.addr, s.server = l.Addr(), svcrdma.NewServer(mux, svcrdma.Config{Bulk: frmr.Config{Limit: bulkMemory}})
		served := make(chan error, 1)
		go func() { served <- s.server.Serve(l) }()

		detail, err = f(ctx, s)
		for _, c := range s.clients {
			c.Close()
		}
		ctx, cancel := context.WithTimeout(ctx, j.patience()/2)
		defer cancel()
		if s.server.Shutdown(ctx) != nil {
			return "", cmp.Or(err, errors.New("the server's connections do not end"))
		}
		if end := <-served; !errors.Is(end, svcrdma.ErrServerClosed) {
			return "", fmt.Errorf("the listener failed: %w", end)
		}
		if bad, panics := s.server.Stats().BadMessages, mux.Stats().Panics; bad+panics > 0 {
			err = cmp.Or(err, fmt.Errorf("the server got %d malformed messages, and panicked %d times", bad, panics))
		}
		return detail, err
	}
}

func (s *scratch) export(files *localfs.FS) (*oncrpc.Mux, error) {
	// The provider admits, and the address that a connection comes from is the kernel's choice.
	anywhere := []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
	table, err := exports.ForDirectory(s.Dir, exports.DirectoryOptions{Allow: anywhere, NoRootSquash: true})
	if err != nil {
		return nil, err
	}
	policy, err := export.New(export.Config{FS: files, Table: table})
	if err != nil {
		return nil, err
	}
	mount := &oncrpc.Call{Origin: oncrpc.Origin{Transport: oncrpc.RDMA, Peer: netip.AddrPortFrom(s.Addr, 0), Device: s.provider.Name()}}
	root, _, err := policy.Mount(mount, table.Exports()[0].Path)
	if err != nil {
		return nil, err
	}
	s.root = root.Bytes()
	return oncrpc.MuxConfig{}.NewMux(nfs3.Program(policy)), nil
}

// dial returns a client that has had its first reply, and that ends with the step.
func (s *scratch) dial(ctx context.Context, credits int) (*client.Client, error) {
	u := client.URL{Transport: oncrpc.RDMA, Host: s.addr.Addr().String(), Port: s.addr.Port()}
	c, err := client.Dial(ctx, u, client.Config{Providers: []backend.Provider{s.provider}, RDMA: rdma.Config{Credits: credits}, Timeout: s.patience()})
	if err != nil {
		return nil, fmt.Errorf("connection %d: %w", len(s.clients)+1, cmp.Or(errors.Unwrap(err), err)) // without the advice for other commands
	}
	s.clients = append(s.clients, c)
	if _, err := c.Getattr(ctx, s.root); err != nil {
		return nil, fmt.Errorf("the first call of connection %d: %w", len(s.clients), err)
	}
	return c, nil
}

// create makes a file behind the server's back, and looks it up through c.
func (s *scratch) create(ctx context.Context, c *client.Client, data []byte) (path string, handle nfsproto.Handle, err error) {
	name := rand.Text()
	path = filepath.Join(s.Dir, name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		return "", nil, fmt.Errorf("%w; %s", err, setTMPDIR)
	}
	file, err := c.Stat(ctx, nfsproto.DirOp{Dir: s.root, Name: nfsproto.Name(name)})
	return path, file.Handle, err
}

func (s *scratch) reconnects() (n uint64) {
	for _, c := range s.clients {
		n += c.Stats().Reconnects
	}
	return n
}
