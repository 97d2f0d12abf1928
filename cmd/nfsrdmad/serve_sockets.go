package main

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A socketService is the TCP and UDP side of the daemon.
type socketService struct {
	log       *slog.Logger
	tcp, udp  *oncrpc.Server
	listeners []*net.TCPListener
	datagrams []*net.UDPConn // empty if the port is taken on UDP
	// bound is where it listens on TCP, and boundUDP on UDP.
	bound, boundUDP []netip.AddrPort
}

// newSocketService binds the TCP port for all, and the same port on UDP for small.
func newSocketService(o *serveOptions, log *slog.Logger, all, small *oncrpc.Mux, admit func(oncrpc.Origin) oncrpc.Admission) (*socketService, error) {
	cfg := oncrpc.ServerConfig{
		Logger: log, Admit: admit,
		MaxConns: o.maxConns, MaxConnsPerAddress: o.maxConnsPerAddress,
		MaxCalls: o.credits, BulkMemory: o.bulkMiB * mebibyte,
		StallTimeout: o.stallTimeout, IdleTimeout: o.idleTimeout,
	}
	s := &socketService{log: log, tcp: oncrpc.NewServer(all, cfg), udp: oncrpc.NewServer(small, cfg)}
	b := binding{addrs: o.listen, port: o.tcpPort, what: "TCP", flag: "--tcp-port"}
	var err error
	if s.listeners, s.bound, err = bind(b, listenTCP); err != nil {
		return nil, err
	}
	b.port, b.what = s.bound[0].Port(), "UDP"
	if s.datagrams, s.boundUDP, err = bind(b, listenUDP); err != nil {
		log.Warn("MOUNT and file locks are served on TCP only, so clients' restarts may go unnoticed", "reason", err.Error())
	}
	return s, nil
}

// services lists the programs that are served on TCP only, and those on UDP too.
func (s *socketService) services(tcpOnly, both []oncrpc.Program) []portmap.Service {
	var services []portmap.Service
	add := func(programs []oncrpc.Program, udp []netip.AddrPort) {
		for _, p := range programs {
			services = append(services, portmap.Service{Name: p.Name, Program: p.Number, Version: p.Version, TCP: s.bound, UDP: udp})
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
