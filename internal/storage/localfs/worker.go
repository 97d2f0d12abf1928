package localfs

import "sync"

// A Use is what a call will do with its file, as far as that decides where it runs.
type Use uint8

// The uses.
const (
	Changing        Use = iota // anything that the kernel must judge anew
	Inspecting                 // reading its attributes, or flushing it
	Searching                  // looking into a directory
	Reading                    // its data
	Writing                    // its data, stably
	WritingUnstable            // its data
)

// Go chooses where a call runs, and never waits. It reports false if any goroutine will
// do. Otherwise it has run called on a thread that can act as c, or after the earlier
// writes to the file. c then belongs to run, and must be made anew for another call.
func (fs *FS) Go(c *Call, h *Handle, use Use, run func()) bool {
	c.thread, c.home = nil, nil
	needsThread := !fs.self.is(&c.Cred)
	if use != Changing && (needsThread || use == WritingUnstable) {
		if n := fs.cached(c, h); n != nil {
			defer n.release()
			authorized := n.isAuthorized(&c.Cred, use)
			if use == WritingUnstable && authorized && n.vol.exclusiveWrites {
				n.inode.writes.add(run)
				return true
			}
			needsThread = needsThread && !authorized
		}
	}
	if needsThread {
		fs.threads.start(&c.Cred, run)
	}
	return needsThread
}

// isAuthorized reports whether the kernel has lately allowed c the use, so that the server can do it.
func (n *node) isAuthorized(c *Cred, use Use) bool {
	at := now()
	n.mu.Lock()
	defer n.mu.Unlock()
	switch g := n.stateOf(c); {
	case use == Inspecting:
		return true
	case g == nil:
		return false
	case use == Searching:
		return n.trusts(g.rights.stamp, at)
	case use == Reading:
		return n.trusts(g.opened[forReading].stamp, at)
	default:
		return n.trusts(g.opened[forWriting].stamp, at) && g.opened[forWriting].allowance > 0
	}
}

// A serialQueue runs jobs in order on one goroutine. Where a write locks the whole
// file, that spares the writes a goroutine each, and the fight for the lock.
type serialQueue struct {
	mu      sync.Mutex
	jobs    []func()
	spare   []func()
	running bool
	drain   func() // kept, so that starting it allocates nothing
}

func (q *serialQueue) add(job func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.jobs = append(q.jobs, job); !q.running {
		if q.running = true; q.drain == nil {
			q.drain = q.run
		}
		go q.drain()
	}
}

func (q *serialQueue) run() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.jobs) > 0 {
		batch := q.jobs
		q.jobs = q.spare[:0]
		q.mu.Unlock()
		for _, job := range batch {
			job()
		}
		q.mu.Lock()
		q.spare = batch
	}
	q.running = false
}
