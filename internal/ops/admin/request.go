package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
)

func ask[T any](ctx context.Context, stateDir, request, argument string) (answer T, err error) {
	body, err := open(ctx, stateDir, request, argument)
	if err != nil {
		return answer, err
	}
	defer body.Close()
	err = json.NewDecoder(body).Decode(&answer)
	return answer, err
}

// open makes a request, and returns the body of an answer that is no refusal.
func open(ctx context.Context, stateDir, request, argument string) (io.ReadCloser, error) {
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(ctx, method, "http://nfsrdmad"+path+"?argument="+url.QueryEscape(argument), http.NoBody)
	if err != nil {
		return nil, err
	}
	transport := http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, stateDir) },
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode == http.StatusOK {
		return resp.Body, nil
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusNotFound {
		return nil, fmt.Errorf("the server answers %q; restart it if it is older than this program", resp.Status)
	}
	reason, _ := io.ReadAll(resp.Body) // a part of it will do
	return nil, errors.New(cmp.Or(strings.TrimSpace(string(reason)), resp.Status))
}

func dial(ctx context.Context, stateDir string) (conn net.Conn, err error) {
	dir, err := os.Open(stateDir)
	if err == nil {
		defer dir.Close()
		conn, err = new(net.Dialer).DialContext(ctx, "unix", socketPath(dir))
	}
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("no server runs with its state in %s; start one, or name its directory with --state-dir", stateDir)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("cannot reach the server with its state in %s: permission denied; run as root, or as the server's user", stateDir)
	}
	return conn, err
}
