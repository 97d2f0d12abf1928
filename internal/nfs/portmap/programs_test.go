package portmap

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// words decodes hex, with spaces for the reader.
func words(t *testing.T, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	must(t, err)
	return b
}

func from(transport oncrpc.Transport, peer string) oncrpc.Origin {
	o := oncrpc.Origin{Transport: transport, Peer: netip.MustParseAddrPort(peer), Local: netip.MustParseAddrPort("192.0.2.1:111")}
	if o.Peer.Addr().Is6() {
		o.Local = netip.MustParseAddrPort("[2001:db8::1]:111")
	}
	return o
}

var (
	localRoot = from(oncrpc.TCP, "127.0.0.1:700")
	localUser = from(oncrpc.TCP, "127.0.0.1:40000")
	remoteTCP = from(oncrpc.TCP, "192.0.2.9:700")
	remoteUDP = from(oncrpc.UDP, "192.0.2.9:700")
	remoteSix = from(oncrpc.TCP, "[2001:db8::9]:700")
)

func fileServer() *registry {
	everywhere := addrs("0.0.0.0:2049", "[::]:2049")
	return &registry{own: registrationsOf([]Service{
		{Program: nfs, Version: 3, TCP: everywhere},
		{Program: mount, Version: 3, TCP: everywhere[:1], UDP: addrs("0.0.0.0:2050")},
		{Program: nlm, Version: 4, TCP: everywhere[:1], OnTCP: Yields},
	})}
}

// run calls a handler, and checks that it keeps to the room that it declared.
func (r *registry) run(t *testing.T, origin oncrpc.Origin, vers oncrpc.Version, proc oncrpc.ProcedureNumber, args []byte) ([]byte, error) {
	t.Helper()
	procedures := r.programs()[vers-version2].Procedures
	if int(proc) >= len(procedures) || procedures[proc].Handler == nil {
		return nil, oncrpc.ProcUnavail
	}
	var reply oncrpc.Reply
	err := procedures[proc].Handler.ServeRPC(&oncrpc.Call{Origin: origin, Args: args}, &reply)
	if len(reply.Results) > procedures[proc].MaxResults {
		t.Fatalf("%s gave %d bytes, and declared %d", procedures[proc].Name, len(reply.Results), procedures[proc].MaxResults)
	}
	return reply.Results, err
}

// changes reports whether SET or UNSET of version 4 succeeds.
func (r *registry) changes(t *testing.T, origin oncrpc.Origin, proc oncrpc.ProcedureNumber, k key, address string) bool {
	t.Helper()
	results, err := r.run(t, origin, version4, proc, xdr.Append(nil, &binding{key: k, address: address, owner: ownerRoot}))
	d := xdr.NewDecoder(results)
	return err == nil && d.Bool()
}

// The bytes here are worked out from RFC 1833, and not by this package's codec.
func TestWire(t *testing.T) {
	const (
		tcp, udp  = " 00000003 74637000", " 00000003 75647000"
		noStrings = " 00000000 00000000"
		at2049    = " 0000000d 3139322e 302e322e 312e382e 31000000" // 192.0.2.1.8.1
		at2050    = " 0000000d 3139322e 302e322e 312e382e 32000000"
		inet      = " 00000004 696e6574"
	)
	for name, tc := range map[string]struct {
		origin     oncrpc.Origin
		vers       oncrpc.Version
		proc       oncrpc.ProcedureNumber
		args, want string
		err        error
	}{
		"GETPORT":                   {remoteUDP, 2, 3, "000186a3 00000003 00000006 00000000", "00000801", nil},
		"GETPORT for UDP":           {remoteTCP, 2, 3, "000186a5 00000003 00000011 00000000", "00000802", nil},
		"GETPORT, not on UDP":       {remoteTCP, 2, 3, "000186a3 00000003 00000011 00000000", "00000000", nil},
		"GETPORT, another version":  {remoteTCP, 2, 3, "000186a3 00000004 00000006 00000000", "00000801", nil},
		"GETPORT, unknown protocol": {remoteTCP, 2, 3, "000186a3 00000003 00000084 00000000", "00000000", nil},
		"GETPORT, cut short":        {remoteTCP, 2, 3, "000186a3 00000003", "", oncrpc.GarbageArgs},
		"DUMP": {remoteTCP, 2, 4, "", "00000001 000186a3 00000003 00000006 00000801 00000001 000186a5 00000003 00000006 00000801" +
			"00000001 000186a5 00000003 00000011 00000802 00000001 000186b5 00000004 00000006 00000801 00000000", nil},
		"GETADDR":                    {remoteTCP, 3, 3, "000186a3 00000003" + tcp + noStrings, at2049, nil},
		"GETADDR follows the call":   {remoteUDP, 4, 3, "000186a5 00000003" + tcp + noStrings, at2050, nil},
		"GETADDR on IPv6":            {remoteSix, 4, 3, "000186a3 00000003 00000004 74637036" + noStrings, "0000000f 32303031 3a646238 3a3a312e 382e3100", nil},
		"GETADDR, not on IPv6":       {remoteSix, 4, 3, "000186a5 00000003 00000004 74637036" + noStrings, "00000000", nil},
		"GETADDR, endless string":    {remoteTCP, 3, 3, "000186a3 00000003 ffffffff", "", oncrpc.GarbageArgs},
		"GETVERSADDR":                {remoteTCP, 4, 9, "000186a3 00000003" + tcp + noStrings, at2049, nil},
		"GETVERSADDR is exact":       {remoteTCP, 4, 9, "000186a3 00000004" + tcp + noStrings, "00000000", nil},
		"GETVERSADDR is version 4's": {remoteTCP, 3, 9, "", "", oncrpc.ProcUnavail},
		"GETADDRLIST": {remoteTCP, 4, 11, "000186a5 00000003" + tcp + noStrings,
			"00000001" + at2049 + tcp + "00000003" + inet + tcp + "00000001" + at2050 + udp + "00000001" + inet + udp + "00000000", nil},
		"CALLIT is silent on UDP":  {remoteUDP, 2, 5, "", "", oncrpc.ErrNoReply},
		"CALLIT":                   {remoteTCP, 3, 5, "", "", oncrpc.ProcUnavail},
		"no DUMP to a datagram":    {remoteUDP, 2, 4, "", "", oncrpc.AuthTooWeak},
		"nor one of version 4":     {remoteUDP, 4, 4, "", "", oncrpc.AuthTooWeak},
		"no SET from another host": {remoteTCP, 2, 1, "00061a80 00000001 00000006 00000400", "", oncrpc.AuthTooWeak},
		"nor UNSET":                {remoteSix, 3, 2, "000186b5 00000004" + tcp + noStrings, "", oncrpc.AuthTooWeak},
		"SET":                      {localUser, 2, 1, "00061a80 00000001 00000006 00000400", "00000001", nil},
		"SET of too large a port":  {localRoot, 2, 1, "00061a80 00000001 00000006 00010400", "00000000", nil},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := fileServer().run(t, tc.origin, tc.vers, tc.proc, words(t, tc.args))
			if !errors.Is(err, tc.err) || err == nil && string(got) != string(words(t, tc.want)) {
				t.Errorf("got %x, %v; want %s, %v", got, err, tc.want, tc.err)
			}
		})
	}
}

func TestEveryVersionOnBothTransports(t *testing.T) {
	for _, network := range []string{"tcp", "udp"} {
		h := newHost(t)
		h.startRpcbind(t)
		c, ctx := h.client(t, network), t.Context()
		k := key{other, 1, netid(network)}
		p := protocolFor[k.netid]
		m := mapping{other, 1, p, 1025}
		for vers, args := range map[oncrpc.Version][]byte{
			version2: xdr.Append(nil, &m),
			version3: xdr.Append(nil, &binding{key: k, address: "0.0.0.0.4.1"}),
			version4: xdr.Append(nil, &binding{key: k, address: "0.0.0.0.4.1"}),
		} {
			for _, step := range []struct {
				proc oncrpc.ProcedureNumber
				port uint16
			}{{procSet, 1025}, {procUnset, 0}} {
				d, err := c.call(ctx, vers, step.proc, args)
				if err != nil || !d.Bool() {
					t.Fatalf("%s: procedure %d of version %d failed: %v", network, step.proc, vers, err)
				}
				old, err1 := c.getPort(ctx, m)
				recent, err2 := c.getAddress(ctx, k)
				all, err3 := c.dump(ctx)
				must(t, errors.Join(err1, err2, err3))
				if old != step.port || recent != step.port || (all[k].address != "") != (step.port != 0) {
					t.Errorf("%s, version %d: ports %d and %d, and %q in the dump; want %d", network, vers, old, recent, all[k].address, step.port)
				}
			}
		}
		if port, err := c.getPort(ctx, mapping{program, version4, p, 0}); err != nil || port != h.port {
			t.Errorf("%s: the port mapper lists itself on %d, %v", network, port, err)
		}
		d, err := c.call(ctx, version3, procGetTime, nil)
		if err != nil || time.Since(time.Unix(int64(d.Uint32()), 0)).Abs() > time.Hour {
			t.Errorf("%s: GETTIME is wrong: %v", network, err)
		}
		if _, err := c.call(ctx, 5, procNull, nil); !errors.Is(err, oncrpc.MismatchError{Low: 2, High: 4}) {
			t.Errorf("%s: version 5 gives %v", network, err)
		}
	}
}

func TestWhoMayChangeWhat(t *testing.T) {
	const here, there, ours = "0.0.0.0.4.1", "0.0.0.0.4.2", "0.0.0.0.8.1"
	r := fileServer()
	files, locks, third := key{nfs, 3, tcp4}, key{nlm, 4, tcp4}, key{other, 1, tcp4}
	for i, step := range []struct {
		who            oncrpc.Origin
		proc           oncrpc.ProcedureNumber
		k              key
		address        string
		ok             bool
		thenRegistered string
	}{
		{localRoot, procSet, files, here, false, ours},
		{localRoot, procUnset, files, "", false, ours},
		{localUser, procSet, key{nfs, 4, udp4}, here, false, ""},
		{localUser, procUnset, locks, "", false, ours},
		{localUser, procSet, locks, here, false, ours},
		// The kernel's lock manager comes and goes.
		{localRoot, procUnset, locks, "", true, ours},
		{localRoot, procSet, locks, here, true, here},
		{localUser, procUnset, locks, "", false, here},
		{localRoot, procUnset, locks, "", true, ours},

		{localRoot, procSet, third, "nonsense", false, ""},
		{localRoot, procSet, third, "::1.4.1", false, ""},
		{localRoot, procSet, third, here, true, here},
		{localRoot, procSet, third, here, true, here},
		{localRoot, procSet, third, there, false, here},
		{localUser, procUnset, third, "", false, here},
		{localRoot, procUnset, third, "", true, ""},
		{localUser, procSet, third, there, true, there},
		{localUser, procUnset, third, "", true, ""},
	} {
		if ok := r.changes(t, step.who, step.proc, step.k, step.address); ok != step.ok || r.find(step.k, true) != step.thenRegistered {
			t.Fatalf("step %d gives %v and leaves %q, want %+v", i, ok, r.find(step.k, true), step)
		}
	}
}

func TestTableIsBoundedAndKeepsRoomForRoot(t *testing.T) {
	r, long := fileServer(), strings.Repeat("x", maxString)
	next := other
	for _, who := range []oncrpc.Origin{localUser, localRoot} {
		start := next
		for next < other+2*maxBindings && r.changes(t, who, procSet, key{next, 1, netid(long)}, long) {
			next++
		}
		if next-start != maxBindings/2 {
			t.Errorf("%v made %d registrations", who.Peer, next-start)
		}
	}
	_, err := r.run(t, remoteTCP, version4, procDump, nil)
	must(t, err)
}

// FuzzCall checks that no call, from anyone, moves the services that do not yield,
// and that a call which fails, or comes from another host, changes nothing.
func FuzzCall(f *testing.F) {
	f.Add(uint8(0), uint8(0), uint8(procSet), xdr.Append(nil, &mapping{other, 1, protocolTCP, 9}))
	f.Add(uint8(0), uint8(1), uint8(procUnset), xdr.Append(nil, &binding{key: key{nfs, 3, ""}}))
	f.Add(uint8(1), uint8(2), uint8(procSet), xdr.Append(nil, &binding{key{other, 1, tcp6}, "::1.1.1", "x"}))
	f.Add(uint8(2), uint8(2), uint8(procGetAddressList), xdr.Append(nil, &binding{key: key{mount, 3, udp4}}))
	f.Fuzz(func(t *testing.T, who, vers, proc uint8, args []byte) {
		origins := []oncrpc.Origin{localRoot, localUser, remoteTCP, remoteUDP, remoteSix}
		r, origin := fileServer(), origins[int(who)%len(origins)]
		_, err := r.run(t, origin, version2+oncrpc.Version(vers%3), oncrpc.ProcedureNumber(proc%13), args)
		if (err != nil || !origin.Peer.Addr().IsLoopback()) && len(r.others) > 0 {
			t.Errorf("registered %v with the error %v", r.others, err)
		}
		if got := r.find(key{nfs, 3, tcp4}, false); got != "0.0.0.0.8.1" {
			t.Errorf("NFS is now at %q", got)
		}
	})
}

func FuzzUniversalAddress(f *testing.F) {
	for _, seed := range []string{"192.0.2.1.8.1", "::.0.111", "fe80::1%eth0.255.255", "1.2.3.4.256.0", ".", "/run/rpcbind.sock"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if a, ok := parseUniversal(text); ok {
			if again, _ := parseUniversal(universal(a)); again != a {
				t.Errorf("%q is %v, and then %v", text, a, again)
			}
		}
	})
}
