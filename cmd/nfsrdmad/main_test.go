package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// asProgram makes the test binary be nfsrdmad.
const asProgram = "NFSRDMA_TEST_AS_PROGRAM"

// descriptorLimit sets that program's RLIMIT_NOFILE.
const descriptorLimit = "NFSRDMA_TEST_DESCRIPTORS"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		if n, err := strconv.ParseUint(os.Getenv(descriptorLimit), 10, 64); err == nil {
			if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: n, Max: n}); err != nil {
				panic(err)
			}
		}
		if os.Getenv(inContainer) != "" {
			refuseKernelHandles()
		}
		if call, err := strconv.ParseUint(os.Getenv(fatalCall), 10, 32); err == nil {
			dieAt(uint32(call))
		}
		if claim := os.Getenv(falseClaim); claim != "" {
			readAs(claim, os.Args[1])
		}
		main()
		return
	}
	if signal.Ignored(syscall.SIGHUP) {
		// Under nohup the programs would inherit that. A signal that is caught has its default action in them.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	os.Exit(m.Run())
}

// program returns a command that runs nfsrdmad, and that ends with the test.
func program(t *testing.T, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), wait.Patience)
	t.Cleanup(cancel)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0")
	// The signal comes when the starting thread ends, as one does that a server in
	// this process takes for impersonating.
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// succeeds runs nfsrdmad, and returns its standard output.
func succeeds(t *testing.T, args ...string) string {
	t.Helper()
	cmd := program(t, args...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("nfsrdmad %q: %v\n%s", args, err, &stderr)
	}
	return string(out)
}

// fails runs nfsrdmad, and expects one line that holds each of says.
func fails(t *testing.T, args []string, says ...string) {
	t.Helper()
	out, err := program(t, args...).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
		t.Fatalf("nfsrdmad %q: %v\n%s", args, err, out)
	}
	missing := slices.ContainsFunc(says, func(s string) bool { return !strings.Contains(string(out), s) })
	if missing || bytes.Count(out, []byte("\n")) != 1 {
		t.Errorf("nfsrdmad %q should say %q in one line, and said:\n%s", args, says, out)
	}
}

// A server is a running 'nfsrdmad serve'.
type server struct {
	cmd       *exec.Cmd
	log       transcript.Text
	stateDir  string
	ready     string
	rdma, tcp netip.AddrPort
	// stop sends SIGTERM, and expects a clean exit.
	stop func()
}

// serveArgs keeps a server to free ports on loopback. Later flags win.
func serveArgs(stateDir string, args ...string) []string {
	return append([]string{
		"serve", "--listen", "127.0.0.1", "--rdma-port", "0", "--tcp-port", "0", "--portmap", "off",
		"--backend", "soft", "--state-dir", stateDir,
	}, args...)
}

func startServer(t *testing.T, args ...string) *server {
	t.Helper()
	return startServerOn(t, t.TempDir(), args...)
}

func startServerOn(t *testing.T, stateDir string, args ...string) *server {
	t.Helper()
	return startCommand(t, program(t, serveArgs(stateDir, args...)...), stateDir)
}

func startCommand(t *testing.T, cmd *exec.Cmd, stateDir string) *server {
	t.Helper()
	s := launch(t, cmd, stateDir)
	t.Cleanup(s.stop)
	return s
}

// launch leaves it to the caller to see the server end.
func launch(t *testing.T, cmd *exec.Cmd, stateDir string) *server {
	t.Helper()
	s := &server{cmd: cmd, stateDir: stateDir}
	s.cmd.Stderr = &s.log
	stdout, err := s.cmd.StdoutPipe()
	if err == nil {
		err = s.cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewScanner(stdout)
	s.stop = sync.OnceFunc(func() {
		_ = s.cmd.Process.Signal(syscall.SIGTERM)
		for lines.Scan() {
			t.Errorf("more than the ready line on standard output: %q", lines.Text())
		}
		if err := s.cmd.Wait(); err != nil || t.Failed() {
			t.Errorf("the server ended with %v, and logged:\n%s", err, &s.log)
		}
	})
	lines.Scan()
	s.ready = lines.Text()
	m := regexp.MustCompile(`^ready rdma=(\S+) tcp=(\S+) backend=\w+$`).FindStringSubmatch(s.ready)
	if m == nil {
		s.stop()
		t.Fatalf("the first line is %q", s.ready)
	}
	s.rdma, _ = netip.ParseAddrPort(m[1]) // it may be "none"
	s.tcp = netip.MustParseAddrPort(m[2])
	return s
}

func (s *server) rdmaURL(path string) string {
	return fmt.Sprintf("nfs+rdma://%v%s?mountport=%d", s.rdma, path, s.tcp.Port())
}

func (s *server) tcpURL(path string) string {
	return fmt.Sprintf("nfs://%v%s?mountport=%d", s.tcp, path, s.tcp.Port())
}

// openDir returns a directory that every user may write to.
func openDir(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	if err := os.Chmod(dir, 0o777); err != nil {
		t.Fatal(err)
	}
	return dir
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestVersion(t *testing.T) {
	if out := succeeds(t, "version"); !regexp.MustCompile(`^nfsrdmad \S+ go\S+ linux/\w+ backends=soft(,verbs)? sec=sys(,krb5,krb5i,krb5p)?\n$`).MatchString(out) {
		t.Errorf("got %q", out)
	}
}
