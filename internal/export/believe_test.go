package export_test

import (
	"net"
	"net/netip"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestWhomADirectoryBelieves(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a *(rw)", export.Config{})
	root := s.Mount(from(home), "a")
	// This socket is bound to no address, and must not vouch for another host's port.
	socket, err := net.ListenUDP("udp4", nil)
	exporttest.Must(t, err)
	defer socket.Close()
	port := socket.LocalAddr().(*net.UDPAddr).AddrPort().Port()

	here, there := netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("192.0.2.1")
	allow := func(addr netip.Addr) []netip.Prefix { return []netip.Prefix{netip.PrefixFrom(addr, 32)} }
	origin := func(transport oncrpc.Transport, addr netip.Addr, port uint16, device string) oncrpc.Origin {
		return oncrpc.Origin{Transport: transport, Peer: netip.AddrPortFrom(addr, port), Local: netip.AddrPortFrom(here, 2049), Device: device}
	}
	type options = exports.DirectoryOptions
	for name, tc := range map[string]struct {
		options  options
		origin   oncrpc.Origin
		believed bool
	}{
		"another host's root":            {options{Allow: allow(there)}, origin(oncrpc.TCP, there, 700, ""), true},
		"another host's user":            {options{Allow: allow(there)}, origin(oncrpc.TCP, there, port, ""), false},
		"another host's datagram":        {options{Allow: allow(there)}, origin(oncrpc.UDP, there, port, ""), false},
		"another host's user, insecure":  {options{Allow: allow(there), Insecure: true}, origin(oncrpc.TCP, there, port, ""), true},
		"another host's device":          {options{Allow: allow(there)}, origin(oncrpc.RDMA, there, port, "rxe0"), true},
		"this host's datagram":           {options{}, origin(oncrpc.UDP, here, port, ""), true},
		"this host's closed socket":      {options{}, origin(oncrpc.TCP, here, 700, ""), false},
		"this host's closed one, listed": {options{Allow: allow(here), Insecure: true}, origin(oncrpc.TCP, here, port, ""), false},
		"this host's device":             {options{Insecure: true}, origin(oncrpc.RDMA, here, port, "rxe0"), false},
		"this host's device, listed":     {options{Allow: allow(here)}, origin(oncrpc.RDMA, here, port, "rxe0"), true},
	} {
		t.Run(name, func(t *testing.T) {
			table, err := exports.ForDirectory(s.Path("a"), tc.options)
			exporttest.Must(t, err)
			exporttest.Must(t, s.Policy.SetTable(table))
			call := from(home)
			call.Origin = tc.origin
			wantCall, wantMount := nfsproto.ErrPerm, nfsproto.ErrAccess
			if tc.believed {
				wantCall, wantMount = nfsproto.OK, nfsproto.OK
			}
			if status, _ := try(t, s, call, root); status != wantCall {
				t.Errorf("a call gets %q, want %q", status, wantCall)
			}
			if _, status := tryMount(s, call, s.Path("a")); status != wantMount {
				t.Errorf("a mount gets %q, want %q", status, wantMount)
			}
		})
	}
}
