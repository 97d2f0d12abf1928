package main

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	leastDescriptors = 128
	// spareDescriptors are for listeners, logs and running calls.
	spareDescriptors = 32

	leastMemoryMiB = 64
	// entriesPerMiB lets the reply cache and the path hints take a tenth of the memory.
	entriesPerMiB = 100
)

// fitSystem lowers the server's limits to what the system grants, so that a
// shortage refuses a connection or slows clients down, and never fails a call.
func (o *serveOptions) fitSystem() error {
	var descriptors unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors); err != nil {
		return fmt.Errorf("reading RLIMIT_NOFILE: %w", err)
	}
	if err := o.fitDescriptors(int(min(descriptors.Cur, math.MaxInt32))); err != nil {
		return err
	}
	o.fitCalls(int(min(descriptors.Cur, math.MaxInt32)), threadLimit())
	// Go ends a process with 10,000 threads, and closing files can hang one for each.
	debug.SetMaxThreads(math.MaxInt32)
	memory := uint64(math.MaxInt64)
	for _, limit := range []memlimit.Provider{memlimit.FromCgroup, memlimit.FromSystem} {
		if size, err := limit(); err == nil {
			memory = min(memory, size)
		}
	}
	if err := o.fitMemory(int(memory / mebibyte)); err != nil {
		return err
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(memory / 2))
	}
	return nil
}

// fitDescriptors leaves half of the limit to files. A TCP connection takes one
// descriptor, and an RDMA connection up to two.
func (o *serveOptions) fitDescriptors(limit int) error {
	const remedy = "raise it with 'ulimit -n', or LimitNOFILE in a systemd unit"
	if limit < leastDescriptors {
		return fmt.Errorf("serving takes at least %d descriptors, and RLIMIT_NOFILE allows %d; %s", leastDescriptors, limit, remedy)
	}
	if o.maxDescriptors > limit/2 {
		return fmt.Errorf("--max-descriptors may be half of RLIMIT_NOFILE, which is %d; %s", limit, remedy)
	}
	if conns := (limit/2 - spareDescriptors) / 4; conns < o.maxConns {
		o.maxConns, o.maxConnsPerAddress = conns, min(o.maxConnsPerAddress, conns/2)
		o.shortages = append(o.shortages, fmt.Sprintf("RLIMIT_NOFILE limits the connections to %d on each transport; %s", conns, remedy))
	}
	return nil
}

// fitCalls keeps calls that hang from taking all descriptors or threads. Each holds
// up to four of the first, and one of the second while another may stand idle.
func (o *serveOptions) fitCalls(descriptors, threads int) {
	o.maxCalls = max(min(oncrpc.DefaultMaxRunning, descriptors/8, threads/2), 1)
	if threads/2 < oncrpc.DefaultMaxRunning {
		o.shortages = append(o.shortages, fmt.Sprintf("the process may have %d threads, so one export runs %d calls at once; "+
			"raise 'ulimit -u', the cgroup's pids.max, or TasksMax in a systemd unit", threads, o.maxCalls/2))
	}
}

// maxAbandoned keeps the ended connections that a hung export holds on to well
// below the limits of connections, and of their memory.
func (o *serveOptions) maxAbandoned() int {
	return max(min(oncrpc.DefaultMaxRunning/8, o.maxConns/8, o.maxConnsPerAddress/2, o.receiveMiB/2), 1)
}

func threadLimit() int {
	limit := cgroupTasks(os.DirFS("/"))
	var processes unix.Rlimit
	if os.Getuid() != 0 && unix.Getrlimit(unix.RLIMIT_NPROC, &processes) == nil {
		limit = int(min(processes.Cur, uint64(limit)))
	}
	return limit
}

// cgroupTasks returns the lowest pids.max of the process's cgroup and its parents,
// in version 2 of the hierarchy.
func cgroupTasks(root fs.FS) int {
	limit := math.MaxInt32
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // without it, no limit is known
	_, own, found := strings.Cut("\n"+string(groups), "\n0::/")
	own, _, _ = strings.Cut(own, "\n")
	for dir := path.Clean("/" + own); found; dir, found = path.Dir(dir), dir != "/" {
		text, _ := fs.ReadFile(root, path.Join("sys/fs/cgroup", dir, "pids.max"))
		if tasks, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
			limit = min(limit, tasks)
		}
	}
	return limit
}

// fitMemory gives an eighth to each of the three pools.
func (o *serveOptions) fitMemory(limitMiB int) error {
	if limitMiB < leastMemoryMiB {
		return fmt.Errorf("serving takes at least %d MiB of memory, and the cgroup allows %d; raise its memory.max, or MemoryMax in a systemd unit", leastMemoryMiB, limitMiB)
	}
	if pool := limitMiB / 8; pool < max(o.bulkMiB, o.receiveMiB) {
		o.bulkMiB, o.receiveMiB = min(o.bulkMiB, pool), min(o.receiveMiB, pool)
		o.shortages = append(o.shortages, fmt.Sprintf("this host or cgroup has %d MiB of memory, so transfers get %d", limitMiB, o.bulkMiB))
	}
	// A TCP connection at full depth has half a MiB of buffers, and its calls' stacks.
	if limitMiB < o.maxConns {
		o.maxConns, o.maxConnsPerAddress = limitMiB, min(o.maxConnsPerAddress, limitMiB/2)
		o.shortages = append(o.shortages, fmt.Sprintf("this host or cgroup has %d MiB of memory, so each transport gets as many connections", limitMiB))
	}
	if entries := limitMiB * entriesPerMiB; entries < max(o.cacheEntries, o.maxHints) {
		o.cacheEntries, o.maxHints = min(o.cacheEntries, entries), min(o.maxHints, entries)
		o.shortages = append(o.shortages, fmt.Sprintf("this host or cgroup has %d MiB of memory, so at most %d replies and path hints are kept", limitMiB, entries))
	}
	return nil
}
