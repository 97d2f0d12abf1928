package cluster

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// A memberID is random, and says which bytes of the shared file a member locks.
type memberID int64

const idBits = 48

// The bytes lie apart, so that no filesystem merges their locks.
const creationByte = 0

func (id memberID) aliveByte() int64   { return 4*int64(id) + 2 }
func (id memberID) settledByte() int64 { return 4*int64(id) + 4 }

// A State is what a member's locks say of it.
type State string

// The states. In all but the first, no server may grant a new lock.
const (
	Settled    State = "settled"    // its clients have all their locks
	Recovering State = "recovering" // its clients may reclaim
	Gone       State = "gone"       // its clients wait for another member to take their records
)

// A Member is a directory of records, and whoever keeps it.
type Member struct {
	// Name says where it comes from. Several members may have one name.
	Name string

	dir *Dir
	id  memberID
}

func (d *Dir) parseMember(entry string) (*Member, bool) {
	dot := strings.LastIndexByte(entry, '.')
	id, err := strconv.ParseUint(entry[dot+1:], 16, idBits)
	m := &Member{Name: entry[:max(dot, 0)], dir: d, id: memberID(id)}
	return m, err == nil && entry == filepath.Base(m.Path())
}

// Add makes a new member, which this process keeps. It is alive before others can see it.
func (d *Dir) Add(name string, s State) (*Member, error) {
	m := &Member{Name: strings.ReplaceAll(name, "/", "_"), dir: d, id: memberID(rand.Int64N(1 << idBits))}
	err := d.setLock(unix.F_SETLK, unix.F_WRLCK, m.id.aliveByte())
	if err == nil {
		err = m.SetSettled(s == Settled)
	}
	if err == nil {
		err = m.Records().Make()
	}
	if err != nil {
		m.Abandon()
		return nil, err
	}
	return m, nil
}

// Is reports whether two values stand for one member.
func (m *Member) Is(other *Member) bool { return m.id == other.id }

// Path returns the member's directory.
func (m *Member) Path() string {
	return filepath.Join(m.dir.path, membersName, fmt.Sprintf("%s.%012x", m.Name, m.id))
}

// Records returns that directory. Anyone may read it, and only the member's keeper write.
func (m *Member) Records() *state.Dir { return state.At(m.Path()) }

// State asks the filesystem.
func (m *Member) State() (State, error) {
	if settled, err := m.dir.isLocked(m.id.settledByte()); settled || err != nil {
		return Settled, err
	}
	if alive, err := m.dir.isLocked(m.id.aliveByte()); alive || err != nil {
		return Recovering, err
	}
	return Gone, nil
}

// SetSettled is for the member's keeper.
func (m *Member) SetSettled(settled bool) error {
	if settled {
		return m.dir.setLock(unix.F_SETLK, unix.F_WRLCK, m.id.settledByte())
	}
	return m.dir.setLock(unix.F_SETLK, unix.F_UNLCK, m.id.settledByte())
}

// Claim makes this process the keeper of a member that is gone, unless another is.
func (m *Member) Claim() (bool, error) {
	err := m.dir.setLock(unix.F_SETLK, unix.F_WRLCK, m.id.aliveByte())
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return false, nil
	}
	return err == nil, err
}

// Abandon leaves the member gone, for others to claim.
func (m *Member) Abandon() {
	m.dir.unlock(m.id.settledByte())
	m.dir.unlock(m.id.aliveByte())
}

// Remove is for the keeper of a member whose records list nobody.
func (m *Member) Remove() error { return os.RemoveAll(m.Path()) }

func (d *Dir) setLock(command int, kind int16, offset int64) error {
	return d.fcntl(command, &unix.Flock_t{Type: kind, Start: offset, Len: 1})
}

// unlock fails only on a filesystem that has dropped the lock by itself.
func (d *Dir) unlock(offset int64) { _ = d.setLock(unix.F_SETLK, unix.F_UNLCK, offset) }

// isLocked asks as an open file description, which also sees this process's own locks.
func (d *Dir) isLocked(offset int64) (bool, error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	err := d.fcntl(unix.F_OFD_GETLK, &lock)
	return err == nil && lock.Type != unix.F_UNLCK, err
}

func (d *Dir) fcntl(command int, lock *unix.Flock_t) error {
	for {
		if err := unix.FcntlFlock(d.locks.Fd(), command, lock); err == nil {
			return nil
		} else if !errors.Is(err, unix.EINTR) {
			return &os.PathError{Op: "lock", Path: d.locks.Name(), Err: err}
		}
	}
}
