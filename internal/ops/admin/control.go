// Package admin lets an administrator talk to a running server, by HTTP on a
// Unix socket in its state directory.
package admin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
)

const (
	socketName = "control.sock"
	reloadPath = "/reload"
)

// Actions are what the server does on request.
type Actions struct {
	// Reload reads the exports again.
	Reload func() (warnings []string, err error)
	// Status describes the server.
	Status func() Status
	// Watch starts telling calls apart.
	Watch func() (*activity.Watch, error)
	// Locks may be nil.
	Locks LockActions
}

// An outcome is the answer to a request that changes something.
type outcome struct {
	Warnings []string `json:"warnings,omitempty"`
	Error    string   `json:"error,omitempty"`
}

// A Control serves the control socket.
type Control struct {
	dir    *os.File
	server http.Server
	done   chan struct{}
}

// socketPath names the socket through the directory's descriptor, because a
// socket's address holds only 107 bytes.
func socketPath(dir *os.File) string { return fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socketName) }

// Listen serves the control socket of stateDir, whose lock the caller holds.
func Listen(stateDir string, actions Actions) (*Control, error) {
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	l, err := listen(socketPath(dir))
	if err != nil {
		dir.Close()
		return nil, fmt.Errorf("making the control socket in %s: %w", stateDir, err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST "+reloadPath, func(w http.ResponseWriter, _ *http.Request) {
		var out outcome
		var err error
		if out.Warnings, err = actions.Reload(); err != nil {
			out.Error = err.Error()
		}
		_ = json.NewEncoder(w).Encode(out) // the client has gone
	})
	mux.HandleFunc("GET "+statusPath, actions.serveStatus)
	mux.HandleFunc("GET "+activityPath, actions.serveActivity)
	HandleProfiles(mux)
	if actions.Locks != nil {
		handleLocks(mux, actions.Locks)
	}
	c := &Control{dir: dir, server: http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}, done: make(chan struct{})}
	go func() {
		defer close(c.done)
		_ = c.server.Serve(trustedListener{l}) // it ends only by Close
	}()
	return c, nil
}

func listen(path string) (*net.UnixListener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Close stops serving, and removes the socket.
func (c *Control) Close() error {
	err := c.server.Close()
	<-c.done
	return errors.Join(err, c.dir.Close())
}

// A trustedListener admits only root and the server's own user, whatever the
// permissions of the state directory have become.
type trustedListener struct {
	*net.UnixListener
}

func (l trustedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if trusted(conn) {
			return conn, nil
		}
		conn.Close()
	}
}

func trusted(conn *net.UnixConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	ok := false
	err = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		ok = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
	})
	return ok && err == nil
}
