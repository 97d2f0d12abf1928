package main

import (
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A lost reply would make the client repeat its call to the next server, whose reply
// cache is empty.
func TestShutdownDeliversRepliesToASlowClient(t *testing.T) {
	dir, want := openDir(t), strings.Repeat("twelve bytes", 1000)
	writeFile(t, filepath.Join(dir, "f"), want)
	s := startServer(t, dir)
	wire := newSlowWire(t, s.rdma.String())
	u, err := client.ParseURL(fmt.Sprintf("nfs+rdma://%v%s?mountport=%d", wire.listener.Addr(), dir, s.tcp.Port()))
	if err != nil {
		t.Fatal(err)
	}
	v, err := client.Open(t.Context(), u, client.Config{Providers: []backend.Provider{soft.New(soft.Config{})}})
	if err != nil {
		t.Fatal(err)
	}
	var calls sync.WaitGroup
	defer calls.Wait()
	defer v.Close()
	place, err := v.Locate(t.Context(), dir+"/f", false)
	if err != nil {
		t.Fatal(err)
	}

	wire.hold.Store(true)
	got, read := make([]byte, len(want)), make(chan error, 1)
	calls.Go(func() {
		_, err := v.Read(t.Context(), place.File.Handle, 0, got)
		read <- err
	})
	resume := sync.OnceFunc(func() { close(wire.resume) })
	defer resume()
	wait.Eventually(t, "the reply is on its way", func() bool { return !wire.hold.Load() })
	_ = s.cmd.Process.Signal(syscall.SIGTERM)
	// A server that does not wait is soon gone: it gives no status, and its kernel
	// answers a call with a reset.
	wait.Eventually(t, "the server has closed its connections", func() bool { return len(s.status(t).Connections) == 0 })
	sent := wire.sent.Load()
	calls.Go(func() { _ = v.Null(t.Context()) })
	wait.Eventually(t, "the server is sent another call", func() bool { return wire.sent.Load() > sent })
	resume()
	if err := <-read; err != nil || string(got) != want {
		t.Errorf("the READ that had run was not answered: %v", err)
	}
	s.log.Await(t, "counters")
}

// A slowWire carries one connection, and has room for few of the server's bytes.
type slowWire struct {
	listener net.Listener
	// After hold is set, the server's next bytes clear it, and wait for resume.
	hold   atomic.Bool
	resume chan struct{}
	sent   atomic.Int64 // bytes to the server
}

// Write counts bytes that were passed to the server.
func (w *slowWire) Write(p []byte) (int, error) {
	w.sent.Add(int64(len(p)))
	return len(p), nil
}

func newSlowWire(t *testing.T, addr string) *slowWire {
	t.Helper()
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 2048) })
	}}
	server, err := dialer.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	w := &slowWire{resume: make(chan struct{})}
	if w.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close(); w.listener.Close() })
	go func() {
		peer, err := w.listener.Accept()
		if err != nil {
			return
		}
		w.listener.Close()
		defer peer.Close()
		go func() { _, _ = io.Copy(io.MultiWriter(server, w), peer) }()
		// Once a reply's last bytes are passed on, hold may be set for the next.
		for word := make([]byte, 4); err == nil; {
			if _, err = io.ReadFull(server, word); w.hold.Swap(false) {
				<-w.resume
			}
			if err == nil {
				_, err = peer.Write(word)
			}
		}
	}()
	return w
}
