package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// doctorArgs keeps doctor from this host's port mapper and devices.
func doctorArgs(args ...string) []string {
	return append([]string{"doctor", "--portmap", "off", "--backend", "soft", "--timeout", wait.Patience.String()}, args...)
}

// diagnose returns the identifiers of doctor's problems, and its exit status.
func diagnose(t *testing.T, args ...string) (problems []doctor.ID, status int) {
	t.Helper()
	cmd := program(t, doctorArgs(append(args, "--json")...)...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, _ := cmd.Output()
	var report doctor.Report
	if err := json.Unmarshal(out, &report); err != nil || stderr.Len() > 0 {
		t.Fatalf("doctor %q: %v\n%s%s", args, err, out, &stderr)
	}
	for _, f := range report.Findings {
		if f.Severity == doctor.Problem {
			problems = append(problems, f.ID)
		}
	}
	return problems, cmd.ProcessState.ExitCode()
}

func TestDoctorOfARunningServer(t *testing.T) {
	dir := openDir(t)
	writeFile(t, dir+"/large", strings.Repeat("x", mebibyte))
	s := startServer(t, dir)
	if problems, status := diagnose(t, "--state-dir", s.stateDir); problems != nil || status != 0 {
		t.Errorf("on the server, doctor finds %v, and exits with %d", problems, status)
	}
	ports := []string{"--rdma-port", fmt.Sprint(s.rdma.Port()), "--tcp-port", fmt.Sprint(s.tcp.Port()), "--strict"}
	for _, args := range [][]string{{s.rdmaURL(dir), "--strict"}, append(ports, "127.0.0.1"), append(ports, "[127.0.0.1]:"+dir+"/")} {
		if out := succeeds(t, doctorArgs(args...)...); !strings.HasSuffix(out, "\nFound nothing wrong.\n") || strings.Contains(out, "\x1b") {
			t.Errorf("doctor %q says:\n%s", args, out)
		}
	}
	if problems, status := diagnose(t, s.rdmaURL("/elsewhere")); !slices.Equal(problems, []doctor.ID{"not-exported"}) || status != findingsStatus {
		t.Errorf("for a wrong path, doctor finds %v, and exits with %d", problems, status)
	}
}

func TestDoctorFailsOnAWarningIfStrict(t *testing.T) {
	dir := t.TempDir()
	file, stateDir := filepath.Join(dir, "exports"), filepath.Join(dir, "state")
	writeFile(t, file, dir+" 127.0.0.1(rw,subtree_check)\n")
	args := []string{"--exports", file, "--state-dir", stateDir, "--rdma-port", "0", "--tcp-port", "0"}
	_, lenient := diagnose(t, args...)
	if _, strict := diagnose(t, append(args, "--strict")...); lenient != 0 || strict != findingsStatus {
		t.Errorf("the exit status is %d, and with --strict %d", lenient, strict)
	}
	if _, err := os.Stat(stateDir); err == nil {
		t.Error("doctor has made the state directory")
	}
}

func TestDoctorRefusesBadArguments(t *testing.T) {
	for says, args := range map[string][]string{
		"is not a server":          {"127.0.0.1:2049"},
		"./DIR":                    {"srv/data"},
		"write HOST":               {":/data"},
		"unknown scheme":           {"http://127.0.0.1/"},
		"more than zero":           {"--timeout", "0s"},
		"either a directory or an": {"/data", "--exports", "/exports"},
		"not 0":                    {"127.0.0.1", "--rdma-port", "0"},
		"cannot be off":            {"127.0.0.1", "--backend", "off"},
	} {
		fails(t, doctorArgs(args...), says)
	}
}

func TestDoctorOfARunningServerWithoutItsDisk(t *testing.T) {
	dir, file := openDir(t), filepath.Join(t.TempDir(), "exports")
	writeFile(t, file, dir+" 127.0.0.1(rw,mountpoint)\n")
	s := startServer(t, "--exports", file)
	for _, args := range [][]string{nil, {dir}} {
		if problems, _ := diagnose(t, append(args, "--state-dir", s.stateDir)...); !slices.Equal(problems, []doctor.ID{"export-missing"}) {
			t.Errorf("doctor %q finds %v", args, problems)
		}
	}
}
