package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// checkDevice finds the port by which the kernel would connect.
func (r *reaching) checkDevice(ctx context.Context, s *step) {
	ports := r.rdmaPorts()
	i := slices.IndexFunc(ports, func(p rdmaPort) bool {
		return slices.ContainsFunc(p.interfaces, func(i netInterface) bool { return i.name == r.via.name })
	})
	if i >= 0 {
		r.port = &ports[i]
		if s.say("%v", r.port); r.port.state != stateActive {
			r.port.explain(s, Problem)
		}
		return
	}
	// A device is of use only if it is of the server's fabric.
	fabric, on := verbs.RoCE, cmp.Or(r.via.name, "INTERFACE")
	if !r.found(hostUnreachable) && r.answersIWARP(ctx) {
		fabric = verbs.IWARP
	}
	if len(ports) == 0 {
		s.say("none")
		explainNoDevice(s, Problem, r.modules, fabric, on)
		return
	}
	s.say("none on %s", on)
	var others []string
	for _, p := range ports {
		others = append(others, p.String())
	}
	s.find(Problem, routeNoDevice, "The way to %v leaves by %s, which has no RDMA device. Elsewhere this host has: %s.", r.addr, on, enumerate(others)).
		fix("Use the address that the server has on the RDMA network", "nfsrdmad doctor ADDRESS").
		fix("Or add a device in software", addDevice(fabric, on))
}

func (r *reaching) dial(ctx context.Context, provider backend.Provider) (*client.Client, error) {
	dialing, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	// The steps have their own deadlines, before which the client must not give up.
	config := client.Config{Providers: []backend.Provider{provider}, RDMA: rdma.Config{Credits: 1}, Timeout: 4 * r.Timeout}
	c, err := client.Dial(dialing, client.URL{Transport: oncrpc.RDMA, Host: r.addr.String(), Port: r.RDMAPort}, config)
	return c, cmp.Or(errors.Unwrap(err), err) // without the advice for other commands
}

func (r *reaching) answersIWARP(ctx context.Context) bool {
	c, err := r.dial(ctx, soft.New(soft.Config{}))
	if err == nil {
		c.Close()
	}
	return err == nil
}

// openDevice reports whether this process can use the port, as the kernel would.
func (r *reaching) openDevice(s *step) bool {
	if !r.verbsBuilt {
		r.checkBuild(s, Warning, fmt.Sprintf("doctor cannot try the way over %s. A mount does not depend on that.", r.port.fabric))
		return false
	}
	if !r.checkAccess(s, Warning, r.modules, []rdmaPort{*r.port}) {
		return false
	}
	device, err := r.openVerbs()
	if err != nil {
		s.find(Warning, devicePermission, "doctor cannot open %s: %v.", r.port.device, err).fix("See whether other programs can", "ibv_devinfo -d "+Quote(r.port.device))
		return false
	}
	r.device = device
	return true
}

func (r *reaching) checkConnection(ctx context.Context, s *step) {
	fabric, provider, means := verbs.IWARP, backend.Provider(soft.New(soft.Config{})), "in software"
	// soft can stand in for an iWARP device, so what keeps doctor from that is no finding.
	switch {
	case r.port == nil:
	case r.port.state != stateActive:
		s.skip("%s is down", r.port.name())
		return
	case r.port.fabric == verbs.IWARP && !r.openDevice(new(step)):
	case r.device != nil || r.openDevice(s):
		fabric, provider, means = r.port.fabric, r.device, "through "+r.port.name()
	case r.answersIWARP(ctx):
		r.explainIWARPServer(s)
		return
	default:
		s.skip("doctor cannot use %s", r.port.name())
		return
	}
	var err error
	if r.nfs, err = r.dial(ctx, provider); err == nil {
		s.say("%s to port %d, %s", fabric, r.RDMAPort, means)
		return
	}
	if r.port == nil && r.Backend != backendSoft {
		s.skip("needs a device")
		return
	}
	s.say("%s to port %d: %v", fabric, r.RDMAPort, reason(err))
	r.explainConnection(ctx, s, fabric, err)
	if last := len(s.findings) - 1; last >= 0 && r.nfs4.works() {
		options := fmt.Sprintf("vers=%s,proto=tcp%s,port=%d", r.nfs4.version, r.family(), r.TCPPort)
		s.findings[last].fix("Meanwhile, NFSv4 works over TCP", fmt.Sprintf("mount -t nfs -o %s %s /mnt", options, Quote(r.source(cmp.Or(r.Path, "/")))))
	}
}

func (r *reaching) explainConnection(ctx context.Context, s *step, fabric verbs.Fabric, err error) {
	refused := errors.Is(err, syscall.ECONNREFUSED)
	switch {
	case errors.Is(err, backend.ErrNoMemory):
		s.skip("doctor cannot lock memory")
		explainMemlock(s.find(Warning, memlockLow, "doctor cannot try the device: %v. A mount does not depend on that.", err))
	case errors.Is(err, backend.ErrRejected) && !refused:
		s.find(Problem, rdmaRejected, "The server listens on RDMA port %d, and turns this host away. It may have reached a limit on connections or memory.", r.RDMAPort).
			fix("On the server, read the reason", "journalctl -u nfsrdmad -g 'connection refused'")
	case fabric != verbs.IWARP && r.answersIWARP(ctx):
		r.explainIWARPServer(s)
	case fabric == verbs.IWARP && refused && r.takesRoCE(ctx):
		s.find(Problem, fabricMismatch, "This end speaks iWARP. The server does not listen for that on port %d, and it takes RoCE packets (UDP port %d is open). Fabrics do not mix.", r.RDMAPort, r.rocePort).
			fix("Give this host a RoCE device in place of the iWARP one", r.replaceDevice(verbs.RoCE)).
			fix("Or have the server speak iWARP", "nfsrdmad serve --backend soft DIR")
	case refused && r.found(noMountService) && !r.nfs4.offered():
		s.skip("%s to port %d: refused too", fabric, r.RDMAPort)
	case refused:
		s.find(Problem, rdmaNotListening, "Nothing on the server listens for %s on port %d. It serves only TCP, uses another port or fabric, or is not running.", fabric, r.RDMAPort).
			fix(askServer, "nfsrdmad doctor").
			fix("The kernel's server listens for RDMA only if told to", fmt.Sprintf("echo rdma %d >/proc/fs/nfsd/portlist", r.RDMAPort))
	case fabric == verbs.RoCE && r.refusesDatagram(ctx, r.rocePort):
		s.find(Problem, serverNoDevice, "This host speaks RoCE, and the server refuses RoCE packets (UDP port %d is closed). It has no RoCE device at %v, or a firewall rejects them.", r.rocePort, r.addr).
			fix(askServer, "nfsrdmad doctor")
	default:
		r.explainSilence(s.find(Problem, rdmaSilent, "The server answers by TCP, but no %s connection comes about (%v). The RDMA packets are lost on the way, or the server's device is not taking them.", fabric, reason(err)), fabric)
	}
}

func (r *reaching) explainSilence(f *Finding, fabric verbs.Fabric) {
	switch fabric {
	case verbs.RoCE:
		f.fix("Let RoCE through every firewall on the way; with firewalld", fmt.Sprintf("firewall-cmd --add-port=%d/udp", r.rocePort))
	case verbs.IWARP:
		f.fix("Let iWARP through every firewall on the way; with firewalld", fmt.Sprintf("firewall-cmd --add-port=%d/tcp", r.RDMAPort))
	case verbs.InfiniBand:
		f.fix("See whether the fabric has both hosts", "ibhosts")
	}
	f.fix("On the server, check the device", "nfsrdmad doctor")
}

func (r *reaching) explainIWARPServer(s *step) {
	s.say("this host speaks %s, and the server iWARP", r.port.fabric)
	s.find(Problem, fabricMismatch, "This host speaks %s, through %s. The server answers in iWARP, as the soft backend does. Fabrics do not mix.", r.port.fabric, r.port.name()).
		fix(fmt.Sprintf("Give the server a device for %s, and serve on that", r.port.fabric), "nfsrdmad serve --backend verbs DIR").
		fix("Or speak iWARP from here, if the kernel has the module siw", r.replaceDevice(verbs.IWARP))
}

// replaceDevice returns the command that puts a software device on the way to the server.
func (r *reaching) replaceDevice(fabric verbs.Fabric) string {
	add := addDevice(fabric, cmp.Or(r.via.name, "INTERFACE"))
	if r.port == nil || r.exists(deviceClass+"/"+r.port.device+"/device/driver") { // a card stays
		return add
	}
	return "rdma link delete " + Quote(r.port.device) + " && " + add
}

// takesRoCE sends an empty datagram, which a RoCE device drops, and which a host
// without one refuses. A firewall drops it too, so silence counts only from a
// host that refuses datagrams for the RDMA port, where nothing takes them.
func (r *reaching) takesRoCE(ctx context.Context) bool {
	return !r.refusesDatagram(ctx, r.rocePort) && r.refusesDatagram(ctx, r.RDMAPort)
}

// refusesDatagram tries twice, since Linux may send one refusal a second.
func (r *reaching) refusesDatagram(ctx context.Context, port uint16) bool {
	const tries, readTimeout = 2, 1100 * time.Millisecond
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(r.at(port)))
	if err != nil {
		return false
	}
	defer conn.Close()
	for i := 0; i < tries && ctx.Err() == nil; i++ {
		if _, err = conn.Write(nil); err == nil {
			_ = conn.SetReadDeadline(time.Now().Add(readTimeout)) // it is open
			_, err = conn.Read(make([]byte, 1))
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			return true
		}
	}
	return false
}
