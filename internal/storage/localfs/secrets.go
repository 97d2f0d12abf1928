package localfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// secrets are files that no client may reach. They are known by inode, so that
// no other name, link or mount leads to them.
type secrets struct {
	paths  []string
	hidden fileSet
	// way holds the directories and symbolic links that the paths pass. A client
	// that could move one could choose the key of the next start.
	way fileSet
}

func (s *secrets) open(paths []string) error {
	s.paths = slices.Clone(paths)
	s.hidden.files.Store(new([]file))
	s.way.files.Store(new([]file))
	err := s.refresh()
	if err != nil {
		s.close()
	}
	return err
}

// refresh adds the files that have taken the place of earlier ones.
func (s *secrets) refresh() (failure error) {
	for _, path := range s.paths {
		if err := s.hide(path); err != nil {
			failure = fmt.Errorf("hiding %s from clients: %w", path, err)
		}
	}
	return failure
}

func (s *secrets) hide(path string) error {
	f, err := examine(unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0))
	if err != nil {
		return err
	}
	s.hidden.add(f)
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	return s.keepWay(path)
}

// keepWay takes an absolute path. It cleans none, since ".." may follow a link.
func (s *secrets) keepWay(path string) error {
	for path != "" {
		f, err := examine(unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0))
		if err != nil {
			return err
		}
		dir := path[:strings.LastIndexByte(path, '/')]
		if s.way.add(f) && f.Type == Symlink {
			target, err := os.Readlink(path)
			if err != nil {
				return err
			}
			if !filepath.IsAbs(target) {
				target = dir + "/" + target
			}
			// A link in /proc may lead to what has no path, such as a pipe.
			if err := s.keepWay(target); err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
		path = dir
	}
	return nil
}

func (s *secrets) has(key inodeKey) bool { return s.hidden.has(key) }

// needs reports whether a file must keep its names.
func (s *secrets) needs(key inodeKey) bool { return s.hidden.has(key) || s.way.has(key) }

func (s *secrets) close() {
	s.hidden.close()
	s.way.close()
}

// A fileSet holds its files open, or another could get the number. Only has may
// run beside other calls.
type fileSet struct{ files atomic.Pointer[[]file] }

// add takes over f, and reports whether it is new.
func (s *fileSet) add(f file) bool {
	if s.has(f.key) {
		f.close()
		return false
	}
	s.files.Store(new(append(slices.Clone(*s.files.Load()), f)))
	return true
}

func (s *fileSet) has(key inodeKey) bool {
	files := *s.files.Load()
	for i := range files {
		if files[i].key == key {
			return true
		}
	}
	return false
}

func (s *fileSet) close() {
	for _, f := range *s.files.Swap(new([]file)) {
		f.close()
	}
}
