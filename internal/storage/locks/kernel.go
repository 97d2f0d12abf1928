package locks

import (
	"errors"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// An inode identifies a file for as long as it is open.
type inode struct{ device, number uint64 }

func inodeOf(d Descriptor) (inode, error) {
	var st unix.Stat_t
	err := unix.Fstat(d.Fd(), &st)
	return inode{st.Dev, st.Ino}, err
}

// pathOf returns "" for a file that was opened by handle and whose name the
// kernel has not seen since.
func pathOf(d Descriptor) string {
	path, _ := os.Readlink("/proc/self/fd/" + strconv.Itoa(d.Fd()))
	if path == "/" {
		return ""
	}
	return path
}

func (s span) flock() unix.Flock_t {
	kind := [...]int16{unlocked: unix.F_UNLCK, Shared: unix.F_RDLCK, Exclusive: unix.F_WRLCK}[s.mode]
	return unix.Flock_t{Type: kind, Whence: io.SeekStart, Start: s.First, Len: s.Length()}
}

func fcntl(d Descriptor, command int, lock *unix.Flock_t) error {
	for {
		if err := unix.FcntlFlock(uintptr(d.Fd()), command, lock); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// setLock never waits for a holder.
func setLock(d Descriptor, want span) error {
	lock := want.flock()
	err := fcntl(d, unix.F_OFD_SETLK, &lock)
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return ErrConflict
	}
	return err
}

// A localProcess owns a lock that is not the table's. It is 0 if the kernel gives no process id.
type localProcess uint32

func (p localProcess) Process() uint32 { return uint32(p) }

// getLock returns a lock that conflicts with want, or nil.
func getLock(d Descriptor, want span) (*Lock, error) {
	lock := want.flock()
	if err := fcntl(d, unix.F_OFD_GETLK, &lock); err != nil || lock.Type == unix.F_UNLCK {
		return nil, err
	}
	held := &Lock{Owner: Owner{OwnerID: localProcess(max(lock.Pid, 0))}, Mode: Shared}
	held.Range, _ = NewRange(uint64(lock.Start), uint64(lock.Len))
	if lock.Type == unix.F_WRLCK {
		held.Mode = Exclusive
	}
	return held, nil
}

var everything = span{Range{0, MaxOffset}, unlocked}
