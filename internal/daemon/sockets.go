package daemon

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
	// main serves every program. mount is empty unless MOUNT has a port of its own,
	// which is one more way to the same two servers, and shares their limits.
	main, mount socketPort
}

// A socketPort is the addresses of one port. udp is empty if the port is taken there,
// or without NFSv3.
type socketPort struct{ tcp, udp []netip.AddrPort }

func newSocketService(c *Config, tcp, udp *oncrpc.Mux, admit func(oncrpc.Origin) oncrpc.Admission) *socketService {
	cfg := oncrpc.ServerConfig{
		Logger: c.Logger, Admit: admit,
		MaxConns: c.MaxConns, MaxConnsPerAddress: c.MaxConnsPerAddress, Descriptors: c.connDescriptors,
		MaxCalls: c.Credits, BulkMemory: c.BulkMiB * mebibyte,
		StallTimeout: c.StallTimeout, IdleTimeout: c.IdleTimeout,
	}
	return &socketService{log: c.Logger, tcp: oncrpc.NewServer(tcp, cfg), udp: oncrpc.NewServer(udp, cfg)}
}

func (s *socketService) listen(c *Config) (err error) {
	if !c.Versions.Has(NFS3) { // UDP and MOUNT's own port serve only what goes with it
		s.listeners, s.main.tcp, err = bind(binding{addrs: c.Listen, port: c.TCPPort, what: "TCP", flag: "--tcp-port"}, listenTCP)
		return err
	}
	s.main, err = s.open(binding{addrs: c.Listen, port: c.TCPPort, flag: "--tcp-port"}, "MOUNT and the file locks of NFSv3 are served on TCP only, so clients' restarts may go unnoticed")
	if err != nil || c.MountPort == nil || *c.MountPort == s.main.tcp[0].Port() {
		return err
	}
	s.mount, err = s.open(binding{addrs: c.Listen, port: *c.MountPort, flag: "--mount-port"}, "MOUNT's own port is served on TCP only")
	if err == nil {
		s.log.Info("MOUNT has a port of its own", "port", s.mount.tcp[0].Port())
	}
	return err
}

// open binds a port on TCP and on UDP. If only the latter fails, it logs withoutUDP.
func (s *socketService) open(b binding, withoutUDP string) (socketPort, error) {
	b.what = "TCP"
	listeners, tcp, err := bind(b, listenTCP)
	if err != nil {
		return socketPort{}, err
	}
	b.port, b.what = tcp[0].Port(), "UDP"
	datagrams, udp, err := bind(b, listenUDP)
	if err != nil {
		s.log.Warn(withoutUDP, "reason", err.Error())
	}
	s.listeners, s.datagrams = append(s.listeners, listeners...), append(s.datagrams, datagrams...)
	return socketPort{tcp, udp}, nil
}

// services describes programs to a port mapper.
func (s *socketService) services(programs []oncrpc.Program, onUDP bool) (services []portmap.Service) {
	for _, p := range programs {
		at := s.main
		if p.Number == nfsproto.MountProgram {
			// The port mapper gets the first port, and knows the other for this server's.
			at = socketPort{slices.Concat(s.mount.tcp, at.tcp), slices.Concat(s.mount.udp, at.udp)}
		}
		if !onUDP {
			at.udp = nil
		}
		services = append(services, portmap.Service{Name: p.Name, Program: p.Number, Version: p.Version, TCP: at.tcp, UDP: at.udp})
	}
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

// close frees the ports of a service that has never run.
func (s *socketService) close() {
	closeAll(s.listeners)
	closeAll(s.datagrams)
}
