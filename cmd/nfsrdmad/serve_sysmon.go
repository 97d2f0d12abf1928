package main

import (
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// longestSlice is the most that Linux lets a thread ask for.
const longestSlice = 100 * time.Millisecond

// deferSysmon keeps the Go runtime's monitor thread from interrupting calls, if they
// have to share one CPU with it. That thread wakes with each call that ends a lull,
// and then every 20 µs, to see whether a system call has blocked. It can as well wait
// for the CPU, which such a system call gives up.
func deferSysmon() {
	if runtime.NumCPU() > 1 {
		return
	}
	if tid, ok := sysmonThread(); ok {
		deferThread(tid)
	}
}

// deferThread asks for a long time slice, which from Linux 6.12 on puts a waking thread
// behind the others. Unlike SCHED_BATCH, that can be kept from the threads that it
// starts. Only speed is at stake, so a refusal is no error.
func deferThread(tid int) {
	// An administrator's choice of policy stays, and so does a priority that the flag would reset.
	if attr, err := unix.SchedGetAttr(tid, 0); err == nil && attr.Policy == unix.SCHED_NORMAL && attr.Nice >= 0 {
		_ = unix.SchedSetAttr(tid, &unix.SchedAttr{Flags: unix.SCHED_FLAG_RESET_ON_FORK, Nice: attr.Nice, Runtime: uint64(longestSlice)}, 0)
	}
}

// sysmonThread relies on Go starting that thread first, and on /proc listing threads by age.
func sysmonThread() (tid int, ok bool) {
	dir, err := os.Open("/proc/self/task")
	if err != nil {
		return 0, false
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(2)
	// A /proc from another PID namespace has other numbers.
	if len(names) < 2 || names[0] != strconv.Itoa(os.Getpid()) {
		return 0, false
	}
	tid, err = strconv.Atoi(names[1])
	return tid, err == nil
}
