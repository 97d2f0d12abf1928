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
		want := []uint32{unix.SCHED_NORMAL, unix.SCHED_NORMAL}
		if cpus.Count() == 1 {
			want[1] = unix.SCHED_BATCH
		}
		for i, policy := range want {
			tid, _ := strconv.Atoi(threads[i])
			if attr, err := unix.SchedGetAttr(tid, 0); err != nil || attr.Policy != policy {
				t.Errorf("on %d CPUs, thread %d has %+v (%v), want the policy %d", cpus.Count(), i, attr, err, policy)
			}
		}
		s.stop()
	}
}
