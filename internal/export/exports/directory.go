package exports

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"time"
)

// DirectoryOptions adjust the export that [ForDirectory] makes.
type DirectoryOptions struct {
	// Allow lists the admitted networks. If it is empty, only this host's own
	// addresses are admitted, whichever it has at the time.
	Allow        []netip.Prefix
	ReadOnly     bool
	NoRootSquash bool
	// Insecure admits other hosts from any port.
	Insecure bool
}

// A LocalTrust says how far an export believes the callers on this host.
type LocalTrust uint8

const (
	// AsAnyHost is the rule of exports(5): the address and the port decide.
	AsAnyHost LocalTrust = iota
	// ByOwner believes a caller as far as the owner of its socket goes, and refuses
	// one whose owner cannot be told.
	ByOwner
	// ByOwnerIfKnown takes that one as it does any host, since its address is listed.
	ByOwnerIfKnown
)

// ForDirectory exports dir under its absolute path as rw,sync. It does not check
// that dir exists. Matching on the result never waits.
func ForDirectory(dir string, opt DirectoryOptions) (*Table, error) {
	if dir == "" {
		return nil, errors.New("the directory's name is empty")
	}
	abs, err := filepath.Abs(dir)
	if err != nil {
		return nil, fmt.Errorf("find the absolute path of %s: %w", dir, err)
	}
	options := defaultOptions()
	options.ReadOnly, options.Secure, options.RootSquash = opt.ReadOnly, false, !opt.NoRootSquash

	e := newExport(abs)
	e.Local = ByOwnerIfKnown
	for _, p := range opt.Allow {
		if !p.IsValid() {
			return nil, errors.New("an allowed network is not valid")
		}
		c := &Client{Options: options, kind: kindNetwork}
		c.setNetwork(p)
		c.Name, c.Secure = c.network.String(), !opt.Insecure && leavesHost(p)
		e.Clients = append(e.Clients, c)
	}
	if len(e.Clients) == 0 {
		e.Local, e.Clients = ByOwner, []*Client{{Name: "localhost", Options: options, kind: kindHost, rule: thisHost.test}}
	}
	e.entries = e.Clients
	return newTable([]*Export{e}, nil), nil
}

// AdmitsOtherHosts reports whether Allow reaches beyond loopback.
func (opt *DirectoryOptions) AdmitsOtherHosts() bool {
	return slices.ContainsFunc(opt.Allow, leavesHost)
}

func leavesHost(p netip.Prefix) bool { return !p.Masked().Addr().IsLoopback() }

var thisHost = &thisHostRule{list: interfaceAddresses}

// MayBeThisHost reports whether addr is one of this host's own, or these cannot be listed.
func MayBeThisHost(addr netip.Addr) bool { return thisHost.test(addr).outcome != no }

// ownAddressLife is how soon a change of this host's addresses is noticed.
const ownAddressLife = 2 * time.Second

// thisHostRule admits the addresses of this host's interfaces. A local client
// needs more than loopback, because RDMA connects only through a device.
type thisHostRule struct {
	list   func() (map[netip.Addr]bool, error)
	latest atomic.Pointer[ownAddresses]
}

type ownAddresses struct {
	set  map[netip.Addr]bool
	read time.Time
}

func (r *thisHostRule) test(addr netip.Addr) verdict {
	if addr.IsLoopback() {
		return decided(true)
	}
	own := r.latest.Load()
	if own == nil || time.Since(own.read) >= ownAddressLife {
		set, err := r.list()
		if err != nil {
			if own == nil {
				return verdict{outcome: failed}
			}
			set = own.set
		}
		own = &ownAddresses{set, time.Now()}
		r.latest.Store(own)
	}
	return decided(own.set[addr])
}

func interfaceAddresses() (map[netip.Addr]bool, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	set := make(map[netip.Addr]bool)
	for _, link := range interfaces {
		addrs, err := link.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			p, err := netip.ParsePrefix(a.String())
			if err != nil {
				continue
			}
			if addr := p.Addr(); addr.Is6() && addr.IsLinkLocalUnicast() {
				// On any other link, this address is someone else's.
				set[addr.WithZone(link.Name)] = true
				set[addr.WithZone(strconv.Itoa(link.Index))] = true
			} else {
				set[addr] = true
			}
		}
	}
	return set, nil
}
