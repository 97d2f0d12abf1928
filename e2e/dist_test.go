//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
)

// TestInstall takes each way in which a user gets the program to a kernel's
// mount over RDMA, outside the checkout.
func TestInstall(t *testing.T) {
	if !ours() {
		t.Skip("installs nfsrdmad")
	}
	// These are made while the guests boot and wait.
	var building sync.WaitGroup
	defer building.Wait()
	building.Go(func() {
		for _, build := range []func() (string, error){firstRelease, secondRelease, goInstalled} {
			_, _ = build() // whoever needs it reports the error
		}
	})

	s := newSession(t, true, bootInstallRig)
	run := func(name string, step func(*installRig, context.Context) error) {
		s.run(t, name, func(ctx context.Context, p *installRig) error { return step(p, ctx) })
	}
	run("deb", func(p *installRig, ctx context.Context) error { return p.lifeOf(ctx, debFormat) })
	if long() {
		run("rpm", func(p *installRig, ctx context.Context) error { return p.lifeOf(ctx, rpmFormat) })
	}
	run("go-install", (*installRig).goInstall)
	run("readme", (*installRig).readme)
	run("static", (*installRig).static)
	t.Run("files", checkReleaseFiles)
	t.Run("library", checkLibrary)
}

// servedDir is where the server has its disk.
const servedDir = "/srv/data"

// An installRig is a server under systemd, and a client.
type installRig struct {
	*rig.Rig
	server, client *rig.Node
	devices        map[*rig.Node]rig.Device
}

func bootInstallRig(ctx context.Context, r *rig.Rig) (*installRig, error) {
	disk, err := r.NewDisk(256, rig.Ext4)
	if err != nil {
		return nil, err
	}
	p := &installRig{Rig: r, devices: map[*rig.Node]rig.Device{}}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		p.client, err = r.BootClient(ctx, vm.Config{Name: "client", Kernel: kernel.Linux612}, rig.NoDevice)
		return err
	})
	group.Go(func() (err error) {
		p.server, err = r.Boot(ctx, vm.Config{Name: "server", Kernel: kernel.Linux612, Disks: []string{disk}, Systemd: true}, rig.NoDevice)
		if err != nil {
			return err
		}
		return trace.Join(p.server.MountLocal(ctx, "ext4", "/dev/vda", servedDir), p.server.Mkdir(ctx, servedDir))
	})
	return p, group.Wait()
}

// equip gives the nodes that kind of device, unless they have it.
func (p *installRig) equip(ctx context.Context, device rig.Device, nodes ...*rig.Node) error {
	for _, n := range nodes {
		if p.devices[n] == device {
			continue
		}
		if err := n.ReplaceDevice(ctx, device); err != nil {
			return err
		}
		p.devices[n] = device
	}
	return nil
}

// carries checks that a file goes both ways through m in RDMA chunks, and is in dir on server.
func carries(ctx context.Context, m *rig.Mount, server *rig.Node, dir string) error {
	sent, err := m.Node.Shell(ctx, `
		head -c 1500001 /dev/urandom | tee /tmp/sent >$1/carried
		dd if=$1/carried iflag=direct bs=1M status=none | cmp - /tmp/sent
		cksum </tmp/sent`, m.Dir)
	if err != nil {
		return err
	}
	stored, err := server.Shell(ctx, `cksum <$1/carried`, dir)
	if err != nil {
		return err
	}
	transports, err := m.Transports(ctx)
	if err != nil {
		return err
	}
	_, err = m.Node.Run(ctx, "rm", filepath.Join(m.Dir, "carried"))
	return trace.Join(err,
		expect(stored == sent, "the client wrote %q, and the server has %q", sent, stored),
		expect(transports[0].ReadChunks > 0 && transports[0].WriteChunks > 0, "the data did not go in chunks: %+v", transports))
}

// mainJob starts d, and has the client use it.
func (p *installRig) mainJob(ctx context.Context, d *rig.Daemon) error {
	if err := d.Start(ctx); err != nil {
		return err
	}
	m, err := p.client.Mount(ctx, d.Export(), rig.RDMA)
	if err != nil {
		return err
	}
	if err := carries(ctx, m, d.Node, d.Dir); err != nil {
		return err
	}
	return trace.Join(m.Unmount(ctx), d.Stop(ctx))
}

func (p *installRig) goInstall(ctx context.Context) error {
	program, err := goInstalled()
	if err := trace.Join(err, p.equip(ctx, rig.RXE, p.server, p.client)); err != nil {
		return err
	}
	return p.mainJob(ctx, &rig.Daemon{Node: p.server, Program: program, Dir: servedDir, Backend: "verbs"})
}

func (p *installRig) static(ctx context.Context) error {
	release, err := firstRelease()
	dir := filepath.Join(p.Host.Dir, "export")
	if err := trace.Join(err, p.Host.Mkdir(ctx, dir), p.equip(ctx, rig.SIW, p.client)); err != nil {
		return err
	}
	return p.mainJob(ctx, &rig.Daemon{Node: p.Host, Program: staticBinary(release, "amd64"), Dir: dir, Backend: "soft"})
}

func staticBinary(release, arch string) string { return fmt.Sprint(release, "/nfsrdmad-linux-", arch) }
