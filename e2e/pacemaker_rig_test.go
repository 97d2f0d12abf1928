//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
)

const ocfAgent = "../packaging/ocf/address"

// A pacemakerRig is two servers of one CephFS under Pacemaker, and two clients. The group
// "nfs" has floatingAddr, and starts on node0. The own address of node1 never moves.
type pacemakerRig struct {
	servers [2]*rig.Daemon
	// Each client mounts both addresses: alpha by NFSv3, and beta by 4.2.
	moving, staying [2]*lockNode
}

func bootPacemaker(ctx context.Context, r *rig.Rig) (*pacemakerRig, error) {
	c := new(pacemakerRig)
	group, booting := errgroup.WithContext(ctx)
	group.Go(func() error {
		_, err := rig.Binary()
		return err
	})
	// CephFS drops a dead host's locks after 300 s by default. This is the least that it takes.
	group.Go(func() error { return startCeph(ctx, r.Host, "session_timeout 30", "session_autoclose 30") })
	for i, name := range []string{"alpha", "beta"} {
		c.moving[i] = &lockNode{name: name, way: way{version: []rig.Version{rig.V3, rig.V42}[i]}}
		group.Go(func() error {
			disk, err := r.NewDisk(16, rig.Ext4)
			if err != nil {
				return err
			}
			m := c.moving[i]
			if m.Node, err = r.Boot(booting, vm.Config{Name: name, Kernel: kernel.Linux612, MiB: 1024, Disks: []string{disk}}, rig.RXE); err != nil {
				return err
			}
			return trace.Join(steadyClock(booting, m.Node), m.prepare(booting))
		})
		group.Go(func() error {
			name := fmt.Sprint("node", i)
			n, err := r.Boot(booting, vm.Config{Name: name, Kernel: kernel.Linux612}, rig.RXE)
			if err != nil {
				return err
			}
			c.servers[i] = &rig.Daemon{Node: n, Dir: cephExport, Backend: "verbs", Flags: []string{"--key-file", "/tmp/key", "--cluster-dir", cephMount + "/cluster"}}
			return trace.Join(steadyClock(booting, n), n.WriteFile(booting, "/proc/sys/kernel/hostname", name))
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	key := fmt.Sprintf("%x", randomBytes(32))
	group, booting = errgroup.WithContext(ctx)
	for _, d := range c.servers {
		group.Go(func() error {
			return trace.InTurn(func() error { return serveCeph(booting, d, r.Host.Addr, key) }, func() error { return c.startPacemaker(booting, d.Node) })
		})
	}
	return c, trace.InTurn(group.Wait, func() error { return c.arrives(ctx, 0) }, func() error { return c.mount(ctx) })
}

// steadyClock takes a guest off its TSC. One of four guests that booted together was seen to
// calibrate that 50 times too slow.
func steadyClock(ctx context.Context, n *rig.Node) error {
	_, err := n.Shell(ctx, `cd /sys/devices/system/clocksource/clocksource0; grep -Eow 'hpet|acpi_pm' available_clocksource | head -1 >current_clocksource; cat current_clocksource`)
	return err
}

// corosyncConf takes the nodes' addresses. Its token outlasts the stalls of an emulated guest.
const corosyncConf = `totem {
	version: 2
	cluster_name: test
	token: 15000
}
logging {
	to_stderr: yes
	to_syslog: no
}
quorum {
	provider: corosync_votequorum
	two_node: 1
}
nodelist {
	node {
		name: node0
		nodeid: 1
		ring0_addr: %v
	}
	node {
		name: node1
		nodeid: 2
		ring0_addr: %v
	}
}
`

// pacemakerCIB takes the address, its prefix length and the server's program. It leaves
// out fencing, since the test itself cuts the power.
const pacemakerCIB = `<cib validate-with="pacemaker-3.0" admin_epoch="0" epoch="1" num_updates="0"><configuration>
<crm_config><cluster_property_set id="options"><nvpair id="fencing" name="stonith-enabled" value="false"/></cluster_property_set></crm_config>
<nodes><node id="1" uname="node0"/><node id="2" uname="node1"/></nodes>
<resources><group id="nfs">
  <primitive id="locks" class="ocf" provider="nfsrdma" type="address">
    <instance_attributes id="locks-with">
      <nvpair id="locks-ip" name="ip" value="%[1]v"/><nvpair id="locks-state" name="state_dir" value="/tmp/state"/><nvpair id="locks-binary" name="binary" value="%[3]s"/>
    </instance_attributes>
    <operations><op id="locks-monitor" name="monitor" interval="30s"/></operations>
  </primitive>
  <primitive id="ip" class="ocf" provider="heartbeat" type="IPaddr2">
    <instance_attributes id="ip-with">
      <nvpair id="ip-ip" name="ip" value="%[1]v"/><nvpair id="ip-nic" name="nic" value="eth0"/><nvpair id="ip-bits" name="cidr_netmask" value="%[2]d"/>
    </instance_attributes>
  </primitive>
</group></resources>
<constraints><rsc_location id="home" rsc="nfs" node="node0" score="100"/></constraints>
<op_defaults><meta_attributes id="defaults"><nvpair id="timeout" name="timeout" value="400s"/></meta_attributes></op_defaults>
</configuration><status/></cib>`

// serveCeph mounts CephFS on a node, and serves it.
func serveCeph(ctx context.Context, d *rig.Daemon, ceph netip.Addr, key string) error {
	_, err := d.Node.Shell(ctx, `(umask 077; echo $1 >/tmp/key); mkdir $2; mount -i -t ceph $3:6789:/ $2; mkdir -p $2/cluster $4`,
		key, cephMount, ceph.String(), cephExport)
	if err != nil {
		return err
	}
	return d.Start(ctx)
}

// startPacemaker installs the agent over the node's read-only root. The logs go to the transcript.
func (c *pacemakerRig) startPacemaker(ctx context.Context, n *rig.Node) error {
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	script, err := os.ReadFile(ocfAgent)
	if err != nil {
		return err
	}
	_, err = n.Shell(ctx, `
		cp /usr/lib/ocf/resource.d/heartbeat/IPaddr2 /tmp
		for dir in /etc/corosync /var/lib/corosync /var/lib/pacemaker /var/log /usr/lib/ocf/resource.d; do mount -t tmpfs -o mode=755 tmpfs $dir; done
		cd /usr/lib/ocf/resource.d; mkdir heartbeat nfsrdma /run/resource-agents; cp /tmp/IPaddr2 heartbeat
		printf %s "$1" >nfsrdma/address; chmod +x nfsrdma/address
		printf %s "$2" >/etc/corosync/corosync.conf
		cd /var/lib/pacemaker; mkdir cib cores pengine /var/log/pacemaker; printf %s "$3" >cib/cib.xml
		chown -R hacluster:haclient . /var/log/pacemaker`,
		string(script), fmt.Sprintf(corosyncConf, c.servers[0].Node.Addr, c.servers[1].Node.Addr), fmt.Sprintf(pacemakerCIB, floatingAddr, sandbox.Subnet.Bits(), binary))
	if err != nil {
		return err
	}
	corosync, err := n.Start(ctx, agent.Command{Args: []string{"corosync", "-f"}})
	if err != nil {
		return err
	}
	if err := corosync.Until(ctx, func() bool { return strings.Contains(corosync.Stderr(), "ready to provide service") }); err != nil {
		return err
	}
	_, err = n.Start(ctx, agent.Command{Args: []string{"sh", "-c", `
		pacemakerd & tail -F /var/log/pacemaker/pacemaker.log | grep --line-buffered -E '(notice|warning|error|crit):' >&2`}})
	return err
}

// arrives waits until a node has floatingAddr.
func (c *pacemakerRig) arrives(ctx context.Context, node int) error {
	limited, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	n := c.servers[node].Node
	_, err := n.Shell(limited, `until ip -o addr | grep -q " $1/"; do sleep 2; done`, floatingAddr.String())
	if err != nil {
		status, _ := n.Run(ctx, "crm_mon", "-1", "--inactive")
		return fmt.Errorf("node%d does not get the address: %w\n%s", node, err, status)
	}
	return nil
}

func (c *pacemakerRig) mount(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for i, m := range c.moving {
		c.staying[i] = new(*m)
		group.Go(func() error {
			e := c.servers[1].Export().By(m.way.version)
			for _, view := range []*lockNode{c.staying[i], m} {
				mount, err := m.Mount(ctx, e, rig.RDMA, "lock")
				if err != nil {
					return err
				}
				view.dir, e.Addr = mount.Dir, floatingAddr
			}
			return nil
		})
	}
	return group.Wait()
}

// testAgent runs ocf-tester against a server that runs, for an address that no host has.
func testAgent(ctx context.Context, d *rig.Daemon) error {
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	script, err := filepath.Abs(ocfAgent)
	if err != nil {
		return err
	}
	out, err := d.Node.Run(ctx, "ocf-tester", "-n", "locks", "-o", "ip=192.0.2.251", "-o", "state_dir="+d.StateDir, "-o", "binary="+binary, script)
	return trace.Join(err, expect(strings.Contains(out, "passed all tests"), "ocf-tester says:\n%s", out))
}
