package localfs

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// An export is withdrawn when it leaves the table, or when its fsid passes to another
// directory. Its disk can be unmounted once the last of its descriptors is closed.

// withdrawPatience is how long after an export's withdrawal [FS.Vacate] waits for its disk.
const withdrawPatience = 30 * time.Second

// manyFiles is how many files it takes for one flush of their filesystem to be cheaper than one each.
const manyFiles = 64

// withdrawals lists the exports that are withdrawn, and may still hold something.
type withdrawals struct {
	mu   sync.Mutex
	list []withdrawal
}

type withdrawal struct {
	*export
	deadline time.Time
	overdue  *atomic.Bool // Vacate has found it busy after that
}

// withdraw notes those of old that are not among next, whose roots have just been probed.
func (w *withdrawals) withdraw(old, next map[ExportID]*export) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.list = slices.DeleteFunc(w.list, func(o withdrawal) bool { return next[o.id].continues(o.export) })
	for id, e := range old {
		if !next[id].continues(e) {
			e.withdrawn.Store(true)
			w.list = append(w.list, withdrawal{e, time.Now().Add(withdrawPatience), new(atomic.Bool)})
		}
	}
}

// continues reports whether e, which may be nil, serves the directory that an earlier
// export with its id did. In doubt it does, since a lock that has ended cannot be given back.
func (e *export) continues(earlier *export) bool {
	if e == nil || e.Path == earlier.Path {
		return e != nil
	}
	is, was := e.fingerprints(), earlier.fingerprints()
	return is == nil || was == nil || slices.Contains(is, was[0])
}

// fingerprints returns those of the export's root as it was last seen, or nil.
func (e *export) fingerprints() []uint32 {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.roots
}

func (w *withdrawals) pending() []withdrawal {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.list)
}

func (w *withdrawals) forget(done map[*export]bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.list = slices.DeleteFunc(w.list, func(o withdrawal) bool { return done[o.export] })
}

// A Withdrawn returns the path of a handle's export if that is withdrawn, and else "". It never waits.
type Withdrawn func(*Handle) (path string)

func (fs *FS) withdrawnAmong(list []withdrawal) Withdrawn {
	byID := make(map[ExportID]*export)
	for _, w := range list {
		byID[w.id] = w.export
	}
	return func(h *Handle) string {
		e, successor := byID[h.Export()], (*fs.exports.Load())[h.Export()]
		if e == nil || successor.continues(e) || successor != nil && slices.Contains(successor.fingerprints(), h.root()) {
			return ""
		}
		return e.Path
	}
}

// A BusyExport is withdrawn, and still has a file open because its disk does not answer.
type BusyExport struct {
	Path string
	// Deadline is when Vacate stops waiting for it.
	Deadline time.Time
}

// Vacate returns once the withdrawn exports hold nothing, or else lists those that do.
// release must give up all pins and private descriptors of their files. It is called
// repeatedly, since a call that is still running may take another. The exports do not change
// while it runs.
func (fs *FS) Vacate(ctx context.Context, release func(Withdrawn)) (busy []BusyExport) {
	least := time.Now().Add(probeTime) // a disk that is past its deadline may just have come back
	for pause := time.Millisecond; ; pause = min(2*pause, sweepEvery) {
		fs.reloading.Lock() // an export that came back halfway would keep a part of its state
		list, idle, waits := fs.withdrawals.pending(), make(map[*export]bool), false
		busy = nil
		for _, w := range list {
			// An export that is idle now has no call running, so the round below is its last.
			if idle[w.export] = w.uses.Load() == 0; idle[w.export] {
				continue
			}
			overdue := time.Now().After(w.deadline)
			if overdue && w.overdue.CompareAndSwap(false, true) {
				fs.log.Error("an export is removed, and its disk stays busy until it answers", "export", w.Path)
			}
			busy, waits = append(busy, BusyExport{w.Path, w.deadline}), waits || !overdue || time.Now().Before(least)
		}
		release(fs.withdrawnAmong(list))
		fs.withdrawals.forget(idle)
		fs.reloading.Unlock()
		fs.BreakOutdatedLeases()
		if fs.closeRemoved(); !waits {
			return busy
		}
		select {
		case <-ctx.Done():
			return busy
		case <-time.After(pause):
		}
	}
}

// BusyExports returns the paths of the withdrawn exports that Vacate has given up on, while they hold anything.
func (fs *FS) BusyExports() (paths []string) {
	for _, w := range fs.withdrawals.pending() {
		if w.uses.Load() > 0 && w.overdue.Load() {
			paths = append(paths, w.Path)
		}
	}
	return paths
}

// closeRemoved starts to close the files of the exports that have been removed or replaced.
// One that is in use closes when its last user is done.
func (fs *FS) closeRemoved() {
	work := make(map[*volume][]closing)
	for i := range fs.nodes.shards {
		s := &fs.nodes.shards[i]
		s.mu.Lock()
		for h, n := range s.nodes {
			if n.vol.export.removed.Load() {
				delete(s.nodes, h)
				work[n.vol] = append(work[n.vol], closing{node: n})
			}
		}
		s.mu.Unlock()
	}
	for v, list := range work {
		fs.background.Go(func() { v.closeIdle(list, len(list) > manyFiles) })
	}
}
