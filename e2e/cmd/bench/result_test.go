package main

import (
	"maps"
	"math"
	"slices"
	"testing"
)

func TestOrder(t *testing.T) {
	if got, want := order(3), []side{ours, peer, peer, ours, ours, peer}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestStudent95(t *testing.T) {
	for freedom, want := range map[int]float64{1: 12.706, 4: 2.776, 11: 2.201, 30: 2.042} {
		if got := student95(freedom); math.Abs(got/want-1) > 0.003 {
			t.Errorf("%d degrees: got %v, want %v", freedom, got, want)
		}
	}
}

func TestResult(t *testing.T) {
	// The logarithms of the ratios are 1, 2 and 3 times that of 2.
	r := result{"job", "op/s", [2][]float64{{20, 40, 80}, {10, 10, 10}}}
	got := r.finding().Ratio
	if got, want := unchanged.interval(got)+" "+got.rates(), "4.00 (0.71–22.38) 46.7 : 10.0 op/s"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestWaitsGoToTheHolder(t *testing.T) {
	got, err := parseWaits(`--- mutex:
cycles/second=1000
sampling period=10
3000 20 @ 0x1 0x2 0x3
#	0x1	sync.(*Mutex).Unlock+0x7	/go/src/sync/mutex.go:65
#	0x2	example.com/a/lend.(*Pool[...]).Get+0x1	/a/lend/pool.go:1
#	0x3	example.com/a/oncrpc.serve+0x2	/a/oncrpc/tcp.go:2

500 10 @ 0x4 0x3
#	0x4	runtime.unlock+0x3	/go/src/runtime/lock.go:3
#	0x3	example.com/a/oncrpc.serve+0x2	/a/oncrpc/tcp.go:2

250 10 @ 0x5
`)
	if want := map[string]float64{"`lend.(*Pool[...]).Get`": 3, runtimeLocks: 0.75}; err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := parseWaits("--- mutex:\ncycles/second=1000\nsampling period=0\n"); err == nil {
		t.Error("a profile that is off passes for one without contention")
	}
}
