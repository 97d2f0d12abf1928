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
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
)

const socketName = "control.sock"

// The requests. Each takes at most one argument, and is answered in JSON, or refused
// with a status other than 200 and the reason as text.
const (
	reloadRequest   = "POST /reload"
	statusRequest   = "GET /status"
	activityRequest = "GET /activity"
	locksRequest    = "GET /list-locks"
	releaseRequest  = "POST /release-locks"
	adoptRequest    = "POST /adopt-locks"
)

// Actions are what the server does on request.
type Actions struct {
	// Reload reads the exports again.
	Reload func() (Reloaded, error)
	// Status describes the server.
	Status func() Status
	// Watch starts telling calls apart.
	Watch func() (*activity.Watch, error)
	Locks LockActions
	Caps  *limit.Table
	// Cluster is nil for a server on its own.
	Cluster ClusterActions
}

func (a Actions) handler() http.Handler {
	mux := http.NewServeMux()
	answer(mux, reloadRequest, func(string) (any, error) {
		outcome, err := a.Reload()
		if err != nil {
			err = fmt.Errorf("the exports stay as they were: %w", err)
		}
		return outcome, err
	})
	answer(mux, statusRequest, func(string) (any, error) { return a.Status(), nil })
	answer(mux, locksRequest, func(string) (any, error) { return a.Locks.List(), nil })
	answer(mux, adoptRequest, func(text string) (any, error) {
		var order AdoptionOrder
		if err := json.Unmarshal([]byte(text), &order); err != nil {
			return nil, err
		}
		return a.Locks.Adopt(order)
	})
	answer(mux, releaseRequest, func(address string) (any, error) {
		client, err := netip.ParseAddr(address)
		if err != nil {
			return nil, err
		}
		return a.Locks.Release(client)
	})
	mux.HandleFunc(activityRequest, a.serveActivity)
	handleCaps(mux, a.Caps)
	handleCluster(mux, a.Cluster)
	HandleProfiles(mux)
	return mux
}

func answer(mux *http.ServeMux, request string, act func(argument string) (any, error)) {
	mux.HandleFunc(request, func(w http.ResponseWriter, r *http.Request) {
		if value, err := act(r.FormValue("argument")); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
		} else {
			_ = json.NewEncoder(w).Encode(value) // the client has gone
		}
	})
}

// A Control serves the control socket.
type Control struct {
	dir     *os.File
	server  http.Server
	serving sync.WaitGroup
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
	c := &Control{dir: dir, server: http.Server{Handler: actions.handler(), ConnState: closeUntrusted, ReadHeaderTimeout: 10 * time.Second}}
	c.serving.Go(func() { _ = c.server.Serve(l) }) // it ends only by Close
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
	c.serving.Wait()
	return errors.Join(err, c.dir.Close())
}

// closeUntrusted admits only root and the server's own user, whatever the permissions
// of the state directory have become. It sees a new connection before anything is read.
func closeUntrusted(conn net.Conn, state http.ConnState) {
	if state == http.StateNew && !trusted(conn.(*net.UnixConn)) {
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
