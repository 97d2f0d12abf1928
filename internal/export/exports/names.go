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

// names holds one table's look-ups. The maps are fixed once the table is built.
type names struct {
	resolver Resolver
	log      *lograte.Logger

	hosts  map[string]*cachedLookup[[]netip.Addr]
	groups map[string]*cachedLookup[members]
	peers  lookupMap[netip.Addr, peerNames]

	// Callers' addresses are looked up apart, so that they cannot starve the names in the file.
	ofFile, ofPeers *service
}

func newNames(cfg Config) *names {
	n := &names{
		resolver: cmp.Or[Resolver](cfg.Resolver, systemResolver{"/etc/netgroup"}),
		log:      lograte.New(cfg.Logger),
		hosts:    make(map[string]*cachedLookup[[]netip.Addr]),
		groups:   make(map[string]*cachedLookup[members]),
		ofFile:   newNameService(math.MaxInt32),
		ofPeers:  newNameService(maxPendingPeers),
	}
	n.peers.limit, n.peers.create = maxPeers, n.newPeer
	return n
}

// inherit takes over what an earlier table knew, so that a reload during an outage
// costs no client its rights.
func (n *names) inherit(old *names) {
	for host, c := range n.hosts {
		c.inherit(old.hosts[host])
	}
	for group, c := range n.groups {
		c.inherit(old.groups[group])
	}
	for addr, before := range old.peers.entries.Range {
		p := n.peers.find(addr.(netip.Addr))
		p.inherit(before.(*cachedLookup[peerNames]))
		if a := p.latest.Load(); a != nil {
			a.value = slices.Clone(a.value)
			for j, name := range a.value {
				a.value[j].shortAddrs = n.newHost(name.short)
				a.value[j].shortAddrs.inherit(name.shortAddrs)
			}
		}
	}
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

// peerNames are the names of an address that resolve back to it. Whoever owns an
// address can make it claim any name.
type peerNames []peerName

type peerName struct {
	full  string
	short string // the first label, which is how netgroups often list a host
	// shortAddrs tells whether short means the same host here, and not its
	// namesake in another domain. It is asked only when a netgroup lists short.
	shortAddrs *cachedLookup[[]netip.Addr]
}

func (n *names) peer(addr netip.Addr) (*answer[peerNames], verdict) { return n.peers.find(addr).get() }

func (n *names) newPeer(addr netip.Addr) *cachedLookup[peerNames] {
	p := &cachedLookup[peerNames]{service: n.ofPeers}
	p.ask = func(ctx context.Context) (peerNames, error) { return n.identify(ctx, addr, p.latest.Load()) }
	return p
}

func (n *names) identify(ctx context.Context, addr netip.Addr, old *answer[peerNames]) (pn peerNames, err error) {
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
			pn = append(pn, n.peerName(canonical(name), old))
		}
	}
	if len(pn) == 0 {
		return nil, ErrNoSuchName
	}
	return pn, nil
}

// peerName keeps what is known about a name that old has too.
func (n *names) peerName(full string, old *answer[peerNames]) peerName {
	if old != nil {
		if i := slices.IndexFunc(old.value, func(o peerName) bool { return o.full == full }); i >= 0 {
			return old.value[i]
		}
	}
	short, _, _ := strings.Cut(full, ".")
	return peerName{full, short, n.newHost(short)}
}

func (n *names) newHost(host string) *cachedLookup[[]netip.Addr] {
	return &cachedLookup[[]netip.Addr]{service: n.ofFile, ask: func(ctx context.Context) ([]netip.Addr, error) {
		return n.addresses(ctx, host)
	}}
}

type hostRule struct {
	names *names
	short string // the first label of the host's name
	addrs *cachedLookup[[]netip.Addr]
}

func (n *names) hostRule(host string) *hostRule {
	key := strings.ToLower(host)
	if n.hosts[key] == nil {
		n.hosts[key] = n.newHost(key)
	}
	short, _, _ := strings.Cut(key, ".")
	return &hostRule{n, short, n.hosts[key]}
}

func (r *hostRule) test(addr netip.Addr) verdict {
	addr = addr.WithZone("")
	a, v := r.addrs.get()
	if a != nil {
		return decided(slices.Contains(a.value, addr))
	}
	if v.outcome != failed {
		return v
	}
	p, v := r.names.peer(addr)
	if p == nil {
		if v.outcome == pending {
			v.outcome = overdue // the name service has just failed
		}
		return v
	}
	if len(p.value) == 0 || slices.ContainsFunc(p.value, func(name peerName) bool { return name.short == r.short }) {
		return verdict{outcome: failed}
	}
	return verdict{outcome: unlikely}
}

type wildcardRule struct {
	names   *names
	pattern string // for path.Match, in lower case
}

func (r *wildcardRule) test(addr netip.Addr) verdict {
	p, v := r.names.peer(addr.WithZone(""))
	if p == nil {
		return v
	}
	return decided(slices.ContainsFunc(p.value, func(name peerName) bool {
		match, _ := path.Match(r.pattern, name.full) // a malformed pattern matches nothing
		return match
	}))
}

// members are the hosts of a netgroup.
type members struct {
	names map[string]bool
	addrs map[netip.Addr]bool
}

type netgroupRule struct {
	names   *names
	members *cachedLookup[members]
}

func (n *names) netgroupRule(group string) *netgroupRule {
	if n.groups[group] == nil {
		n.groups[group] = &cachedLookup[members]{service: n.ofFile, ask: func(ctx context.Context) (members, error) {
			return n.members(ctx, group)
		}}
	}
	return &netgroupRule{n, n.groups[group]}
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
	return m, n.logged("@"+group, err)
}

func (r *netgroupRule) test(addr netip.Addr) verdict {
	addr = addr.WithZone("")
	m, v := r.members.get()
	if m == nil {
		if v.outcome == pending {
			r.names.peer(addr) // asked now, so that in an outage the two waits overlap
		}
		return v
	}
	if listed := m.value.addrs[addr]; listed || len(m.value.names) == 0 {
		return decided(listed)
	}
	p, v := r.names.peer(addr)
	if p == nil {
		return v
	}
	result := decided(false)
	for _, name := range p.value {
		if m.value.names[name.full] {
			return decided(true)
		}
		if !m.value.names[name.short] {
			continue
		}
		if a, v := name.shortAddrs.get(); a == nil {
			result = v
		} else if slices.Contains(a.value, addr) {
			return decided(true)
		}
	}
	return result
}
