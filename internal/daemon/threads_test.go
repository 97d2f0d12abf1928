package daemon

import (
	"os"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestThreadsGoAwayAfterABurst(t *testing.T) {
	threads := func() int {
		tasks, err := os.ReadDir("/proc/self/task")
		if err != nil {
			t.Fatal(err)
		}
		return len(tasks)
	}
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pipe[0])
	resting := threads() + runtime.GOMAXPROCS(0) + spareThreads
	var burst sync.WaitGroup
	for range resting + 200 {
		burst.Go(func() { _, _ = unix.Read(pipe[0], make([]byte, 1)) })
	}
	wait.Eventually(t, "each read has a thread", func() bool { return threads() >= resting+200 })
	unix.Close(pipe[1])
	burst.Wait()
	retireThreads(0)
	wait.Eventually(t, "the threads end", func() bool { return threads() <= resting })
}
