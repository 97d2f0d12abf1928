package daemon

import (
	"errors"
	"math"
	"strings"
	"testing"
	"testing/fstest"
)

func TestFitCalls(t *testing.T) {
	for _, tc := range []struct{ descriptors, threads, calls, notes int }{
		{1 << 19, math.MaxInt32, 4096, 0}, {1024, math.MaxInt32, 128, 0}, {1 << 19, 512, 256, 1},
	} {
		var o Config
		if o.fitCalls(tc.descriptors, tc.threads); o.maxCalls != tc.calls || len(o.shortages) != tc.notes {
			t.Errorf("%+v gave %d calls, and %q", tc, o.maxCalls, o.shortages)
		}
	}
}

func TestCgroupTasks(t *testing.T) {
	for groups, want := range map[string]int{"0::/a/b\n": 300, "1:cpu:/a\n0::/\n": 900, "8:pids:/a\n": math.MaxInt32} {
		root := fstest.MapFS{
			"proc/self/cgroup":           {Data: []byte(groups)},
			"sys/fs/cgroup/pids.max":     {Data: []byte("900\n")},
			"sys/fs/cgroup/a/pids.max":   {Data: []byte("300\n")},
			"sys/fs/cgroup/a/b/pids.max": {Data: []byte("max\n")},
		}
		if got := cgroupTasks(root); got != want {
			t.Errorf("%q gave %d, want %d", groups, got, want)
		}
	}
}

// FuzzCgroupTasks checks that no text lifts the root's limit, once it names a cgroup.
func FuzzCgroupTasks(f *testing.F) {
	f.Add("a/b\n", "300\n")
	f.Add("../../a", "max")
	f.Fuzz(func(t *testing.T, own, tasks string) {
		root := fstest.MapFS{
			"proc/self/cgroup":         {Data: []byte("0::/" + own)},
			"sys/fs/cgroup/pids.max":   {Data: []byte("900\n")},
			"sys/fs/cgroup/a/pids.max": {Data: []byte(tasks)},
		}
		if got := cgroupTasks(root); got > 900 {
			t.Errorf("got %d", got)
		}
	})
}

func TestFitMemory(t *testing.T) {
	fit := func(limitMiB int) (o Config, err error) {
		o = Defaults()
		o.grow(0, min(limitMiB, 1024))
		err = o.fitMemory(limitMiB)
		return o, err
	}
	if _, err := fit(63); err == nil || !strings.Contains(err.Error(), "MemoryMax") {
		t.Errorf("63 MiB gave %v", err)
	}
	if o, _ := fit(128); !strings.Contains(strings.Join(o.shortages, "\n"), "12800 replies and path hints") {
		t.Errorf("128 MiB is reported as %q", o.shortages)
	}
	for limit, want := range map[int][5]int{128: {16, 16, 12800, 128, 64}, 1 << 20: {1024, 1024, 131072, 4096, 1024}} {
		if o, err := fit(limit); err != nil || [5]int{o.BulkMiB, o.ReceiveMiB, o.CacheEntries, o.MaxConns, o.MaxConnsPerAddress} != want {
			t.Errorf("%d MiB gave %+v, %v", limit, o, err)
		}
	}
}

func TestTransportsShareTheDescriptorsOfConnections(t *testing.T) {
	const descriptors, conns = 20_000, 500 * 16
	o := Defaults()
	o.grow(descriptors, 16<<10)
	if err := errors.Join(o.fitDescriptors(descriptors), o.fitMemory(16<<10)); err != nil {
		t.Fatal(err)
	}
	if o.MaxConns < conns || !o.connDescriptors.TryAcquire(int64(o.MaxConns)+otherTransport) {
		t.Errorf("500 hosts with nconnect=16 do not fit %d connections, or leave none to RDMA", o.MaxConns)
	}
	if 2*o.maxRDMAConns > o.MaxConns {
		t.Errorf("%d RDMA connections would leave TCP no descriptor", o.maxRDMAConns)
	}
	if o.connDescriptors.TryAcquire(int64(descriptors/2 - descriptors/16 - o.MaxConns - otherTransport)) {
		t.Error("connections can take the descriptors of files")
	}
}

func TestLimitsGrowWithTheSystem(t *testing.T) {
	const descriptors, memoryMiB, conns = 1 << 19, 128 << 10, 500 * 16
	fit := func(o Config) Config {
		o.grow(descriptors, memoryMiB)
		if err := errors.Join(o.fitDescriptors(descriptors), o.fitMemory(memoryMiB)); err != nil || len(o.shortages) > 0 {
			t.Fatal(err, o.shortages)
		}
		return o
	}
	// A connection has two receives and a send buffer for each credit, and grants shrink in the last quarter.
	o := fit(Defaults())
	if needed := conns * 3 * o.Credits * o.InlineSize; o.MaxConns < conns || o.ReceiveMiB*mebibyte*3/4 < needed || o.MaxHints < 2_000_000 {
		t.Errorf("500 hosts with nconnect=16, or 2,000,000 files, do not fit %+v", o)
	}
	given := Defaults()
	given.MaxConns, given.ReceiveMiB, given.MaxHints = 5, 6, 7
	if o := fit(given); [3]int{o.MaxConns, o.ReceiveMiB, o.MaxHints} != [3]int{5, 6, 7} {
		t.Errorf("limits that were given became %+v", o)
	}
}
