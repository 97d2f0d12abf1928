package doctor

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/kerberos"
)

// What the checks of Kerberos on a server and on a client have in common.

// contextPort is where rpc.gssd makes the contexts of an RDMA mount, whatever ports the mount names.
const contextPort = 2049

// tryKey is [kerberos.TryKey] within a time.
func (h *Machine) tryKey(ctx context.Context, timeout time.Duration, keytab, principal, server string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	outcome := make(chan error, 1)
	go func() { outcome <- h.askKDC(keytab, principal, server) }() // it ends when MIT gives up
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return kerberos.ErrNoKDC
	}
}

// addKey offers the commands that put a new key of principal into a keytab.
func addKey(f *Finding, principal, keytab string) {
	f.fix("With MIT's KDC, make the principal unless it exists, and fetch a new key",
		"kadmin -p ADMIN addprinc -randkey "+Quote(principal), "kadmin -p ADMIN ktadd -k "+Quote(keytab)+" "+Quote(principal))
}

// explainKey is for what a trial of principal's key has found on either end.
func explainKey(s *step, severity Status, err error, principal, keytab string) {
	switch {
	case errors.Is(err, kerberos.ErrSkew):
		s.find(severity, clockSkew, "Tickets are refused while %v.", err).
			fix("Synchronize the clocks of this host and the KDC", "timedatectl set-ntp true")
	case errors.Is(err, kerberos.ErrStaleKey):
		s.find(severity, keytabStale, "The key of %s in %s is stale: %v. Each ktadd makes a new key, and voids the copies on other hosts.", principal, keytab, err).
			fix("Fetch a new key, or copy the keytab that has the current one", "kadmin -p ADMIN ktadd -k "+Quote(keytab)+" "+Quote(principal))
	case errors.Is(err, kerberos.ErrUnknownKey):
		// Only a warning, since Active Directory lets no service name log in.
		addKey(s.find(Warning, keytabStale, "%s has a key of %s, but %v. Unless the KDC is Active Directory, the principal has been deleted.", keytab, principal, err), principal, keytab)
	default:
		s.find(severity, kdcFailed, "%s gets no ticket: %v.", principal, err).
			fix("See what krb5.conf leads to", "KRB5_TRACE=/dev/stderr kinit -c MEMORY: -k -t "+Quote(keytab)+" "+Quote(principal))
	}
}

// explainUnreadable is for a keytab that ReadKeytab has failed on. principal is the one that it should have.
func (h *Machine) explainUnreadable(s *step, severity Status, keytab kerberos.Keytab, err error, principal string) {
	switch {
	case keytab.Name == "":
		s.say("%v", err)
		s.find(severity, kdcFailed, "Kerberos cannot start: %v.", err).fix("Correct its settings", "editor /etc/krb5.conf")
	case h.uid != 0 && h.exists(keytab.Name):
		s.skip("only root can read %s", keytab.Name)
	default:
		s.say("no keytab")
		addKey(s.find(severity, keytabMissing, "The keytab %s cannot be read: %v.", keytab.Name, err), principal, keytab.Name)
	}
}

// hostOf returns the host in a principal of a service, such as nfs/host@REALM.
func hostOf(service, principal string) (host string, ok bool) {
	name, _, _ := strings.Cut(principal, "@")
	return strings.CutPrefix(name, service+"/")
}

// fullName returns this host's name for a principal, or a word to fill in if that has no domain.
func (h *Machine) fullName() string {
	if name := h.read("/proc/sys/kernel/hostname"); strings.Contains(name, ".") {
		return strings.ToLower(name)
	}
	return "FULL-NAME"
}
