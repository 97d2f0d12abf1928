// Package servertest runs the server of package daemon inside a test, for the tests of clients.
// It serves a temporary directory on loopback, over TCP and soft RDMA. A test can
// cut its connections, restart it, and change its answers.
package servertest

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// CacheEntries is the size of the duplicate request cache.
const CacheEntries = 256

// A Hook takes the place of an NFS procedure, and may block. next is the real one.
type Hook func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error

// A Server exports Dir for writing, and does not squash root.
type Server struct {
	Dir string
	// Transport is the one that the server's URLs name.
	Transport oncrpc.Transport

	t         *testing.T
	tcp, rdma *relay
	hooks     [nfsproto.ProcCommit + 1]atomic.Pointer[Hook]
	keyFile   string

	mu      sync.Mutex
	started []*daemon.Server
}

// Each runs test once for each transport, with a server of its own.
func Each(t *testing.T, test func(t *testing.T, s *Server)) {
	for _, transport := range []oncrpc.Transport{oncrpc.TCP, oncrpc.RDMA} {
		t.Run(transport.String(), func(t *testing.T) { test(t, New(t, transport)) })
	}
}

// New starts a server, which ends with the test.
func New(t *testing.T, transport oncrpc.Transport) *Server {
	t.Helper()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	Must(t, err)
	s := &Server{Dir: dir, Transport: transport, t: t, keyFile: filepath.Join(t.TempDir(), "key")}
	Must(t, os.WriteFile(s.keyFile, bytes.Repeat([]byte("01"), state.KeySize), 0o600))
	t.Cleanup(s.shutdown)
	s.tcp, s.rdma = newRelay(t), newRelay(t)
	Must(t, s.start())
	return s
}

// Must ends the test if err is not nil.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start leaves earlier servers running, since a hook of theirs may be its caller. So
// each has its own state directory, and they share the key of their handles.
func (s *Server) start() error {
	cfg := daemon.Defaults()
	cfg.Dir, cfg.Directory.NoRootSquash = s.Dir, true
	cfg.StateDir, cfg.KeyFile = s.t.TempDir(), s.keyFile
	cfg.Listen, cfg.RDMAPort, cfg.TCPPort = []netip.Addr{netip.MustParseAddr("127.0.0.1")}, 0, 0
	cfg.Backend, cfg.Portmap = daemon.BackendSoft, daemon.PortmapOff
	cfg.CacheEntries, cfg.Intercept = CacheEntries, s.withHooks
	server, err := daemon.Start(context.Background(), cfg)
	if err != nil {
		return err
	}
	reach := server.Reach()
	s.tcp.redirect(reach.TCP.String())
	s.rdma.redirect(reach.RDMA.String())

	s.mu.Lock()
	defer s.mu.Unlock()
	s.started = append(s.started, server)
	return nil
}

// RDMAStats returns the counters of the RDMA transport since the last restart.
func (s *Server) RDMAStats() svcrdma.Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.started[len(s.started)-1].Snapshot().RDMA
}

func (s *Server) shutdown() {
	s.mu.Lock()
	started := s.started
	s.mu.Unlock()
	for _, server := range started {
		err := server.Shutdown()
		if panics := server.Snapshot().Mux.Panics; err != nil || panics > 0 {
			s.t.Errorf("the server ended with %v, after %d panics", err, panics)
		}
	}
}

func (s *Server) withHooks(p oncrpc.Program) oncrpc.Program {
	if p.Number != nfsproto.Program || p.Version != nfsproto.Version {
		return p
	}
	for i, proc := range p.Procedures {
		newTask := proc.Tasks()
		p.Procedures[i].NewTask = func() oncrpc.Task { return &hookedTask{Task: newTask(), current: &s.hooks[i]} }
	}
	return p
}

type hookedTask struct {
	oncrpc.Task
	current *atomic.Pointer[Hook]
	hook    *Hook
}

func (t *hookedTask) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	plan, err := t.Task.Plan(call)
	if t.hook = t.current.Load(); t.hook != nil && *t.hook != nil {
		plan.Inline, plan.Cache, plan.Worker, plan.Volume = false, nil, nil, 0
	}
	return plan, err
}

func (t *hookedTask) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	if t.hook == nil || *t.hook == nil {
		return t.Task.ServeRPC(call, reply)
	}
	return (*t.hook)(call, reply, t.Task)
}

// Hook sets a procedure's hook, or with nil removes it.
func (s *Server) Hook(proc oncrpc.ProcedureNumber, hook Hook) { s.hooks[proc].Store(&hook) }

// After calls f between the running of a procedure's nth call from now and its
// reply. It returns the count of those calls.
func (s *Server) After(proc oncrpc.ProcedureNumber, nth int32, f func()) *atomic.Int32 {
	calls := new(atomic.Int32)
	s.Hook(proc, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
		err := next.ServeRPC(call, reply)
		if calls.Add(1) == nth {
			f()
		}
		return err
	})
	return calls
}

// Refuse is a hook that answers with a status, and no attributes.
func Refuse(status nfsproto.Status) Hook {
	return func(_ *oncrpc.Call, reply *oncrpc.Reply, _ oncrpc.Handler) error {
		reply.Results = xdr.Append(reply.Results, &nfsproto.WCCResult{Status: status})
		return nil
	}
}

// Edit is a hook that lets edit change the results of a call that has run.
func Edit[R any, P interface {
	*R
	xdr.Value
}](edit func(P)) Hook {
	return func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
		res := P(new(R))
		if err := errors.Join(next.ServeRPC(call, reply), xdr.Parse(slices.Clone(reply.Results), res)); err != nil {
			return err
		}
		edit(res)
		reply.Results = xdr.Append(reply.Results[:0], res)
		return nil
	}
}

// Cut breaks all connections. Replies that were not yet sent are lost.
func (s *Server) Cut() {
	s.tcp.cut()
	s.rdma.cut()
}

// Restart is like Cut, and the server also forgets its replies and changes its
// write verifier. It also ends a Stop.
func (s *Server) Restart() {
	if err := s.start(); err != nil {
		s.t.Error(err)
	}
	s.Cut()
}

// Stop is like Cut, and new connections are closed at once.
func (s *Server) Stop() {
	s.tcp.redirect("")
	s.rdma.redirect("")
	s.Cut()
}

// Path returns the absolute path of a name in the export. It keeps a final slash.
func (s *Server) Path(name string) string { return s.Dir + "/" + name }

// URL names a file in the export.
func (s *Server) URL(name string) client.URL {
	u := client.URL{Transport: s.Transport, Host: "127.0.0.1", Port: s.tcp.port(), Path: s.Path(name), MountPort: s.tcp.port()}
	if s.Transport == oncrpc.RDMA {
		u.Port = s.rdma.port()
	}
	return u
}

// Open mounts the export until the test ends. config needs no provider.
func (s *Server) Open(config client.Config) *client.Volume {
	s.t.Helper()
	config.Providers = []backend.Provider{soft.New(soft.Config{})}
	v, err := client.Open(s.t.Context(), s.URL(""), config)
	Must(s.t, err)
	s.t.Cleanup(func() { v.Close() })
	return v
}
