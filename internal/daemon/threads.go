package daemon

import (
	"context"
	"runtime"
	"runtime/metrics"
	"time"
)

// Go starts a thread for each call that waits in the kernel, and keeps it for ever.
// The only way to end one is to let a goroutine return while it is locked to it.

const (
	retireEvery = 30 * time.Second
	// spareThreads stay idle beyond one for each processor.
	spareThreads = 32
)

func (d *Server) retireThreadsUntil(ctx context.Context) {
	tick := time.NewTicker(retireEvery)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			retireThreads(d.fs.Stats().Threads)
		case <-ctx.Done():
			return
		}
	}
}

// retireThreads ends the idle threads that a burst has left. locked is how many belong to goroutines.
func retireThreads(locked int) {
	for range surplusThreads() - locked {
		ended := make(chan struct{})
		go func() {
			runtime.LockOSThread()
			close(ended)
		}()
		<-ended
	}
}

func surplusThreads() int {
	counts := []metrics.Sample{{Name: "/sched/threads/total:threads"}, {Name: "/sched/goroutines/not-in-go:goroutines"}}
	metrics.Read(counts)
	return int(counts[0].Value.Uint64()) - int(counts[1].Value.Uint64()) - runtime.GOMAXPROCS(0) - spareThreads
}
