package main

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func (s *server) limit(args ...string) []string {
	return append([]string{"limit", "--state-dir", s.stateDir}, args...)
}

func TestLimit(t *testing.T) {
	dir := openDir(t)
	s := startServer(t, dir)
	if got := succeeds(t, s.limit()...); got != "no caps\n" {
		t.Errorf("at first: %q", got)
	}
	succeeds(t, s.limit("--user", "root", "--calls", "500")...)
	succeeds(t, s.limit("--user", "0", "--bandwidth", "20M")...)
	succeeds(t, s.limit("--client", "192.0.2.7", "--calls", "9")...)
	succeeds(t, s.limit("--export", dir+"/", "--calls", "1")...)
	succeeds(t, s.limit("--export", dir, "--clear")...)
	const want = "" +
		"CAP                  BANDWIDTH/s  CALLS/s\n" +
		"user 0 root          20 MiB       500\n" +
		"client 192.0.2.7/32  -            9\n"

	for args, says := range map[string]string{
		"--user 5 --bandwidth 0":             "above zero",
		"--user 5 --bandwidth fast":          "as in 4096",
		"--user 5 --calls -1":                "whole number",
		"--user 4294967296 --calls 1":        "neither a uid",
		"--user no-such-user --calls 1":      "neither a uid",
		"--user= --calls 1":                  "neither a uid",
		"--client 192.0.2.0/33 --calls 1":    "a network such as",
		"--export data --calls 1":            "not an absolute path",
		"--export /not/served --calls 1":     "not an export",
		"--user 5 --export /a --calls 1":     "only one of",
		"--calls 1":                          "whose cap",
		"--clear":                            "whose cap",
		"--user 5":                           "give --bandwidth or --calls",
		"--user 5 --clear":                   "has no cap",
		"--user 0 --clear --bandwidth 20M":   "takes neither",
		"--client ::ffff:0.0.0.0/96 --clear": "as IPv4",
	} {
		fails(t, s.limit(strings.Fields(args)...), says)
	}
	if got := succeeds(t, s.limit()...); got != want {
		t.Errorf("after bad caps:\n%s", got)
	}
	s.stop()
	s = startServerOn(t, s.stateDir, dir)
	const wantJSON = `{"caps":[{"uid":0,"bytes_per_second":20971520,"calls_per_second":500},{"client":"192.0.2.7/32","calls_per_second":9}]}` + "\n"
	if got := succeeds(t, s.limit("--json")...); got != wantJSON {
		t.Errorf("after a restart: %s", got)
	}
	s.stop()
	writeFile(t, filepath.Join(s.stateDir, "caps"), "nfsrdmad caps 1\nuser five\nend\n")
	fails(t, serveArgs(s.stateDir, dir), `line 2 of the file "caps"`, "costs only the caps")
}

// The cap would keep the writes waiting for 23 seconds.
func TestCappedCallsWaitAndOthersPass(t *testing.T) {
	const writes, size = 24, 64 << 10
	for name, url := range map[string]func(*server, string) string{"tcp": (*server).tcpURL, "rdma": (*server).rdmaURL} {
		t.Run(name, func(t *testing.T) {
			dir := openDir(t)
			s := startServer(t, "--no-root-squash", dir)
			writeFile(t, dir+"/file", "")
			v, file := openFile(t, url(s, dir), dir+"/file")
			succeeds(t, s.limit("--export", dir, "--bandwidth", "64k")...)

			data := bytes.Repeat([]byte{'x'}, size)
			var writers errgroup.Group
			for i := range uint64(writes) {
				writers.Go(func() error {
					_, err := v.Write(context.Background(), file, i*size, data, nfsproto.Unstable)
					return err
				})
			}
			// A call without data passes on the same connection, and top shows the cap.
			wait.Eventually(t, "a marked export", func() bool {
				top := program(t, "top", "--state-dir", s.stateDir, "--json", "--count", "1", "--interval", "100ms")
				var calls errgroup.Group
				ctx, cancel := context.WithCancel(t.Context())
				calls.Go(func() (err error) {
					for err == nil && ctx.Err() == nil {
						_, err = v.Getattr(t.Context(), file)
					}
					return err
				})
				out, err := top.Output()
				cancel()
				var r activity.Report
				if err != nil || calls.Wait() != nil || json.Unmarshal(out, &r) != nil {
					t.Fatal(err, calls.Wait(), string(out))
				}
				return len(r.Exports) == 1 && r.Exports[0].Cap != nil && r.Exports[0].Calls > writes
			})
			succeeds(t, s.limit("--export", dir, "--clear")...)
			if err := writers.Wait(); err != nil || v.Stats().Jukeboxes > 0 {
				t.Errorf("the writes ended with %v, after %d JUKEBOX", err, v.Stats().Jukeboxes)
			}
			if got, err := os.ReadFile(dir + "/file"); err != nil || !bytes.Equal(got, bytes.Repeat(data, writes)) {
				t.Errorf("the file has %d bytes: %v", len(got), err)
			}
		})
	}
}

func openFile(t *testing.T, url, path string) (*client.Volume, nfsproto.Handle) {
	t.Helper()
	parsed, err := client.ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	v, err := client.Open(t.Context(), parsed, client.Config{Providers: []backend.Provider{soft.New(soft.Config{})}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { v.Close() })
	place, err := v.Locate(t.Context(), path, true)
	if err != nil {
		t.Fatal(err)
	}
	return v, place.File.Handle
}
