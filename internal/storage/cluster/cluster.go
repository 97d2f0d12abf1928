// Package cluster keeps the directory that the servers of one cluster filesystem share.
// docs/formats.md describes it.
//
// Each run of a server is a member, with a directory for its records of clients. It shows
// that it is alive, and that none of those clients has locks to reclaim, by two locks on one
// shared file. There is no heartbeat and no timeout. A member counts as dead exactly when
// the filesystem drops its locks, which is also when those of its clients fall free.
//
// The two are process-associated locks, and those of clients are open file description
// locks. When a process ends, Linux drops the first kind as it closes each descriptor, and the
// second only after the last. So whoever has got a dead member's lock finds that member dead.
package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

const (
	version     = 1
	formatMagic = "nfsrdmad cluster "

	formatName  = "format"
	locksName   = "alive"
	membersName = "members"
)

// ErrOtherKey reports a directory whose servers have another handle key.
var ErrOtherKey = errors.New("its servers have another handle key; give all of them the same --key-file")

// A Dir is an open cluster directory. A process must open each only once, since
// closing any descriptor of a file drops all the process's locks on it.
type Dir struct {
	path  string
	locks *os.File
}

// Open opens a cluster directory, or makes one of an empty directory. It changes nothing
// in any other. It does not make the directory itself, whose filesystem may not be mounted yet.
func Open(dir string, key [state.KeySize]byte) (*Dir, error) {
	path, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	d := &Dir{path: path}
	format := fmt.Appendf(nil, "%s%d\n%s", formatMagic, version, state.KeyCheckLine(key))
	made, err := d.check(format)
	if err != nil {
		return nil, err
	}
	flags := os.O_RDWR
	if !made {
		flags |= os.O_CREATE
	}
	// A new file in place of a lost one would show every member as dead.
	if d.locks, err = os.OpenFile(d.file(locksName), flags, 0o600); err != nil {
		return nil, err
	}
	if !made {
		err = d.create(format)
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Dir) file(name string) string { return filepath.Join(d.path, name) }

// check reports whether the directory has a format file, and fails if it is not for this server.
func (d *Dir) check(want []byte) (made bool, err error) {
	entries, err := os.ReadDir(d.path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, errors.New("it does not exist; mount the cluster filesystem, and make the directory there")
	} else if err != nil {
		return false, err
	}
	text, err := state.At(d.path).Read(formatName)
	if errors.Is(err, fs.ErrNotExist) {
		for _, e := range entries {
			if !slices.Contains([]string{locksName, membersName, formatName + ".new"}, e.Name()) { // of a first start that is under way
				return false, fmt.Errorf("it has other files, such as %q; name an empty directory", e.Name())
			}
		}
		return false, nil
	} else if err != nil {
		return false, err
	}
	var v uint32
	var rest string
	switch n, _ := fmt.Sscanf(string(text), formatMagic+"%d\nkey-check %s\n", &v, &rest); {
	case bytes.Equal(text, want):
		return true, nil
	case v > version:
		return true, fmt.Errorf("%w (format %d; this one reads format %d)", state.ErrNewer, v, version)
	case n == 2 && v == version && len(text) == len(want):
		return true, ErrOtherKey
	}
	return true, fmt.Errorf("%w, or no cluster directory: the file %q cannot be understood", state.ErrDamaged, formatName)
}

// create writes the format file last, and under a lock, since servers may start together.
func (d *Dir) create(format []byte) error {
	if err := d.setLock(unix.F_SETLKW, unix.F_WRLCK, creationByte); err != nil {
		return fmt.Errorf("its filesystem must have fcntl locks: %w", err)
	}
	defer d.unlock(creationByte)
	if made, err := d.check(format); made || err != nil {
		return err
	}
	if err := os.Mkdir(d.file(membersName), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return state.At(d.path).Write(formatName, format)
}

// Close ends the members that this process is, or has claimed. Their records stay.
func (d *Dir) Close() error { return d.locks.Close() }

// Members lists all members, dead or alive, by name.
func (d *Dir) Members() ([]*Member, error) {
	entries, err := os.ReadDir(d.file(membersName))
	var members []*Member
	for _, e := range entries {
		if m, ok := d.parseMember(e.Name()); ok {
			members = append(members, m)
		}
	}
	return members, err
}

// Find returns a member other than self for which is holds, or nil. Records move from one member
// to another while it looks, so it looks again if members have come or gone meanwhile.
func (d *Dir) Find(self *Member, is func(*Member) (bool, error)) (*Member, error) {
	members, err := d.Members()
	for err == nil {
		for _, m := range members {
			if m.id == self.id {
				continue
			}
			if found, err := is(m); found || err != nil {
				return m, err
			}
		}
		before := members
		if members, err = d.Members(); slices.EqualFunc(before, members, (*Member).Is) {
			break
		}
	}
	return nil, err
}
