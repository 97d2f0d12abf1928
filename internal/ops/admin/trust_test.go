package admin_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

// connectAs connects from a thread that has the effective id uid, and ends with it.
func connectAs(t *testing.T, uid uintptr, socket string) *os.File {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	conn := os.NewFile(uintptr(fd), socket)
	t.Cleanup(func() { conn.Close() })
	const unchanged = ^uintptr(0)
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uid, unchanged); errno != 0 {
			done <- errors.ErrUnsupported
			return
		}
		err := unix.Connect(fd, &unix.SockaddrUnix{Name: socket})
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, unchanged, 0, unchanged) // it may be the first thread, which stays
		done <- err
	}()
	if err := <-done; errors.Is(err, errors.ErrUnsupported) {
		t.Skip("there is no other user to become")
	} else if err != nil {
		t.Fatal(err)
	}
	return conn
}

func TestAnOpenSocketStillRefusesOtherUsers(t *testing.T) {
	dir := t.TempDir()
	control, err := admin.Listen(dir, admin.Actions{Reload: func() (admin.Reloaded, error) { return admin.Reloaded{}, nil }})
	if err != nil {
		t.Fatal(err)
	}
	defer control.Close()
	socket := filepath.Join(dir, "control.sock")
	if err := errors.Join(os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o755), os.Chmod(socket, 0o666)); err != nil {
		t.Fatal(err)
	}
	for uid, served := range map[uintptr]bool{0: true, 65534: false} {
		conn := connectAs(t, uid, socket)
		// Either call may meet a connection that is closed already.
		_, _ = conn.WriteString("POST /reload HTTP/1.0\r\nContent-Length: 0\r\n\r\n")
		reply, _ := io.ReadAll(conn)
		if strings.HasPrefix(string(reply), "HTTP/1.0 200") != served {
			t.Errorf("user %d gets %q", uid, reply)
		}
	}
}
