package localfs

import (
	"maps"
	"os"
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

// Inspect opens an export as a server would, and changes nothing in it. EAGAIN
// says that it is not there yet. Like [New] it sets the process's umask to 0.
func Inspect(spec Export) (HandleStrength, error) {
	fs, err := New(Config{})
	if err != nil {
		return 0, err
	}
	defer fs.Close()
	if err := fs.SetExports([]Export{spec}); err != nil {
		return 0, err
	}
	e := (*fs.exports.Load())[spec.ID()]
	v, err := e.root(true)
	if err != nil {
		return 0, err
	}
	defer v.release()
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case !e.warned[0]:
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
	fs, err := New(Config{})
	if err != nil {
		return nil, err
	}
	defer fs.Close()
	if err := fs.SetExports([]Export{spec}); err != nil {
		return nil, err
	}
	e, tops := (*fs.exports.Load())[spec.ID()], []string{""}
	if crossMounts {
		table, err := os.ReadFile(mountTable)
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(string(table)) {
			if relative, ok := beneath(e.place(), mountPoint(line)); ok && !strings.Contains(line, " - autofs ") {
				tops = append(tops, relative)
			}
		}
	}
	c := &Call{Cred: fs.self.Cred, CrossMounts: crossMounts}
	for _, top := range tops {
		h, _ := fs.Mount(c, e.id, top)
		if dir, err := fs.Open(c, &h); err == nil {
			left := sample
			_, _, _ = dir.ReadDir(c, 0, 0, true, func(*Entry) bool { left--; return left > 0 })
			dir.Close()
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.SortedFunc(maps.Values(e.long), func(a, b LongHandles) int { return strings.Compare(a.Dir, b.Dir) }), nil
}
