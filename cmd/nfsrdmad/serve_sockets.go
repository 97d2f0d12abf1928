package main

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A socketService is the TCP and UDP side of the daemon.
type socketService struct {
	log       *slog.Logger
	tcp, udp  *oncrpc.Server
	listeners []*net.TCPListener
	datagrams []*net.UDPConn
	// bound is where it listens on TCP, and boundUDP on UDP, unless the port is taken there.
	bound, boundUDP []netip.AddrPort
	// mountTCP and mountUDP are the same for MOUNT's own port, if it has one.
	mountTCP, mountUDP []netip.AddrPort
}

// newSocketService binds the TCP port for all, and the same port on UDP for small.
// MOUNT's own port is one more way to the same two servers, and shares their limits.
func newSocketService(o *serveOptions, log *slog.Logger, all, small *oncrpc.Mux, admit func(oncrpc.Origin) oncrpc.Admission) (*socketService, error) {
	cfg := oncrpc.ServerConfig{
		Logger: log, Admit: admit,
		MaxConns: o.maxConns, MaxConnsPerAddress: o.maxConnsPerAddress,
		MaxCalls: o.credits, BulkMemory: o.bulkMiB * mebibyte,
		StallTimeout: o.stallTimeout, IdleTimeout: o.idleTimeout,
	}
	s := &socketService{log: log, tcp: oncrpc.NewServer(all, cfg), udp: oncrpc.NewServer(small, cfg)}
	var err error
	if s.bound, s.boundUDP, err = s.open(binding{addrs: o.listen, port: o.tcpPort, flag: "--tcp-port"}, "MOUNT and file locks are served on TCP only, so clients' restarts may go unnoticed"); err != nil {
		return nil, err
	}
	if o.flags.Changed("mount-port") && o.mountPort != s.bound[0].Port() {
		if s.mountTCP, s.mountUDP, err = s.open(binding{addrs: o.listen, port: o.mountPort, flag: "--mount-port"}, "MOUNT's own port is served on TCP only"); err != nil {
			return nil, err
		}
		log.Info("MOUNT has a port of its own", "port", s.mountTCP[0].Port())
	}
	return s, nil
}

// open binds a port on TCP and on UDP. If only the latter fails, it logs withoutUDP.
func (s *socketService) open(b binding, withoutUDP string) (tcp, udp []netip.AddrPort, err error) {
	b.what = "TCP"
	listeners, tcp, err := bind(b, listenTCP)
	if err != nil {
		return nil, nil, err
	}
	b.port, b.what = tcp[0].Port(), "UDP"
	datagrams, udp, err := bind(b, listenUDP)
	if err != nil {
		s.log.Warn(withoutUDP, "reason", err.Error())
	}
	s.listeners, s.datagrams = append(s.listeners, listeners...), append(s.datagrams, datagrams...)
	return tcp, udp, nil
}

// services lists the programs that are served on TCP only, and those on UDP too.
func (s *socketService) services(tcpOnly, both []oncrpc.Program) []portmap.Service {
	var services []portmap.Service
	add := func(programs []oncrpc.Program, udp []netip.AddrPort) {
		for _, p := range programs {
			service := portmap.Service{Name: p.Name, Program: p.Number, Version: p.Version, TCP: s.bound, UDP: udp}
			if p.Number == nfsproto.MountProgram && s.mountTCP != nil {
				// The port mapper gets the first port, and knows the other for this server's.
				service.TCP, service.UDP = slices.Concat(s.mountTCP, s.bound), slices.Concat(s.mountUDP, udp)
			}
			services = append(services, service)
		}
	}
	add(tcpOnly, nil)
	add(both, s.boundUDP)
	return services
}

// run serves until both servers are shut down.
func (s *socketService) run() {
	report := func(err error) {
		if !errors.Is(err, oncrpc.ErrServerClosed) {
			s.log.Error("a listener failed", "reason", err.Error())
		}
	}
	var serving sync.WaitGroup
	for _, l := range s.listeners {
		serving.Go(func() { report(s.tcp.Serve(l)) })
	}
	for _, conn := range s.datagrams {
		serving.Go(func() { report(s.udp.ServeUDP(conn)) })
	}
	serving.Wait()
}
