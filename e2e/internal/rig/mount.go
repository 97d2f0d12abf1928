package rig

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/e2e/internal/mountstats"
)

// A Proto is a value of the mount option proto.
type Proto string

// The transports of NFS.
const (
	RDMA Proto = "rdma"
	TCP  Proto = "tcp"
)

// A Version is a value of the mount option vers.
type Version string

// The versions of NFS.
const (
	V3  Version = "3"
	V41 Version = "4.1"
	V42 Version = "4.2"
)

// A Mount is an NFS mount in a guest.
type Mount struct {
	Node *Node
	Dir  string
}

var mountPoints atomic.Int32

// NewMountPoint makes an empty directory to mount on.
func (n *Node) NewMountPoint(ctx context.Context) (*Mount, error) {
	m := &Mount{Node: n, Dir: fmt.Sprint("/mnt/nfs", mountPoints.Add(1))}
	return m, n.Mkdir(ctx, m.Dir)
}

// Source returns the export as mount names it.
func (e Export) Source() string { return e.Addr.String() + ":" + e.Dir }

// Mount mounts e, and fails unless it ends with e's version and with proto. NFSv3
// does without a portmapper or locks, unless the options say otherwise.
// The mount shares caches and connections with the node's other
// mounts of e, so a fresh view needs those unmounted first.
func (n *Node) Mount(ctx context.Context, e Export, proto Proto, options ...string) (*Mount, error) {
	m, err := n.NewMountPoint(ctx)
	if err != nil {
		return nil, err
	}
	return m, m.Attach(ctx, e, proto, options...)
}

// Attach is Node.Mount for a directory that exists.
func (m *Mount) Attach(ctx context.Context, e Export, proto Proto, options ...string) error {
	port := e.TCPPort
	if proto == RDMA {
		port = e.RDMAPort
	}
	version := cmp.Or(e.Version, V3)
	base := fmt.Sprintf("vers=%s,proto=%s,port=%d", version, proto, port)
	if version == V3 {
		base += fmt.Sprintf(",mountproto=tcp,mountport=%d,nolock", e.MountPort)
	}
	if _, err := m.Node.Run(ctx, "mount.nfs", e.Source(), m.Dir, "-o", strings.Join(append([]string{base}, options...), ",")); err != nil {
		return err
	}
	return m.Expect(ctx, "vers="+string(version), "proto="+string(proto))
}

// Unmount unmounts m.
func (m *Mount) Unmount(ctx context.Context) error {
	_, err := m.Node.Run(ctx, "umount", "--internal-only", "--no-canonicalize", m.Dir)
	return err
}

// Expect fails unless /proc/mounts shows m with all these options.
func (m *Mount) Expect(ctx context.Context, options ...string) error {
	table, err := m.Node.ReadFile(ctx, "/proc/mounts")
	if err != nil {
		return err
	}
	// A later mount hides an earlier one.
	for _, line := range slices.Backward(strings.Split(table, "\n")) {
		if f := strings.Fields(line); len(f) > 3 && f[1] == m.Dir {
			for _, option := range options {
				if !slices.Contains(strings.Split(f[3], ","), option) {
					return fmt.Errorf("/proc/mounts lacks %s: %s", option, line)
				}
			}
			return nil
		}
	}
	return fmt.Errorf("%s is not in /proc/mounts", m.Dir)
}

// Transports returns the client's counters for each connection of m.
func (m *Mount) Transports(ctx context.Context) ([]mountstats.Transport, error) {
	text, err := m.Node.ReadFile(ctx, mountstats.Path)
	if err != nil {
		return nil, err
	}
	return mountstats.Parse(text, m.Dir)
}

// Calls returns how many calls of each kind m has sent, by the client's names for them.
func (m *Mount) Calls(ctx context.Context) (map[string]int64, error) {
	text, err := m.Node.ReadFile(ctx, mountstats.Path)
	if err != nil {
		return nil, err
	}
	return mountstats.Calls(text, m.Dir)
}
