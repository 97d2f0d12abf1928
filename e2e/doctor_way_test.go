//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// The faults on the way from a client to a server.

func (c *doctorRig) tcpMount(ctx context.Context) error {
	m, err := c.Client.Mount(ctx, c.Server.Export(), rig.TCP, "ro", "nosuid", "rsize=65536")
	if err != nil {
		return err
	}
	return trace.InTurn(
		c.fromClient(c.server).fixStep(ctx, "tcp-mount", 0),
		func() error { return m.Expect(ctx, "proto=rdma", "ro", "nosuid", "rsize=65536", "nolock") },
		func() error { return m.Unmount(ctx) },
	)
}

// rpcrdma has the server's guest be the client, as it has not loaded that module.
func (c *doctorRig) rpcrdma(ctx context.Context) error {
	v := doctorRun{node: c.ServerNode, args: []string{c.server}}
	// The server needs this one, to learn who on its own host is calling.
	if _, err := c.ServerNode.Run(ctx, "modprobe", "tcp_diag"); err != nil {
		return err
	}
	return unchanged(ctx, c.ServerNode, listModules, func() error {
		return trace.InTurn(
			v.step(ctx),
			v.without("rpcrdma").step(ctx, "rpcrdma-missing"),
			v.after(`echo O >/tmp/taint; mount --bind /tmp/taint /sys/module/ib_core/taint`).step(ctx, "rpcrdma-mismatch"),
			v.after(`mount -t tmpfs none /etc/modprobe.d; echo blacklist rpcrdma >/etc/modprobe.d/x.conf; mount -t tmpfs none /usr/sbin`).step(ctx, "rpcrdma-blocked", "mount-helper-missing"),
		)
	})
}

// setSwitch changes every port of the bridge, of which the guests learn nothing.
func (c *doctorRig) setSwitch(ctx context.Context, setting string) func() error {
	return shellStep(ctx, c.Host, `for tap in $(ip -brief link show master "$1" | cut -d' ' -f1); do ip link set $tap $2; done`, sandbox.Bridge, setting)
}

func setMTU(ctx context.Context, n *rig.Node, mtu int) func() error {
	return shellStep(ctx, n, fmt.Sprint("ip link set eth0 mtu ", mtu))
}

func (c *doctorRig) switchMTU(ctx context.Context) error {
	return trace.InTurn(
		c.setSwitch(ctx, "mtu 1500"), c.fromClient(briefWait, c.server).fixStep(ctx, "mtu", 1),
		c.setSwitch(ctx, fmt.Sprint("mtu ", sandbox.MTU)), setMTU(ctx, c.Client, sandbox.MTU),
	)
}

// serverMTU leaves doctor nothing to read, though only the server's packets may be too large.
func (c *doctorRig) serverMTU(ctx context.Context) error {
	return trace.InTurn(
		shellStep(ctx, c.ServerNode, `mkdir -p "$1"/empty`, c.dir), setMTU(ctx, c.ServerNode, 1500),
		func() error {
			report, err := c.fromClient(briefWait, c.server+":"+c.dir+"/empty").finds(ctx, "mtu")
			if err != nil {
				return err
			}
			return expect(strings.Contains(report.Findings[0].Cause, "1500"), "the server's MTU is not named in %+v", report.Findings)
		},
		setMTU(ctx, c.ServerNode, sandbox.MTU),
	)
}

func (c *doctorRig) deadLink(ctx context.Context) error {
	err := trace.InTurn(c.setSwitch(ctx, "type bridge_slave isolated on"), c.fromClient("--timeout=1s", c.server).step(ctx, "host-unreachable"))
	return trace.Join(err, c.setSwitch(ctx, "type bridge_slave isolated off")())
}

func (c *doctorRig) unwillingServer(ctx context.Context) error {
	d := &rig.Daemon{Node: c.ServerNode, Exports: "/tmp/exports", Backend: "off", Flags: []string{"--portmap", "off"}, StateDir: c.Daemon.StateDir}
	return trace.InTurn(c.fromClient(c.server+":/nowhere").step(ctx, "not-exported"), func() error {
		return c.stopped(ctx,
			func() error { return c.ServerNode.WriteFile(ctx, d.Exports, c.dir+" 198.51.100.0/24(rw)\n") },
			func() error { return d.Start(ctx) },
			c.fromClient(c.server).step(ctx, "no-portmapper", "mount-refused", "rdma-not-listening"),
			c.onServer().step(ctx, "portmap-absent"),
			func() error { return d.Stop(ctx) },
			c.fromClient(c.server).step(ctx, "no-portmapper", "no-mount-service"),
		)
	})
}

// onlyNFS4 expects no finding on either side, and that the command which doctor gives
// mounts. The server then lists that client's delegation.
func (c *doctorRig) onlyNFS4(ctx context.Context) error {
	const use = `grep ' /mnt nfs4 .*vers=4.2,.*proto=rdma' /proc/mounts; cat /mnt/sample >/dev/null`
	d := &rig.Daemon{Node: c.ServerNode, Dir: c.dir, Backend: "verbs", Flags: []string{"--nfs-versions", "4"}, StateDir: c.Daemon.StateDir}
	mount := func() error {
		report, err := c.fromClient(c.server + ":" + c.dir).finds(ctx)
		if err != nil {
			return err
		}
		return trace.InTurn(shellStep(ctx, c.Client, report.Mount), shellStep(ctx, c.Client, use), func() error {
			out, err := c.ServerNode.Nfsrdmad(ctx, "locks", "--state-dir", d.StateDir)
			return trace.Join(err, expect(strings.Contains(out, c.dir+"/sample"), "no delegation is in:\n%s", out))
		}, shellStep(ctx, c.Client, "umount /mnt"))
	}
	return c.stopped(ctx, func() error { return d.Start(ctx) }, c.onServer().step(ctx), mount, func() error { return d.Stop(ctx) })
}

// onHost runs steps while the host, which has no device, serves with a backend.
func (c *doctorRig) onHost(ctx context.Context, backend string, steps ...func() error) error {
	d := &rig.Daemon{Node: c.Host, Dir: c.Host.Dir + "/export", Backend: backend}
	if err := trace.InTurn(func() error { return c.Host.Mkdir(ctx, d.Dir) }, func() error { return d.Start(ctx) }); err != nil {
		return err
	}
	return trace.Join(trace.InTurn(steps...), d.Stop(ctx))
}

// filtered runs a step while the server's guest treats RoCE packets by the rest of a u32 filter.
func (c *doctorRig) filtered(ctx context.Context, rule string, step func() error) error {
	const filter = "tc qdisc add dev eth0 ingress; tc filter add dev eth0 ingress protocol ip u32 match ip dport 4791 0xffff "
	return trace.InTurn(shellStep(ctx, c.ServerNode, filter+rule), step, shellStep(ctx, c.ServerNode, "tc qdisc del dev eth0 ingress"))
}

func (c *doctorRig) roceFiltered(ctx context.Context) error {
	return c.filtered(ctx, "action drop", c.fromClient(briefWait, c.server).step(ctx, "rdma-silent"))
}

// lostCalls lets the datagrams through that make a connection, and drops the packets
// on it. Their opcodes, in the first byte after the UDP header, are below 0x20.
func (c *doctorRig) lostCalls(ctx context.Context) error {
	return c.filtered(ctx, "match u8 0 0xe0 at 28 action drop", c.fromClient(briefWait, c.server).step(ctx, "link-dead"))
}

// lostBursts passes 128 KiB of full packets, and then so few that 1 MiB would take
// 90 s. An empty directory leaves doctor nothing to read in a brief wait.
func (c *doctorRig) lostBursts(ctx context.Context) error {
	const police = "match u16 0x1000 0xf000 at 2 action police rate 80kbit burst 128k mtu 16k conform-exceed drop"
	return trace.InTurn(shellStep(ctx, c.ServerNode, `mkdir -p "$1"/empty`, c.dir), func() error {
		return c.filtered(ctx, police, c.fromClient(briefWait, c.server+":"+c.dir+"/empty").step(ctx, "large-transfer-lost"))
	})
}

// spareDiskMiB is the size of the server's /dev/vdb.
const spareDiskMiB = 32

// hungDisk suspends a disk whose one file is not in the cache.
func (c *doctorRig) hungDisk(ctx context.Context) error {
	const dir = "/mnt/hung"
	const prepare = `modprobe dm-mod; dmsetup --noudevsync create hung --table "0 $(blockdev --getsz /dev/vdb) linear /dev/vdb 0"
		mkdir "$1"; mount -o noatime /dev/dm-0 "$1"
		dd if=/dev/zero of="$1"/file bs=1M count=1 oflag=direct conv=fsync`
	n := c.ServerNode
	return trace.InTurn(shellStep(ctx, n, prepare, dir), func() error {
		return c.beside(ctx, "--backend verbs "+admitting(dir),
			shellStep(ctx, n, "dmsetup --noudevsync --nolockfs suspend hung"),
			c.fromClient(briefWait, c.url(secondRDMAPort, secondTCPPort)).step(ctx, "no-lock-manager", "filesystem-slow"),
			shellStep(ctx, n, "dmsetup --noudevsync resume hung"),
		)
	})
}

func (c *doctorRig) wrongNames(ctx context.Context) error {
	// Without dns in nsswitch.conf, no name server is asked.
	const onlyFiles = "echo 'hosts: files' >/tmp/nsswitch; mount --bind /tmp/nsswitch /etc/nsswitch.conf"
	// The server has this address on an interface without a device.
	const aside = "192.0.2.254"
	return trace.InTurn(
		c.fromClient("nowhere.invalid").after(onlyFiles).step(ctx, "host-unknown"),
		c.fromClient(c.server+":"+c.dir+"/"+strings.Repeat("x", 300)).step(ctx, "call-failed"),
		shellStep(ctx, c.ServerNode, `ip addr add "$1"/32 dev lo`, aside),
		doctorRun{node: c.ServerNode, args: []string{aside}}.step(ctx, "route-no-device"),
		shellStep(ctx, c.ServerNode, `ip addr del "$1"/32 dev lo`, aside),
	)
}

// secondServer has MOUNT answered by a server with other exports and another key.
func (c *doctorRig) secondServer(ctx context.Context) error {
	const file = "/tmp/second.exports"
	n, root := c.ServerNode, c.fromClient(c.url(rig.RDMAPort, secondTCPPort))
	user := root.after("ulimit -l unlimited; chmod 666 /dev/infiniband/*")
	user.user = 1000
	return trace.InTurn(func() error { return n.WriteFile(ctx, file, fmt.Sprintf("%s %s(rw,secure)\n", c.dir, sandbox.Subnet)) }, func() error {
		return c.beside(ctx, "--backend soft --exports "+file,
			c.onSecond().step(ctx, "soft-beside-device"),
			root.step(ctx, "no-lock-manager", "two-servers"), // the first server has that entry
			user.step(ctx, "mount-needs-root"),
			func() error { return n.WriteFile(ctx, file, "") },
			func() error {
				_, err := n.Nfsrdmad(ctx, "reload", "--state-dir", secondState)
				return err
			},
			root.step(ctx, "no-exports"),
		)
	})
}

// fullServer has a mount take the one connection that the client may have. The first
// server, which has the same key and no such limit, answers MOUNT.
func (c *doctorRig) fullServer(ctx context.Context) error {
	e := c.Server.Export()
	e.RDMAPort = secondRDMAPort
	var m *rig.Mount
	return c.beside(ctx, "--backend verbs --max-connections-per-address 1 --key-file "+c.Daemon.StateDir+"/key "+admitting(c.dir),
		func() (err error) {
			m, err = c.Client.Mount(ctx, e, rig.RDMA)
			return err
		},
		c.fromClient(c.url(secondRDMAPort, rig.TCPPort)).step(ctx, "rdma-rejected"),
		func() error { return m.Unmount(ctx) },
	)
}

func (c *doctorRig) fabrics(ctx context.Context) error {
	host := c.fromClient(briefWait, c.Host.Addr.String())
	return trace.InTurn(
		func() error { return c.onHost(ctx, "off", host.step(ctx, "server-no-device")) },
		// The fix puts siw in place of rdma_rxe, which turns the mismatch round.
		func() error { return c.onHost(ctx, "soft", host.fixStep(ctx, "fabric-mismatch", 1)) },
		c.fromClient(c.server).step(ctx, "fabric-mismatch"),
	)
}
