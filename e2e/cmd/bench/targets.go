package main

import "fmt"

// A verdict says how a figure stands to its target.
type verdict string

const (
	faster   verdict = "faster"
	holds    verdict = "holds"
	met      verdict = "met"
	unproven verdict = "unproven"
	missed   verdict = "missed"
)

// A target is the least that a ratio should be. The zero target is none.
type target struct {
	least figure
	// reached says that it is enough for the interval to reach least.
	reached bool
	// above is the verdict for an interval that is wholly above least.
	above verdict
}

var (
	levelWithKernel = target{1, true, faster}
	aheadOfKernel   = target{1.1, true, met}
	unchanged       = target{1, true, holds}
)

func atLeast(least figure) target { return target{least, false, met} }

func (t target) judge(r *ratio) verdict {
	switch {
	case t == target{}:
		return ""
	case r.Low > t.least:
		return t.above
	case t.reached && r.High >= t.least:
		return holds
	case !t.reached && r.Middle >= t.least:
		return unproven
	}
	return missed
}

func (t target) String() string {
	switch {
	case t == target{}:
		return ""
	case t.reached:
		return fmt.Sprintf("reaches %.1f", t.least)
	}
	return fmt.Sprintf("≥ %.2g", t.least)
}

// show rounds a ratio, but never onto a target that it is short of.
func (t target) show(f figure) string {
	text := fmt.Sprintf("%.2f", f)
	if f < t.least && text == fmt.Sprintf("%.2f", t.least) {
		return fmt.Sprintf("%.4g", f)
	}
	return text
}

// A claim is a line of a table of ratios, and of the chart.
type claim struct {
	job, label string
	target
}

// fioClaims has the target large for transfers of 1 MiB.
func fioClaims(large target) []claim {
	return []claim{
		{"write-1M-8", "write 1 MiB, depth 8", large},
		{"read-1M-8", "read 1 MiB, depth 8", large},
		{"randread-4k-1", "random read 4 KiB, depth 1", levelWithKernel},
		{"randread-4k-32", "random read 4 KiB, depth 32", levelWithKernel},
		{"randwrite-4k-32", "random write 4 KiB, depth 32", levelWithKernel},
	}
}

// A file may cost 0.4 of Ganesha's CPU time, and 1.2 of what it costs for root.
var loaderClaims = []claim{
	{loaderGanesha, "against NFS-Ganesha", atLeast(1 / 0.4)},
	{loaderRoot, "an ordinary user, against root", atLeast(1 / 1.2)},
}

const forSameCPU = "… for the same server CPU"

var ganeshaClaims = []claim{
	{"getattr-depth-32", "GETATTR, depth 32", atLeast(4)},
	{"getattr-depth-32/cpu", forSameCPU, atLeast(4)},
	{"read-4k-depth-32", "READ 4 KiB, depth 32", atLeast(4)},
	{"read-4k-depth-32/cpu", forSameCPU, atLeast(4)},
	{"write-4k-depth-32", "WRITE 4 KiB, depth 32", atLeast(4)},
	{"write-4k-depth-32/cpu", forSameCPU, atLeast(4)},
	{"getattr-depth-1", "GETATTR, depth 1", atLeast(1.3)},
	{job: "getattr-depth-1/cpu", label: forSameCPU},
	{"read-1M-depth-8", "READ 1 MiB, depth 8", atLeast(1.3)},
	{job: "read-1M-depth-8/cpu", label: forSameCPU},
	{"write-1M-depth-8", "WRITE 1 MiB, depth 8", atLeast(1.3)},
	{job: "write-1M-depth-8/cpu", label: forSameCPU},
}

const ceiling = "… by the kernel's time alone"

var loopbackClaims = []claim{
	{"read-1M-depth-8", "READ 1 MiB, against iperf3", atLeast(0.7)},
	{job: "read-1M-depth-8" + ceilingSuffix, label: ceiling},
	{"write-1M-depth-8", "WRITE 1 MiB, against iperf3", atLeast(0.7)},
	{job: "write-1M-depth-8" + ceilingSuffix, label: ceiling},
	{"getattr-depth-1", "GETATTR, against a TCP round trip", atLeast(1 / 1.3)},
}

var scaleClaims = []claim{
	{"tcp-getattr-depth-8", "GETATTR on TCP", atLeast(0.8)},
	{"soft-getattr-depth-8", "GETATTR on soft", atLeast(0.8)},
	{leanJob, "GETATTR on soft, from a lean client", atLeast(0.8)},
}

const forSameMemory = "… for the same memory"

var growthClaims = []claim{
	{"files", "20,000 files, against 2,000", unchanged},
	{"files/memory", forSameMemory, unchanged},
	{"handles", "20,000 handles, against 2,000", unchanged},
	{"handles/memory", forSameMemory, unchanged},
	{"tcp-connections", "1,000 TCP connections, against 100", unchanged},
	{"tcp-connections/memory", forSameMemory, unchanged},
	{"soft-connections", "1,000 soft connections, against 100", unchanged},
	{"soft-connections/memory", forSameMemory, unchanged},
}

// mostWaiting is the target of a [contention], as a part of the CPU time.
const mostWaiting = 0.1

// The targets of a [sharing].
const (
	leastShare           = 0.5
	mostIdleMiB          = 30
	mostKiBPerConnection = 512
)
