package portmap

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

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

// startBuiltin serves the port mapper's port on a host that has no rpcbind. It has no
// Unix socket: the C library and the kernel both fall back to loopback.
func startBuiltin(services []Service, port uint16, log *slog.Logger) (shutdown func(context.Context) error, err error) {
	var bound []netip.AddrPort
	for _, addr := range builtinAddresses(services) {
		bound = append(bound, netip.AddrPortFrom(addr, port))
	}
	var self []Service
	for _, v := range []oncrpc.Version{version4, version3, version2} {
		self = append(self, Service{Name: "portmap", Program: program, Version: v, TCP: bound, UDP: bound})
	}
	own := slices.DeleteFunc(registrationsOf(self), func(reg registration) bool { return reg.version == version2 && reg.netid.is6() })
	r := &registry{own: append(own, registrationsOf(services)...)}
	conns := builtinConns()
	// Anyone may connect here, so each gets little. The kernel keeps a connection
	// open for its registrations, and opens another if that one is closed.
	return Serve(oncrpc.MuxConfig{Logger: log, CacheEntries: 1}.NewMux(r.programs()...), oncrpc.ServerConfig{
		Logger: log, MaxConns: conns, MaxConnsPerAddress: min(128, conns/2),
		MaxCalls: 4, MaxRecord: 8 << 10, BulkMemory: 16 << 20, IdleTimeout: 30 * time.Second,
	}, func(err error) { log.Error("the port mapper stopped listening", "error", err) }, bound...)
}

// Serve serves mux on TCP and UDP at all of addrs, or at none, until shutdown is called.
// failed hears of a socket that stops before that.
func Serve(mux *oncrpc.Mux, cfg oncrpc.ServerConfig, failed func(error), addrs ...netip.AddrPort) (shutdown func(context.Context) error, err error) {
	server := oncrpc.NewServer(mux, cfg)
	var serving sync.WaitGroup
	serve := func(run func() error) {
		serving.Go(func() {
			if err := run(); !errors.Is(err, oncrpc.ErrServerClosed) {
				failed(err)
			}
		})
	}
	shutdown = func(ctx context.Context) error {
		defer serving.Wait()
		return server.Shutdown(ctx)
	}
	for _, at := range addrs {
		family := "6"
		if at.Addr().Is4() {
			family = "4"
		}
		stream, err := net.ListenTCP("tcp"+family, net.TCPAddrFromAddrPort(at))
		if err != nil {
			return nil, errors.Join(err, shutdown(context.Background()))
		}
		serve(func() error { return server.Serve(stream) })
		datagrams, err := net.ListenUDP("udp"+family, net.UDPAddrFromAddrPort(at))
		if err != nil {
			return nil, errors.Join(err, shutdown(context.Background()))
		}
		serve(func() error { return server.ServeUDP(datagrams) })
	}
	return shutdown, nil
}
