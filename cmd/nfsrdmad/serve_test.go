package main

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/testing/gsstest"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
)

func TestServeMovesFilesOverBothTransports(t *testing.T) {
	dir, local := openDir(t), t.TempDir()
	s := startServer(t, dir)
	if want := fmt.Sprintf("ready rdma=%v tcp=%v backend=soft", s.rdma, s.tcp); s.ready != want {
		t.Errorf("got %q, want %q", s.ready, want)
	}
	content := strings.Repeat("0123456", 500000)
	writeFile(t, local+"/in", content)
	succeeds(t, "cp", local+"/in", s.rdmaURL(dir+"/file"))
	succeeds(t, "cp", s.tcpURL(dir+"/file"), local+"/tcp")
	succeeds(t, "cp", s.rdmaURL(dir+"/file"), local+"/rdma")
	for _, path := range []string{dir + "/file", local + "/tcp", local + "/rdma"} {
		if got, err := os.ReadFile(path); err != nil || string(got) != content {
			t.Errorf("%s differs: %v", path, err)
		}
	}

	_ = s.cmd.Process.Signal(syscall.SIGUSR1)
	var counters struct {
		Bundles int `json:"rdma_bundles"`
		Writes  int `json:"rdma_write_chunks"`
		Errors  int `json:"rdma_errors"`
	}
	line := s.log.Await(t, `.*"counters".*\n`)[0]
	if err := json.Unmarshal([]byte(line), &counters); err != nil || counters.Bundles < 4 || counters.Writes < 4 || counters.Errors > 0 {
		t.Errorf("%s: %v", line, err)
	}
}

func TestPrintedCommandWorksWhenPasted(t *testing.T) {
	dir := filepath.Join(openDir(t), "it's 100% a dir?")
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	writeFile(t, dir+"/greeting", "")
	s := startServer(t, dir)
	self := program(t)
	shell := exec.CommandContext(t.Context(), "sh", "-c", `"$0" `+s.log.Await(t, `\n  nfsrdmad (ls .*)\n`)[1], self.Path)
	shell.Env = self.Env
	if out, err := shell.CombinedOutput(); err != nil || !strings.Contains(string(out), "greeting") {
		t.Errorf("%v: %s", err, out)
	}
}

func TestServeWithoutRDMA(t *testing.T) {
	dir := openDir(t)
	s := startServer(t, dir, "--backend", "off", "--read-only")
	if want := fmt.Sprintf("ready rdma=none tcp=%v backend=off", s.tcp); s.ready != want {
		t.Errorf("got %q, want %q", s.ready, want)
	}
	local := filepath.Join(t.TempDir(), "file")
	writeFile(t, local, "text")
	fails(t, []string{"cp", local, s.tcpURL(dir)}, "read-only")
}

func TestOnlyAdmittedHostsAreServed(t *testing.T) {
	dir := openDir(t)
	s := startServer(t, dir, "--allow", "192.0.2.0/24")
	fails(t, []string{"ls", s.rdmaURL(dir)})
	s.log.Await(t, `mount refused.*127\.0\.0\.1|127\.0\.0\.1.*mount refused`)
}

func TestReload(t *testing.T) {
	dir, file := openDir(t), filepath.Join(t.TempDir(), "exports")
	writeFile(t, file, dir+" 192.0.2.1(rw,insecure)\n")
	s := startServer(t, "--exports", file)
	list := []string{"ls", s.rdmaURL(dir)}
	fails(t, list)

	writeFile(t, file, dir+" 127.0.0.1(rw,insecure)\n")
	succeeds(t, "reload", "--state-dir", s.stateDir)
	succeeds(t, list...)

	writeFile(t, file, dir+" 192.0.2.1(rw\n")
	fails(t, []string{"reload", "--state-dir", s.stateDir}, "stay as they were", file+":1")
	succeeds(t, list...)

	writeFile(t, file, dir+" 192.0.2.1(rw,insecure)\n")
	_ = s.cmd.Process.Signal(syscall.SIGHUP)
	s.log.Await(t, `(?s)"reloaded".*"reloaded"`)
	fails(t, list)
}

func TestServeNamesTheCauseAndTheWayOut(t *testing.T) {
	dir := openDir(t)
	file := filepath.Join(dir, "exports")
	writeFile(t, file, dir+" 127.0.0.1(rw)\n")
	busy, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer busy.Close()
	port := strconv.Itoa(busy.Addr().(*net.TCPAddr).Port)
	type failure struct{ args, says []string }
	tests := map[string]failure{
		"nothing to serve":     {nil, []string{"name either a directory"}},
		"a missing directory":  {[]string{dir + "/absent"}, []string{"does not exist", "create it"}},
		"a file":               {[]string{file}, []string{"not a directory", "--exports"}},
		"a missing file":       {[]string{"--exports", dir + "/absent"}, []string{dir + "/absent"}},
		"a busy TCP port":      {[]string{dir, "--tcp-port", port}, []string{"already in use", "--tcp-port"}},
		"a busy MOUNT port":    {[]string{dir, "--mount-port", port}, []string{"already in use", "--mount-port"}},
		"a busy RDMA port":     {[]string{dir, "--rdma-port", port}, []string{"already in use", "--rdma-port"}},
		"a port as an address": {[]string{dir, "--listen", "127.0.0.1:1"}, []string{"--tcp-port"}},
		"a bad network":        {[]string{dir, "--allow", "lab"}, []string{"192.0.2.0/24"}},
		"a bad backend":        {[]string{dir, "--backend", "roce"}, []string{"auto, verbs, soft, off"}},
		"a flag of DIR":        {[]string{"--exports", file, "--read-only"}, []string{"put it in " + file}},
		"no credits":           {[]string{dir, "--credits", "0"}, []string{"from 1 to"}},
		"a missing key":        {[]string{dir, "--key-file", dir + "/absent"}, []string{dir + "/absent"}},
		"a state in use":       {[]string{dir, "--state-dir", startServer(t, dir).stateDir}, []string{"--state-dir"}},
	}
	if !verbs.Built {
		tests["verbs is not built in"] = failure{[]string{dir, "--backend", "verbs"}, []string{"-tags verbs"}}
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) { fails(t, serveArgs(t.TempDir(), test.args...), test.says...) })
	}
}

func TestHintsOfAnExportForKerberos(t *testing.T) {
	dir := openDir(t)
	cfg := daemon.Defaults()
	cfg.ExportsFile, cfg.StateDir, cfg.Kerberos = filepath.Join(t.TempDir(), "exports"), t.TempDir(), new(gsstest.Mechanism)
	cfg.Listen, cfg.TCPPort, cfg.Backend, cfg.Portmap = []netip.Addr{netip.MustParseAddr("127.0.0.1")}, 0, daemon.BackendOff, daemon.PortmapOff
	writeFile(t, cfg.ExportsFile, dir+" *(sec=krb5i:krb5p)")
	server, err := daemon.Start(t.Context(), cfg)
	servertest.Must(t, err)
	defer func() { servertest.Must(t, server.Shutdown()) }()
	var hints strings.Builder
	if printHints(&hints, server.Reach()); !strings.Contains(hints.String(), ",sec=krb5i ") || strings.Contains(hints.String(), "nfsrdmad ls") {
		t.Errorf("the hints are:\n%s", &hints)
	}
}

func TestHintsSayNolockOnlyWithoutLocks(t *testing.T) {
	for _, locks := range []bool{true, false} {
		var hints strings.Builder
		printHints(&hints, daemon.Reach{Host: netip.MustParseAddr("192.0.2.1"), Path: "/srv", Versions: daemon.Versions{daemon.NFS3}, Locks: locks})
		if strings.Contains(hints.String(), "nolock") == locks {
			t.Errorf("with locks %v, the hints are:\n%s", locks, &hints)
		}
	}
}
