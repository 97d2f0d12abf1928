package localfs

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

// The tests work in TMPDIR, so that variable picks the filesystem under test.
// They run again in other processes, whose part is named in roleVariable.
const (
	roleVariable = "LOCALFS_TEST_ROLE"
	roleDropped  = "dropped"
	roleNobody   = "nobody"
	roleMounter  = "mounter"
	nobody       = 65534

	// sparseVariable makes statx say as little as it may, in whichever part.
	sparseVariable = "LOCALFS_TEST_SPARSE_STATX"
)

var role = os.Getenv(roleVariable)

func TestMain(m *testing.M) {
	if role == roleDropped {
		if err := DropCapabilities(); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
	}
	if os.Getenv(sparseVariable) != "" {
		alterStatx = sparseStatx
	}
	goleak.VerifyTestMain(m)
}

// sparseStatx withholds what RHEL 8's kernel does not know, and what a filesystem may leave out.
func sparseStatx(x unix.Statx_t) unix.Statx_t {
	x.Mask &^= unix.STATX_MNT_ID | unix.STATX_NLINK | unix.STATX_INO | unix.STATX_MODE | unix.STATX_CTIME
	x.Attributes &^= unix.STATX_ATTR_MOUNT_ROOT
	x.Attributes_mask &^= unix.STATX_ATTR_MOUNT_ROOT
	x.Mnt_id, x.Nlink, x.Ino, x.Mode, x.Ctime = 0, 0, 0, x.Mode&unix.S_IFMT, unix.StatxTimestamp{}
	return x
}

func rerun(t *testing.T, as, pattern string, attr *syscall.SysProcAttr, env ...string) {
	t.Helper()
	// The signal comes when the starting thread ends, as one does that a test
	// nearby takes for impersonating.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	attr.Pdeathsig = syscall.SIGKILL
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run="+pattern)
	cmd.Env, cmd.SysProcAttr, cmd.Dir = append(os.Environ(), roleVariable+"="+as, "GOTMPDIR=", "GORACE=atexit_sleep_ms=0"), attr, "/"
	cmd.Env = append(cmd.Env, env...)
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := cmd.Start(); err != nil {
		t.Skipf("this system does not allow such a process: %v", err)
	}
	if err := cmd.Wait(); err != nil {
		t.Fatalf("%v:\n%s", err, out.String())
	}
	if !strings.Contains(out.String(), "--- PASS") {
		t.Skipf("nothing ran:\n%s", out.String())
	}
	t.Logf("%d passed, %d skipped", strings.Count(out.String(), "--- PASS"), strings.Count(out.String(), "--- SKIP"))
}

func TestAgain(t *testing.T) {
	if role != "" {
		t.Skip("this is the rerun")
	}
	t.Parallel()
	root := os.Geteuid() == 0
	if root {
		t.Run("as an ordinary user", func(t *testing.T) {
			t.Parallel()
			rerun(t, roleNobody, "^Test", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}})
		})
		t.Run("with fewer capabilities", func(t *testing.T) {
			t.Parallel()
			rerun(t, roleDropped, "^Test", &syscall.SysProcAttr{})
		})
		t.Run("with mounts", func(t *testing.T) {
			rerun(t, roleMounter, "^TestMounted", &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS})
		})
	}
	mounting := &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, Unshareflags: syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	t.Run("with mounts in a user namespace", func(t *testing.T) { rerun(t, roleMounter, "^TestMounted", mounting) })
	if root {
		mounting = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	}
	t.Run("with a sparse statx", func(t *testing.T) {
		rerun(t, roleMounter, "^Test(Mounted(Files|Exports|Late|Btrfs)|Handles|DotDot|Scan)", mounting, sparseVariable+"=1")
	})
}

func TestDropCapabilities(t *testing.T) {
	caps, err := threadCapabilities()
	must(t, err)
	if role != roleDropped && caps.permitted != 0 {
		t.Skip("it would start the tests anew")
	}
	if extra := (caps.permitted | caps.inheritable) &^ capsToServe; extra != 0 {
		t.Fatalf("capabilities %x are left", extra)
	}
	must(t, DropCapabilities())
	if role == roleDropped && parentDeathSignal != int32(syscall.SIGKILL) {
		t.Errorf("the parent-death signal is %d", parentDeathSignal)
	}
}
