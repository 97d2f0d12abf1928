package exports

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

// ErrNoSuchName is a [Resolver]'s definite answer that there is no such host,
// address, netgroup or user. Any other error is taken to be temporary.
var ErrNoSuchName = errors.New("no such name")

// A Resolver answers questions about names. It must return when ctx ends.
type Resolver interface {
	// Addresses returns a host's addresses.
	Addresses(ctx context.Context, host string) ([]netip.Addr, error)
	// Names returns the names that an address claims to have.
	Names(ctx context.Context, addr netip.Addr) ([]string, error)
	// Netgroup returns the host of each member, those of nested groups included.
	Netgroup(ctx context.Context, group string) ([]string, error)
}

// systemResolver asks the name services that the host is configured with.
type systemResolver struct{ netgroupFile string }

func (systemResolver) Addresses(ctx context.Context, host string) ([]netip.Addr, error) {
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	return addrs, definite(err)
}

func (systemResolver) Names(ctx context.Context, addr netip.Addr) ([]string, error) {
	found, err := net.DefaultResolver.LookupAddr(ctx, addr.String())
	if len(found) > 0 { // an error then only reports malformed names that were left out
		return found, nil
	}
	return nil, definite(err)
}

func definite(err error) error {
	if e, ok := errors.AsType[*net.DNSError](err); ok && e.IsNotFound {
		return ErrNoSuchName
	}
	return err
}

const (
	// maxRunning is how many look-ups ask the name services at once.
	maxRunning = 64
	// maxPendingPeers bounds the look-ups that unknown addresses can cause, and maxPeers their answers.
	maxPendingPeers, maxPeers = 4096, 32768
	// maxPeerNames bounds the look-ups that one address's reverse zone can cause.
	maxPeerNames = 16
)

var (
	foundLife   = lifetime{5 * time.Minute, 10 * time.Minute}
	missingLife = lifetime{15 * time.Second, 30 * time.Second}
	failedLife  = lifetime{5 * time.Second, time.Minute}
)

func newNameService(maxPending int32) *service {
	return &service{
		found: foundLife, missing: missingLife, stale: failedLife, failed: failedLife,
		slow: 6 * time.Second, slowRetry: time.Second, // after five seconds a resolver turns to its second server
		slots: make(chan struct{}, maxRunning), maxPending: maxPending,
	}
}

// names holds the look-ups of a table. Those that replace it take them over, so that a
// reload during an outage costs no client its rights.
type names struct {
	resolver Resolver
	log      *lograte.Logger

	hosts  lookupMap[string, []netip.Addr]
	groups lookupMap[string, members]
	peers  lookupMap[netip.Addr, []string]
	book   *addressBook // of hosts
}

func newNames(cfg Config) *names {
	if cfg.Previous != nil && cfg.Previous.names != nil {
		return cfg.Previous.names
	}
	n := &names{resolver: cmp.Or[Resolver](cfg.Resolver, systemResolver{"/etc/netgroup"}), log: lograte.New(cfg.Logger)}
	// Callers' addresses are looked up apart, so that they cannot starve the names in the file.
	ofFile, ofPeers := newNameService(math.MaxInt32), newNameService(maxPendingPeers)
	n.book = new(addressBook)
	n.hosts = lookupMap[string, []netip.Addr]{service: ofFile, limit: 2 * maxPeers, ask: n.addresses, prepare: n.book.follow}
	n.groups = lookupMap[string, members]{service: ofFile, limit: maxPeers, ask: n.members}
	n.peers = lookupMap[netip.Addr, []string]{service: ofPeers, limit: maxPeers, ask: n.identify}
	return n
}

// expire has every question asked again. An answer stands only if the name service then fails.
func (n *names) expire() {
	n.hosts.service.epoch.Add(1) // the netgroups' too
	n.peers.service.epoch.Add(1)
}

// logged returns a resolver's error, and logs it if it is a failure.
func (n *names) logged(name string, err error) error {
	if err != nil && !errors.Is(err, ErrNoSuchName) {
		n.log.Log(slog.LevelWarn, netip.Addr{}, "name look-up failed; clients that it has not yet identified wait, or get the lesser rights of another entry",
			slog.String("name", name), slog.Any("error", err))
	}
	return err
}

func canonical(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

func (n *names) addresses(ctx context.Context, host string) ([]netip.Addr, error) {
	raw, err := n.resolver.Addresses(ctx, host)
	addrs := make([]netip.Addr, len(raw))
	for i, a := range raw {
		addrs[i] = a.Unmap().WithZone("")
	}
	return addrs, n.logged(host, err)
}

// short returns the first label of a name, which is how netgroups often list a host.
func short(name string) string {
	label, _, _ := strings.Cut(name, ".")
	return label
}

func (n *names) peer(addr netip.Addr) (*answer[[]string], verdict) { return n.peers.find(addr).get() }

// identify returns the names of an address that resolve back to it. Whoever owns an
// address can make it claim any name.
func (n *names) identify(ctx context.Context, addr netip.Addr) (proven []string, err error) {
	claimed, err := n.resolver.Names(ctx, addr)
	if err != nil {
		return nil, n.logged(addr.String(), err)
	}
	for _, name := range claimed[:min(len(claimed), maxPeerNames)] {
		if _, err := netip.ParseAddr(canonical(name)); err == nil {
			continue // it would resolve to itself, and prove nothing
		}
		addrs, err := n.addresses(ctx, name)
		if err != nil && !errors.Is(err, ErrNoSuchName) {
			return nil, err
		}
		if slices.Contains(addrs, addr) {
			proven = append(proven, canonical(name))
		}
	}
	if len(proven) == 0 {
		return nil, ErrNoSuchName
	}
	return proven, nil
}

// testHost is the rule for a host name, in lower case, which addrs looks up.
func (n *names) testHost(host string, addrs *cachedLookup[[]netip.Addr], addr netip.Addr) verdict {
	addr = addr.WithZone("")
	a, v := addrs.get()
	if a != nil {
		return decided(slices.Contains(a.value, addr))
	}
	if v.outcome != failed {
		return v
	}
	p, v := n.peer(addr)
	if p == nil {
		if v.outcome == pending {
			v.outcome = overdue // the name service has just failed
		}
		return v
	}
	if len(p.value) == 0 || slices.ContainsFunc(p.value, func(name string) bool { return short(name) == short(host) }) {
		return verdict{outcome: failed}
	}
	return verdict{outcome: unlikely}
}

// wildcardRule takes a pattern for path.Match, in lower case.
func (n *names) wildcardRule(pattern string) rule {
	return func(addr netip.Addr) verdict {
		p, v := n.peer(addr.WithZone(""))
		if p == nil {
			return v
		}
		return decided(slices.ContainsFunc(p.value, func(name string) bool {
			match, _ := path.Match(pattern, name) // a malformed pattern matches nothing
			return match
		}))
	}
}

// members are the hosts of a netgroup.
type members struct {
	names map[string]bool
	addrs map[netip.Addr]bool
}

func (n *names) members(ctx context.Context, group string) (members, error) {
	hosts, err := n.resolver.Netgroup(ctx, group)
	m := members{make(map[string]bool), make(map[netip.Addr]bool)}
	for _, host := range hosts {
		if addr, err := netip.ParseAddr(host); err == nil {
			m.addrs[addr.Unmap().WithZone("")] = true
		} else if host != "" && host != "-" { // exports(5) ignores both
			m.names[canonical(host)] = true
		}
	}
	if err == nil && len(m.names)+len(m.addrs) == 0 {
		err = ErrNoSuchName
	}
	return m, n.logged("@"+group, err)
}

func (n *names) testNetgroup(group *cachedLookup[members], addr netip.Addr) verdict {
	addr = addr.WithZone("")
	m, v := group.get()
	if m == nil {
		if v.outcome == pending {
			n.peer(addr) // asked now, so that in an outage the two waits overlap
		}
		return v
	}
	if listed := m.value.addrs[addr]; listed || len(m.value.names) == 0 {
		return decided(listed)
	}
	p, v := n.peer(addr)
	if p == nil {
		return v
	}
	result := decided(false)
	for _, name := range p.value {
		if m.value.names[name] {
			return decided(true)
		}
		if !m.value.names[short(name)] {
			continue
		}
		// The short name may mean a namesake in another domain.
		if a, v := n.hosts.find(short(name)).get(); a == nil {
			result = v
		} else if slices.Contains(a.value, addr) {
			return decided(true)
		}
	}
	return result
}
