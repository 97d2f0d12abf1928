//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// The faults of a host as a server.

var withoutVerbs = sandbox.Build("nfsrdmad-without-verbs", "build", sandbox.Module+"/cmd/nfsrdmad")

func (c *doctorRig) deviceAccess(ctx context.Context) error {
	const home = rig.DiskDir + "/home"
	plain, user := c.onServer(), doctorRun{node: c.ServerNode, args: []string{"--state-dir", home, "--portmap", "off"}, user: 1000, setup: "ulimit -l unlimited"}
	plain.program = withoutVerbs
	return c.stopped(ctx,
		plain.step(ctx, "no-verbs"),
		c.onServer().after("mount -t tmpfs none /etc/libibverbs.d").step(ctx, "provider-missing"),
		c.onServer().after("mount -t tmpfs none /dev/infiniband").step(ctx, "device-node-missing"),
		shellStep(ctx, c.ServerNode, `install -d -o 1000 "$1"; chmod 600 /dev/infiniband/*`, home),
		user.fixStep(ctx, "device-permission", 0),
		user.after("ulimit -l 64; ulimit -n 100").step(ctx, "memlock-low", "limit-low"),
	)
}

func (c *doctorRig) storage(ctx context.Context) error {
	const overlay = `cd "$1"; mkdir lower upper work merged; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged
		cp -r state damaged; echo spoilt >damaged/key
		cp -r state newer; echo 'nfsrdmad state 99' >newer/format
		echo "$1 *(rw,bogus)" >mistaken`
	on := func(stateDir, dir string) doctorRun {
		return doctorRun{node: c.ServerNode, args: []string{"--state-dir", stateDir, dir}}
	}
	return c.stopped(ctx, shellStep(ctx, c.ServerNode, overlay, c.Home), func() error {
		return unchanged(ctx, c.ServerNode, "ls /tmp", on("/tmp/state", c.Home+"/merged").step(ctx, "weak-handles", "state-volatile"))
	},
		on(c.Home+"/damaged", c.dir).fixStep(ctx, "state-damaged", 0),
		on(c.dir+"/sample", c.Home+"/absent").step(ctx, "export-missing", "state-unusable"),
		on(c.Home+"/newer", "/proc").step(ctx, "export-unusable", "state-newer"),
		c.onServer("--exports", c.Home+"/mistaken").step(ctx, "exports-file"),
	)
}

func (c *doctorRig) otherServers(ctx context.Context) error {
	knfsd := &rig.KernelServer{Node: c.ServerNode, Dir: c.dir, RDMAPort: rig.RDMAPort, TCPPort: rig.TCPPort}
	return c.stopped(ctx,
		func() error { return knfsd.Start(ctx) },
		c.onServer().step(ctx, "kernel-server"),
		func() error {
			return unchanged(ctx, c.ServerNode, "cat /var/lib/nfs/rmtab | grep -v 0x00000000$ || :", func() error {
				_, err := c.fromClient(c.server).passes(ctx)
				return err
			})
		},
		shellStep(ctx, c.ServerNode, "for version in 1 3 4; do rpcinfo -d nlockmgr $version; done"),
		c.fromClient(c.server).step(ctx, "no-lock-manager"),
		func() error { return knfsd.Kill(ctx) },
		func() error { // its rpc.mountd is left
			report, err := c.onServer().finds(ctx, "portmap-clash")
			if err != nil {
				return err
			}
			named := regexp.MustCompile(`rpc\.mountd \(pid (\d+)\)`).FindStringSubmatch(report.Findings[0].Cause)
			if named == nil {
				return fmt.Errorf("rpc.mountd is not named in %+v", report.Findings)
			}
			return shellStep(ctx, c.ServerNode, `kill "$1"; while [ -e /proc/$1/fd/0 ]; do sleep 0.1; done`, named[1])()
		},
		func() error { return c.portsTaken(ctx) },
	)
}

// portsTaken runs a server under another name, by which it is any other program.
func (c *doctorRig) portsTaken(ctx context.Context) error {
	script := `cp "$1" /tmp/other; exec /tmp/other serve --backend verbs --portmap off --state-dir /tmp/other.state ` + c.dir
	return c.during(ctx, script, c.onServer().step(ctx, "port-in-use", "port-in-use"))
}

func (c *doctorRig) stoppedServer(ctx context.Context) error {
	const stop = `kill -STOP "$1"; while grep -qsv ') T ' /proc/"$1"/task/*/stat; do sleep 0.1; done`
	out, err := c.ServerNode.Nfsrdmad(ctx, "status", "--json", "--state-dir", c.Daemon.StateDir)
	var status struct{ PID int }
	if err := trace.Join(err, json.Unmarshal([]byte(out), &status)); err != nil {
		return err
	}
	return trace.InTurn(
		shellStep(ctx, c.ServerNode, stop, fmt.Sprint(status.PID)),
		c.onServer("--timeout=1s", "--portmap", "off").step(ctx, "server-silent"),
		func() error { return c.Daemon.Process.Signal(ctx, syscall.SIGCONT) },
	)
}

// besideLockd finds nothing wrong with a server whose host mounts with locks.
func (c *doctorRig) besideLockd(ctx context.Context) error {
	var m *rig.Mount
	return trace.InTurn(
		func() error { return c.stopped(ctx, func() error { return c.ServerNode.StartStatd(ctx) }) },
		c.onServer().step(ctx),
		func() (err error) {
			m, err = c.ServerNode.Mount(ctx, c.Server.Export(), rig.TCP, "lock")
			return err
		},
		awaitShell(ctx, c.ServerNode, "the server takes its entry back", `rpcinfo -p | grep -qE '^ *100021 +4 +tcp +2049'`),
		c.onServer().step(ctx),
		c.fromClient(c.server).step(ctx),
		func() error { return m.Unmount(ctx) },
	)
}

func (c *doctorRig) loseDevice(ctx context.Context) error {
	v, n := c.onServer("--portmap", "off"), c.ServerNode
	return trace.InTurn(
		func() error { return c.Daemon.Stop(ctx) },
		shellStep(ctx, n, "ip addr flush dev eth0"), v.step(ctx, "port-no-address"),
		shellStep(ctx, n, `ip addr add "$1"/24 dev eth0; ip link set eth0 down`, c.server),
		v.fixStep(ctx, "port-down", 0),
		shellStep(ctx, n, "rmmod rdma_ucm"),
		func() error { return unchanged(ctx, n, listModules, v.step(ctx, "module-not-loaded")) },
		v.without("rdma_ucm").step(ctx, "module-missing"),
		shellStep(ctx, n, "modprobe rdma_ucm; rdma link delete rxe0"),
		func() error {
			return c.beside(ctx, "--backend verbs "+c.dir, c.onSecond().step(ctx, "server-degraded", "no-device"))
		},
		v.fixStep(ctx, "no-device", 0),
	)
}
