package localfs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// probeTime is how long SetExports waits to tell what is amiss with the exports.
const probeTime = 2 * time.Second

// ExportID names an export in handles.
type ExportID uint64

// Export is a directory to serve.
type Export struct {
	Path       string // absolute
	FSID       string // the value of fsid=, if any
	Mountpoint string // if set, serve only while this path is a mount point
	Contested  bool   // another directory claims FSID, so handles of another root wait
	Direct     bool   // large transfers bypass the page cache
}

// ID returns the export's id, which comes from FSID or else from Path.
func (e Export) ID() ExportID {
	if e.FSID != "" {
		return ExportID(digest("fsid", e.FSID))
	}
	return ExportID(digest("path", filepath.Clean(e.Path)))
}

// An export is an Export in use.
type export struct {
	Export
	fs      *FS
	id      ExportID
	removed atomic.Bool
	nested  atomic.Bool // its root lies beneath that of another
	health  health

	// uses counts what keeps its disk busy: volumes, private descriptors, and calls that are
	// opening its root. An export that replaces it under the same path shares the count.
	uses      *atomic.Int64
	withdrawn atomic.Bool // nothing more is opened; see withdraw.go

	mu       sync.Mutex // never held during a system call
	realPath string     // Path without symbolic links, as last seen
	settled  bool       // realPath was seen since the last SetExports, and may not change before the next
	strayed  bool       // Path was last seen to lead elsewhere
	roots    []uint32   // the fingerprints of its root, as last seen
	volumes  map[childID]*volume
	children map[childID]string // where each was mounted, relative to the root
	searches map[childID]*search
	warned   map[childID]bool // of weak handles
	long     map[childID]LongHandles
}

// SetExports replaces the exports. A missing directory is no error: its calls get EAGAIN.
// [FS.Vacate] frees the disks of those that are gone.
func (fs *FS) SetExports(exports []Export) error { return fs.setExports(exports, true) }

// ChangeExports is SetExports, but leaves alone those that stay as they are. If the path of
// one leads elsewhere by now, or to the bare directory, that is not taken to be meant.
func (fs *FS) ChangeExports(exports []Export) error { return fs.setExports(exports, false) }

func (fs *FS) setExports(exports []Export, renewAll bool) error {
	fs.reloading.Lock()
	defer fs.reloading.Unlock()
	old, next := *fs.exports.Load(), make(map[ExportID]*export)
	for _, spec := range exports {
		id := spec.ID()
		switch {
		case !filepath.IsAbs(spec.Path):
			return fmt.Errorf("export %q: the path is not absolute", spec.Path)
		case next[id] != nil:
			return fmt.Errorf("exports %q and %q have the same id", next[id].Path, spec.Path)
		case old[id] != nil && old[id].Export == spec:
			next[id] = old[id]
		default:
			next[id] = &export{
				Export: spec, fs: fs, id: id, realPath: filepath.Clean(spec.Path), volumes: make(map[childID]*volume),
				children: make(map[childID]string), searches: make(map[childID]*search), warned: make(map[childID]bool),
				long: make(map[childID]LongHandles), uses: new(atomic.Int64),
			}
			if old[id] != nil && old[id].Path == spec.Path {
				next[id].uses = old[id].uses
			}
		}
	}
	_ = fs.secrets.refresh() // one that is gone stays hidden
	renewed := slices.DeleteFunc(slices.Collect(maps.Values(next)), func(e *export) bool { return !renewAll && old[e.id] == e })
	for _, e := range renewed {
		e.mu.Lock()
		e.settled, e.strayed = false, false
		e.mu.Unlock()
		e.health.mu.Lock()
		e.health.height = -1 // whatever the path shows now may be meant
		e.health.mu.Unlock()
	}
	fs.exports.Store(&next)
	for id, e := range old {
		e.removed.Store(next[id] != e)
	}
	fs.probe(renewed)
	fs.withdrawals.withdraw(old, next)
	markNested(next)
	for _, e := range next {
		e.yieldChildren()
	}
	return nil
}

func markNested(exports map[ExportID]*export) {
	roots := make(map[string]bool)
	for _, e := range exports {
		roots[e.place()] = true
	}
	for _, e := range exports {
		nested := false
		for dir := e.place(); dir != "/" && filepath.IsAbs(dir) && !nested; nested = roots[dir] {
			dir = filepath.Dir(dir)
		}
		e.nested.Store(nested)
	}
}

// probe opens each export once, to settle where it is and to learn its condition.
// It does not wait for a disk that is known to hang.
func (fs *FS) probe(exports []*export) {
	exports = slices.DeleteFunc(exports, func(e *export) bool { return e.health.silent(ExamineEvery) })
	done := make(chan struct{}, len(exports))
	slots := make(chan struct{}, 8)
	for _, e := range exports {
		fs.background.Go(func() {
			slots <- struct{}{}
			e.check(true)
			<-slots
			done <- struct{}{}
		})
	}
	timeout := time.After(probeTime)
	for range exports {
		select {
		case <-done:
		case <-timeout:
			return
		}
	}
}

func (fs *FS) export(id ExportID) (*export, error) {
	if e := (*fs.exports.Load())[id]; e != nil {
		return e, nil
	}
	return nil, unix.ESTALE
}

// root returns the volume that the export's path leads to, for the caller to
// release. Unless fresh is set, it may have led there a moment ago.
func (e *export) root(fresh bool) (*volume, error) {
	if v := e.recent(0, fresh); v != nil {
		return v, nil
	}
	if !e.use() {
		return nil, unix.ESTALE
	}
	defer e.uses.Add(-1)
	top, err := e.openRoot()
	if err != nil {
		if !transient(err) {
			e.install(0, nil)
		}
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
			err = unix.EAGAIN
		}
		return nil, err
	}
	defer top.close()
	v, err := e.newVolume(0, &top)
	if err != nil {
		return nil, err
	}
	if !e.settle(v) {
		v.release()
		e.install(0, nil)
		return nil, unix.EAGAIN
	}
	return e.install(0, v), nil
}

// use counts one more use of the export, unless it is withdrawn.
func (e *export) use() bool {
	if e.uses.Add(1); e.withdrawn.Load() {
		e.uses.Add(-1)
		return false
	}
	return true
}

// settle reports whether the export's root may be where v is. Otherwise a client
// could put a symbolic link on the way to it, and mount whatever that leads to.
func (e *export) settle(v *volume) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.settled {
		e.realPath, e.settled = v.path, true
	}
	if e.strayed = e.realPath != v.path; !e.strayed {
		e.roots = v.roots
	}
	return !e.strayed
}

func (e *export) openRoot() (file, error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC
	if e.Mountpoint != "" {
		f, err := examine(unix.Open(e.Mountpoint, flags, 0))
		if err != nil {
			return file{}, err
		}
		defer f.close()
		if mounted, err := (walker{fs: e.fs}).isMountRoot(&f); !mounted {
			return file{}, cmp.Or(err, error(unix.ENOENT))
		}
	}
	return examine(unix.Open(e.Path, flags, 0))
}

// volumeOf returns the volume that h belongs to, for the caller to release.
func (e *export) volumeOf(h *Handle) (*volume, error) {
	root, err := e.root(false)
	if err == nil && !root.wasRootOf(h) {
		root.release()
		root, err = e.root(true)
	}
	if err != nil {
		return nil, err
	}
	if root.wasRootOf(h) && h.child() == 0 {
		return root, nil
	}
	defer root.release()
	switch {
	case root.wasRootOf(h):
		return e.findChild(root, h.child())
	case e.Contested:
		return nil, unix.EAGAIN
	case root.scope.height > h.height():
		// The handle comes from a filesystem that was mounted further down the path.
		e.health.awaited.Store(int64(now()))
		return nil, unix.EAGAIN
	case root.scope.height == 0 && now()-e.fs.born < lateMountTime && mayBeBound(root.top.mount):
		// A container's volume is a mount point even while it shows the bare directory.
		e.health.awaited.Store(int64(now()))
		return nil, unix.EAGAIN
	}
	return nil, unix.ESTALE
}

// recent returns a volume that is open and was lately seen in its place, or nil.
func (e *export) recent(child childID, fresh bool) *volume {
	e.mu.Lock()
	defer e.mu.Unlock()
	v := e.volumes[child]
	if v == nil || fresh || v.unconfirmed(now()) {
		return nil
	}
	v.refs++
	return v
}

// install records that v, which may be nil, is what child leads to now. It takes
// the caller's reference to v, and returns one to v or to its open equal.
func (e *export) install(child childID, v *volume) *volume {
	e.mu.Lock()
	old := e.volumes[child]
	if old != nil && v != nil && old.top.sameSpot(&v.top.status) && old.path == v.path {
		old.refs++
		old.seen.Store(v.seen.Load())
		old.headroom.Store(v.headroom.Load())
		e.mu.Unlock()
		v.release()
		return old
	}
	if old != nil {
		old.displaced.Store(true)
	}
	if delete(e.volumes, child); v == nil {
		e.mu.Unlock()
		return nil
	}
	e.volumes[child] = v
	warn := v.hasWeakHandles() && !e.warned[child]
	e.warned[child] = e.warned[child] || warn
	e.mu.Unlock()
	if warn {
		v.warnOfWeakHandles()
	}
	return v
}

// place returns the path of the export's root, without symbolic links.
func (e *export) place() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.realPath
}
