package daemon

import (
	"net/netip"
	"testing"
)

func TestHintHost(t *testing.T) {
	own := []hostAddress{
		{network: netip.MustParsePrefix("127.0.0.1/8")},
		{network: netip.MustParsePrefix("fe80::1/64")},
		{network: netip.MustParsePrefix("2001:db8::1/64")},
		{network: netip.MustParsePrefix("192.0.2.1/24")},
		{network: netip.MustParsePrefix("198.51.100.1/24"), rdma: true},
	}
	for _, test := range []struct {
		listen, allow string
		local, device bool
		want          string
	}{
		{"0.0.0.0", "127.0.0.1/32", true, false, "127.0.0.1"},
		{"0.0.0.0", "0.0.0.0/0", false, false, "192.0.2.1"},
		{"0.0.0.0", "198.51.100.7/32", false, false, "198.51.100.1"},
		{"0.0.0.0", "0.0.0.0/0", false, true, "198.51.100.1"},
		{"192.0.2.1", "0.0.0.0/0", false, true, "192.0.2.1"},
		{"::", "::/0", false, false, "2001:db8::1"},
	} {
		listen := []netip.AddrPort{netip.AddrPortFrom(netip.MustParseAddr(test.listen), 1)}
		if got := hintHost(own, listen, []netip.Prefix{netip.MustParsePrefix(test.allow)}, test.local, test.device); got.String() != test.want {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}
