//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
)

const (
	cephMount  = "/mnt/ceph"
	cephExport = cephMount + "/export"
)

// floatingAddr belongs to whichever server is alive. No guest is given it.
var floatingAddr = netip.MustParseAddr("192.0.2.250")

// A cluster is two servers of one CephFS with one handle key, and a client.
type cluster struct {
	client  *rig.Node
	servers [2]*rig.Daemon
}

// TestCephFS scales out and fails over, on rdma_rxe.
func TestCephFS(t *testing.T) {
	if !long() || !ours() {
		t.Skip("needs NFSRDMA_E2E_LONG=1, and nfsrdmad as the server")
	}
	s := newSession(t, false, bootCluster)
	s.run(t, "coherence", func(ctx context.Context, c *cluster) error { return c.coherence(ctx) })
	s.run(t, "failover", func(ctx context.Context, c *cluster) error { return c.failover(ctx) })
}

func bootCluster(ctx context.Context, r *rig.Rig) (*cluster, error) {
	if err := startCeph(ctx, r.Host); err != nil {
		return nil, err
	}
	c := &cluster{}
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		c.client, err = r.BootClient(groupCtx, vm.Config{Name: "client", Kernel: kernel.Linux612}, rig.RXE)
		return err
	})
	for i := range c.servers {
		group.Go(func() error {
			n, err := r.Boot(groupCtx, vm.Config{Name: fmt.Sprint("server", i), Kernel: kernel.Linux612}, rig.RXE)
			if err != nil {
				return err
			}
			c.servers[i] = &rig.Daemon{Node: n, Dir: cephExport, Backend: "verbs", Flags: []string{"--key-file", "/tmp/key"}}
			_, err = n.Shell(groupCtx, `mkdir $1; mount -i -t ceph $2:6789:/ $1; mkdir -p $3`, cephMount, r.Host.Addr.String(), cephExport)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for _, d := range c.servers {
		if _, err := d.Node.Shell(ctx, `umask 077; printf %s $1 >/tmp/key`, fmt.Sprintf("%x", randomBytes(32))); err != nil {
			return nil, err
		}
		if err := d.Start(ctx); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// startCeph starts a CephFS of one node, in memory and without authentication.
// Each of settings is a name and a value for "ceph fs set".
func startCeph(ctx context.Context, host *rig.Node, settings ...string) error {
	const fsid = "6e667372-646d-4164-8000-000000000001"
	dir, monitor := filepath.Join(host.Dir, "ceph"), fmt.Sprintf("[v2:%s:3300,v1:%[1]s:6789]", host.Addr)
	config := strings.Join([]string{
		"[global]", "fsid = " + fsid, "mon host = " + monitor, "public network = " + sandbox.Subnet.String(),
		"auth cluster required = none", "auth service required = none", "auth client required = none",
		"run dir = " + dir, "crash dir = " + dir, "log file = " + dir + "/$name.log", "mon cluster log file = " + dir + "/cluster.log",
		"mon data = " + dir + "/mon", "osd data = " + dir + "/osd", "mds data = " + dir + "/mds", "mon data avail crit = 1",
		"osd objectstore = memstore", "memstore device bytes = 4G", "osd pool default size = 1", "osd crush chooseleaf type = 0", "",
	}, "\n")
	if err := trace.Join(os.MkdirAll(dir+"/osd", 0o755), os.Mkdir(dir+"/mds", 0o755), os.WriteFile(dir+"/conf", []byte(config), 0o644)); err != nil {
		return err
	}
	p, err := host.Start(ctx, agent.Command{Env: []string{"CEPH_CONF=" + dir + "/conf"}, Args: append([]string{"sh", "-ec", `
		monmaptool --create --fsid $1 --addv a "$2" $0/map
		ceph-mon --mkfs -i a --monmap $0/map; ceph-mon -f -i a &
		ceph osd create; ceph-osd --mkfs -i 0; ceph-osd -f -i 0 &
		ceph osd pool create meta 4; ceph osd pool create data 4; ceph fs new test meta data
		shift 2; for setting; do ceph fs set test $setting; done
		ceph-mds -f -i a &
		until ceph mds stat | grep up:active; do sleep 1; done
		wait`, dir, fsid, monitor}, settings...)})
	if err != nil {
		return err
	}
	return p.Until(ctx, func() bool { return strings.Contains(p.Stdout(), "up:active") })
}

// coherence reads through one server what was written through the other.
func (c *cluster) coherence(ctx context.Context) (err error) {
	var mounts [2]*rig.Mount
	for i, d := range c.servers {
		if mounts[i], err = c.client.Mount(ctx, d.Export(), rig.RDMA); err != nil {
			return err
		}
	}
	// The same file each time, so that each server has stale state to show.
	for turn, size := range []int{mib + 1, 100, 70 * kib, 70*kib + 1} {
		want := string(randomBytes(size))
		if err := c.client.WriteFile(ctx, mounts[turn%2].Dir+"/shared", want); err != nil {
			return err
		}
		if err := expectFile(ctx, c.client, mounts[1-turn%2].Dir+"/shared", want); err != nil {
			return fmt.Errorf("turn %d: %w", turn, err)
		}
	}
	return trace.Join(mounts[0].Unmount(ctx), mounts[1].Unmount(ctx))
}

// failover kills one server during a copy, and gives its address to the other.
func (c *cluster) failover(ctx context.Context) error {
	first, second := c.servers[0], c.servers[1]
	address := func(d *rig.Daemon, verb string) error {
		_, err := d.Node.Run(ctx, "ip", "addr", verb, netip.PrefixFrom(floatingAddr, sandbox.Subnet.Bits()).String(), "dev", "eth0")
		return err
	}
	if err := trace.Join(address(first, "add"), work(ctx, first.Node, "copy-source", cephExport)); err != nil {
		return err
	}
	e := first.Export()
	e.Addr = floatingAddr
	m, err := c.client.Mount(ctx, e, rig.RDMA)
	if err != nil {
		return err
	}
	copying, err := startWork(ctx, c.client, "copy", m.Dir)
	if err != nil {
		return err
	}
	finished := func() int { return strings.Count(copying.Stdout(), "\n") }
	if err := copying.Until(ctx, func() bool { return finished() >= 2 }); err != nil {
		return err
	}
	if err := trace.Join(first.Kill(ctx), address(first, "del"), address(second, "add")); err != nil {
		return err
	}
	// A cluster manager would announce the move by ARP.
	if _, err := c.client.Run(ctx, "ip", "neigh", "flush", "all"); err != nil {
		return err
	}
	if err := trace.Join(copying.Signal(ctx, syscall.SIGUSR1), copying.Wait(ctx)); err != nil {
		return err
	}
	return trace.Join(work(ctx, second.Node, "copy-check", cephExport, finished()), m.Unmount(ctx))
}
