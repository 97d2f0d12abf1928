package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// holder returns who listens on a TCP port, if that can be seen.
func (r *serving) holder(port uint16) (owner process, taken bool) {
	i := slices.IndexFunc(r.listeners, func(l listener) bool { return l.port == port })
	if i < 0 {
		return "", false
	}
	return r.owner(r.listeners[i]), true
}

// kernelServes reports whether the kernel's server has threads.
func (h *Machine) kernelServes() bool {
	return slices.ContainsFunc(h.table("/proc/net/rpc/nfsd", 2), func(row []string) bool { return row[0] == "th" && row[1] != "0" })
}

// kernelHolds reports whether the kernel's server listens on a port.
func (r *serving) kernelHolds(transport oncrpc.Transport, port uint16) bool {
	if !r.kernelServes() {
		return false
	}
	if listed := r.table("/proc/fs/nfsd/portlist", 2); len(listed) > 0 {
		return slices.ContainsFunc(listed, func(row []string) bool { return row[0] == transport.String() && row[1] == strconv.Itoa(int(port)) })
	}
	owner, taken := r.holder(port)
	return taken && owner == ""
}

func explainKernelServer(f *Finding) *Finding {
	return f.fix("Unmount on its clients, whose file handles do not carry over, and stop it", "systemctl disable --now nfs-server")
}

func (r *serving) checkPorts(s *step) {
	ports := fmt.Sprintf("TCP %d and RDMA %d", r.TCPPort, r.RDMAPort)
	wanted := map[oncrpc.Transport]uint16{oncrpc.TCP: r.TCPPort, oncrpc.RDMA: r.RDMAPort}
	if r.Backend == backendOff {
		ports = fmt.Sprintf("TCP %d", r.TCPPort)
		delete(wanted, oncrpc.RDMA)
	}
	if r.running != "" {
		s.say("the server has %s", ports)
		// One that is still waiting for its RDMA port may be kept from it.
		if delete(wanted, oncrpc.TCP); !r.found(serverDegraded) {
			return
		}
		s.say("the server has TCP %d", r.TCPPort)
	} else {
		s.say("free: %s", ports)
	}
	var kernels, taken []string
	for _, transport := range []oncrpc.Transport{oncrpc.TCP, oncrpc.RDMA} {
		port := wanted[transport]
		if port == 0 {
			continue
		}
		name := fmt.Sprintf("%s port %d", strings.ToUpper(transport.String()), port)
		if r.kernelHolds(transport, port) {
			kernels, taken = append(kernels, name), append(taken, name)
		} else if r.checkPort(s, transport, port, name) {
			taken = append(taken, name)
		}
	}
	if len(kernels) > 0 {
		explainKernelServer(s.find(Problem, kernelServer, "The kernel's NFS server is running, and has %s.", enumerate(kernels))).
			fix("Or run beside it, on other ports and without the file locks of NFSv3", "nfsrdmad serve --tcp-port 2050 --rdma-port 20050 --portmap off "+r.served())
	}
	if len(taken) > 0 {
		s.say("in use: %s", enumerate(taken))
	}
}

// checkPort reports whether a program other than the kernel's server has the port.
func (r *serving) checkPort(s *step, transport oncrpc.Transport, port uint16, name string) bool {
	owner, taken := r.holder(port)
	show := fmt.Sprintf("ss -ltnp 'sport = %d'", port)
	if transport == oncrpc.RDMA && r.device { // a device has ports of its own
		if taken = r.deviceHolds(port); owner == "" {
			show = "rdma resource show cm_id"
		}
	}
	if taken {
		s.find(Problem, portInUse, "%s is in use by %s.", name, r.describe(owner)).
			fix("See which it is, and stop it", show).
			fix("Or serve on another port", fmt.Sprintf("nfsrdmad serve --%v-port PORT %s", transport, r.served()))
	}
	return taken
}

// deviceHolds has to listen for a moment, as no file lists the ports of devices.
func (r *serving) deviceHolds(port uint16) bool {
	provider, err := r.openVerbs()
	if err != nil {
		return false
	}
	defer provider.Close()
	l, err := provider.Listen(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	if err == nil {
		l.Close()
	}
	// The kernel gives the second if either listener is on all addresses.
	return errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

// registrations are the TCP ports that a port mapper gives, or zero.
type registrations struct{ nfs, mount, locks uint16 }

func askPortmapper(ctx context.Context, at netip.AddrPort, timeout time.Duration) (reg registrations, err error) {
	ask := func(program oncrpc.ProgramNumber, version oncrpc.Version) (port uint16) {
		if err == nil {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			if port, err = portmap.GetPort(ctx, at, program, version, oncrpc.TCP); errors.Is(err, portmap.ErrNotRegistered) {
				err = nil
			}
		}
		return port
	}
	reg = registrations{ask(nfsproto.Program, nfsproto.Version), ask(nfsproto.MountProgram, nfsproto.MountVersion), ask(nlm.ProgramNumber, nlm.Version)}
	return reg, err
}

func (r *serving) checkRegistrations(ctx context.Context) {
	var reg registrations
	lack := "--portmap is off"
	if r.OnlyNFS4 {
		lack = onlyForNFS3
	}
	ours := r.checkIf(r.PortmapPort != 0 && !r.OnlyNFS4, lack, "port mapper", func(s *step) { reg = r.checkPortmapper(ctx, s) })
	r.checkIf(ours && !r.found(portmapAbsent), "those of NFSv3 need the port mapper", "file locks", func(s *step) { r.checkLocks(ctx, s, reg) })
}

// otherListener returns who listens on a registered port, unless that is our server, or
// nobody: the server replaces the entries of those that have gone.
func (r *serving) otherListener(port uint16) (owner process, found bool) {
	if port == r.TCPPort && r.running != "" {
		return "", false
	}
	return r.holder(port)
}

const withoutPortmapper = "NFSv3 mounts need port options and nolock"

func (r *serving) checkPortmapper(ctx context.Context, s *step) (reg registrations) {
	mapper, present := r.holder(r.PortmapPort)
	if !present {
		s.say("none runs")
		if r.running == "" && r.capable(thisProcess, unix.CAP_NET_BIND_SERVICE) {
			s.say("none runs, so the server will be one")
			return reg
		}
		s.find(Warning, portmapAbsent, "No port mapper runs, and a server is one only as root and without --portmap off. So %s.", withoutPortmapper).
			fix("Start rpcbind, with which the server registers", r.install("rpcbind", "rpcbind"), "systemctl enable --now rpcbind")
		return reg
	}
	reg, err := askPortmapper(ctx, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), r.PortmapPort), r.Timeout)
	if err != nil {
		s.say("port %d does not answer", r.PortmapPort)
		s.find(Problem, portmapClash, "Port %d belongs to %s, which does not answer as a port mapper (%v). So %s.", r.PortmapPort, r.describe(mapper), reason(err), withoutPortmapper).
			fix("See which it is, and stop or restart it", fmt.Sprintf("ss -ltnp 'sport = %d'", r.PortmapPort))
		return reg
	}
	for _, port := range []uint16{reg.nfs, reg.mount} {
		if owner, found := r.otherListener(port); found {
			r.explainOtherServer(s, port, owner)
			return reg
		}
	}
	switch {
	case r.running == "":
		s.say("one runs, and the server will register with it")
	case reg.mount != r.TCPPort:
		s.say("does not list the server")
		s.find(Warning, portmapAbsent, "The port mapper does not list the server, so %s.", withoutPortmapper).
			fix("Start the server without --portmap off. If its log says that an entry was declined, remove the old ones",
				"rpcinfo -d 100003 3", "rpcinfo -d 100003 4", "rpcinfo -d 100005 1", "rpcinfo -d 100005 2", "rpcinfo -d 100005 3")
	default:
		s.say("lists the server")
	}
	return reg
}

func (r *serving) explainOtherServer(s *step, port uint16, owner process) {
	s.say("lists another server, on port %d", port)
	const cause = "The port mapper sends clients to %s, on port %d. nfsrdmad takes no entry from a running server, so a mount without port options does not reach it."
	switch {
	case r.found(kernelServer):
		s.skip("lists the kernel's server")
	case r.kernelServes():
		explainKernelServer(s.find(Problem, portmapClash, cause, "the kernel's NFS server", port))
	default:
		s.find(Problem, portmapClash, cause, r.describe(owner), port).
			fix("See which it is, and stop it", fmt.Sprintf("ss -ltnp 'sport = %d'", port))
	}
}
