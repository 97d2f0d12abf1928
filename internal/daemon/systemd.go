package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// statusInterval is how often systemd's status line is brought up to date.
const statusInterval = time.Second

// NotifySystemd tells systemd that the server is ready, and keeps it informed until
// ctx ends. After that, stopping tells it that Shutdown follows.
func (d *Server) NotifySystemd(ctx context.Context) (stopping func()) {
	s := &supervisor{log: d.log, status: d.summary, check: d.checkSelf}
	s.ready(ctx)
	return s.stopping
}

// A supervisor is systemd, as a service of Type=notify sees it. Without systemd
// its methods do nothing. The variables that name it stay in the environment,
// and so survive the fresh start that drops capabilities.
type supervisor struct {
	log *slog.Logger
	// status describes the server in one line.
	status func() string
	// check fails, or never returns, if a restart would help the server.
	check func(context.Context) error

	running sync.WaitGroup
}

func (s *supervisor) notify(state string) (sent bool) {
	sent, err := systemd.SdNotify(false, state)
	if err != nil {
		s.log.Warn("cannot notify systemd", "reason", err.Error())
	}
	return sent
}

// ready says that the server listens, and keeps systemd informed until ctx ends.
func (s *supervisor) ready(ctx context.Context) {
	told := s.status()
	if !s.notify(systemd.SdNotifyReady + "\nSTATUS=" + told) {
		return
	}
	s.running.Go(func() {
		repeat(ctx, statusInterval, func() {
			if now := s.status(); now != told && s.notify("STATUS="+now) {
				told = now
			}
		})
	})
	limit, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		s.log.Warn("cannot serve systemd's watchdog", "reason", err.Error())
	}
	if limit > 0 {
		// One check may run out of time, and the next is still soon enough.
		period := limit / 5
		s.running.Go(func() { repeat(ctx, period, func() { s.feedWatchdog(ctx, period) }) })
	}
}

func (s *supervisor) feedWatchdog(ctx context.Context, timeout time.Duration) {
	checking, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := s.check(checking); err == nil {
		s.notify(systemd.SdNotifyWatchdog)
	} else if ctx.Err() == nil {
		s.log.Error("the server does not answer itself; if that lasts, systemd will restart it", "reason", err.Error())
	}
}

// stopping needs the context of ready ended.
func (s *supervisor) stopping() {
	s.running.Wait()
	s.notify(systemd.SdNotifyStopping + "\nSTATUS=answering the running calls")
}

func repeat(ctx context.Context, period time.Duration, f func()) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			f()
		}
	}
}

// summary is the line that 'systemctl status' shows.
func (d *Server) summary() string {
	rdma := "waiting for RDMA"
	if bound := d.rdma.addresses(); len(bound) > 0 {
		rdma = "RDMA on " + bound[0].String()
	} else if d.rdma.choice == BackendOff {
		rdma = "RDMA is off"
	}
	return fmt.Sprintf("%s; TCP on %s; exports: %d", rdma, d.sockets.main.tcp[0], len(d.policy.Table().Exports()))
}

// checkSelf finds a deadlock. It touches no disk and needs no device: a restart
// mends neither, and would interrupt the exports that work.
func (d *Server) checkSelf(ctx context.Context) error {
	d.Snapshot() // takes the locks of both transports, their pools and connections, and the lock table
	return callSelf(ctx, d.sockets.main.tcp[0])
}

// callSelf fails if this host's listener takes a connection, and then neither
// answers nor hangs up. It asks for a version that does not exist, so that the
// call is not accounted as a client's.
func callSelf(ctx context.Context, bound netip.AddrPort) error {
	// Starting from the same address keeps the call here if that has moved to another host.
	dialer := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(bound.Addr(), 0))}
	conn, err := dialer.DialContext(ctx, "tcp", bound.String()) // a wildcard address leads to loopback
	if err != nil {
		return nil // connecting is the kernel's work, so a firewall or a lost address is to blame
	}
	client := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
	defer client.Close()
	err = client.Do(ctx, &oncrpc.Request{CallHeader: oncrpc.CallHeader{Program: nfsproto.Program}}, new(oncrpc.Reply))
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no reply from %v", conn.RemoteAddr())
	}
	return nil
}
