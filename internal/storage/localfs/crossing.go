package localfs

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// lateMountTime is how long after the start a filesystem that clients know of,
// and that has not shown up beneath its export, is still expected. Nothing tells
// it from one that was destroyed, whose clients must not wait for ever.
const lateMountTime = 10 * time.Minute

func childAt(relative string) childID { return childID(max(digest("child", relative), 1)) }

// beneath returns path relative to dir, if it lies strictly within.
func beneath(dir, path string) (string, bool) {
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(dir, "/")+"/")
	return rest, ok && rest != ""
}

// cross returns what a caller sees at the mount point f, which is name in dir.
func (fs *FS) cross(c *Call, dir *node, name []byte, f *file) (Object, error) {
	if f.Nlink == 0 {
		return dir.cover(name, f.Type), nil // what was mounted has been deleted since
	}
	path, err := pathOf(f.fd)
	if err != nil {
		return Object{}, err
	}
	for id, e := range *fs.exports.Load() {
		if e.place() == path && c.Nested != nil && c.Nested.Enters(id) {
			return e.rootObject()
		}
	}
	if c.CrossMounts {
		if v, err := dir.vol.export.enter(f, path); err == nil {
			defer v.release()
			return v.describe(v.scopeFrom(&dir.handle), f)
		} else if !errors.Is(err, unix.EACCES) {
			return Object{}, err
		}
	}
	return dir.cover(name, f.Type), nil
}

// scopeFrom returns the scope of v's files for a caller who came by way of h.
func (v *volume) scopeFrom(h *Handle) scope {
	sc := h.scope()
	sc.child = v.scope.child
	return sc
}

func (e *export) rootObject() (Object, error) {
	e.health.beginResolving()
	defer e.health.endResolving()
	v, err := e.root(true)
	if err != nil {
		return Object{}, err
	}
	defer v.release()
	top, err := statusOf(v.top.fd)
	if err != nil {
		return Object{}, err
	}
	return v.describe(v.scope, &file{fd: v.top.fd, status: top})
}

// exported reports whether an export has its root at path, which has no symbolic links.
func (fs *FS) exported(path string) bool {
	for _, e := range *fs.exports.Load() {
		if e.place() == path {
			return true
		}
	}
	return false
}

// yieldChildren lets go of the open child volumes that have become exports.
func (e *export) yieldChildren() {
	e.mu.Lock()
	open := maps.Clone(e.volumes)
	e.mu.Unlock()
	for child, v := range open {
		if child != 0 && e.fs.exported(v.path) {
			e.install(child, nil)
		}
	}
}

// enter returns the volume of the mount whose root is top, at path. It fails with
// EACCES for one that is not e's to serve.
func (e *export) enter(top *file, path string) (*volume, error) {
	if e.fs.exported(path) {
		return nil, unix.EACCES // it has rules of its own
	}
	e.mu.Lock()
	relative, ok := beneath(e.realPath, path)
	child := childAt(relative)
	if ok {
		e.children[child] = relative
	}
	e.mu.Unlock()
	if !ok {
		return nil, unix.EACCES
	}
	v, err := e.newVolume(child, top)
	if err != nil {
		return nil, err
	}
	e.fs.mounts.note(relative)
	return e.install(child, v), nil
}

// findChild returns the volume of a child filesystem, for the caller to release.
func (e *export) findChild(root *volume, child childID) (*volume, error) {
	if v := e.recent(child, false); v != nil {
		return v, nil
	}
	e.mu.Lock()
	relative, known := e.children[child]
	e.mu.Unlock()
	if !known {
		var err error
		if relative, err = mountOf(root.path, child); err != nil {
			return nil, err
		}
	}
	if path := cmp.Or(relative, e.fs.mounts.pathOf(child)); path != "" {
		v, err := e.openChild(root, path)
		if err == nil || transient(err) {
			return v, err
		}
	}
	if e.install(child, nil); relative == "" && now()-e.fs.born < lateMountTime {
		return nil, unix.EAGAIN
	}
	return nil, unix.ESTALE
}

// openChild returns the volume that is mounted at relative, or that gets mounted there on the way.
func (e *export) openChild(root *volume, relative string) (*volume, error) {
	w, names := walker{fs: e.fs, mounting: true}, strings.Split(relative, "/")
	dir, err := examine(w.walk(root.top.fd, names[:len(names)-1]))
	if err != nil {
		return nil, err
	}
	defer dir.close()
	top, err := examine(w.step(dir.fd, names[len(names)-1]))
	if err != nil {
		return nil, err
	}
	defer top.close()
	if top.mount == dir.mount {
		return nil, unix.ESTALE
	}
	path, err := pathOf(top.fd)
	if err != nil {
		return nil, err
	}
	return e.enter(&top, path)
}

// mountsBeneath lists the mounts that lie strictly within dir, with their mount points relative to it.
func mountsBeneath(dir string) ([]*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		var within bool
		m.Mountpoint, within = beneath(dir, m.Mountpoint)
		return !within, false
	})
	return mounts, errnoOf(err)
}

// mountOf returns where child is mounted, relative to root, or "".
func mountOf(root string, child childID) (string, error) {
	mounts, err := mountsBeneath(root)
	for _, m := range mounts {
		if childAt(m.Mountpoint) == child {
			return m.Mountpoint, nil
		}
	}
	return "", err
}

// mayBeBound reports false if a mount is known to show the whole of its filesystem.
func mayBeBound(mount mountID) bool {
	mounts, _ := mountinfo.GetMounts(nil)
	return !slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool { return mountID(m.ID) == mount && m.Root == "/" })
}
