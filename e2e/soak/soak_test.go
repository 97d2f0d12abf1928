//go:build e2e

package soak

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var duration = flag.Duration("duration", 20*time.Second, "how long the soak's load runs")

var transports = []oncrpc.Transport{oncrpc.RDMA, oncrpc.TCP}

func (s *server) workers(t testing.TB, n int) (workers []*worker) {
	for i := range n {
		workers = append(workers, must(newWorker(t.Context(), s.mount(t, transports[i%2]), i)))
	}
	return workers
}

// work runs the workers for a while, and returns the number of their steps.
func work(t testing.TB, workers []*worker, d time.Duration) int64 {
	var steps atomic.Int64
	group, ctx := errgroup.WithContext(context.Background())
	end := time.Now().Add(d)
	for _, w := range workers {
		group.Go(func() (err error) {
			for ; err == nil && time.Now().Before(end); steps.Add(1) {
				err = w.step(ctx)
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
	return steps.Load()
}

func TestSoak(t *testing.T) {
	const connections, samples = 64, 20
	s := startServer(t, "--stall-timeout", "5s")
	idle, rogueFile, workers := s.usage(t), s.rogueFile(t), s.workers(t, connections)
	var stops []func()
	for name := range rogues {
		stops = append(stops, startRogue(t, name, rogueFile))
	}
	var history []usage
	for range samples {
		steps := work(t, workers, *duration/samples)
		history = append(history, s.usage(t))
		t.Logf("%8d steps, then %+v", steps, history[len(history)-1])
	}
	for _, stop := range stops {
		stop()
	}
	for _, w := range workers {
		if err := w.audit(s.dir); err != nil {
			t.Error(err)
		}
		if stats := w.volume.Stats(); stats.Reconnects > 0 {
			t.Errorf("a well-behaved client was dropped: %+v", stats)
		}
		w.volume.Close()
	}

	// A short run is still warming up, and shows a leak only by what stays behind.
	if *duration >= 10*time.Minute {
		for what, of := range map[string]func(usage) int{
			"resident memory": func(u usage) int { return u.ResidentMiB },
			"descriptors":     func(u usage) int { return u.Descriptors },
			"goroutines":      func(u usage) int { return u.Goroutines },
		} {
			// A peak says little: on a busy machine one sample can be twice the others.
			median := func(quarter int) int {
				part := slices.Values(history[quarter*samples/4:][:samples/4])
				return of(slices.SortedFunc(part, func(a, b usage) int { return cmp.Compare(of(a), of(b)) })[samples/8])
			}
			if before, after := median(1), median(3); after > before+before/4 {
				t.Errorf("%s grew from %d in the second quarter to %d in the last", what, before, after)
			}
		}
	}
	// Threads that impersonate stay, and each is a goroutine.
	const threads = 80
	wait.NoError(t, func() error {
		u := s.usage(t)
		if u.OnLoan == 0 && u.Panics == 0 && u.Descriptors <= idle.Descriptors+2 && u.Goroutines <= idle.Goroutines+threads {
			t.Logf("before the load %+v, after it %+v", idle, u)
			return nil
		}
		return fmt.Errorf("before the load %+v, and still %+v", idle, u)
	})
}

// BenchmarkFairness reports a good client's rate beside each rogue, as a part of
// its rate alone. The two take turns, once for each iteration.
func BenchmarkFairness(b *testing.B) {
	const turn = time.Second
	for _, name := range slices.Sorted(maps.Keys(rogues)) {
		b.Run(name, func(b *testing.B) {
			s := startServer(b)
			rogueFile, workers := s.rogueFile(b), s.workers(b, 4)
			logs := 0.0
			for b.Loop() {
				alone := work(b, workers, turn)
				stop := startRogue(b, name, rogueFile)
				beside := work(b, workers, turn)
				stop()
				logs += math.Log(float64(beside) / float64(alone))
			}
			share := math.Exp(logs / float64(b.N))
			if share < 0.5 {
				b.Logf("MISSED: a good client keeps %.2f of its rate, and should keep half", share)
			}
			b.ReportMetric(share, "of-rate-alone")
			b.ReportMetric(0, "ns/op")
		})
	}
}
