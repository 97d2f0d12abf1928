package portmap

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Service is one version of a program that this server has.
type Service struct {
	// Name is for messages.
	Name    string
	Program oncrpc.ProgramNumber
	Version oncrpc.Version
	// TCP and UDP are where it listens already. The address :: stands for all
	// addresses of IPv6 only.
	TCP, UDP []netip.AddrPort
	// OnTCP and OnUDP say what happens if another program of this host wants the entry.
	OnTCP, OnUDP Claim
	// InUse, if set, reports whether clients will go on calling the service after
	// shutdown. An entry that displaced another program's then stays, so that they
	// wait for this server to return, and do not take their calls to that program.
	InUse func() bool
}

// A Claim is how a service treats another running program with its number and version.
type Claim uint8

// The claims. Root's programs may set and unset all but an exclusive entry: the
// kernel does so for its lock manager, and the host's NFS mounts fail if it cannot.
const (
	// Exclusive services are registered all together, or not at all.
	Exclusive Claim = iota
	// Yields leaves the entry to the other program.
	Yields
	// Displaces takes the entry from the other program, and returns it at shutdown.
	Displaces
)

// A registration is one entry that a service wants in the port mapper.
type registration struct {
	key
	addr      netip.AddrPort
	service   *Service
	claim     Claim
	listeners []netip.AddrPort // on this transport
}

func (reg registration) String() string {
	return fmt.Sprintf("%s version %d on %s", reg.service.Name, reg.version, reg.netid)
}

func (reg registration) binding() binding {
	owner := ownerRoot
	if uid := os.Geteuid(); uid != 0 {
		owner = strconv.Itoa(uid)
	}
	return binding{reg.key, universal(reg.addr), owner}
}

// answersAt reports whether a is one of the service's own sockets.
func (reg registration) answersAt(a netip.AddrPort) bool {
	return slices.ContainsFunc(reg.listeners, func(l netip.AddrPort) bool {
		return l.Port() == a.Port() && covers(l.Addr(), a.Addr())
	})
}

func covers(listener, addr netip.Addr) bool {
	listener = listener.Unmap().WithZone("")
	return listener == addr.WithZone("") || listener.IsUnspecified() && listener.Is4() == addr.Is4()
}

func registrationsOf(services []Service) []registration {
	var registrations []registration
	for i := range services {
		s := &services[i]
		for _, id := range []netid{tcp4, udp4, tcp6, udp6} {
			listeners, claim := s.TCP, s.OnTCP
			if id.network() == "udp" {
				listeners, claim = s.UDP, s.OnUDP
			}
			if addr, ok := summarize(listeners, id); ok {
				registrations = append(registrations, registration{key{s.Program, s.Version, id}, addr, s, claim, listeners})
			}
		}
	}
	return registrations
}

// summarize picks the one address that a port mapper holds for a family. Several
// on one port become "all addresses".
func summarize(listeners []netip.AddrPort, id netid) (chosen netip.AddrPort, ok bool) {
	all := netip.IPv4Unspecified()
	if id.is6() {
		all = netip.IPv6Unspecified()
	}
	for _, l := range listeners {
		addr := l.Addr().Unmap()
		switch {
		case addr.Is6() != id.is6():
		case !ok:
			chosen, ok = netip.AddrPortFrom(addr, l.Port()), true
		case l.Port() == chosen.Port():
			chosen = netip.AddrPortFrom(all, l.Port())
		}
	}
	return chosen, ok
}
