package main

import (
	"fmt"
	"io"
	"net/netip"
	"net/url"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// printHints writes commands for the user to paste.
func printHints(w io.Writer, r daemon.Reach) {
	if r.Path == "" {
		return
	}
	host, six := r.Host.String(), ""
	if r.Host.Is6() {
		host, six = "["+host+"]", "6"
	}
	version, path := r.Versions.Newest(), r.NFS4Path
	forNFS3 := fmt.Sprintf(",mountproto=tcp%s,mountport=%d", six, r.TCP.Port())
	if !r.Locks {
		forNFS3 += ",nolock"
	}
	more := ""
	if version == daemon.NFS3 {
		more, path = forNFS3, r.Path
	}
	if r.Kerberos != 0 {
		more += ",sec=" + r.Kerberos.String()
	}
	mount := func(proto string, port uint16) string {
		return fmt.Sprintf("  mount -t nfs -o vers=%s,proto=%s%s,port=%d%s %s /mnt\n", version, proto, six, port, more, doctor.Quote(host+":"+path))
	}
	var b strings.Builder
	scheme, port, query := "nfs", r.TCP.Port(), ""
	// A device does not tell which user of this host is calling.
	needsAllow := r.OnlyLocal && r.Backend == daemon.BackendVerbs
	if r.RDMA.IsValid() && !needsAllow {
		scheme, port, query = "nfs+rdma", r.RDMA.Port(), fmt.Sprintf("mountport=%d", r.TCP.Port())
		client := "a client"
		if r.Backend == daemon.BackendSoft {
			client += " with an iWARP device ('rdma link add siw0 type siw netdev INTERFACE' makes one)"
		}
		b.WriteString("To mount over RDMA, as root on " + client + ":\n" + mount("rdma", r.RDMA.Port()))
	}
	b.WriteString("To mount over TCP:\n" + mount("tcp", r.TCP.Port()))
	hasNFS3 := r.Versions.Has(daemon.NFS3)
	if hasNFS3 && version != daemon.NFS3 {
		fmt.Fprintf(&b, "For NFSv3, write vers=3%s in place of vers=%s", forNFS3, version)
		if path != r.Path {
			b.WriteString(", and the path " + doctor.Quote(r.Path))
		}
		b.WriteString(".\n")
	}
	if hasNFS3 && !r.Locks {
		b.WriteString("With nolock, a file lock holds only among the programs of one client.\n")
	}
	if r.Kerberos != 0 {
		b.WriteString("For Kerberos, write this server's name as in its keytab, in place of its address.\n")
	} else if hasNFS3 { // which is all that ls speaks
		link := url.URL{Scheme: scheme, Host: netip.AddrPortFrom(r.Host, port).String(), Path: r.Path, RawQuery: query}
		b.WriteString("To look without mounting, as " + r.Users + ":\n  nfsrdmad ls " + doctor.Quote(link.String()) + "\n")
	}
	if r.OnlyLocal {
		b.WriteString("Only this host is admitted. Admit others with --allow, as in --allow 192.0.2.0/24.\n")
	}
	if needsAllow {
		b.WriteString("Through an RDMA device, this host too must be named in --allow.\n")
	}
	_, _ = io.WriteString(w, b.String())
}
