package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
)

func (s *server) status(t *testing.T) (status admin.Status) {
	t.Helper()
	if err := json.Unmarshal([]byte(succeeds(t, "status", "--json", "--state-dir", s.stateDir)), &status); err != nil {
		t.Fatal(err)
	}
	return status
}

func stayConnected(t *testing.T, url string) {
	t.Helper()
	u, err := client.ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	v, err := client.Open(t.Context(), u, client.Config{Providers: []backend.Provider{soft.New(soft.Config{})}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { v.Close() })
}

func wantMatches(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("nothing matches %s in:\n%s", pattern, text)
		}
	}
}

func TestStatusShowsEachClient(t *testing.T) {
	dir := openDir(t)
	s := startServer(t, dir, "--credits", "17", "--inline-size", "2048", "--allow", "127.0.0.0/8")
	wantMatches(t, succeeds(t, "status", "--state-dir", s.stateDir), "No client is connected")
	stayConnected(t, s.rdmaURL(dir))
	stayConnected(t, s.tcpURL(dir))

	wantMatches(t, succeeds(t, "status", "--state-dir", s.stateDir),
		fmt.Sprintf(`^nfsrdmad \S+, pid %d, up \w+, backend soft$`, s.cmd.Process.Pid),
		fmt.Sprintf(`^%v +rdma\n%v +tcp$`, s.rdma, s.tcp),
		regexp.QuoteMeta(dir)+` +127.0.0.0/8 +rw,sync,insecure,root_squash$`,
		`^127.0.0.1:\d+ +rdma +[1-9]\d* +17 +\d+ +2048/2048$`,
		`^127.0.0.1:\d+ +tcp +[1-9]\d* +- +- +-$`)
	if status := s.status(t); len(status.Problems) > 0 || status.Connections[0].RDMA.Credits != 17 {
		t.Errorf("got %+v", status)
	}
}

func TestTopNamesTheBusiestFile(t *testing.T) {
	dir, err := filepath.EvalSymlinks(openDir(t))
	if err != nil {
		t.Fatal(err)
	}
	const name, size = "evil\x1b[2J\nname", 300_000
	writeFile(t, filepath.Join(dir, name), strings.Repeat("x", size))
	s := startServer(t, dir)

	var text, lines transcript.Text
	for out, args := range map[*transcript.Text][]string{&text: nil, &lines: {"--json"}} {
		top := program(t, append([]string{"top", "--interval", "100ms", "--state-dir", s.stateDir}, args...)...)
		top.Stdout = out
		if err := top.Start(); err != nil {
			t.Fatal(err)
		}
		defer func() {
			_ = top.Process.Signal(os.Interrupt)
			if err := top.Wait(); err != nil {
				t.Errorf("top %q: %v", args, err)
			}
		}()
		out.Await(t, "calls")
	}
	succeeds(t, "cp", s.rdmaURL(dir+"/evil%1b[2J%0aname"), filepath.Join(t.TempDir(), "copy"))

	shown := fmt.Sprintf("%q", filepath.Join(dir, name))
	text.Await(t, "(?m)^"+regexp.QuoteMeta(shown)+" ")
	var r activity.Report
	if err := json.Unmarshal([]byte(lines.Await(t, `(?m)^(.*"procedure":"READ".*)\n`)[1]), &r); err != nil {
		t.Fatal(err)
	}
	if r.Files[0].Path != shown || r.Files[0].ReadBytes != size || r.Exports[0].Path != dir ||
		r.Clients[0].Transport != "rdma" || int(*r.Users[0].UID) != os.Geteuid() {
		t.Errorf("got %+v", r)
	}
	if strings.Contains(text.String()+lines.String(), "\x1b") {
		t.Error("an escape character got through")
	}
	if out := succeeds(t, "top", "-n", "2", "--interval", "100ms", "--state-dir", s.stateDir); strings.Count(out, "calls/s") != 2 {
		t.Errorf("two reports:\n%s", out)
	}
}

func TestMetricsFlag(t *testing.T) {
	dir := openDir(t)
	writeFile(t, filepath.Join(dir, "f"), strings.Repeat("x", 200_000))
	s := startServer(t, dir, "--metrics", "127.0.0.1:0")
	succeeds(t, "cp", s.tcpURL(dir+"/f"), filepath.Join(t.TempDir(), "copy"))
	succeeds(t, "cp", filepath.Join(dir, "f"), s.rdmaURL(dir+"/g"))
	fails(t, []string{"ls", s.tcpURL("/not/exported")})

	listeners := s.status(t).Listeners
	addr := listeners[slices.IndexFunc(listeners, func(l admin.Listener) bool { return l.Transport == "http" })].Address
	get := func(path string) string {
		resp, err := http.Get("http://" + addr.String() + path)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body) // what is missing fails the test
		return resp.Status + "\n" + string(body)
	}
	wantMatches(t, get("/metrics"),
		`^nfsrdmad_read_bytes_total{transport="tcp"} 200000$`, `^nfsrdmad_written_bytes_total{transport="rdma"} 200000$`,
		`^nfsrdmad_calls_total{procedure="CREATE",program="nfs",transport="rdma"} 1$`,
		`^nfsrdmad_call_errors_total{procedure="MNT",program="mount",status="ACCES",transport="tcp"} [1-9]`,
		`^nfsrdmad_rdma_bundles_total [1-9]`, `^nfsrdmad_mounts_refused_total [1-9]`, `^nfsrdmad_healthy 1$`)
	wantMatches(t, get("/healthz"), "^200 OK\nok$", "^note: NFSv3 clients cannot take file locks: .*--portmap off")
	wantMatches(t, get("/debug/pprof/"), "^404")
}

func TestAdminErrors(t *testing.T) {
	dir := t.TempDir()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	fails(t, []string{"status", "--state-dir", dir}, "no server runs", "--state-dir")
	fails(t, []string{"top", "--state-dir", dir}, "no server runs", "--state-dir")
	fails(t, []string{"top", "--state-dir", dir, "--interval", "0"}, "--interval must be")
	fails(t, []string{"top", "--state-dir", dir, "--count", "-1"}, "--count must")
	fails(t, serveArgs(dir, t.TempDir(), "--pprof"), "--pprof goes with --metrics")
	fails(t, serveArgs(dir, t.TempDir(), "--metrics", "9749"), "--metrics takes an address and a port")
	fails(t, serveArgs(dir, t.TempDir(), "--log-level", "error", "--metrics", taken.Addr().String()), "--metrics", "address already in use")
}
