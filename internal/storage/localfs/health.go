package localfs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// ExamineEvery is how often [FS.Examine] should be called.
const ExamineEvery = time.Second

const (
	// maxChecks is how many exports are checked at once, and so how many threads hung disks can keep.
	maxChecks = 256
	// awaitedTime is how long a call that found its disk missing counts. Clients ask again within 15 s.
	awaitedTime = 20 * time.Second
)

// A Condition says whether an export can be served.
type Condition string

// The conditions.
const (
	Available Condition = "available"
	Missing   Condition = "missing"
	Hung      Condition = "hung"
	Failing   Condition = "failing"
)

// A Diagnosis is an export's condition and, unless that is Available, its cause in words.
type Diagnosis struct {
	Condition Condition
	Cause     string
}

// String completes a sentence that begins with the export.
func (d Diagnosis) String() string {
	if d.Condition == Available {
		return "is available"
	}
	return fmt.Sprintf("is %s: %s", d.Condition, d.Cause)
}

// health is what is known of one export's disk.
type health struct {
	// awaited is the instant at which a handle last named a filesystem that is not mounted.
	awaited atomic.Int64
	// resolving counts the calls that are opening a file by its handle, and resolved those that have.
	resolving, resolved atomic.Int64

	mu       sync.Mutex
	checking instant   // when the running check began, or zero
	checked  instant   // when the last one ended
	root     Diagnosis // what that one found
	top      status    // of the root, as it was then
	height   int       // the least of the root above its mount since the last SetExports, or -1
	movable  bool      // the root is on a local filesystem, and is no mount point, so it may be renamed or removed
	seen     occasion  // as of the last check that Examine has started
	stalled  bool      // see stall.go
	logged   Diagnosis
}

// An occasion changes when there is a reason to check an export.
type occasion struct {
	way   way
	calls int64
}

// isDue reports whether the export should be checked. One that is idle and well is left alone if
// the mount table would tell of its loss, or if a look would reach a network or an automounter.
// The caller holds the mutex.
func (h *health) isDue(is occasion, open bool) bool {
	switch {
	case h.checking != 0:
		return false
	case open, is.calls != h.seen.calls:
		return true
	case is.way.automount:
		return false
	}
	return is.way != h.seen.way || h.root.Condition != Available || h.movable
}

// An examiner checks the exports in the background.
type examiner struct {
	running atomic.Int32 // checks
	// open is read-locked while a check uses the FS, so that Close can wait for that.
	open sync.RWMutex

	mu     sync.Mutex
	stalls stallFinder
	mounts mountTable
}

// Examine starts a check of the exports' roots, looks for calls that hang, and logs each
// export whose condition has changed. It waits for no disk.
func (fs *FS) Examine() {
	x := &fs.examiner
	x.mu.Lock()
	defer x.mu.Unlock()
	type due struct {
		*export
		checked  instant
		occasion occasion
	}
	var exports []due
	stalled := x.stalls.find(fs, now())
	x.mounts.refresh()
	for _, e := range *fs.exports.Load() {
		h := &e.health
		is := occasion{x.mounts.wayTo(e.Path, e.place(), e.Mountpoint), h.resolving.Load() + h.resolved.Load()}
		e.mu.Lock()
		open := len(e.volumes) > 0
		e.mu.Unlock()
		h.mu.Lock()
		if h.stalled = stalled[e]; h.isDue(is, open) {
			exports = append(exports, due{e, h.checked, is})
		}
		h.mu.Unlock()
		e.logCondition()
	}
	slices.SortFunc(exports, func(a, b due) int { return cmp.Compare(a.checked, b.checked) })
	for _, e := range exports[:min(len(exports), maxChecks-int(x.running.Load()))] {
		e.health.mu.Lock()
		e.health.seen = e.occasion
		e.health.mu.Unlock()
		x.running.Add(1)
		go func() { // Close does not wait for it, so that a hung disk cannot keep an idle server from ending
			defer x.running.Add(-1)
			e.check(false)
		}()
	}
}

// check looks at the export's root. Unless thorough is set, it does so in full only if that has changed.
func (e *export) check(thorough bool) {
	h := &e.health
	h.mu.Lock()
	h.checking = cmp.Or(h.checking, now())
	top, well := h.top, h.root.Condition == Available
	h.mu.Unlock()

	var found Diagnosis
	switch changed, err := e.glance(&top); {
	case err != nil:
		found = e.explain(err)
	case changed || thorough || !well:
		found = e.examineRoot()
	default:
		found.Condition = Available
	}
	h.mu.Lock()
	h.checking, h.checked, h.root = 0, now(), cmp.Or(found, h.root)
	h.mu.Unlock()
	e.logCondition()
}

// glance reports whether the export's root is another than top. A network filesystem
// passes the statfs on to its server.
func (e *export) glance(top *status) (changed bool, err error) {
	if !e.use() {
		return false, unix.ESTALE
	}
	defer e.uses.Add(-1)
	f, err := e.openRoot()
	if err != nil {
		return false, err
	}
	defer f.close()
	e.mu.Lock()
	changed = e.strayed || !f.sameSpot(top)
	e.mu.Unlock()
	return changed, unix.Fstatfs(f.fd, new(unix.Statfs_t))
}

// examineRoot opens the root as a call would.
func (e *export) examineRoot() Diagnosis {
	x, h := &e.fs.examiner, &e.health
	x.open.RLock()
	defer x.open.RUnlock()
	if e.fs.ctx.Err() != nil {
		return Diagnosis{}
	}
	v, err := e.root(true)
	if err != nil {
		return e.explain(err)
	}
	defer v.release()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.height >= 0 && int(v.scope.height) > h.height {
		return Diagnosis{Missing, "its filesystem is not mounted, and the path shows the bare directory"}
	}
	h.top, h.height, h.movable = v.top.status, int(v.scope.height), !v.remote() && v.scope.height > 0
	h.awaited.Store(0)
	return Diagnosis{Condition: Available}
}

// explain returns the zero Diagnosis for an error that says nothing of the export.
func (e *export) explain(err error) Diagnosis {
	e.mu.Lock()
	strayed := e.strayed
	e.mu.Unlock()
	switch absent := errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ENOENT); {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EINTR):
		return Diagnosis{}
	case errors.Is(err, unix.EAGAIN) && strayed:
		return Diagnosis{Missing, "its path now leads elsewhere; put it back, or reload to serve the new place"}
	case absent && e.Mountpoint != "":
		return Diagnosis{Missing, fmt.Sprintf("%s is not mounted, or lacks the directory", e.Mountpoint)}
	case absent:
		return Diagnosis{Missing, "there is no such directory"}
	case errors.Is(err, unix.ENOTDIR):
		return Diagnosis{Missing, "its path leads to what is not a directory"}
	case errors.Is(err, unix.EACCES):
		return Diagnosis{Failing, "it must be a directory of ordinary files that the server may enter"}
	}
	return Diagnosis{Failing, fmt.Sprintf("its filesystem answers %q", err.Error())}
}

// silent reports whether a check has been waiting for the disk for longer than d.
func (h *health) silent(d time.Duration) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.checking != 0 && now()-h.checking > d
}

func (e *export) diagnosis() Diagnosis {
	h := &e.health
	if h.silent(hungAfter) {
		return Diagnosis{Hung, "its filesystem does not answer"}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch awaited := instant(h.awaited.Load()); {
	case h.root.Cause != "":
		return h.root
	case awaited != 0 && now()-awaited < awaitedTime:
		return Diagnosis{Missing, "clients ask for a filesystem that used to be mounted there"}
	case h.stalled:
		return Diagnosis{Hung, "calls wait for its disk, which does not answer or is frozen"}
	}
	return Diagnosis{Condition: Available}
}

func (e *export) logCondition() {
	is, h := e.diagnosis(), &e.health
	h.mu.Lock()
	was := cmp.Or(h.logged, Diagnosis{Condition: Available})
	h.logged = is
	h.mu.Unlock()
	switch log := e.fs.log; {
	case is == was || e.removed.Load():
	case is.Condition == Available:
		log.Info("export is available again", "export", e.Path)
	case is.Condition == Failing:
		log.Error("export is failing, and its clients get errors", "export", e.Path, "reason", is.Cause)
	default:
		log.Error("export is "+string(is.Condition)+", and its clients wait", "export", e.Path, "reason", is.Cause)
	}
}

// Diagnose returns what the latest checks say of an export. It never waits.
func (fs *FS) Diagnose(id ExportID) Diagnosis {
	e, err := fs.export(id)
	if err != nil {
		return Diagnosis{Condition: Available}
	}
	return e.diagnosis()
}
