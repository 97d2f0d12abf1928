package nsm

import (
	"net/netip"
	"slices"
	"strings"
)

// A Hostname is the name that a client gives in its lock calls. It is the
// [locks.ClientID] of NLM: hosts that share an address differ in name.
type Hostname string

// Name implements [locks.ClientID].
func (n Hostname) Name() string { return string(n) }

// Holders returns the NLM clients at addr that hold or wait for anything.
func (m *Monitor) Holders(addr netip.Addr) (names []Hostname) {
	for _, c := range m.cfg.Table.Clients(addr) {
		if name, ok := c.ClientID.(Hostname); ok {
			names = append(names, name)
		}
	}
	return names
}

// Identify returns the client at addr that name stands for. It fails if there is none,
// or if there are several and name is not the whole name, with a domain, of one.
func Identify(name Hostname, addr netip.Addr, among []Hostname) (Hostname, bool) {
	for _, match := range []func(Hostname) bool{
		func(c Hostname) bool { return name != name.short() && name.equals(c) },
		func(c Hostname) bool {
			return name.Name() == addr.String() || name.equals(c) || name.short().equals(c) || name.equals(c.short())
		},
	} {
		if i := slices.IndexFunc(among, match); i >= 0 {
			return among[i], !slices.ContainsFunc(among, func(c Hostname) bool { return match(c) && c != among[i] })
		}
	}
	return "", false
}

func (n Hostname) equals(other Hostname) bool { return strings.EqualFold(n.Name(), other.Name()) }

// short returns n without its domain.
func (n Hostname) short() Hostname {
	host, _, _ := strings.Cut(n.Name(), ".")
	return Hostname(host)
}
