package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Target is a server to reach.
type Target struct {
	Host string
	// Path is the directory to mount. Without it, the first export that admits this host is.
	Path              string
	RDMAPort, TCPPort uint16
	// MountPort is zero if MOUNT has to be found, and PortmapPort if no port mapper is to be asked.
	MountPort, PortmapPort uint16
	// Backend is soft to check the way of nfsrdmad's own client, which needs no
	// device. Otherwise the way is that of a mount by the kernel.
	Backend Backend
	// Keytab is this host's, if it is not the default.
	Keytab string
	// Timeout bounds each wait for the server.
	Timeout time.Duration
}

// reaching is a run of CheckReaching. Each field is set by one step, for later ones.
type reaching struct {
	*run
	Target
	modules *kernelModules

	addrs       []netip.Addr // all of the server's
	addr, local netip.Addr
	via         netInterface
	port        *rdmaPort // on via; nil if there is none

	tcp      *client.Client
	nfs4     trial // the latest
	onlyNFS4 bool

	registered registrations
	mounter    *client.Mounter
	root       nfsproto.Handle // of Path, unless that needs Kerberos
	flavors    []oncrpc.Flavor // of Path

	device deviceProvider
	nfs    *client.Client
	info   nfsproto.FsinfoResult
}

// CheckReaching checks the way from this host to a server. It ends early if ctx does.
func (h *Machine) CheckReaching(ctx context.Context, target Target) *Report {
	r := &reaching{run: h.newRun(), Target: target, modules: h.modules()}
	defer r.close()
	with := func(f func(context.Context, *step)) func(*step) { return func(s *step) { f(ctx, s) } }
	kernel := r.Backend != backendSoft
	if kernel {
		r.check("rpcrdma module", r.modules.checkRPCRDMA)
		r.check("mount.nfs", r.checkMountHelper)
	}
	const unreached = "the server is out of reach"
	reached := r.check("network", with(r.checkNetwork))
	r.checkIf(reached, unreached, "NFS versions", with(r.checkVersions))
	lack := unreached
	if r.onlyNFS4 {
		lack = onlyForNFS3
	}
	r.checkIf(reached && !r.onlyNFS4, lack, "port mapper", with(r.checkPortmapper))
	r.checkIf(reached && !r.onlyNFS4, lack, "MOUNT", with(r.checkMountService))
	r.checkIf(r.mounter != nil, "needs MOUNT", "exports", with(r.checkExports))
	r.checkIf(r.registered.locks != 0 && r.root != nil, "need a lock manager and an export", "file locks", with(r.checkLockManager))

	if kernel {
		r.checkIf(r.local.IsValid(), "needs a route", "RDMA device", with(r.checkDevice))
	}
	working := r.checkIf(reached, unreached, "RDMA connection", with(r.checkConnection))
	working = r.checkIf(working, "needs the connection", "NULL call", with(r.checkNull))
	r.checkTransfers(ctx, working)
	r.checkIf(reached, unreached, "NFSv4 mount", with(r.checkNFS4))
	r.checkKerberos(ctx, reached)
	r.checkIf(len(r.addrs) > 0, "needs the server's address", "mounts", r.checkMounts)
	if r.mountable() {
		r.report.Mount = r.firstMount()
	}
	return &r.report
}

func (r *reaching) close() {
	if r.tcp != nil {
		r.tcp.Close()
	}
	if r.mounter != nil {
		r.mounter.Close()
	}
	if r.nfs != nil {
		r.nfs.Close()
	}
	if r.device != nil {
		r.device.Close()
	}
}

func (r *reaching) at(port uint16) netip.AddrPort { return netip.AddrPortFrom(r.addr, port) }

// reason leaves only what an error says of the cause, without addresses and advice.
func reason(err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		return syscall.ETIMEDOUT
	}
	return err
}

func (r *reaching) checkMountHelper(s *step) {
	if r.exists("/sbin/mount.nfs") || r.exists("/usr/sbin/mount.nfs") {
		s.say("installed")
		return
	}
	s.say("not installed")
	s.find(Problem, mountHelperMissing, "mount.nfs is not installed, and mount needs it for NFS.").fix("Install it", r.install("nfs-common", "nfs-utils"))
}

// checkNetwork settles on the first of the server's addresses that answers.
func (r *reaching) checkNetwork(ctx context.Context, s *step) {
	lookup, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	var err error
	if r.addrs, err = client.Resolve(lookup, r.Host); err != nil {
		s.say("%s has no address", r.Host)
		s.find(Problem, hostUnknown, "The name cannot be resolved: %v.", cmp.Or(errors.Unwrap(err), err)).
			fix("Check its spelling, or give the server's address", "getent hosts "+Quote(r.Host))
		return
	}
	for _, r.addr = range r.addrs {
		if err = r.route(); err == nil {
			err = r.probeTCP(ctx)
		}
		if err == nil {
			s.say("%v answers, by %s from %v", r.addr, r.via.name, r.local)
			return
		}
	}
	s.say("%v: %v", r.addr, reason(err))
	f := s.find(Problem, hostUnreachable, "Nothing comes back from %v, not even by TCP (%v). The link is dead, the server is off, or a firewall drops everything.", r.addr, reason(err))
	if !r.local.IsValid() {
		f.Cause = plain(fmt.Sprintf("This host has no route to %v.", r.addr))
	}
	f.fix("See how far packets get", "ip route get "+Quote(r.addr.String()), "ping -c 3 "+Quote(r.addr.String()))
	for _, p := range r.rdmaPorts() {
		if !r.local.IsValid() && !p.usable() {
			p.explain(s, Warning)
		}
	}
}

// route finds this host's end of the way. It sends nothing.
func (r *reaching) route() error {
	r.local, r.via = netip.Addr{}, netInterface{}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(r.at(r.RDMAPort)))
	if err != nil {
		return err
	}
	defer conn.Close()
	local := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	r.local = local.WithZone("")
	for _, i := range r.interfaces() {
		if slices.Contains(i.addrs, r.local) || i.name == local.Zone() {
			r.via = i
		}
	}
	return nil
}

// probeTCP succeeds if any of the server's TCP ports is answered, be it with a refusal.
func (r *reaching) probeTCP(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	ports := slices.DeleteFunc([]uint16{r.TCPPort, r.MountPort, r.PortmapPort}, func(port uint16) bool { return port == 0 })
	outcomes := make(chan error)
	for _, port := range ports {
		go func() {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", r.at(port).String())
			if err == nil {
				conn.Close()
			}
			outcomes <- err
		}()
	}
	answered := false
	for range ports {
		if err = <-outcomes; err == nil || errors.Is(err, syscall.ECONNREFUSED) {
			answered = true
			cancel()
		}
	}
	if answered {
		return nil
	}
	return err
}

// source returns a directory of the server as mount names it.
func (r *reaching) source(dir string) string { return net.JoinHostPort(r.Host, dir) }
