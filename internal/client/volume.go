package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// A Volume is a mounted export, with the client that reaches it.
type Volume struct {
	*Client
	// Path is the export's path on the server, and Root its directory.
	Path string
	Root File
	// ReadSize and WriteSize are the sizes of transfer that suit both sides.
	ReadSize, WriteSize int

	pool         bufferPool
	commitWindow uint64
	closing      sync.Mutex // two calls of pool.free would wait for each other's buffers
}

// Open connects to the server that u names, and mounts the export that holds u's
// path. The path itself need not exist.
func Open(ctx context.Context, u URL, config Config) (*Volume, error) {
	c, err := Dial(ctx, u, config)
	if err != nil {
		return nil, err
	}
	v, err := c.mount(ctx)
	if err != nil {
		c.Close()
		return nil, err
	}
	return v, nil
}

// Close ends the connection, and waits for transfers in progress to fail.
func (v *Volume) Close() error {
	err := v.Client.Close()
	v.closing.Lock()
	defer v.closing.Unlock()
	v.pool.free()
	return err
}

// Name returns a path on the volume's server in the form that messages use.
func (v *Volume) Name(path string) string {
	if strings.Contains(v.url.Host, ":") {
		return Printable("[" + v.url.Host + "]:" + path)
	}
	return Printable(v.url.Host + ":" + path)
}

func (c *Client) mount(ctx context.Context) (*Volume, error) {
	m, err := c.Mounter(ctx)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	v := &Volume{Client: c, commitWindow: commitWindow}
	if err := v.findRoot(ctx, m); err != nil {
		return nil, err
	}
	// The server's list of mounts is only advice, and this process may not live to
	// correct it later.
	_ = m.Unmount(ctx, v.Path)

	info, err := c.Fsinfo(ctx, v.Root.Handle)
	if err == nil {
		v.Root, err = c.Complete(ctx, nfsproto.DirOp{}, v.Root.Handle, info.Attr)
	}
	switch {
	case errors.Is(err, nfsproto.ErrStale), errors.Is(err, nfsproto.ErrBadHandle):
		return nil, fmt.Errorf("%s: %w; if the host runs two NFS servers, name the right one's MOUNT port with ?mountport=N", v.Name(v.Path), err)
	case errors.Is(err, nfsproto.ErrPerm), errors.Is(err, nfsproto.ErrAccess):
		return nil, fmt.Errorf("%s: %w; %s", v.Name(v.Path), err, c.admissionAdvice())
	case err != nil:
		return nil, fmt.Errorf("%s: %w", v.Name(v.Path), err)
	}
	v.ReadSize, v.WriteSize = transferSize(info.Read), transferSize(info.Write)
	v.pool = newBufferPool(c, max(v.ReadSize, v.WriteSize))
	return v, nil
}

func transferSize(sizes nfsproto.TransferSizes) int {
	limit := min(cmp.Or(sizes.Max, pageSize), nfsproto.MaxTransfer)
	return int(min(cmp.Or(sizes.Preferred, limit), limit))
}

// admissionAdvice names the causes that a refusal of this process can have. No status tells which it is.
func (c *Client) admissionAdvice() string {
	advice := "check that the export admits this host (--allow, or its exports)"
	if c.provider != nil && c.provider.Name() == "verbs" {
		advice += "; through an RDMA device, even the server's own host must be in --allow"
	}
	if os.Geteuid() != 0 {
		advice += "; you are not root, so a server on another host needs --insecure, an exports file needs the option insecure, " +
			"and a server on this host must run as root or as you"
	}
	return advice + "; the server's log has the cause"
}

// findRoot mounts the innermost export that holds the URL's path.
func (v *Volume) findRoot(ctx context.Context, m *Mounter) error {
	wanted := path.Clean(v.url.Path)
	// A server may hide its list. If the connection is at fault, MNT will say so.
	offered, _ := m.Exports(ctx)
	var listed, candidates []string
	for _, e := range offered {
		listed = append(listed, Printable(e.Path))
		if _, ok := namesBelow(e.Path, wanted); ok {
			candidates = append(candidates, e.Path)
		}
	}
	slices.SortStableFunc(candidates, func(a, b string) int { return len(splitPath(b)) - len(splitPath(a)) })
	guessing := len(candidates) == 0
	if guessing {
		// Most servers mount any directory within an export, also through a symlink.
		candidates = []string{wanted, path.Dir(wanted)}
	}

	var refusal error
	for _, candidate := range slices.Compact(candidates) {
		res, err := m.Mount(ctx, candidate)
		if err == nil {
			v.Path, v.Root.Handle = candidate, res.Root
			return nil
		}
		if _, refused := errors.AsType[nfsproto.Status](err); !refused {
			return fmt.Errorf("cannot mount %s: %w", v.Name(candidate), explainCall(err))
		}
		if refusal == nil {
			refusal = fmt.Errorf("cannot mount %s: %w; %s", v.Name(candidate), err, v.admissionAdvice())
		}
	}
	if !guessing || len(listed) == 0 {
		return refusal
	}
	const shown = 8
	if len(listed) > shown {
		listed = append(listed[:shown], fmt.Sprintf("and %d more", len(listed)-shown))
	}
	return fmt.Errorf("%s is not exported; give a path within %s", v.Name(wanted), strings.Join(listed, ", "))
}

// Advise adds a remedy to the error of a call that the server refused.
func Advise(err error) error {
	switch {
	case errors.Is(err, nfsproto.ErrROFS):
		return fmt.Errorf("%w; export the directory for writing", err)
	case (errors.Is(err, nfsproto.ErrAccess) || errors.Is(err, nfsproto.ErrPerm)) && os.Geteuid() == 0:
		return fmt.Errorf("%w; servers treat root as nobody, so run this as an ordinary user, or serve with --no-root-squash", err)
	case errors.Is(err, nfsproto.ErrAccess):
		return fmt.Errorf("%w; check the rights of uid %d on the server", err, os.Geteuid())
	}
	return err
}
