package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/kerberos"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Doctor's own calls have AUTH_SYS. Of a mount with Kerberos it checks what this host must have.

func isKerberos(f oncrpc.Flavor) bool { return f.Service() != 0 }

// needsKerberos reports whether the server gives the path to no other flavor.
func (r *reaching) needsKerberos() bool {
	if len(r.flavors) == 0 {
		return r.nfs4.is(nfs4proto.ErrWrongSec)
	}
	return !slices.ContainsFunc(r.flavors, func(f oncrpc.Flavor) bool { return !isKerberos(f) })
}

// checkKerberos has only warnings for an export that this host could also mount without.
func (r *reaching) checkKerberos(ctx context.Context, reached bool) {
	severity := Problem
	switch {
	case !reached || r.Backend == backendSoft:
		return
	case r.needsKerberos():
	case slices.ContainsFunc(r.flavors, isKerberos):
		severity = Warning
	default:
		return
	}
	r.check("rpc.gssd", func(s *step) { r.checkGSSD(s, severity) })
	r.check("port for contexts", func(s *step) { r.checkContextPort(ctx, s, severity) })
	r.checkIf(r.kerberosBuilt, "this build has no Kerberos", "Kerberos ticket", func(s *step) { r.checkTicket(ctx, s, severity) })
}

func (r *reaching) checkGSSD(s *step, severity Status) {
	names, _ := fs.Glob(r.Machine.root, "proc/[0-9]*/comm") // the pattern is well formed
	switch {
	case slices.ContainsFunc(names, func(name string) bool { return r.read(name) == "rpc.gssd" }):
		s.say("runs")
	case !r.exists("/proc/1/comm"):
		s.skip("other users' processes are hidden")
	default:
		s.say("does not run")
		s.find(severity, noGSSD, "The export asks for Kerberos, and rpc.gssd, which shows this host's tickets to the server, does not run.").
			fix("Start it. Its unit does nothing while /etc/krb5.keytab is missing", "systemctl start rpc-gssd")
	}
}

func (r *reaching) checkContextPort(ctx context.Context, s *step, severity Status) {
	conn, err := (&net.Dialer{Timeout: r.Timeout}).DialContext(ctx, "tcp", r.at(r.contextPort).String())
	if err == nil {
		conn.Close()
		s.say("TCP port %d is open", r.contextPort)
		return
	}
	s.say("TCP port %d: %v", r.contextPort, reason(err))
	s.find(severity, contextPortClosed, "TCP port %d of %v is closed (%v). Linux makes the Kerberos contexts of an RDMA mount there, whatever the mount says.", r.contextPort, r.addr, reason(err)).
		fix("On the server, let that port through the firewall, and see that it is the server's", "nfsrdmad doctor")
}

func (r *reaching) checkTicket(ctx context.Context, s *step, severity Status) {
	wanted := "host/" + r.fullName()
	keytab, err := r.readKeytab(r.Keytab)
	if err != nil {
		r.explainUnreadable(s, severity, keytab, err, wanted)
		return
	}
	principal := machinePrincipal(keytab.Principals)
	if principal == "" {
		s.say("%s has no key of this host", keytab.Name)
		addKey(s.find(severity, keytabMissing, "%s has no AES key of host/, nfs/ or root/, with which rpc.gssd could mount.", keytab.Name), wanted, keytab.Name)
		return
	}
	server := r.serverName(ctx)
	if server == "" {
		s.say("%s has no full name", r.Host)
		s.find(severity, serviceName, "A ticket is for the server's full name, and no name is known for %v.", r.addr).
			fix("Mount by the name that is in the server's keytab", "nfsrdmad doctor FULL-NAME")
		return
	}
	service := kerberos.Service + "/" + server
	s.say("%s gets none for %s", principal, service)
	switch err := r.tryKey(ctx, r.Timeout, r.Keytab, principal, server); {
	case err == nil:
		s.say("%s gets one for %s", principal, service)
	case errors.Is(err, kerberos.ErrUnknownServer):
		s.find(severity, serviceName, "A mount of %s asks for %s, and %v. An RDMA interface often has a name of its own.", r.Host, service, err).
			fix("On the server, add a key for that name", "kadmin -p ADMIN addprinc -randkey "+Quote(service), "kadmin -p ADMIN ktadd "+Quote(service))
	case errors.Is(err, kerberos.ErrSkew): // MIT makes up for a client's clock, unless it is told not to
		s.say("%v", err)
		explainKey(s, Warning, err, principal, keytab.Name)
	default:
		explainKey(s, severity, err, principal, keytab.Name)
	}
}

// machinePrincipal returns the one that rpc.gssd would take from a keytab, if any.
func machinePrincipal(principals []string) string {
	for _, start := range []string{"", "root/", "nfs/", "host/"} {
		for _, principal := range principals {
			if start == "" && strings.Contains(principal, "$@") || start != "" && strings.HasPrefix(principal, start) {
				return principal
			}
		}
	}
	return ""
}

// serverName returns the name that rpc.gssd would give the server, if any: that of the mount if it
// has a domain, and else that of the address.
func (r *reaching) serverName(ctx context.Context) string {
	if _, err := netip.ParseAddr(r.Host); err != nil && strings.Contains(r.Host, ".") {
		return r.Host
	}
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	names, _ := net.DefaultResolver.LookupAddr(ctx, r.addr.String()) // the finding says that there is none
	if len(names) == 0 {
		return ""
	}
	return strings.TrimSuffix(names[0], ".")
}

// kerberosMount returns the command for a path that needs Kerberos.
func (r *reaching) kerberosMount() string {
	var options []string // without sec, the client asks the server
	if len(r.flavors) > 0 {
		options = []string{fmt.Sprint("sec=", r.flavors[0])}
	}
	if r.nfs4.version != "" && (r.nfs4.works() || r.nfs4.is(nfs4proto.ErrWrongSec)) {
		return r.mountCommand(r.nfs4.version, r.source(r.nfs4.path), "/mnt", options...)
	}
	if r.MountPort != r.registered.mount || r.registered.locks == 0 {
		options = append(options, "nolock")
	}
	return r.mountCommand("3", r.source(r.Path), "/mnt", options...)
}
