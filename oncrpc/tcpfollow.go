package oncrpc

import (
	"runtime"
	"time"
)

const (
	// followSize is the size of call from which it matters whose cache holds it.
	followSize = 256 << 10
	// followLimit is how long the reader waits: a few times what a megabyte takes to copy.
	followLimit = time.Millisecond
	// fewCPUs is the most CPUs among which none is likely to be spare.
	fewCPUs = 2
)

// A follower lets the reader pause until a large serial call has run, so that the
// call runs on the CPU whose cache has its data, and the next one reuses its memory.
// That saves a tenth of the CPU time of a WRITE, but receiving and writing no longer
// overlap, which is worth more where CPUs are spare.
type follower struct {
	done  chan struct{} // nil if the reader never pauses
	timer *time.Timer
}

func (f *follower) init() {
	if runtime.GOMAXPROCS(0) <= fewCPUs {
		f.done = make(chan struct{}, 1)
	}
}

// prepare reports whether the reader should follow a call, and forgets earlier ones.
func (f *follower) prepare(size int) bool {
	if f.done == nil || size < followSize {
		return false
	}
	select {
	case <-f.done:
	default:
	}
	return true
}

// finished is called by a call that the reader was to follow. It may have given up.
func (f *follower) finished() {
	select {
	case f.done <- struct{}{}:
	default:
	}
}

// wait returns once the call has finished, or is likely to be blocked.
func (f *follower) wait() {
	if f.timer == nil {
		f.timer = time.NewTimer(followLimit)
	} else {
		f.timer.Reset(followLimit)
	}
	select {
	case <-f.done:
		f.timer.Stop()
	case <-f.timer.C:
	}
}
