package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// falseClaim makes the program under test call readAs.
const falseClaim = "NFSRDMA_TEST_CLAIM"

// readAs prints the file at a URL, or the refusal, and exits. It claims to be "UID GID GROUP".
func readAs(claim, url string) {
	read := func(ctx context.Context) error {
		cred := oncrpc.Credential{Flavor: oncrpc.AuthSys, Groups: make([]oncrpc.GID, 1)}
		if _, err := fmt.Sscan(claim, &cred.UID, &cred.GID, &cred.Groups[0]); err != nil {
			return err
		}
		u, err := client.ParseURL(url)
		if err != nil {
			return err
		}
		v, err := client.Open(ctx, u, client.Config{Credential: &cred, Providers: []backend.Provider{soft.New(soft.Config{})}})
		if err != nil {
			return err
		}
		place, err := v.Locate(ctx, u.Path, false)
		if err != nil {
			return err
		}
		return v.ReadTo(ctx, place.File, os.Stdout)
	}
	if err := read(context.Background()); err != nil {
		fmt.Print(err)
	}
	os.Exit(0)
}

// asUser makes cmd run as a user whose primary group has the same number.
func asUser(cmd *exec.Cmd, uid uint32, groups ...uint32) *exec.Cmd {
	cmd.Path = "/proc/self/exe" // the test binary's directory is root's alone
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uid, Gid: uid, Groups: groups}
	return cmd
}

// sharedDir is an openDir that every user can also reach. It needs root.
func sharedDir(t *testing.T) string {
	t.Helper()
	dir := openDir(t)
	if os.Geteuid() != 0 || os.Chown(dir, 4001, 4001) != nil {
		t.Skip("only root can be several users")
	}
	if err := os.Chmod(filepath.Dir(dir), 0o755); err != nil {
		t.Fatal(err)
	}
	return dir
}

func writeSecret(t *testing.T, path string, gid int, mode os.FileMode) {
	t.Helper()
	writeFile(t, path, "secret")
	if os.Chown(path, 4001, gid) != nil || os.Chmod(path, mode) != nil {
		t.Fatal("cannot give away", path)
	}
}

func TestALocalUserActsOnlyAsItself(t *testing.T) {
	dir := sharedDir(t)
	writeSecret(t, dir+"/own", 4001, 0o600)
	writeSecret(t, dir+"/group", 500, 0o640)
	for _, flags := range [][]string{nil, {"--allow", "127.0.0.0/8", "--allow", "192.0.2.0/24", "--insecure"}} {
		s := startServer(t, append(flags, dir)...)
		for _, tc := range []struct {
			uid         uint32
			groups      []uint32
			claim, file string
			reads       bool
		}{
			{4001, nil, "4001 4001 4001", "own", true},
			{0, nil, "4001 4001 4001", "own", true},
			{1234, nil, "4001 4001 4001", "own", false},
			{1234, nil, "1234 500 1234", "group", false},
			{1234, nil, "1234 1234 500", "group", false},
			{1234, []uint32{500}, "1234 1234 500", "group", true},
		} {
			for _, url := range []func(string) string{s.tcpURL, s.rdmaURL} {
				cmd := asUser(program(t, url(dir+"/"+tc.file)), tc.uid, tc.groups...)
				cmd.Env = append(cmd.Env, falseClaim+"="+tc.claim)
				out, err := cmd.Output()
				if err != nil || (string(out) == "secret") != tc.reads || !tc.reads && !strings.Contains(string(out), "permission denied") {
					t.Errorf("%v, %+v, %s: %v: %s", flags, tc, cmd.Args[1], err, out)
				}
			}
		}
		s.log.Await(t, "uid 1234 of this host claims to be uid 4001; run the client as that user")
		s.log.Await(t, "uid 1234 of this host claims a group")
	}
}

func TestAServerWithoutRootServesOnlyItsUserAndRoot(t *testing.T) {
	dir, stateDir := sharedDir(t), sharedDir(t)+"/state"
	writeSecret(t, dir+"/own", 4001, 0o600)
	s := startCommand(t, asUser(program(t, serveArgs(stateDir, dir)...), 4001), stateDir)
	for _, url := range []string{s.tcpURL(dir + "/own"), s.rdmaURL(dir + "/own")} {
		for _, args := range [][]string{{"ls", url}, {"cp", url, dir + "/copy"}} {
			out, err := asUser(program(t, args...), 1234).CombinedOutput()
			if err == nil || !strings.Contains(string(out), "a server on this host must run as root or as you") {
				t.Errorf("%v by another user: %v: %s", args, err, out)
			}
		}
		for _, uid := range []uint32{0, 4001} {
			if out, err := asUser(program(t, "ls", url), uid).CombinedOutput(); err != nil {
				t.Errorf("ls by uid %d: %v: %s", uid, err, out)
			}
		}
	}
	s.log.Await(t, "uid 1234 of this host would get the access of the server's uid 4001")
}

func TestSoftIsOfferedToOtherHostsOnlyOnRequest(t *testing.T) {
	if devices, _ := verbs.Devices(); len(devices) > 0 {
		t.Skip("with an RDMA device, auto has no reason to consider soft")
	}
	dir := openDir(t)
	file := filepath.Join(t.TempDir(), "exports")
	writeFile(t, file, dir+" 127.0.0.1(rw,insecure,no_root_squash)\n")
	for _, tc := range []struct {
		args []string
		soft bool
	}{
		{[]string{dir}, true},
		{[]string{dir, "--allow", "127.0.0.0/8"}, true},
		{[]string{dir, "--allow", "127.0.0.1", "--allow", "192.0.2.0/24"}, os.Geteuid() != 0},
		{[]string{"--exports", file}, false},
	} {
		s := startServer(t, append(tc.args, "--backend", "auto")...)
		if strings.HasSuffix(s.ready, "backend=soft") != tc.soft || s.rdma.IsValid() != tc.soft {
			t.Errorf("%v: %s", tc.args, s.ready)
		}
		if !tc.soft {
			s.log.Await(t, "serving only TCP.*--backend soft")
		}
		succeeds(t, "ls", s.tcpURL(dir))
	}
}
