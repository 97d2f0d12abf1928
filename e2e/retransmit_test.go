//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// notIdempotent names the procedures whose replies the server must remember.
// Each is a change that the workload knows.
var notIdempotent = []string{"setattr", "write", "create", "mkdir", "symlink", "mknod", "remove", "rmdir", "rename", "link"}

// lostReply cuts the connection between the execution of each such procedure
// and its reply. The client reconnects from a new port and calls again. The
// application must see success, and the server must not run the call twice. On NFSv4
// it may run a WRITE twice, since the client does not ask it to keep that reply.
func (s *pairCheck) lostReply(ctx context.Context) error {
	return s.throughRelay(ctx, func(r *relay, m *rig.Mount) error { return s.loseReplies(ctx, r, m) })
}

// throughRelay serves the check's directory, and calls use with a mount whose connections it can cut.
func (s *pairCheck) throughRelay(ctx context.Context, use func(*relay, *rig.Mount) error) error {
	if err := s.Serve(ctx, rig.Line(s.dir, trusting)); err != nil {
		return err
	}
	e := s.Server.Export().At(s.dir).By(s.Version)
	r, err := startRelay(netip.AddrPortFrom(e.Addr, uint16(e.RDMAPort)), s.Host.Addr)
	if err != nil {
		return err
	}
	defer r.close()
	var options []string
	if s.Version == rig.V3 {
		options = []string{"mounthost=" + e.Addr.String(), "noacl"}
	}
	e.Addr, e.RDMAPort = s.Host.Addr, r.port()
	m, err := s.Client.Mount(ctx, e, rig.RDMA, options...)
	if err != nil {
		return err
	}
	if err := use(r, m); err != nil {
		return err
	}
	return m.Unmount(ctx)
}

// rebind cuts the connection that has the back channel. A recall must find the new one.
func (s *pairCheck) rebind(ctx context.Context) error {
	return s.throughRelay(ctx, func(r *relay, m *rig.Mount) error {
		atOnce := func() bool { return true }
		return trace.InTurn(
			shellStep(ctx, s.ServerNode, `printf old >$1/file`, s.dir),
			func() error { return awaitGraceEnd(ctx, s.Daemon) },
			func() error { return expectFile(ctx, s.Client, m.Dir+"/file", "old") },
			func() error { r.cutIf.Store(&atOnce); return s.Client.Mkdir(ctx, m.Dir+"/cut") },
			shellStep(ctx, s.ServerNode, `printf new >$1/file`, s.dir),
			func() error { return expectFile(ctx, s.Client, m.Dir+"/file", "new") },
			func() error {
				calls, err := m.Calls(ctx)
				return trace.Join(err, expect(calls["BIND_CONN_TO_SESSION"] > 0 && calls["DELEGRETURN"] == 1 && calls["TEST_STATEID"] == 0,
					"want a new binding, and a delegation that is returned and not revoked; the calls are %v", calls))
			},
		)
	})
}

func (s *pairCheck) loseReplies(ctx context.Context, r *relay, m *rig.Mount) error {
	for _, name := range notIdempotent {
		dir := filepath.Join(s.dir, name)
		if err := trace.Join(s.ServerNode.Mkdir(ctx, dir), work(ctx, s.ServerNode, "change-prepare", dir)); err != nil {
			return err
		}
		done := func() bool { return work(ctx, s.ServerNode, "change-check", dir) == nil }
		if done() {
			return fmt.Errorf("%s seems done before it began", name)
		}
		r.cutIf.Store(&done)
		if err := work(ctx, s.Client, "change", filepath.Join(m.Dir, name)); err != nil {
			return err
		}
		if r.cutIf.Load() != nil || !done() {
			return fmt.Errorf("%s: the connection was not cut, or the change is not on the disk", name)
		}
	}
	if ours() && s.Version == rig.V3 { // NFSv4 has its sessions for that
		counters, err := s.Daemon.Counters(ctx)
		if err != nil {
			return err
		}
		if counters.CacheHits < int64(len(notIdempotent)) {
			return fmt.Errorf("%d of %d calls were answered from the cache", counters.CacheHits, len(notIdempotent))
		}
	}
	return nil
}

// A relay passes TCP connections, and so iWARP, on to a server.
type relay struct {
	listener *net.TCPListener
	// cutIf is asked before the server's bytes go on. When it says yes, they
	// are dropped, the connection ends, and cutIf becomes nil.
	cutIf atomic.Pointer[func() bool]
	// alter, if set, may change the client's bytes before they go on.
	alter atomic.Pointer[func([]byte)]

	stop    context.CancelFunc
	running sync.WaitGroup
}

func startRelay(server netip.AddrPort, own netip.Addr) (*relay, error) {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(own, 0)))
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	r := &relay{listener: listener, stop: stop}
	r.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			r.running.Go(func() { r.pass(ctx, client, server) })
		}
	})
	return r, nil
}

func (r *relay) port() int { return r.listener.Addr().(*net.TCPAddr).Port }

func (r *relay) pass(ctx context.Context, client net.Conn, addr netip.AddrPort) {
	defer client.Close()
	server, err := net.Dial("tcp", addr.String())
	if err != nil {
		return
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { server.Close() })()
	r.running.Go(func() {
		_, _ = io.Copy(server, alteredReader{client, r})
		server.Close()
	})
	buffer := make([]byte, 64*kib)
	for {
		n, err := server.Read(buffer)
		if err != nil {
			return
		}
		if cut := r.cutIf.Load(); cut != nil && (*cut)() {
			r.cutIf.Store(nil)
			return
		}
		if _, err := client.Write(buffer[:n]); err != nil {
			return
		}
	}
}

type alteredReader struct {
	client io.Reader
	relay  *relay
}

func (a alteredReader) Read(b []byte) (int, error) {
	n, err := a.client.Read(b)
	if alter := a.relay.alter.Load(); alter != nil {
		(*alter)(b[:n])
	}
	return n, err
}

func (r *relay) close() {
	r.listener.Close()
	r.stop()
	r.running.Wait()
}
