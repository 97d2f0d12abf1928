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
	return supervise(ctx, d.log, d.summary, d.checkSelf)
}

// supervise does what a service of Type=notify must, and nothing without systemd. The
// variables that name systemd stay in the environment, and so survive the fresh start
// that drops capabilities. status describes the server in one line. check fails, or
// never returns, if a restart would help the server.
func supervise(ctx context.Context, log *slog.Logger, status func() string, check func(context.Context) error) (stopping func()) {
	notify := func(state string) (sent bool) {
		sent, err := systemd.SdNotify(false, state)
		if err != nil {
			log.Warn("cannot notify systemd", "reason", err.Error())
		}
		return sent
	}
	told := status()
	if !notify(systemd.SdNotifyReady + "\nSTATUS=" + told) {
		return func() {}
	}
	var running sync.WaitGroup
	running.Go(func() {
		repeat(ctx, statusInterval, func() {
			if now := status(); now != told && notify("STATUS="+now) {
				told = now
			}
		})
	})
	limit, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		log.Warn("cannot serve systemd's watchdog", "reason", err.Error())
	}
	// One check may run out of time, and the next is still soon enough.
	period := limit / 5
	feedWatchdog := func() {
		checking, cancel := context.WithTimeout(ctx, period)
		defer cancel()
		if err := check(checking); err == nil {
			notify(systemd.SdNotifyWatchdog)
		} else if ctx.Err() == nil {
			log.Error("the server does not answer itself; if that lasts, systemd will restart it", "reason", err.Error())
		}
	}
	if period > 0 {
		running.Go(func() { repeat(ctx, period, feedWatchdog) })
	}
	return func() {
		running.Wait()
		notify(systemd.SdNotifyStopping + "\nSTATUS=answering the running calls")
	}
}

func repeat(ctx context.Context, period time.Duration, f func()) {
	for ticks := time.Tick(period); ; f() {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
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
