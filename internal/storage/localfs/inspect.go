package localfs

import (
	"maps"
	"slices"
	"strings"
)

// HandleStrength says how well the handles of a filesystem stay with their files.
type HandleStrength uint8

// A weak handle may go stale after a remount, or pass from a deleted file to a new one.
const (
	StrongHandles HandleStrength = iota
	WeakHandles
	// WeakOverlayHandles would be strong if the overlayfs had nfs_export=on.
	WeakOverlayHandles
)

// openAlone opens an export as a server would. The caller closes its FS.
func openAlone(spec Export) (*export, error) {
	fs, err := New(Config{})
	if err != nil {
		return nil, err
	}
	if err := fs.SetExports([]Export{spec}); err != nil {
		fs.Close()
		return nil, err
	}
	return fs.export(spec.ID())
}

// Inspect opens an export as a server would, and changes nothing in it. EAGAIN
// says that it is not there yet. Like [New] it sets the process's umask to 0.
func Inspect(spec Export) (HandleStrength, error) {
	e, err := openAlone(spec)
	if err != nil {
		return 0, err
	}
	defer e.fs.Close()
	v, err := e.root(true)
	if err != nil {
		return 0, err
	}
	defer v.release()
	switch {
	case !v.hasWeakHandles():
		return StrongHandles, nil
	case v.layered:
		return WeakOverlayHandles, nil
	}
	return WeakHandles, nil
}

// FindLongHandles samples the files at the top of an export and, with crossMounts,
// of each filesystem that is mounted beneath it. It is otherwise like [Inspect].
func FindLongHandles(spec Export, crossMounts bool) ([]LongHandles, error) {
	const sample = 64
	e, err := openAlone(spec)
	if err != nil {
		return nil, err
	}
	defer e.fs.Close()
	mounts, err := mountsBeneath(e.place())
	if err != nil {
		return nil, err
	}
	tops := []string{""}
	for _, m := range mounts {
		if crossMounts && m.FSType != "autofs" {
			tops = append(tops, m.Mountpoint)
		}
	}
	c := &Call{Cred: e.fs.self.Cred, CrossMounts: crossMounts}
	for _, top := range tops {
		h, _ := e.fs.Mount(c, e.id, top)
		if dir, err := e.fs.Open(c, &h); err == nil {
			left := sample
			_, _, _ = dir.ReadDir(c, 0, 0, true, func(*Entry) bool { left--; return left > 0 })
			dir.Close()
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.SortedFunc(maps.Values(e.long), func(a, b LongHandles) int { return strings.Compare(a.Dir, b.Dir) }), nil
}
