package localfs

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

const (
	// zfsSnapshots is the inode number of the directory .zfs/snapshot.
	zfsSnapshots = 0xfffffffffffd

	// The file of a mountLog, which docs/formats.md explains.
	mountLogName    = "mounts"
	mountLogHeading = "nfsrdmad mounts 1\n"
	maxMountLog     = 1 << 20 // bytes of paths
)

// mayAutomount reports whether entering f, which is in n, may mount a filesystem on it.
// Neither autofs nor all versions of ZFS say so in statx.
func (n *node) mayAutomount(f *file) bool {
	return f.Type == Directory &&
		(f.flags&unix.STATX_ATTR_AUTOMOUNT != 0 || n.vol.autofs || n.vol.zfs && n.inode.key.ino == zfsSnapshots)
}

// A mountLog remembers across restarts where clients have crossed into other filesystems.
// A handle holds only a digest of that path, and nothing else names an automount that has expired.
type mountLog struct {
	changed chan struct{}

	mu    sync.Mutex
	paths map[childID]string // relative to the root of an export
	order []childID          // the oldest first
	size  int
}

func newMountLog() *mountLog {
	return &mountLog{changed: make(chan struct{}, 1), paths: make(map[childID]string)}
}

// pathOf returns "" for a child that is not known.
func (l *mountLog) pathOf(child childID) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.paths[child]
}

// note records a path, and has it saved soon.
func (l *mountLog) note(relative string) {
	if l.add(relative) {
		select {
		case l.changed <- struct{}{}:
		default:
		}
	}
}

// add reports whether the path is new.
func (l *mountLog) add(relative string) bool {
	child := childAt(relative)
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, known := l.paths[child]; known {
		return false
	}
	l.paths[child], l.order, l.size = relative, append(l.order, child), l.size+len(relative)
	for ; l.size > maxMountLog; l.order = l.order[1:] {
		l.size -= len(l.paths[l.order[0]])
		delete(l.paths, l.order[0])
	}
	return true
}

func (l *mountLog) load(dir *state.Dir) error {
	content, err := dir.Read(mountLogName)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	lines, ok := strings.CutPrefix(string(content), mountLogHeading)
	if !ok {
		return fmt.Errorf("the file %q has an unknown format", mountLogName)
	}
	for line := range strings.Lines(lines) {
		relative, err := strconv.Unquote(strings.TrimSuffix(line, "\n"))
		if err != nil {
			return fmt.Errorf("the file %q is damaged", mountLogName)
		}
		l.add(relative)
	}
	return nil
}

func (l *mountLog) save(dir *state.Dir) error {
	content := []byte(mountLogHeading)
	l.mu.Lock()
	for _, child := range l.order {
		content = append(strconv.AppendQuote(content, l.paths[child]), '\n')
	}
	l.mu.Unlock()
	return dir.Write(mountLogName, content)
}

// keepMountLog loads the log, and saves it after each change until Close. No call waits for that.
func (fs *FS) keepMountLog(dir *state.Dir) {
	check := func(err error) {
		if err != nil {
			fs.log.Warn("mount points are not remembered: after a restart, clients wait for an expired automount until someone enters it", "error", err)
		}
	}
	check(fs.mounts.load(dir))
	fs.background.Go(func() {
		for fs.ctx.Err() == nil || len(fs.mounts.changed) > 0 {
			select {
			case <-fs.mounts.changed:
				check(fs.mounts.save(dir))
			case <-fs.ctx.Done():
			}
		}
	})
}
