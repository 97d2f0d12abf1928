package localfs

import "sync"

// A Use is what a call will do with its file, as far as that decides where it runs.
type Use uint8

// The uses.
const (
	Changing        Use = iota // anything that the kernel must judge anew
	Setting                    // its attributes, as Changing, with a flush
	Naming                     // Create unless it is exclusive, Mkdir, Remove, Rmdir or Rename
	Inspecting                 // reading its attributes
	Flushing                   // Commit
	Asking                     // what the caller may do
	Searching                  // looking into a directory
	Reading                    // its data
	Writing                    // its data, stably
	WritingUnstable            // its data
	writingPages               // the same, and perhaps directly; see [UnstableWrite]
)

// Go chooses where a call runs, and never waits. It reports false if any goroutine will
// do. Otherwise it has run called on a thread that can act as c, or after the earlier
// writes to the file. c then belongs to run, and must be made anew for another call.
func (fs *FS) Go(c *Call, h *Handle, use Use, run func()) bool {
	c.thread, c.home, c.use = nil, nil, use
	needsThread := !fs.self.is(&c.Cred)
	if use > Setting && (needsThread || use >= WritingUnstable) {
		if n := fs.cached(c, h); n != nil {
			defer n.release()
			authorized := n.isAuthorized(&c.Cred, use)
			buffered := use == WritingUnstable || use == writingPages && !n.mayGoDirect()
			if buffered && authorized && n.vol.exclusiveWrites {
				n.inode.writes.add(run)
				return true
			}
			needsThread = needsThread && !authorized
		} else if needsThread {
			v := fs.peekVolume(h)
			needsThread = v == nil || !v.judges || use == Naming && !v.usesRings() || use >= Writing && !v.writesAsServer(&c.Cred, false, 0)
		}
	}
	if needsThread {
		fs.threads.start(&c.Cred, run)
	}
	return needsThread
}

// peekVolume returns the volume of h if that is open, without a reference to it.
func (fs *FS) peekVolume(h *Handle) *volume {
	e, err := fs.export(h.Export())
	if err != nil {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.volumes[h.child()]
}

// isAuthorized reports whether the server can do the use for c: the volume judges, or the kernel has lately allowed it.
func (n *node) isAuthorized(c *Cred, use Use) bool {
	at := now()
	n.mu.RLock()
	defer n.mu.RUnlock()
	s := n.peekState(c, at)
	trusts := func(answer stamp) bool { return n.vol.judges || n.trusts(answer, at) }
	switch use {
	case Naming:
		return n.vol.usesRings()
	case Inspecting, Flushing:
		return true
	case Asking:
		return n.vol.judges
	case Searching:
		return trusts(s.rights.stamp)
	case Reading:
		return trusts(s.opened[forReading].stamp) || trusts(s.opened[forDirectReading].stamp)
	}
	return trusts(s.opened[forWriting].stamp) && n.vol.writesAsServer(c, s.opened[forWriting].setID(), 0)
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
