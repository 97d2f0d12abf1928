package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// While goroutines run, the monitor lives in nanosleep. Idle workers wait for a futex.
func TestSysmonIsTheSecondThread(t *testing.T) {
	tid, ok := sysmonThread()
	if !ok {
		t.Fatal("there is no second thread")
	}
	const wanted = 1000
	inARow := 0
	for deadline := time.Now().Add(patience); inARow < wanted; {
		call, err := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/syscall", tid))
		switch {
		case err != nil || time.Now().After(deadline):
			t.Fatalf("the thread is in %q (%v), so this Go may start another one first", call, err)
		case strings.HasPrefix(string(call), strconv.Itoa(unix.SYS_NANOSLEEP)+" "):
			inARow++
		case !strings.HasPrefix(string(call), "running"):
			inARow = 0
		}
	}
}

func TestSysmonYieldsOnlyOnOneCPU(t *testing.T) {
	runtime.LockOSThread() // the servers inherit this thread's CPUs
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		t.Fatal(err)
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	for _, cpus := range []unix.CPUSet{one, all} {
		if err := unix.SchedSetaffinity(0, &cpus); err != nil {
			t.Fatal(err)
		}
		defer func() { _ = unix.SchedSetaffinity(0, &all) }()
		s := startServer(t, t.TempDir())
		dir, err := os.Open(fmt.Sprintf("/proc/%d/task", s.cmd.Process.Pid))
		if err != nil {
			t.Fatal(err)
		}
		threads, _ := dir.Readdirnames(2)
		dir.Close()
		for i, want := range []bool{false, cpus.Count() == 1 && ordinary(t)} {
			tid, _ := strconv.Atoi(threads[i])
			if got := deferred(t, tid); got != want {
				t.Errorf("on %d CPUs, thread %d is deferred: %t", cpus.Count(), i, got)
			}
		}
		s.stop()
	}
}

// The monitor starts threads that go on to run calls.
func TestDeferringIsNotInherited(t *testing.T) {
	runtime.LockOSThread() // for good, so that the thread ends with the test
	if deferThread(unix.Gettid()); deferred(t, 0) != ordinary(t) {
		t.Fatalf("the thread has %+v", schedulingOf(t, 0))
	}
	if pid := startServer(t, t.TempDir()).cmd.Process.Pid; deferred(t, pid) {
		t.Errorf("its child has %+v", schedulingOf(t, pid))
	}
}

func schedulingOf(t *testing.T, tid int) *unix.SchedAttr {
	t.Helper()
	attr, err := unix.SchedGetAttr(tid, 0)
	if err != nil {
		t.Fatal(err)
	}
	return attr
}

// deferred also goes by the flag, since Linux before 6.12 ignores the slice.
func deferred(t *testing.T, tid int) bool {
	attr := schedulingOf(t, tid)
	return attr.Runtime == uint64(longestSlice) || attr.Flags&unix.SCHED_FLAG_RESET_ON_FORK != 0
}

// ordinary reports whether the tests run with no scheduling that a server must keep.
func ordinary(t *testing.T) bool {
	attr := schedulingOf(t, 0)
	return attr.Policy == unix.SCHED_NORMAL && attr.Nice >= 0
}
