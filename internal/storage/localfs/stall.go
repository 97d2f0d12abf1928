package localfs

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A disk that is frozen, or whose device has stopped, still answers for its root from the
// caches. Only the calls tell. They are found by sampling, which costs them nothing.

const (
	// hungAfter is how long a disk may do nothing while a call waits for it.
	hungAfter = 5 * time.Second
	// slowestCall is how long a call may take on a disk that works, or that cannot be watched.
	slowestCall = 30 * time.Second
)

// A waiter is one or more calls on a file, or, without a node, calls that are opening one.
// progress changes as soon as another call gets there, so an equal waiter is the same calls.
type waiter struct {
	export   *export
	node     *node
	progress int64
}

// A stallFinder remembers what it saw last time.
type stallFinder struct {
	waits   map[waiter]instant // since when
	devices map[uint64]deviceSample
}

// A deviceSample is the number of requests that a block device has completed, and since when that is so.
type deviceSample struct {
	completed string
	since     instant
}

// find returns the exports on which a call hangs.
func (f *stallFinder) find(fs *FS, at instant) map[*export]bool {
	last, stalled := *f, make(map[*export]bool)
	*f = stallFinder{make(map[waiter]instant), make(map[uint64]deviceSample)}
	for w, device := range fs.waits() {
		since, known := last.waits[w]
		if !known {
			f.waits[w] = at
			continue
		}
		f.waits[w] = since
		sample, sampled := f.devices[device]
		if !sampled {
			if sample = (deviceSample{completedRequests(device), at}); sample.completed == last.devices[device].completed {
				sample = last.devices[device]
			}
			f.devices[device] = sample
		}
		idle := sample.completed != "" && at-sample.since >= hungAfter-ExamineEvery
		if at-since >= slowestCall || at-since >= hungAfter && idle {
			stalled[w.export] = true
		}
	}
	return stalled
}

// waits returns those of this moment, with their devices.
func (fs *FS) waits() map[waiter]uint64 {
	waits := make(map[waiter]uint64)
	for i := range fs.nodes.shards {
		s := &fs.nodes.shards[i]
		s.mu.RLock()
		for _, n := range s.nodes {
			if n.refs.Load()-n.retains.Load() > 1 {
				waits[waiter{n.vol.export, n, n.used.Load()}] = n.inode.key.dev
			}
		}
		s.mu.RUnlock()
	}
	for _, e := range *fs.exports.Load() {
		if h := &e.health; h.resolving.Load() > 0 {
			h.mu.Lock()
			waits[waiter{e, nil, h.resolved.Load()}] = h.top.key.dev
			h.mu.Unlock()
		}
	}
	return waits
}

// completedRequests returns the device's counts of reads and writes, or "" if it is no block
// device, as with btrfs, ZFS and network filesystems. Tests replace it.
var completedRequests = func(device uint64) string {
	const reads, writes = 0, 4 // Documentation/block/stat.rst
	text, _ := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/stat", unix.Major(device), unix.Minor(device)))
	if fields := strings.Fields(string(text)); len(fields) > writes {
		return fields[reads] + " " + fields[writes]
	}
	return ""
}

// beginResolving counts a call that opens a file by its handle, until endResolving.
func (h *health) beginResolving() { h.resolving.Add(1) }

func (h *health) endResolving() {
	h.resolved.Add(1)
	h.resolving.Add(-1)
}
