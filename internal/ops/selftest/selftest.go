// Package selftest proves a host's RDMA devices, beside whatever else runs on them.
//
// Each port is taken through the steps in steps.go. Every step has a process of its
// own, a worker, so that a driver that crashes or hangs still gets its verdict. The
// steps that need a server start one in that process (scratch.go), which takes
// connections from that process alone (private.go).
package selftest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// leastMemlock holds both ends of all connections, and the scratch server's bulk memory.
const leastMemlock = 256 << 20

// Config describes a run.
type Config struct {
	// Soft tests the provider that needs no device, on loopback.
	Soft bool
	// Devices and Steps select some by name. Empty means all.
	Devices, Steps []string
	// Peer, if it has a Host, is the server at the other end of a link.
	Peer doctor.Target
	// Timeout bounds each step.
	Timeout time.Duration
	// Worker returns the command of a process that calls [Work].
	Worker func() *exec.Cmd
	// Progress, if set, gets the name of each step as it begins.
	Progress func(step string)
}

// Run tests this host. An error means that there is no verdict.
func Run(ctx context.Context, cfg Config) (*Report, error) {
	for _, name := range cfg.Steps {
		if !slices.Contains(Steps(), name) {
			return nil, fmt.Errorf("there is no step %q; the steps are %v", name, Steps())
		}
	}
	if err := unix.Access(os.TempDir(), unix.W_OK|unix.X_OK); err != nil {
		return nil, fmt.Errorf("%s: %w; %s", os.TempDir(), err, setTMPDIR)
	}
	ports, err := cfg.ports()
	if err != nil {
		return nil, err
	}
	return cfg.run(ctx, ports)
}

func (cfg *Config) ports() ([]doctor.Port, error) {
	if cfg.Soft {
		return []doctor.Port{{Name: "soft", Fabric: verbs.IWARP, Active: true, Addrs: []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}}}, nil
	}
	const remedy = "'nfsrdmad doctor' has the remedy, and --backend soft tests the provider that needs no device"
	provider, err := verbs.New(verbs.Config{})
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, remedy)
	}
	provider.Close()
	ports := doctor.ThisMachine().Ports()
	for _, name := range cfg.Devices {
		if !slices.ContainsFunc(ports, func(p doctor.Port) bool { return p.Device == name }) {
			return nil, fmt.Errorf("there is no device %q; 'rdma link show' lists them", name)
		}
	}
	if len(cfg.Devices) > 0 {
		ports = slices.DeleteFunc(ports, func(p doctor.Port) bool { return !slices.Contains(cfg.Devices, p.Device) })
	}
	if !slices.ContainsFunc(ports, func(p doctor.Port) bool { return unusable(p) == "" }) {
		return nil, fmt.Errorf("no port is up and has an IP address; %s", remedy)
	}
	return ports, checkMemlock()
}

// unusable says why a port cannot be tested, if it cannot.
func unusable(p doctor.Port) string {
	switch {
	case !p.Active:
		return "the port is down"
	case len(p.Addrs) == 0:
		return "the port has no IP address"
	}
	return ""
}

// checkMemlock keeps a device from being blamed for the user's limit.
func checkMemlock() error {
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return nil
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Max >= leastMemlock {
		return err
	}
	return fmt.Errorf("the test locks up to %d MiB of memory, and RLIMIT_MEMLOCK allows %d KiB; run it as root, or after 'ulimit -l unlimited'", leastMemlock>>20, limit.Max>>10)
}

// run takes all ports through one step at a time, so that many take little longer than one.
func (cfg *Config) run(ctx context.Context, ports []doctor.Port) (*Report, error) {
	peer, via, err := cfg.route(ctx, ports)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	report := &Report{Partial: len(cfg.Steps) > 0}
	for _, p := range ports {
		report.Ports = append(report.Ports, &PortReport{Port: p, Untested: unusable(p)})
	}
	for _, s := range steps {
		if report.Partial && !slices.Contains(cfg.Steps, s.name) || s.strict && cfg.Soft {
			continue
		}
		if cfg.Progress != nil {
			cfg.Progress(s.name)
		}
		var running sync.WaitGroup
		for i, p := range report.Ports {
			if p.Untested != "" || p.abandoned {
				continue
			}
			j := job{Step: s.name, Device: p.Device, Addr: p.Addrs[0], Timeout: cfg.Timeout, Ports: len(ports)}
			if i == via {
				j.Peer = peer
			}
			if running.Go(func() { p.add(s, cfg.supervise(ctx, j)) }); s.alone {
				running.Wait()
			}
		}
		if running.Wait(); ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	report.Elapsed = time.Since(start)
	return report, nil
}

// route returns the peer by its address, so that no name can reach the report, and the
// index of the port that leads there, which is -1 without a peer.
func (cfg *Config) route(ctx context.Context, ports []doctor.Port) (peer doctor.Target, via int, err error) {
	if peer = cfg.Peer; peer.Host == "" {
		return peer, -1, nil
	}
	addrs, err := client.Resolve(ctx, peer.Host)
	if err != nil {
		return peer, -1, err
	}
	for _, addr := range addrs {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, peer.RDMAPort))) // sends nothing
		if err != nil {
			continue
		}
		local := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
		conn.Close()
		if local == addr && !cfg.Soft {
			return peer, -1, errors.New("HOST is this host, so no link leads there; name another server of the same fabric")
		}
		if via = slices.IndexFunc(ports, func(p doctor.Port) bool { return cfg.Soft || slices.Contains(p.Addrs, local) }); via >= 0 {
			peer.Host = addr.String()
			return peer, via, nil
		}
	}
	return peer, -1, fmt.Errorf("the way to %s leads through no port that is tested; give the address that it has on the RDMA network", client.Printable(peer.Host))
}
