package portmap

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	nfs   oncrpc.ProgramNumber = 100003
	mount oncrpc.ProgramNumber = 100005
	nlm   oncrpc.ProgramNumber = 100021
	other oncrpc.ProgramNumber = 400000
)

var discard = slog.New(slog.DiscardHandler)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func addrs(texts ...string) (all []netip.AddrPort) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddrPort(text))
	}
	return all
}

// reserve returns a loopback port that refuses connections, and that only this
// test will listen on.
func reserve(t *testing.T) netip.AddrPort {
	t.Helper()
	for {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		t.Cleanup(func() { unix.Close(fd) })
		must(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback4.As4()}))
		must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
		name, err := unix.Getsockname(fd)
		must(t, err)
		at := netip.AddrPortFrom(loopback4, uint16(name.(*unix.SockaddrInet4).Port))
		if u, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(at)); err == nil {
			u.Close()
			return at
		}
	}
}

// newHost returns a host on which no port mapper runs.
func newHost(t *testing.T) host {
	return host{socket: filepath.Join(t.TempDir(), "sock"), port: reserve(t).Port()}
}

func (h host) addr() netip.AddrPort { return netip.AddrPortFrom(loopback4, h.port) }

// startRpcbind runs a port mapper with no services of its own.
func (h host) startRpcbind(t *testing.T) (stop func()) {
	t.Helper()
	shutdown, err := startBuiltin(nil, h.port, discard)
	must(t, err)
	stop = func() { must(t, shutdown(context.Background())) }
	t.Cleanup(stop)
	return stop
}

func (h host) start(t *testing.T, services ...Service) *Announcer {
	a := h.announce(t.Context(), services, nil, 10*time.Millisecond)
	t.Cleanup(func() { _ = a.Shutdown(context.Background()) }) // the tests that care call it first
	return a
}

func (h host) client(t *testing.T, network string) client {
	t.Helper()
	conn, err := net.Dial(network, h.addr().String())
	must(t, err)
	c := newClient(conn)
	t.Cleanup(func() { c.Close() })
	return c
}

// wantPort checks where version 3 of a program is registered for TCP. A zero want
// means nowhere.
func (h host) wantPort(t *testing.T, prog oncrpc.ProgramNumber, want netip.AddrPort) {
	t.Helper()
	got, err := getPort(t.Context(), h.addr(), key{prog, 3, tcp4})
	if err != nil || got != want.Port() {
		t.Errorf("program %d is on port %d, %v; want %d", prog, got, err, want.Port())
	}
}

// serveNull answers NULL for version 3 of some programs.
func serveNull(t *testing.T, at netip.AddrPort, numbers ...oncrpc.ProgramNumber) (stop func()) {
	t.Helper()
	var programs []oncrpc.Program
	for _, n := range numbers {
		programs = append(programs, oncrpc.Program{Number: n, Version: 3, Procedures: []oncrpc.Procedure{oncrpc.Null()}})
	}
	return serve(t, at, programs)
}

func serve(t *testing.T, at netip.AddrPort, programs []oncrpc.Program) (stop func()) {
	t.Helper()
	l, err := net.Listen("tcp4", at.String())
	must(t, err)
	s := oncrpc.NewServer(oncrpc.MuxConfig{CacheEntries: 1}.NewMux(programs...), oncrpc.ServerConfig{})
	done := make(chan struct{})
	go func() { _ = s.Serve(l); close(done) }()
	stop = func() { must(t, s.Shutdown(context.Background())); <-done }
	t.Cleanup(stop)
	return stop
}

// servicesAt are those of a file server, on TCP.
func servicesAt(at netip.AddrPort) []Service {
	tcp := []netip.AddrPort{at}
	return []Service{
		{Name: "mount", Program: mount, Version: 3, TCP: tcp},
		{Name: "nfs", Program: nfs, Version: 3, TCP: tcp},
		{Name: "nlm", Program: nlm, Version: 3, TCP: tcp, OnTCP: Yields},
	}
}

func awaitStatus(t *testing.T, a *Announcer, mode Mode, problems int) {
	t.Helper()
	wait.Eventually(t, fmt.Sprintf("the mode is %d with %d problems", mode, problems), func() bool {
		s := a.Status()
		return s.Mode == mode && len(s.Problems) == problems
	})
}

func wantEqual[T comparable](t *testing.T, what string, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
