package daemon

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestWatchdogIsFedOnlyWhileTheCheckPasses(t *testing.T) {
	heard := transcript.Systemd(t, "5000")
	var logged transcript.Text
	verdicts := make(chan error)
	ctx, cancel := context.WithCancel(t.Context())
	stopping := supervise(ctx, slog.New(slog.NewTextHandler(&logged, nil)), func() string { return "" }, func(context.Context) error { return <-verdicts })
	for _, verdict := range []error{errors.New("stuck"), nil, errors.New("stuck"), errors.New("stuck"), nil} {
		verdicts <- verdict
	}
	verdicts <- errors.New("stuck")
	cancel()
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		stopping()
	}()
	for waiting := true; waiting; {
		select {
		case verdicts <- context.Canceled:
		case <-stopped:
			waiting = false
		}
	}
	heard.Await(t, "STOPPING=1")
	if fed := strings.Count(heard.String(), "WATCHDOG=1"); fed != 2 || !strings.Contains(logged.String(), "stuck") {
		t.Errorf("two checks passed; systemd heard:\n%sand the log has:\n%s", heard, &logged)
	}
}

func TestOnlySilenceFailsTheCallToSelf(t *testing.T) {
	listen := func() (*net.TCPListener, netip.AddrPort) {
		l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.MustParseAddrPort("127.0.0.1:0")))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { l.Close() })
		return l, netip.MustParseAddrPort(l.Addr().String())
	}
	call := func(addr netip.AddrPort, limit time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		return callSelf(ctx, addr)
	}

	full, addr := listen()
	go func() {
		if conn, err := full.Accept(); err == nil {
			conn.Close()
		}
	}()
	if err := call(addr, wait.Patience); err != nil {
		t.Errorf("a server at its limit of connections is alive: %v", err)
	}

	cfg := loopback(t)
	cfg.Directory.Allow = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	if err := call(start(t, cfg).Reach().TCP, wait.Patience); err != nil {
		t.Errorf("a server that does not admit its own host is alive: %v", err)
	}

	// A busy machine may use up a short limit before it has connected.
	_, addr = listen()
	for _, bound := range []netip.AddrPort{addr, netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port())} {
		limit := 25 * time.Millisecond
		wait.Eventually(t, "a listener that never accepts fails at "+bound.String(), func() bool {
			limit *= 2
			return call(bound, limit) != nil
		})
	}
}
