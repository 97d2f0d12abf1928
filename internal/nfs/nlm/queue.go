package nlm

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var (
	errStalled = errors.New("the owner's earlier work does not end")
	errRunning = errors.New("the call itself is running, and does not end")
)

// ownerQueues runs each owner's calls and callbacks one at a time, in order.
type ownerQueues struct {
	mu   sync.Mutex
	jobs map[queueKey][]*job // the first of each is running
}

// A queueKey is an owner on one export, so that a hung disk holds up none of its
// work on the others.
type queueKey struct {
	owner  locks.Owner
	export localfs.ExportID
}

// A job is a call or a callback in its queue. It must be finished, whether or not it has run.
type job struct {
	queues  *ownerQueues
	key     queueKey
	xid     *oncrpc.XID   // nil for a callback
	ready   chan struct{} // closed once it is the first
	started time.Time     // when that was
}

func (q *ownerQueues) add(owner locks.Owner, handle string, xid *oncrpc.XID) *job {
	h, _ := localfs.ParseHandle([]byte(handle)) // bad handles share a queue
	j := &job{queues: q, key: queueKey{owner, h.Export()}, xid: xid, ready: make(chan struct{})}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.set(j.key, append(q.jobs[j.key], j))
	return j
}

func (j *job) finish() {
	q := j.queues
	q.mu.Lock()
	defer q.mu.Unlock()
	q.set(j.key, slices.DeleteFunc(q.jobs[j.key], func(other *job) bool { return other == j }))
}

// set stores a queue, and starts its first job. It needs q.mu.
func (q *ownerQueues) set(key queueKey, jobs []*job) {
	if len(jobs) == 0 {
		delete(q.jobs, key)
		return
	}
	q.jobs[key] = jobs
	if first := jobs[0]; first.started.IsZero() {
		first.started = time.Now()
		close(first.ready)
	}
}

// wait returns nil once a call is the first in its queue. It fails when one job
// before it has lasted for stall, so at once if that is so already.
func (j *job) wait(stall time.Duration) error {
	for {
		j.queues.mu.Lock()
		first := j.queues.jobs[j.key][0]
		j.queues.mu.Unlock()
		left := stall - time.Since(first.started)
		switch {
		case first == j:
			return nil
		case left <= 0 && first.xid != nil && *first.xid == *j.xid:
			return errRunning
		case left <= 0:
			return errStalled
		}
		select {
		case <-j.ready:
		case <-time.After(left):
		}
	}
}
