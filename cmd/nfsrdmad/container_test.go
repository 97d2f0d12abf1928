package main

import (
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/client"
)

// inContainer makes the program under test call refuseKernelHandles.
const inContainer = "NFSRDMA_TEST_IN_CONTAINER"

// intercept installs a seccomp filter that takes an action in place of a system call.
func intercept(call, action uint32) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: call, Jt: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
		{Code: unix.BPF_RET, K: action},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_ = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	_, _, _ = unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
}

// refuseKernelHandles does as container runtimes do.
func refuseKernelHandles() {
	intercept(unix.SYS_NAME_TO_HANDLE_AT, unix.SECCOMP_RET_ERRNO|uint32(unix.EPERM))
	intercept(unix.SYS_OPEN_BY_HANDLE_AT, unix.SECCOMP_RET_ERRNO|uint32(unix.EPERM))
	if _, _, err := unix.NameToHandleAt(unix.AT_FDCWD, "/", 0); err != unix.EPERM {
		panic("the seccomp filter has no effect")
	}
}

func TestHandlesLastInAContainer(t *testing.T) {
	t.Setenv(inContainer, "1")
	dir, stateDir := openDir(t), t.TempDir()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	mount := func(s *server) *client.Volume {
		u, err := client.ParseURL(s.tcpURL(dir))
		check(err)
		v, err := client.Open(t.Context(), u, client.Config{})
		check(err)
		t.Cleanup(func() { v.Close() })
		return v
	}
	writeFile(t, dir+"/file", "text")
	first := startServerOn(t, stateDir, dir)
	place, err := mount(first).Locate(t.Context(), dir+"/file", false)
	check(err)
	first.stop()

	check(os.Mkdir(dir+"/elsewhere", 0o755))
	check(os.Rename(dir+"/file", dir+"/elsewhere/renamed"))
	buf := make([]byte, 10)
	res, err := mount(startServerOn(t, stateDir, dir)).Read(t.Context(), place.File.Handle, 0, buf)
	if check(err); string(buf[:res.Count]) != "text" {
		t.Errorf("the old handle reads %q", buf[:res.Count])
	}
}
