package portmap

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var nowhere netip.AddrPort

func wantProblem(t *testing.T, a *Announcer, mode Mode, text string) {
	t.Helper()
	if s := a.Status(); s.Mode != mode || len(s.Problems) != 1 || !strings.Contains(s.Problems[0], text) {
		t.Errorf("status is %+v, want %v with a problem that says %q", s, mode, text)
	}
}

func (h host) set(t *testing.T, prog oncrpc.ProgramNumber, at netip.AddrPort) {
	t.Helper()
	must(t, h.client(t, "tcp").change(t.Context(), procSet, binding{key: key{prog, 3, tcp4}, address: universal(at)}))
}

func TestServesWithoutRpcbind(t *testing.T) {
	h, tcp, udp := newHost(t), reserve(t), reserve(t)
	a := h.start(t, Service{Program: mount, Version: 3, TCP: []netip.AddrPort{tcp}, UDP: []netip.AddrPort{udp}})
	awaitStatus(t, a, Serving, 0)
	for transport, want := range map[oncrpc.Transport]netip.AddrPort{oncrpc.TCP: tcp, oncrpc.UDP: udp} {
		if got, err := GetPort(t.Context(), h.addr(), mount, 3, transport); err != nil || got != want.Port() {
			t.Errorf("%v: port %d, %v; want %d", transport, got, err, want.Port())
		}
		if _, err := GetPort(t.Context(), h.addr(), other, 1, transport); !errors.Is(err, ErrNotRegistered) {
			t.Errorf("%v: an unknown program gives %v", transport, err)
		}
	}
	must(t, a.Shutdown(t.Context()))
	h.startRpcbind(t) // the port is free again
}

func TestRegistersAndWithdraws(t *testing.T) {
	h, at, neighbour := newHost(t), reserve(t), reserve(t)
	h.startRpcbind(t)
	h.set(t, other, neighbour)
	a := h.start(t, servicesAt(at)...)
	awaitStatus(t, a, Registered, 0)
	h.wantPort(t, nfs, at)
	h.wantPort(t, nlm, at)
	must(t, a.Shutdown(t.Context()))
	h.wantPort(t, nfs, nowhere)
	h.wantPort(t, other, neighbour)
}

// Without root no port is reserved, and the calls come from an ordinary one throughout.
func TestWithdrawsWhenReservedPortsAreBusy(t *testing.T) {
	h := newHost(t)
	h.startRpcbind(t)
	a := h.start(t, servicesAt(reserve(t))...)
	for port := lowestReservedPort; port < reservedPorts; port++ {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
		defer unix.Close(fd)
		_ = unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback4.As4(), Port: port}) // or it is busy already
	}
	must(t, a.Shutdown(t.Context()))
	h.wantPort(t, nfs, nowhere)
}

func TestNeverDisplacesALiveServer(t *testing.T) {
	for name, start := range map[string]func(*testing.T, netip.AddrPort) (stop func()){
		"answering": func(t *testing.T, at netip.AddrPort) func() { return serveNull(t, at, nfs) },
		"too busy to answer": func(t *testing.T, at netip.AddrPort) func() {
			l, err := net.Listen("tcp4", at.String())
			must(t, err)
			return func() { l.Close() }
		},
	} {
		t.Run(name, func(t *testing.T) {
			h, theirs, ours := newHost(t), reserve(t), reserve(t)
			h.startRpcbind(t)
			stop := start(t, theirs)
			h.set(t, nfs, theirs)

			a := h.start(t, servicesAt(ours)...)
			wantProblem(t, a, Unannounced, "belongs to another running server")
			h.wantPort(t, mount, nowhere) // or clients would take our handles to it
			must(t, a.Shutdown(t.Context()))
			h.wantPort(t, nfs, theirs)

			a = h.start(t, servicesAt(ours)...)
			stop()
			awaitStatus(t, a, Registered, 0)
			h.wantPort(t, nfs, ours)
		})
	}
}

func TestReplacesWhatADeadServerLeft(t *testing.T) {
	h, closed, reused, ours := newHost(t), reserve(t), reserve(t), reserve(t)
	h.startRpcbind(t)
	serveNull(t, reused, other)
	h.set(t, nfs, closed)
	h.set(t, mount, reused)
	h.set(t, nlm, ours)
	if s := h.start(t, servicesAt(ours)...).Status(); s.Mode != Registered || len(s.Problems) > 0 {
		t.Errorf("status is %+v", s)
	}
	h.wantPort(t, nfs, ours)
	h.wantPort(t, mount, ours)
}

func TestGoesOnWithoutAServiceThatYields(t *testing.T) {
	h, kernel, ours := newHost(t), reserve(t), reserve(t)
	h.startRpcbind(t)
	serveNull(t, kernel, nlm)
	h.set(t, nlm, kernel)
	a := h.start(t, servicesAt(ours)...)
	awaitStatus(t, a, Registered, 0)
	h.wantPort(t, nfs, ours)
	must(t, a.Shutdown(t.Context()))
	h.wantPort(t, nlm, kernel)
}

func TestRegistersAgainAfterRpcbindRestarts(t *testing.T) {
	h, ours := newHost(t), reserve(t)
	stop := h.startRpcbind(t)
	a := h.start(t, servicesAt(ours)...)
	stop()
	awaitStatus(t, a, Unannounced, 1)
	h.startRpcbind(t)
	awaitStatus(t, a, Registered, 0)
	h.wantPort(t, nfs, ours)
}

func TestPortHeldByAnotherProgram(t *testing.T) {
	h := newHost(t)
	serveNull(t, h.addr(), other)
	wantProblem(t, h.start(t, servicesAt(reserve(t))...), Unannounced, "does not answer as rpcbind")
}

func TestPortHalfTakenIsLeftFree(t *testing.T) {
	h := newHost(t)
	u, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(h.addr()))
	must(t, err)
	a := h.start(t, servicesAt(reserve(t))...)
	wantProblem(t, a, Unannounced, "its port cannot be served")
	u.Close()
	h.startRpcbind(t)
	awaitStatus(t, a, Registered, 0)
}

func TestDeclinedRegistration(t *testing.T) {
	h := newHost(t)
	programs := new(registry).programs()
	programs[1].Procedures[procSet].Handler = change(func(b binding, _ bool) bool { return b.program != nfs })
	serve(t, h.addr(), programs)
	wantProblem(t, h.start(t, servicesAt(reserve(t))...), Unannounced, "rpcinfo -d 100003 3")
}

func TestPrefersTheUnixSocket(t *testing.T) {
	h, ours := newHost(t), reserve(t)
	l, err := net.Listen("unix", h.socket)
	must(t, err)
	var relays sync.WaitGroup
	var visits atomic.Int32
	t.Cleanup(func() { l.Close(); relays.Wait() })
	relays.Go(func() {
		for in, err := l.Accept(); err == nil; in, err = l.Accept() {
			visits.Add(1)
			if out, err := net.Dial("tcp", h.addr().String()); err == nil {
				relays.Go(func() { _, _ = io.Copy(in, out); in.Close() })
				relays.Go(func() { _, _ = io.Copy(out, in); out.Close() })
			}
		}
	})

	// With its port closed, the socket is that of another network namespace.
	a := h.start(t, servicesAt(ours)...)
	awaitStatus(t, a, Serving, 0)
	must(t, a.Shutdown(t.Context()))
	before := visits.Load()
	h.startRpcbind(t)
	awaitStatus(t, h.start(t, servicesAt(ours)...), Registered, 0)
	if before != 0 || visits.Load() == 0 {
		t.Errorf("%d visits to the socket without rpcbind, and %d with", before, visits.Load())
	}
}

func TestAddressesAnnounced(t *testing.T) {
	for _, tc := range []struct{ listeners, registrations, builtin []string }{
		{[]string{"0.0.0.0:2049", "[::]:2049"}, []string{"tcp 0.0.0.0.8.1", "tcp6 ::.8.1"}, []string{"0.0.0.0", "::"}},
		{[]string{"[::]:2049"}, []string{"tcp6 ::.8.1"}, []string{"::", "127.0.0.1"}},
		{[]string{"0.0.0.0:2049", "[::1]:2049"}, []string{"tcp 0.0.0.0.8.1", "tcp6 ::1.8.1"}, []string{"0.0.0.0", "::1"}},
		{[]string{"[::ffff:192.0.2.1]:2049"}, []string{"tcp 192.0.2.1.8.1"}, []string{"192.0.2.1", "127.0.0.1"}},
		{[]string{"192.0.2.1:2049", "127.0.0.1:2049"}, []string{"tcp 0.0.0.0.8.1"}, []string{"192.0.2.1", "127.0.0.1"}},
	} {
		services := []Service{{Program: nfs, Version: 3, TCP: addrs(tc.listeners...)}}
		var registrations, builtin []string
		for _, o := range registrationsOf(services) {
			registrations = append(registrations, string(o.netid)+" "+o.binding().address)
		}
		for _, a := range builtinAddresses(services) {
			builtin = append(builtin, a.String())
		}
		wantEqual(t, "registrations", registrations, tc.registrations...)
		wantEqual(t, "addresses of the built-in one", builtin, tc.builtin...)
	}
}

// rpcbind lets any user register longer strings than the built-in one does.
func TestLongEntryOfAnotherProgram(t *testing.T) {
	h, ours := newHost(t), reserve(t)
	r := &registry{others: []binding{{key{other, 1, "local"}, strings.Repeat("/long", 100), ownerUnknown}}}
	serve(t, h.addr(), r.programs())
	if s := h.start(t, servicesAt(ours)...).Status(); s.Mode != Registered {
		t.Fatalf("the status is %+v", s)
	}
	h.wantPort(t, nfs, ours)
}

func TestBuiltinLeavesDescriptorsToTheServer(t *testing.T) {
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	h := newHost(t)
	func() {
		must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: limit.Max}))
		defer func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
		h.startRpcbind(t)
	}()
	served := 0
	for range 64 {
		if _, err := h.client(t, "tcp").call(t.Context(), version2, procNull, nil); err == nil {
			served++
		}
	}
	if served == 0 || served > 16 {
		t.Errorf("one address holds %d of 256 descriptors", served)
	}
}
