package main

import (
	"math"
	"runtime"
	"testing"
	"time"
)

const perfReport = `
        9000	swapper 	[kernel.kallsyms]	[k] pv_native_safe_halt
         400	nfsrdmad	[kernel.kallsyms]	[k] do_syscall_64
         300	nfsd    	[kernel.kallsyms]	[k] svc_process
          70	nfsrdmad	nfsrdmad         	[.] github.com/nfsrdma/nfsrdma/svcrdma.(*call).execute
          30	nfsrdmad	nfsrdmad         	[.] crypto/internal/fips140/sha256.blockAVX2.abi0
         150	nfsrdmad	nfsrdmad         	[.] runtime.findRunnable
          50	nfsrdmad	libc.so.6        	[.] read
`

func TestProfileChargesEachSideByItsOwnCalls(t *testing.T) {
	p, err := parseProfile(perfReport, [2]int{ours: 100, peer: 300})
	must(t, err)
	period := figure(samplePeriod.Microseconds())
	p.Elapsed = [2]figure{ours: 11 * period, peer: 5 * period}
	for name, pair := range map[string][2]figure{
		"own": {p.Own, period}, "runtime": {p.Runtime, 2 * period}, "kernel": {p.Kernel, 4 * period}, "nfsd": {p.Nfsd, period},
		"ceiling": {p.ceiling(), 0.5},
	} {
		if math.Abs(float64(pair[0]-pair[1])) > 1e-6 {
			t.Errorf("%s is %v, want %v", name, pair[0], pair[1])
		}
	}
	if _, err := parseProfile("1\tnfsd\t[kernel.kallsyms]\t[k] svc_process\n", [2]int{1, 1}); err == nil {
		t.Error("a report without nfsrdmad gives no error")
	}
}

func TestKernelOnlySpreadsBothEndsOverTheCores(t *testing.T) {
	turn := sample{calls: 7, elapsed: time.Hour, usage: usage{cpu: 4 * time.Second, userTicks: 1, systemTicks: 3}, clientSystem: time.Second}
	want := sample{calls: 7, elapsed: 4 * time.Second / time.Duration(runtime.NumCPU())}
	if got := kernelOnly([]sample{turn})[0]; got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
