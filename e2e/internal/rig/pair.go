package rig

import (
	"context"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
)

// A Fabric is a way for a Linux client to reach nfsrdmad.
type Fabric struct {
	Name           string
	Proto          Proto
	Client, Server Device
	Backend        string
}

// The fabrics that need no hardware.
var (
	OverRXE  = Fabric{Name: "rxe", Proto: RDMA, Client: RXE, Server: RXE, Backend: "verbs"}
	OverSIW  = Fabric{Name: "siw", Proto: RDMA, Client: SIW, Server: SIW, Backend: "verbs"}
	OverSoft = Fabric{Name: "soft", Proto: RDMA, Client: SIW, Backend: "soft"}
	OverTCP  = Fabric{Name: "tcp", Proto: TCP, Backend: "off"}
)

// A Pair is a running server and a client that has not mounted it yet.
type Pair struct {
	*Rig
	Fabric     Fabric
	Version    Version // of Mount and MountAt; default V3
	Client     *Node
	ServerNode *Node
	Home       string // a directory on the server's disk
	Server     Server
	Daemon     *Daemon // Server, or nil if that is the kernel's
}

// Pair boots a client and starts a server. One that needs the kernel's help
// gets a guest with a disk, and then the given disks from /dev/vdb on; any
// other runs on the host.
func (r *Rig) Pair(ctx context.Context, f Fabric, series kernel.Series, disks ...string) (*Pair, error) {
	p := &Pair{Rig: r, Fabric: f}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		p.Client, err = r.BootClient(ctx, vm.Config{Name: "client", Kernel: series}, f.Client)
		return err
	})
	group.Go(func() error { return p.startServer(ctx, series, disks) })
	return p, group.Wait()
}

// ServerOnly is Pair without the client.
func (r *Rig) ServerOnly(ctx context.Context, f Fabric, series kernel.Series) (*Pair, error) {
	p := &Pair{Rig: r, Fabric: f}
	return p, p.startServer(ctx, series, nil)
}

// BootClient is Boot for a guest that will mount.
func (r *Rig) BootClient(ctx context.Context, c vm.Config, device Device) (*Node, error) {
	n, err := r.Boot(ctx, c, device)
	if err != nil {
		return nil, err
	}
	_, err = n.Run(ctx, "modprobe", "-a", "nfsv3", "nfsv4", "rpcrdma")
	return n, err
}

// DiskDir is where a Pair's server guest has its disk, /dev/vda.
const DiskDir = "/mnt/disk"

func (p *Pair) startServer(ctx context.Context, series kernel.Series, disks []string) error {
	device := p.Fabric.Server
	if UseKernelServer() {
		device = p.Fabric.Client
	}
	p.ServerNode, p.Home = p.Host, p.Host.Dir
	if device != NoDevice || UseKernelServer() || len(disks) > 0 {
		disk, err := p.NewDisk(2048, Ext4)
		if err != nil {
			return err
		}
		if p.ServerNode, err = p.Boot(ctx, vm.Config{Name: "server", Kernel: series, Disks: append([]string{disk}, disks...)}, device); err != nil {
			return err
		}
		if err := p.ServerNode.MountLocal(ctx, "ext4", "/dev/vda", DiskDir); err != nil {
			return err
		}
		p.Home = DiskDir
	}
	if err := p.ServerNode.Mkdir(ctx, p.exportDir()); err != nil {
		return err
	}
	p.configure("", nil)
	return p.Server.Start(ctx)
}

func (p *Pair) exportDir() string { return filepath.Join(p.Home, "export") }

func (p *Pair) configure(exports string, flags []string) {
	if UseKernelServer() {
		p.Server = &KernelServer{Node: p.ServerNode, Dir: p.exportDir(), Exports: exports, RDMAPort: RDMAPort, TCPPort: TCPPort}
		return
	}
	p.Daemon = &Daemon{
		Node: p.ServerNode, Dir: p.exportDir(), Exports: exports, Flags: flags,
		Backend: p.Fabric.Backend, StateDir: filepath.Join(p.Home, "state"),
	}
	p.Server = p.Daemon
}

// Replace kills the server and leaves an unstarted one in its place. That one
// serves the text of an exports file, or the first directory if it is empty.
// Only nfsrdmad gets the flags.
func (p *Pair) Replace(ctx context.Context, exports string, flags ...string) error {
	if err := p.Server.Kill(ctx); err != nil {
		return err
	}
	if exports == "" {
		p.configure("", flags)
		return nil
	}
	p.configure(p.exportsFile(), flags)
	return p.WriteExports(ctx, exports)
}

// Serve is Replace, and starts the new server.
func (p *Pair) Serve(ctx context.Context, exports string, flags ...string) error {
	if err := p.Replace(ctx, exports, flags...); err != nil {
		return err
	}
	return p.Server.Start(ctx)
}

func (p *Pair) exportsFile() string { return filepath.Join(p.Home, "exports") }

// WriteExports changes the exports file of Replace, and does not tell the server.
func (p *Pair) WriteExports(ctx context.Context, text string) error {
	return p.ServerNode.WriteFile(ctx, p.exportsFile(), text)
}

// Mount mounts the server on the client, over the pair's fabric.
func (p *Pair) Mount(ctx context.Context, options ...string) (*Mount, error) {
	return p.Client.Mount(ctx, p.Server.Export().By(p.Version), p.Fabric.Proto, options...)
}

// MountAt is Mount for another exported directory.
func (p *Pair) MountAt(ctx context.Context, dir string, options ...string) (*Mount, error) {
	return p.Client.Mount(ctx, p.Server.Export().At(dir).By(p.Version), p.Fabric.Proto, options...)
}
