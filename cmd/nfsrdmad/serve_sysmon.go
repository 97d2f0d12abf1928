package main

import (
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// deferSysmon keeps the Go runtime's monitor thread from interrupting calls, if they
// have to share one CPU with it. That thread wakes with each call that ends a lull,
// and then every 20 µs, to see whether a system call has blocked. Under SCHED_BATCH it
// waits for the CPU instead, which a system call that blocks does give up. Threads that
// it starts inherit the policy.
//
// Only speed is at stake, so a refusal is no error.
func deferSysmon() {
	if runtime.NumCPU() > 1 {
		return
	}
	tid, ok := sysmonThread()
	if !ok {
		return
	}
	// Any other policy is the administrator's choice.
	if attr, err := unix.SchedGetAttr(tid, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
		_ = unix.SchedSetAttr(tid, &unix.SchedAttr{Policy: unix.SCHED_BATCH, Nice: attr.Nice}, 0)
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
