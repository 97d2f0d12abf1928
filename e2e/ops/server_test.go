//go:build e2e

// Package ops watches the real binary under load, with tmux and Prometheus. It
// runs natively, in a network namespace of its own.
package ops

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestMain(m *testing.M) {
	sandbox.Main(sandbox.Needs{Packages: []string{"prometheus", "tmux"}}, m.Run)
}

const readSize = 64 << 10

// Connecting to a local address makes it the source too, so these are two clients.
var (
	loopback = netip.MustParseAddr("127.0.0.1")
	bridge   = sandbox.HostAddr
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type server struct {
	dir, stateDir string
	cmd           *exec.Cmd
	stop          func()
}

func startServer(t *testing.T, flags ...string) *server {
	// The path is short, to fit the screen. /run is the sandbox's own.
	s := &server{dir: "/run/" + t.Name(), stateDir: t.TempDir()}
	if err := os.MkdirAll(s.dir, 0o755); err != nil {
		t.Fatal(err)
	}
	s.start(t, flags...)
	return s
}

func (s *server) start(t *testing.T, flags ...string) {
	cmd := exec.Command(must(rig.Binary()), append([]string{
		"serve", s.dir, "--state-dir", s.stateDir, "--backend", "soft", "--portmap", "off",
	}, flags...)...)
	stdout := must(cmd.StdoutPipe())
	s.cmd, s.stop = cmd, launch(t, cmd)
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		t.Fatal("no ready line:", err)
	}
}

// launch starts cmd, which must end cleanly when stop is called or the test ends.
func launch(t *testing.T, cmd *exec.Cmd) (stop func()) {
	var log strings.Builder
	cmd.Stderr = &log
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		if err := cmd.Wait(); err != nil || t.Failed() {
			t.Errorf("%s ended with %v, and logged:\n%s", cmd.Path, err, &log)
		}
	})
	t.Cleanup(stop)
	return stop
}

// A load is a client that reads one file at a steady pace.
type load struct {
	host      netip.Addr
	transport oncrpc.Transport
	// name is that of the client, and of its file.
	name      string
	uid       oncrpc.UID
	perSecond int

	volume *client.Volume
	began  time.Time
	calls  atomic.Int64
}

// rate is the calls per second that the load itself has seen.
func (l *load) rate() float64 { return float64(l.calls.Load()) / time.Since(l.began).Seconds() }

func (l *load) start(t *testing.T, s *server) *load {
	if err := os.WriteFile(filepath.Join(s.dir, l.name), make([]byte, readSize), 0o644); err != nil {
		t.Fatal(err)
	}
	u := client.URL{Transport: l.transport, Host: l.host.String(), Port: rig.TCPPort, MountPort: rig.TCPPort, Path: s.dir}
	if l.transport == oncrpc.RDMA {
		u.Port = rig.RDMAPort
	}
	l.volume = must(client.Open(t.Context(), u, client.Config{
		Providers:  []backend.Provider{soft.New(soft.Config{})},
		Credential: &oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: l.uid, Machine: []byte(l.name)},
	}))
	file := must(l.volume.Stat(t.Context(), l.place(l.name)))
	l.began = time.Now()
	ended := make(chan error)
	go func() { ended <- l.run(t.Context(), file.Handle) }()
	t.Cleanup(func() {
		if err := <-ended; err != nil {
			t.Errorf("%q: %v", l.name, err)
		}
	})
	return l
}

func (l *load) place(name string) nfsproto.DirOp {
	return nfsproto.DirOp{Dir: l.volume.Root.Handle, Name: nfsproto.Name(name)}
}

func (l *load) run(ctx context.Context, file nfsproto.Handle) error {
	buf := make([]byte, readSize)
	for ctx.Err() == nil {
		if _, err := l.volume.Read(ctx, file, 0, buf); err != nil && ctx.Err() == nil {
			return errors.Join(fmt.Errorf("read: %w", err), l.volume.Close())
		}
		time.Sleep(time.Until(l.began.Add(time.Duration(l.calls.Add(1)) * time.Second / time.Duration(l.perSecond))))
	}
	return l.volume.Close()
}
