package daemon

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"
)

// loopback describes a server of a new directory, on free ports.
func loopback(t *testing.T) Config {
	cfg := Defaults()
	cfg.Dir, cfg.StateDir = t.TempDir(), t.TempDir()
	cfg.Listen, cfg.RDMAPort, cfg.TCPPort = []netip.Addr{netip.MustParseAddr("127.0.0.1")}, 0, 0
	cfg.Backend, cfg.Portmap = BackendSoft, PortmapOff
	return cfg
}

func start(t *testing.T, cfg Config) *Server {
	t.Helper()
	d, err := Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := d.Shutdown(); err != nil {
			t.Error(err)
		}
	})
	return d
}

func TestServerLeavesNothingBehind(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	cfg := loopback(t)
	cfg.MetricsAddr = "127.0.0.1:0"
	d, err := Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	reach := d.Reach()
	if err := d.Shutdown(); err != nil {
		t.Fatal(err)
	}

	// The metrics come last, so by then a start holds the state directory and the ports.
	cfg.RDMAPort, cfg.TCPPort = reach.RDMA.Port(), reach.TCP.Port()
	cfg.MetricsAddr = reach.TCP.String()
	if _, err := Start(t.Context(), cfg); !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), "--metrics") {
		t.Fatalf("metrics on the TCP port gave %v", err)
	}
	cfg.MetricsAddr = ""
	if d, err = Start(t.Context(), cfg); err != nil {
		t.Fatal(err)
	}
	if err := d.Shutdown(); err != nil {
		t.Fatal(err)
	}
}
