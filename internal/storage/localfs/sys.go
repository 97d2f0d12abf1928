package localfs

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The system calls here are made directly because x/sys allocates for each name.

const (
	maxName = 255
	procFDs = "/proc/self/fd"
)

// An instant is a reading of the monotonic clock.
type instant = time.Duration

var processStart = time.Now()

func now() instant { return time.Since(processStart) }

func errOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}

// checkName keeps a name from being taken for a path.
func checkName(name []byte) error {
	switch {
	case len(name) > maxName:
		return unix.ENAMETOOLONG
	case len(name) == 0, bytes.IndexByte(name, '/') >= 0, bytes.IndexByte(name, 0) >= 0:
		return unix.EINVAL
	}
	return nil
}

func isDots(name []byte) bool { return string(name) == "." || string(name) == ".." }

// openPath opens one name with O_PATH. It follows no symbolic link.
func openPath[S string | []byte](dir int, name S, flags int) (int, error) {
	var buf [maxName + 1]byte
	if copy(buf[:], name) > maxName {
		return -1, unix.ENAMETOOLONG
	}
	fd, _, errno := unix.Syscall6(unix.SYS_OPENAT, uintptr(dir), uintptr(unsafe.Pointer(&buf)),
		uintptr(unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC|flags), 0, 0, 0)
	return int(fd), errOf(errno)
}

// A procDir is the open directory /proc/self/fd, through which O_PATH
// descriptors serve for the calls that refuse them.
type procDir int

// reopen opens the file of fd again, with the rights of the calling thread.
// The caller knows that it is no device and no FIFO, unless flags is O_PATH.
func (p procDir) reopen(fd, flags int) (int, error) {
	// O_NONBLOCK turns the wait for another program's lease into EAGAIN.
	return unix.Openat(int(p), strconv.Itoa(fd), flags|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
}

func (p procDir) chmod(fd int, mode uint32) error {
	return unix.Fchmodat(int(p), strconv.Itoa(fd), mode, 0)
}

func (p procDir) setTimes(fd int, atime, mtime unix.Timespec) error {
	return unix.UtimesNanoAt(int(p), strconv.Itoa(fd), []unix.Timespec{atime, mtime}, 0)
}

func (p procDir) link(fd, dir int, name []byte) error {
	return unix.Linkat(int(p), strconv.Itoa(fd), dir, string(name), unix.AT_SYMLINK_FOLLOW)
}

func procPath(fd int) string { return procFDs + "/" + strconv.Itoa(fd) }

// pathOf returns where the file of fd is now.
func pathOf(fd int) (string, error) {
	path, err := os.Readlink(procPath(fd))
	return path, errnoOf(err)
}

// mayAccess asks whether the calling thread has the access in mode.
func mayAccess(fd int, mode uint32) error {
	return unix.Faccessat2(fd, "", mode, unix.AT_EMPTY_PATH|unix.AT_EACCESS)
}

// preadCached reads only what the page cache holds. buf is not empty.
func preadCached(fd int, buf []byte, off int64) (int, error) {
	iov := unix.Iovec{Base: &buf[0], Len: uint64(len(buf))}
	n, _, errno := unix.Syscall6(unix.SYS_PREADV2, uintptr(fd), uintptr(unsafe.Pointer(&iov)), 1, uintptr(off), 0, unix.RWF_NOWAIT)
	return int(n), errOf(errno)
}

// A kernelHandle is struct file_handle.
type kernelHandle struct {
	size uint32
	typ  int32
	b    [128]byte
}

// read takes name in dir, or dir itself if name is empty.
func (k *kernelHandle) read(dir int, name *byte, flags int) error {
	var mount int32
	k.size = uint32(len(k.b))
	_, _, errno := unix.Syscall6(unix.SYS_NAME_TO_HANDLE_AT, uintptr(dir), uintptr(unsafe.Pointer(name)),
		uintptr(unsafe.Pointer(k)), uintptr(unsafe.Pointer(&mount)), uintptr(unix.AT_EMPTY_PATH|flags), 0)
	return errOf(errno)
}

func openByHandle(mount int, typ int32, raw []byte, flags int) (int, error) {
	k := kernelHandle{size: uint32(len(raw)), typ: typ}
	copy(k.b[:], raw)
	return outwaitCreation(func() (int, error) {
		fd, _, errno := unix.Syscall(unix.SYS_OPEN_BY_HANDLE_AT, uintptr(mount), uintptr(unsafe.Pointer(&k)), uintptr(flags|unix.O_CLOEXEC))
		return int(fd), errOf(errno)
	})
}

// outwaitCreation repeats open, for about a second, while it gives ENOMEM. That is
// ext4's answer to a deleted file's handle while a new file is being made under the
// same inode number. Passed on, it would make a Linux client pause for 5 s.
func outwaitCreation(open func() (int, error)) (int, error) {
	for pause := time.Millisecond; ; pause *= 2 {
		fd, err := open()
		if !errors.Is(err, unix.ENOMEM) || pause > time.Second {
			return fd, err
		}
		time.Sleep(pause)
	}
}

func btrfsUUID(fd int) ([16]byte, error) {
	const getInfo, offUUID = 0x8400941f, 16 // BTRFS_IOC_FS_INFO
	var info [1024]byte
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), getInfo, uintptr(unsafe.Pointer(&info)))
	return [16]byte(info[offUUID:]), errOf(errno)
}

// transient reports whether err says nothing about the file, only about the moment.
func transient(err error) bool {
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.EINTR, unix.EAGAIN, unix.EIO, unix.ETIMEDOUT, unix.ENOTCONN:
		return true
	}
	return false
}
