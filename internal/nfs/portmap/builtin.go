package portmap

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A builtinServer serves the port mapper's port on a host that has no rpcbind. It has no
// Unix socket: the C library and the kernel both fall back to loopback.
type builtinServer struct {
	server  *oncrpc.Server
	serving sync.WaitGroup
}

var loopback4 = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// builtinAddresses are those of the services, and loopback for local programs.
func builtinAddresses(services []Service) []netip.Addr {
	var all []netip.Addr
	for _, s := range services {
		for _, l := range slices.Concat(s.TCP, s.UDP) {
			all = append(all, l.Addr().Unmap())
		}
	}
	all = append(all, loopback4)
	var needed []netip.Addr
	for _, addr := range all {
		wider := func(other netip.Addr) bool { return other != addr && other.IsUnspecified() && covers(other, addr) }
		if !slices.Contains(needed, addr) && !slices.ContainsFunc(all, wider) {
			needed = append(needed, addr)
		}
	}
	return needed
}

// builtinConns keeps other hosts from using up the descriptors that files need.
func builtinConns() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return oncrpc.DefaultMaxConns
	}
	return int(min(max(limit.Cur/16, 8), oncrpc.DefaultMaxConns))
}

func startBuiltin(services []Service, port uint16, log *slog.Logger) (*builtinServer, error) {
	var (
		streams   []net.Listener
		datagrams []*net.UDPConn
		opened    []io.Closer
		bound     []netip.AddrPort
	)
	fail := func(err error) (*builtinServer, error) {
		for _, c := range opened {
			c.Close()
		}
		return nil, err
	}
	for _, addr := range builtinAddresses(services) {
		at, family := netip.AddrPortFrom(addr, port), "6"
		if addr.Is4() {
			family = "4"
		}
		l, err := net.ListenTCP("tcp"+family, net.TCPAddrFromAddrPort(at))
		if err != nil {
			return fail(err)
		}
		streams, opened = append(streams, l), append(opened, l)
		u, err := net.ListenUDP("udp"+family, net.UDPAddrFromAddrPort(at))
		if err != nil {
			return fail(err)
		}
		datagrams, opened, bound = append(datagrams, u), append(opened, u), append(bound, at)
	}

	var self []Service
	for _, v := range []oncrpc.Version{version4, version3, version2} {
		self = append(self, Service{Name: "portmap", Program: program, Version: v, TCP: bound, UDP: bound})
	}
	own := slices.DeleteFunc(registrationsOf(self), func(reg registration) bool { return reg.version == version2 && reg.netid.is6() })
	r := &registry{own: append(own, registrationsOf(services)...)}
	conns := builtinConns()
	s := &builtinServer{server: oncrpc.NewServer(
		oncrpc.MuxConfig{Logger: log, CacheEntries: 1}.NewMux(r.programs()...),
		// Anyone may connect here, so each gets little. The kernel keeps a connection
		// open for its registrations, and opens another if that one is closed.
		oncrpc.ServerConfig{
			Logger: log, MaxConns: conns, MaxConnsPerAddress: min(128, conns/2),
			MaxCalls: 4, MaxRecord: 8 << 10, BulkMemory: 16 << 20, IdleTimeout: 30 * time.Second,
		},
	)}
	serve := func(run func() error) {
		s.serving.Go(func() {
			if err := run(); !errors.Is(err, oncrpc.ErrServerClosed) {
				log.Error("the port mapper stopped listening", "error", err)
			}
		})
	}
	for i := range streams {
		serve(func() error { return s.server.Serve(streams[i]) })
		serve(func() error { return s.server.ServeUDP(datagrams[i]) })
	}
	return s, nil
}

func (s *builtinServer) shutdown(ctx context.Context) error {
	err := s.server.Shutdown(ctx)
	s.serving.Wait()
	return err
}
