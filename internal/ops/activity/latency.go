package activity

import (
	"math"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// A sampler halves its rate when two samples are closer than denseGap, and
	// doubles it when they are further apart than sparseGap.
	denseGap  = 2 * time.Millisecond
	sparseGap = 20 * time.Millisecond
	// quietGap ends sampling: every call is timed again.
	quietGap = time.Second
	// maxStride is the most calls that one sample stands for. A draw has 8 bits.
	maxStride = 256
)

// A sampler chooses the calls to time: all while they are rare, and some
// hundreds a second under load. The choice is pseudo-random, and made before the call
// runs, so weighted samples estimate all calls without bias.
type sampler struct {
	mask atomic.Uint64 // one less than the stride, which is a power of two
	last atomic.Int64  // the time of the latest sample
}

// draw returns 0, or the weight of a call that is to be timed. seed differs from
// call to call; hashing it is several times cheaper than math/rand.
func (s *sampler) draw(seed uint64) uint64 {
	seed *= golden
	mask := s.mask.Load()
	if ((seed^seed>>32)*golden>>56)&mask != 0 {
		return 0
	}
	return mask + 1
}

// adapt takes note of a sample. It can lose a race, and the next one makes up for it.
func (s *sampler) adapt(now time.Duration) {
	switch gap := now - time.Duration(s.last.Swap(int64(now))); {
	case gap < denseGap:
		s.mask.Store((s.mask.Load()<<1 | 1) % maxStride)
	case gap > quietGap:
		s.mask.Store(0)
	case gap > sparseGap:
		s.mask.Store(s.mask.Load() >> 1)
	}
}

// bounds are the upper ends of a histogram's buckets, from a cached read to a
// disk in trouble.
var bounds = [...]time.Duration{
	3 * time.Microsecond, 10 * time.Microsecond, 30 * time.Microsecond, 100 * time.Microsecond, 300 * time.Microsecond,
	time.Millisecond, 3 * time.Millisecond, 10 * time.Millisecond, 30 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond,
	time.Second, 3 * time.Second, 10 * time.Second, 30 * time.Second,
}

type histogram struct {
	buckets [len(bounds) + 1]atomic.Uint64
	// seconds holds the bits of a float64. A count of nanoseconds would overflow
	// in a year with 600 calls running at all times.
	seconds atomic.Uint64
}

func (h *histogram) add(took time.Duration, weight uint64) {
	i, _ := slices.BinarySearch(bounds[:], took)
	h.buckets[i].Add(weight)
	for {
		old := h.seconds.Load()
		if h.seconds.CompareAndSwap(old, math.Float64bits(math.Float64frombits(old)+took.Seconds()*float64(weight))) {
			return
		}
	}
}

// Latencies estimates the time that calls spent in their handlers.
type Latencies struct {
	Count   uint64
	Seconds float64
	// AtMost maps a number of seconds to the calls that took no longer.
	AtMost map[float64]uint64
}

func (h *histogram) read() Latencies {
	l := Latencies{Seconds: math.Float64frombits(h.seconds.Load()), AtMost: make(map[float64]uint64, len(bounds))}
	for i, bound := range bounds {
		l.Count += h.buckets[i].Load()
		l.AtMost[bound.Seconds()] = l.Count
	}
	l.Count += h.buckets[len(bounds)].Load()
	return l
}
