package daemon

import (
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

const (
	leastDescriptors = 128
	manyDescriptors  = 8192
	// spareDescriptors are for listeners, logs and running calls.
	spareDescriptors = 32
	// helperDescriptors are those, and more for pipes, metrics and look-ups on a larger server.
	helperDescriptors = 512
	// otherTransport is how many descriptors the connections of one transport always leave to the other.
	otherTransport = 128

	mostConns = 1 << 16

	leastMemoryMiB = 64
	// entriesPerMiB lets the reply cache and the path hints take a tenth of the memory.
	entriesPerMiB = 100
)

// FitSystem fits the server's limits to what the system grants, so that a
// shortage refuses a connection or slows clients down, and never fails a call.
// It also sets the Go runtime's limits, and fails if no server could run.
func (c *Config) FitSystem() error {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return fmt.Errorf("reading RLIMIT_NOFILE: %w", err)
	}
	descriptors := int(min(files.Cur, math.MaxInt32))
	memory := uint64(math.MaxInt64)
	for _, limit := range []memlimit.Provider{memlimit.FromCgroup, memlimit.FromSystem} {
		if size, err := limit(); err == nil {
			memory = min(memory, size)
		}
	}
	c.grow(descriptors, int(memory/mebibyte))
	if err := c.fitDescriptors(descriptors); err != nil {
		return err
	}
	c.fitCalls(descriptors, threadLimit())
	// Go ends a process with 10,000 threads, and closing files can hang one for each.
	debug.SetMaxThreads(math.MaxInt32)
	if err := c.fitMemory(int(memory / mebibyte)); err != nil {
		return err
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(memory / 2))
	}
	return nil
}

// grow sets the limits that are left to the system: what it has room for, and at least
// the library's defaults. On a small system the fitting lowers those, and says so.
func (c *Config) grow(descriptors, memoryMiB int) {
	c.MaxConns = cmp.Or(c.MaxConns, max(oncrpc.DefaultMaxConns, min(connsFor(descriptors), memoryMiB, mostConns)))
	c.ReceiveMiB = cmp.Or(c.ReceiveMiB, max(svcrdma.DefaultReceiveMemory/mebibyte, min(memoryMiB/8, 2*c.MaxConns)))
	c.MaxHints = cmp.Or(c.MaxHints, max(localfs.DefaultMaxHints, memoryMiB*entriesPerMiB))
}

// connsFor returns how many connections one transport may have. A TCP connection takes
// one descriptor, and an RDMA connection up to two. With few descriptors each transport has
// a fixed part. With many, either may use nearly all that files and the port mapper leave.
func connsFor(descriptors int) int {
	if descriptors < manyDescriptors {
		return fixedConns(descriptors)
	}
	return sharedDescriptors(descriptors) - otherTransport
}

func fixedConns(descriptors int) int { return (descriptors/2 - spareDescriptors) / 4 }

func sharedDescriptors(descriptors int) int {
	return max(3*fixedConns(descriptors), descriptors/2-descriptors/16-helperDescriptors)
}

// fitDescriptors leaves half of the limit to files.
func (c *Config) fitDescriptors(limit int) error {
	const remedy = "raise it with 'ulimit -n', or LimitNOFILE in a systemd unit"
	if limit < leastDescriptors {
		return fmt.Errorf("serving takes at least %d descriptors, and RLIMIT_NOFILE allows %d; %s", leastDescriptors, limit, remedy)
	}
	if c.MaxDescriptors > limit/2 {
		return fmt.Errorf("--max-descriptors may be half of RLIMIT_NOFILE, which is %d; %s", limit, remedy)
	}
	c.connDescriptors = semaphore.NewWeighted(int64(sharedDescriptors(limit)))
	c.maxRDMAConns = (sharedDescriptors(limit) - min(otherTransport, fixedConns(limit))) / 2
	if conns := connsFor(limit); conns < c.MaxConns {
		c.MaxConns, c.MaxConnsPerAddress = conns, min(c.MaxConnsPerAddress, conns/2)
		c.shortages = append(c.shortages, fmt.Sprintf("RLIMIT_NOFILE limits the connections to %d on each transport; %s", conns, remedy))
	}
	return nil
}

// fitCalls keeps calls that hang from taking all descriptors or threads. Each holds
// up to four of the first, and one of the second while another may stand idle.
func (c *Config) fitCalls(descriptors, threads int) {
	c.maxCalls = max(min(oncrpc.DefaultMaxRunning, descriptors/8, threads/2), 1)
	if threads/2 < oncrpc.DefaultMaxRunning {
		c.shortages = append(c.shortages, fmt.Sprintf("the process may have %d threads, so one export runs %d calls at once; "+
			"raise 'ulimit -u', the cgroup's pids.max, or TasksMax in a systemd unit", threads, c.maxCalls/2))
	}
}

// maxAbandoned keeps the ended connections that a hung export holds on to well
// below the limits of connections, and of their memory.
func (c *Config) maxAbandoned() int {
	return max(min(oncrpc.DefaultMaxRunning/8, c.MaxConns/8, c.MaxConnsPerAddress/2, c.ReceiveMiB/2), 1)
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
func (c *Config) fitMemory(limitMiB int) error {
	if limitMiB < leastMemoryMiB {
		return fmt.Errorf("serving takes at least %d MiB of memory, and the cgroup allows %d; raise its memory.max, or MemoryMax in a systemd unit", leastMemoryMiB, limitMiB)
	}
	if pool := limitMiB / 8; pool < max(c.BulkMiB, c.ReceiveMiB) {
		c.BulkMiB, c.ReceiveMiB = min(c.BulkMiB, pool), min(c.ReceiveMiB, pool)
		c.shortages = append(c.shortages, fmt.Sprintf("this host or cgroup has %d MiB of memory, so transfers get %d", limitMiB, c.BulkMiB))
	}
	// A TCP connection at full depth has half a MiB of buffers, and its calls' stacks.
	if limitMiB < c.MaxConns {
		c.MaxConns, c.MaxConnsPerAddress = limitMiB, min(c.MaxConnsPerAddress, limitMiB/2)
		c.shortages = append(c.shortages, fmt.Sprintf("this host or cgroup has %d MiB of memory, so each transport gets as many connections", limitMiB))
	}
	if entries := limitMiB * entriesPerMiB; entries < max(c.CacheEntries, c.MaxHints) {
		c.CacheEntries, c.MaxHints = min(c.CacheEntries, entries), min(c.MaxHints, entries)
		c.shortages = append(c.shortages, fmt.Sprintf("this host or cgroup has %d MiB of memory, so at most %d replies and path hints are kept", limitMiB, entries))
	}
	return nil
}
