package doctor

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/kerberos"
)

// checkKerberos is for a server with an export that lists a flavor of Kerberos.
func (r *serving) checkKerberos(ctx context.Context, s *step) {
	if r.TCPPort != r.contextPort && r.Backend != backendOff {
		s.find(Problem, contextPortClosed, "The server's TCP port is %d. Linux makes the Kerberos contexts of an RDMA mount on port %d, whatever the mount says.", r.TCPPort, r.contextPort).
			fix("Serve on the usual port", "nfsrdmad serve --tcp-port 2049 "+r.served())
	}
	if !r.kerberosBuilt {
		s.skip("this build of doctor has none")
		return
	}
	wanted := kerberos.Service + "/" + r.fullName()
	keytab, err := r.readKeytab(r.Keytab)
	if err != nil {
		r.explainUnreadable(s, Problem, keytab, err, wanted)
		return
	}
	var principals []string
	named := false
	for _, principal := range keytab.Principals {
		if host, ok := hostOf(kerberos.Service, principal); ok {
			principals, named = append(principals, principal), named || r.isThisHost(ctx, host)
		}
	}
	if len(principals) == 0 {
		s.say("%s has no key of the service %s", keytab.Name, kerberos.Service)
		addKey(s.find(Problem, serviceName, "%s has no AES key of the service %s, and no other key counts.", keytab.Name, kerberos.Service), wanted, keytab.Name)
		return
	}
	s.say("%s has %s", keytab.Name, enumerate(principals))
	if !named {
		addKey(s.find(Warning, serviceName, "No name in %s leads to an address of this host. A client asks for %s/ and the name by which it mounts.", enumerate(principals), kerberos.Service), wanted, keytab.Name)
	}
	for _, principal := range principals {
		err := r.tryKey(ctx, r.Timeout, r.Keytab, principal, "")
		if errors.Is(err, kerberos.ErrNoKDC) { // a server needs none
			s.skip("%s; no KDC answers, so the keys and the clock are not checked", s.Detail)
			return
		}
		if err != nil {
			explainKey(s, Problem, err, principal, keytab.Name)
		}
		if errors.Is(err, kerberos.ErrSkew) {
			return
		}
	}
}

// isThisHost also accepts loopback, at which Debian enters a host's own name.
func (r *serving) isThisHost(ctx context.Context, name string) bool {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	addrs, _ := client.Resolve(ctx, name) // a name without addresses is not this host's
	return slices.ContainsFunc(addrs, func(addr netip.Addr) bool {
		return addr.IsLoopback() || slices.ContainsFunc(r.interfaces(), func(i netInterface) bool { return slices.Contains(i.addrs, addr) })
	})
}
