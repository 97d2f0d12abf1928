package exports

import (
	"fmt"
	"net"
	"net/netip"
	"path"
	"regexp"
	"strconv"
	"strings"
)

var (
	hostName      = regexp.MustCompile(`^[\w][\w.-]*$`)
	namePattern   = regexp.MustCompile(`^[\w.*?\[\]!^:-]+$`)
	netgroupName  = regexp.MustCompile(`^@[\w.][^,;/]*$`)
	numeric       = regexp.MustCompile(`^[\d.]+$`)
	addressRange  = regexp.MustCompile(`^\d+(\.\d+){3}-[\d.]+$`)
	numberPattern = regexp.MustCompile(`^\d+\.[\d.*?\[\]-]+$`)
	paddedDigit   = regexp.MustCompile(`\b0+([0-7])\b`)
	starredOctets = regexp.MustCompile(`^(\d+(?:\.\d+){0,2})(?:\.\*)+$`)
)

// parseClient gives c the kind and rule that its name stands for, or reports why
// it cannot, and returns that.
func (b *builder) parseClient(c *Client) (mistake string) {
	var cause, remedy string
	switch name := c.Name; {
	case name == "*":
		c.kind, c.rule = kindAnyone, anyone
	case strings.ContainsAny(name, "\"()\\\r\n\x00"):
		cause, remedy = fmt.Sprintf("%q is not a client", name), "write a host, a network, a pattern or a netgroup"
	case netgroupName.MatchString(name):
		n, group := b.names, b.names.groups.find(name[1:])
		c.kind, c.lookup = kindNetgroup, group
		c.rule = func(addr netip.Addr) verdict { return n.testNetgroup(group, addr) }
	case strings.Contains(name, "/"):
		cause, remedy = b.parseNetwork(c)
	case strings.ContainsAny(name, "*?["):
		cause, remedy = b.parseWildcard(c)
	default:
		cause, remedy = b.parseHost(c)
	}
	if cause == "" {
		return ""
	}
	return b.add(c.Position, Error, cause, remedy)
}

func (b *builder) parseHost(c *Client) (cause, remedy string) {
	c.kind = kindHost
	addr, err := netip.ParseAddr(c.Name)
	if err != nil && numeric.MatchString(c.Name) {
		// To exportfs a leading zero means octal, which up to 7 makes no difference.
		addr, err = netip.ParseAddr(paddedDigit.ReplaceAllString(c.Name, "$1"))
	}
	switch {
	case err == nil && addr.Zone() != "":
		c.rule = func(a netip.Addr) verdict { return decided(a == addr) } // on that link only
		c.bounds = netip.PrefixFrom(addr, addr.BitLen())
	case err == nil:
		c.setNetwork(netip.PrefixFrom(addr, addr.BitLen()))
		if addr.IsUnspecified() {
			b.add(c.Position, Warning, fmt.Sprintf("no client has the address %s", c.Name), "write * to admit everyone")
		}
	case addressRange.MatchString(c.Name):
		return fmt.Sprintf("%s is a range, which exports(5) does not have", c.Name), "write a network such as 10.0.0.0/24, or list the addresses"
	case numeric.MatchString(c.Name) || strings.Contains(c.Name, ":"):
		return fmt.Sprintf("%q is not an address", c.Name), "write it like 10.0.0.7 or 2001:db8::7, with no port and no leading zeros"
	case !hostName.MatchString(c.Name):
		return fmt.Sprintf("%+q is not a host name", c.Name), "use ASCII letters, digits, - and . only; if it is part of the path, put the path in double quotes"
	default:
		n, host := b.names, strings.ToLower(c.Name)
		addrs := n.hosts.find(host)
		c.host, c.addrs = host, addrs
		c.rule, c.lookup = func(addr netip.Addr) verdict { return n.testHost(host, addrs, addr) }, addrs
	}
	return "", ""
}

func (b *builder) parseNetwork(c *Client) (cause, remedy string) {
	c.kind = kindNetwork
	base, mask, _ := strings.Cut(c.Name, "/")
	addr, err := netip.ParseAddr(base)
	if err != nil {
		return fmt.Sprintf("%q is not a network", c.Name),
			"write it like 10.0.0.0/24 or 2001:db8::/64, without brackets; if it is part of the path, put the path in double quotes"
	}
	addr = addr.WithZone("")
	bits, err := strconv.ParseUint(mask, 10, 8)
	if spelt, _ := netip.ParseAddr(mask); spelt.IsValid() && spelt.Is4() == addr.Is4() {
		ones, size := net.IPMask(spelt.AsSlice()).Size()
		if bits = uint64(ones); size == 0 {
			c.rule = maskRule(addr, spelt)
			return "", ""
		}
	} else if err != nil || int(bits) > addr.BitLen() {
		return fmt.Sprintf("%q is not a netmask for %s", mask, base), fmt.Sprintf("give a length from 0 to %d", addr.BitLen())
	}
	p := netip.PrefixFrom(addr, int(bits))
	if p != p.Masked() {
		b.warnOf(c.Position, c.Name, fmt.Sprintf("write that, or %s for the one host", addr), "%s admits all of %s", p.Masked().String())
	}
	c.setNetwork(p)
	return "", ""
}

// maskRule is for a network whose netmask has gaps.
func maskRule(base, mask netip.Addr) rule {
	return func(addr netip.Addr) verdict {
		for i, bits := range mask.As16() {
			if (addr.As16()[i]^base.As16()[i])&bits != 0 {
				return decided(false)
			}
		}
		return decided(addr.Is4() == base.Is4())
	}
}

func (b *builder) parseWildcard(c *Client) (cause, remedy string) {
	pattern := strings.ReplaceAll(canonical(c.Name), "[!", "[^")
	if _, err := path.Match(pattern, ""); err != nil || !namePattern.MatchString(pattern) {
		return fmt.Sprintf("%+q is not a pattern for host names", c.Name), "use *, ? and closed classes such as [0-9]"
	}
	c.kind, c.rule = kindWildcard, b.names.wildcardRule(pattern)

	const byName = "%s is a pattern for host names, and matches no address"
	inner := strings.Trim(c.Name, "[]")
	if _, err := netip.ParseAddr(inner); err == nil {
		b.warnOf(c.Position, c.Name, "write "+inner+" without the brackets", byName)
	} else if numberPattern.MatchString(c.Name) || strings.Contains(c.Name, ":") {
		b.warnOf(c.Position, c.Name, "write "+networkFor(c.Name), byName)
	}
	return "", ""
}

// networkFor turns 10.50.* into 10.50.0.0/16.
func networkFor(pattern string) string {
	m := starredOctets.FindStringSubmatch(pattern)
	if m == nil {
		return "a network as ADDRESS/LENGTH"
	}
	octets := strings.Count(m[1], ".") + 1
	return fmt.Sprintf("%s%s/%d", m[1], strings.Repeat(".0", 4-octets), 8*octets)
}

// identity is equal for two spellings of the same clients.
func (c *Client) identity() string {
	switch {
	case c.network.IsValid() && c.kind == kindHost:
		return c.network.Addr().String()
	case c.network.IsValid():
		return c.network.String()
	case c.kind == kindNetgroup:
		return c.Name
	}
	return strings.ToLower(c.Name)
}
