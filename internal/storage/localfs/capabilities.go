package localfs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A capSet has one bit for each capability.
type capSet uint64

const (
	capsToSwitch      capSet = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	capsToImpersonate        = capsToSwitch | 1<<unix.CAP_DAC_OVERRIDE

	// capsToServe is what DropCapabilities keeps: enough to act as any caller,
	// root included, to bind port 111, to pin memory for a device, to take leases
	// of any file, and to work beside the kernel's lockd (see package lockd).
	capsToServe = capsToImpersonate | 1<<unix.CAP_DAC_READ_SEARCH | 1<<unix.CAP_CHOWN | 1<<unix.CAP_FOWNER |
		1<<unix.CAP_MKNOD | 1<<unix.CAP_NET_BIND_SERVICE | 1<<unix.CAP_IPC_LOCK | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_LEASE

	// capsOfNoFile play no part in what may be done to a file.
	capsOfNoFile = capsToSwitch | 1<<unix.CAP_NET_BIND_SERVICE | 1<<unix.CAP_IPC_LOCK | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_LEASE

	// capsThatTaintWrites keep setuid bits and override quota. Without them a
	// write has the same effect on whichever thread it runs.
	capsThatTaintWrites capSet = 1<<unix.CAP_FSETID | 1<<unix.CAP_SYS_RESOURCE
)

// capabilities are those of one thread.
type capabilities struct{ effective, permitted, inheritable capSet }

func threadCapabilities() (c capabilities, err error) {
	var data [2]unix.CapUserData
	err = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0])
	for i, d := range data {
		c.effective |= capSet(d.Effective) << (32 * i)
		c.permitted |= capSet(d.Permitted) << (32 * i)
		c.inheritable |= capSet(d.Inheritable) << (32 * i)
	}
	return c, err
}

// apply changes the calling thread only.
func (c capabilities) apply() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var data [2]unix.CapUserData
	for i := range data {
		data[i] = unix.CapUserData{
			Effective: uint32(c.effective >> (32 * i)), Permitted: uint32(c.permitted >> (32 * i)), Inheritable: uint32(c.inheritable >> (32 * i)),
		}
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&data)), 0); errno != 0 {
		return errno
	}
	return nil
}

// parentDeathSignal is read while the program starts, since only the first
// thread has it. An exec from another thread would lose it.
var parentDeathSignal = func() (signal int32) {
	_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, unix.PR_GET_PDEATHSIG, uintptr(unsafe.Pointer(&signal)), 0)
	return signal
}()

// DropCapabilities starts the program anew, in the same process and with the
// same arguments, without the capabilities that serving does not need. It
// returns nil at once if there are none. After an error the process is as it
// was, and can still serve, but each WRITE has to change threads.
//
// A running process cannot drop them: each thread would get credentials of its
// own, and RDMA descriptors accept only those that opened them.
func DropCapabilities() error {
	caps, err := threadCapabilities()
	if err != nil {
		return fmt.Errorf("reading capabilities: %w", err)
	}
	if caps.permitted&^capsToServe == 0 {
		return nil
	}
	failed := make(chan error)
	onOwnThread(func() { failed <- execWithout(caps) })
	return <-failed
}

func execWithout(caps capabilities) error {
	for c := range uintptr(64) {
		if capsToServe&(1<<c) != 0 {
			continue
		}
		// EINVAL is a capability that this kernel does not have.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("dropping capabilities takes CAP_SETPCAP: %w", err)
		}
	}
	caps.inheritable &= capsToServe
	if err := caps.apply(); err != nil {
		return fmt.Errorf("dropping inheritable capabilities: %w", err)
	}
	if err := unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(parentDeathSignal), 0, 0, 0); err != nil {
		return fmt.Errorf("keeping the parent-death signal: %w", err)
	}
	return fmt.Errorf("starting anew with fewer capabilities: %w", syscall.Exec(executable(), os.Args, os.Environ()))
}

// executable prefers the program's own path, after which ps names the process.
func executable() string {
	const self = "/proc/self/exe"
	path, _ := os.Executable()
	named, err := os.Stat(path)
	if running, _ := os.Stat(self); err != nil || !os.SameFile(named, running) {
		return self
	}
	return path
}

// onOwnThread starts f on a thread that ends with it. That is never the first
// thread, which cannot end and stands for the process in /proc.
func onOwnThread(f func()) {
	locked := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			onOwnThread(f)
			runtime.UnlockOSThread()
			close(locked)
			return
		}
		close(locked)
		f()
	}()
	<-locked
}
