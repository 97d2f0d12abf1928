package main

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// mountHints are the commands that serve prints for its user to paste.
type mountHints struct {
	host              netip.Addr
	path              string
	rdmaPort, tcpPort uint16 // rdmaPort is zero without RDMA
	backend           backendChoice
	onlyLocal, locks  bool
	lookers           string // who may use the client commands
}

func (o *serveOptions) whoMayLook() string {
	switch {
	case o.exportsFile != "":
		return "root, or any user where the export is insecure"
	case !o.impersonates:
		return "this user"
	case o.directory.AdmitsOtherHosts() && !o.directory.Insecure:
		return "root, or any user of this host"
	}
	return "any user"
}

func (h mountHints) print(w io.Writer) {
	if h.path == "" {
		return
	}
	host, six := h.host.String(), ""
	if h.host.Is6() {
		host, six = "["+host+"]", "6"
	}
	nolock := ",nolock"
	if h.locks {
		nolock = ""
	}
	mount := func(proto string, port uint16) string {
		return fmt.Sprintf("  mount -t nfs -o vers=3,proto=%s%s,port=%d,mountproto=tcp%s,mountport=%d%s %s /mnt\n",
			proto, six, port, six, h.tcpPort, nolock, shellQuote(host+":"+h.path))
	}
	var b strings.Builder
	scheme, port, query := "nfs", h.tcpPort, ""
	// A device does not tell which user of this host is calling.
	needsAllow := h.onlyLocal && h.backend == chooseVerbs
	if h.rdmaPort != 0 && !needsAllow {
		scheme, port, query = "nfs+rdma", h.rdmaPort, fmt.Sprintf("?mountport=%d", h.tcpPort)
		client := "a client"
		if h.backend == chooseSoft {
			client += " with an iWARP device ('rdma link add siw0 type siw netdev INTERFACE' makes one)"
		}
		b.WriteString("To mount over RDMA, as root on " + client + ":\n" + mount("rdma", h.rdmaPort))
	}
	b.WriteString("To mount over TCP:\n" + mount("tcp", h.tcpPort))
	if !h.locks {
		b.WriteString("With nolock, a file lock holds only among the programs of one client.\n")
	}
	b.WriteString("To look without mounting, as " + h.lookers + ":\n  nfsrdmad ls " + shellQuote(hintURL(scheme, h.host, port, h.path)+query) + "\n")
	if h.onlyLocal {
		b.WriteString("Only this host is admitted. Admit others with --allow, as in --allow 192.0.2.0/24.\n")
	}
	if needsAllow {
		b.WriteString("Through an RDMA device, this host too must be named in --allow.\n")
	}
	_, _ = io.WriteString(w, b.String())
}

func hintURL(scheme string, host netip.Addr, port uint16, path string) string {
	return (&url.URL{Scheme: scheme, Host: netip.AddrPortFrom(host, port).String(), Path: path}).String()
}

var shellSafe = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

func shellQuote(s string) string {
	if shellSafe.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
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
		if addr.IsLinkLocalUnicast() || !slices.ContainsFunc(listen, func(l netip.AddrPort) bool {
			return l.Addr() == addr || l.Addr().IsUnspecified() && l.Addr().Is4() == addr.Is4()
		}) {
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
