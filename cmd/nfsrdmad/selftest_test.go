package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestSelftest(t *testing.T) {
	s, tmp := servertest.New(t, oncrpc.RDMA), t.TempDir()
	writeFile(t, s.Path("sample"), strings.Repeat("x", mebibyte))
	t.Setenv("TMPDIR", tmp)
	out, err := program(t, "selftest", "--backend", "soft", "--timeout", "5m", s.URL("").String()).CombinedOutput()
	if err != nil {
		t.Error(err)
	}
	wantOutput(t, string(out), `nfsrdmad selftest .*\nLinux .*\n\nsoft: iWARP\n(  \S+ +passed .*\n){6}  link +passed .* and from it\n\nVerdict.*\n  soft: passed\n`)
	wantNames(t, tmp, "")
	wantNames(t, s.Dir, "sample")
}

func TestSelftestNamesNoPeer(t *testing.T) {
	s := servertest.New(t, oncrpc.RDMA)
	s.Hook(nfsproto.ProcNull, func(*oncrpc.Call, *oncrpc.Reply, oncrpc.Handler) error { return oncrpc.GarbageArgs })
	out, err := program(t, "selftest", "--backend", "soft", "--step", "link", s.URL("").String()).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != findingsStatus {
		t.Errorf("it ends with %v", err)
	}
	if text := string(out); !strings.HasSuffix(text, "soft: FAILED at link\n") || strings.Contains(text, s.Dir) || strings.Contains(text, "127.0") {
		t.Errorf("the report is\n%s", text)
	}
}

func TestSelftestLeavesNothingAfterASignal(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGHUP, syscall.SIGKILL} {
		tmp := t.TempDir()
		t.Setenv("TMPDIR", tmp)
		cmd := program(t, "selftest", "--backend", "soft", "--step", "sizes,connections,reconnects,rates")
		cmd.SysProcAttr.Setpgid = true
		servertest.Must(t, cmd.Start())
		wait.Eventually(t, "a scratch file", func() bool {
			files, _ := filepath.Glob(tmp + "/*/*")
			if len(files) == 0 {
				return false
			}
			info, err := os.Stat(filepath.Dir(files[0]))
			return err == nil && info.Mode().Perm() == 0o700
		})
		servertest.Must(t, syscall.Kill(-cmd.Process.Pid, signal))
		if cmd.Wait() == nil {
			t.Errorf("it succeeded after %v", signal)
		}
		wait.Eventually(t, "the removal", func() bool { left, err := os.ReadDir(tmp); return err == nil && len(left) == 0 })
	}
}

func TestSelftestRefusesNonsense(t *testing.T) {
	for flags, says := range map[string]string{
		"--step size": "the steps are", "--timeout 0": "--timeout must", "--device rxe0": "goes with --backend verbs", "a b": "write 'selftest", "a:b": "is not a server",
	} {
		fails(t, append([]string{"selftest", "--backend", "soft"}, strings.Fields(flags)...), says)
	}
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "none"))
	fails(t, []string{"selftest", "--backend", "soft"}, "set TMPDIR")
}
