package oncrpc

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"
)

func TestReaderPausesOnceForAHungLargeCall(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	large := func(xid, hung XID) []byte { return append(serialArgs(xid, hung), make([]byte, followSize)...) }
	for cpus, want := range map[int]time.Duration{fewCPUs: followLimit, fewCPUs + 1: 0} {
		runtime.GOMAXPROCS(cpus)
		onFakeClock(t, ServerConfig{}, func(r *rig) {
			const hung, calls = 3, 6
			p, start := r.pipe(), time.Now()
			for xid := XID(1); xid <= calls; xid++ {
				p.write(recordOf(callOf(xid, procSerial, large(xid, hung))))
				if xid < hung {
					p.expect(replyOf(xid, large(xid, hung)))
					synctest.Wait()
				}
			}
			if took := time.Since(start); took != want {
				t.Errorf("with %d CPUs, reading the calls took %v, want %v", cpus, took, want)
			}
			r.release()
			for xid := XID(hung); xid <= calls; xid++ {
				p.expect(replyOf(xid, large(xid, hung)))
			}
		})
	}
}

func TestFollowingAllocatesNothing(t *testing.T) {
	f := follower{done: make(chan struct{}, 1)}
	if n := testing.AllocsPerRun(200, func() {
		f.prepare(followSize)
		f.finished()
		f.wait()
	}); n > 0 {
		t.Errorf("%v allocations for a call", n)
	}
}
