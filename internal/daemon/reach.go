package daemon

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Reach tells how clients get to a server.
type Reach struct {
	RDMA, TCP netip.AddrPort // the first listeners; RDMA is zero while there is none
	Backend   Backend        // never BackendAuto
	Host      netip.Addr     // the address that admitted clients most likely use
	Path      string         // the first export that the newest version reaches, if there is one
	NFS4Path  string         // the same export, as NFSv4 names it
	Kerberos  oncrpc.Flavor  // one that this export takes, if it serves nobody without; else zero
	Versions  Versions
	OnlyLocal bool   // no host was named, so only this one is admitted
	Locks     bool   // an NFSv3 mount can do without nolock
	Users     string // who may use nfsrdmad's own client, in words
}

// Reach tells how clients get to the server now.
func (d *Server) Reach() Reach {
	c, local := d.cfg, !d.cfg.admitsOtherUsers()
	r := Reach{TCP: d.sockets.main.tcp[0], Backend: d.rdma.choice, Users: c.clientUsers(), Versions: c.Versions}
	if bound := d.rdma.addresses(); len(bound) > 0 {
		r.RDMA = bound[0]
	}
	table := d.policy.Table()
	paths := export.NFS4Paths(table)
	for _, e := range table.Exports() {
		if paths[e] != "" || c.Versions.Newest() == NFS3 {
			r.Path, r.NFS4Path = e.Path, paths[e]
			if !slices.ContainsFunc(e.Clients, (*exports.Client).BelievesClaims) {
				r.Kerberos = e.Clients[0].Flavors()[0]
			}
			break
		}
	}
	r.Host = hintHost(hostAddresses(), d.sockets.main.tcp, c.Directory.Allow, local, r.RDMA.IsValid())
	r.OnlyLocal = c.ExportsFile == "" && len(c.Directory.Allow) == 0
	// A mount with locks on this very host needs rpcbind and rpc.statd, which it may lack.
	r.Locks = d.locks.available() && !local
	return r
}

func (c *Config) clientUsers() string {
	switch {
	case c.ExportsFile != "":
		return "root, or any user where the export is insecure"
	case !c.impersonates:
		return "this user"
	case c.Directory.AdmitsOtherHosts() && !c.Directory.Insecure:
		return "root, or any user of this host"
	}
	return "any user"
}

// A hostAddress is an address of this host.
type hostAddress struct {
	network netip.Prefix // the address, with the length of its subnet
	rdma    bool         // its interface has an RDMA device
}

// hintHost picks the address by which the admitted clients most likely reach a
// server that is bound to listen. local says that they run on this host.
func hintHost(own []hostAddress, listen []netip.AddrPort, allow []netip.Prefix, local, needDevice bool) netip.Addr {
	best, bestScore := listen[0].Addr(), -1
	for _, a := range own {
		addr := a.network.Addr()
		if addr.IsLinkLocalUnicast() || !covers(listen, addr) {
			continue
		}
		score := 0
		for _, good := range []bool{ // the weightiest first
			needDevice && a.rdma,
			slices.ContainsFunc(allow, func(p netip.Prefix) bool { return p.Bits() > 0 && p.Overlaps(a.network) }),
			addr.IsLoopback() == local,
			addr.Is4(),
		} {
			if score *= 2; good {
				score++
			}
		}
		if score > bestScore {
			best, bestScore = addr, score
		}
	}
	return best
}

// hostAddresses does its best: what it cannot learn only makes a hint worse.
func hostAddresses() []hostAddress {
	withDevice := rdmaInterfaces()
	interfaces, _ := net.Interfaces()
	var own []hostAddress
	for _, iface := range interfaces {
		addrs, _ := iface.Addrs()
		for _, a := range addrs {
			if network, err := netip.ParsePrefix(a.String()); err == nil && iface.Flags&net.FlagUp != 0 {
				own = append(own, hostAddress{network, slices.Contains(withDevice, iface.Name)})
			}
		}
	}
	return own
}

func rdmaInterfaces() []string {
	var names []string
	cards, _ := filepath.Glob("/sys/class/infiniband/*/device/net/*")
	for _, path := range cards {
		names = append(names, filepath.Base(path))
	}
	gids, _ := filepath.Glob("/sys/class/infiniband/*/ports/*/gid_attrs/ndevs/0")
	for _, path := range gids {
		if name, err := os.ReadFile(path); err == nil {
			names = append(names, strings.TrimSpace(string(name)))
		}
	}
	return names
}
