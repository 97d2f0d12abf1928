package localfs

import (
	"bytes"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An inodeKey tells files apart for as long as they are open.
type inodeKey struct{ dev, ino uint64 }

// A mountID tells mounts apart for as long as a file on each is open.
type mountID uint64

// A status is all that the kernel says of a file. Its Attr lacks the FSID.
type status struct {
	Attr
	key   inodeKey
	mount mountID
	birth Time // zero if unknown

	// These are sets of STATX_ATTR bits: those that the kernel can report, and those of them that are set.
	knownFlags, flags uint64
}

func (s *status) sameSpot(o *status) bool { return s.key == o.key && s.mount == o.mount }

// alterStatx is set by tests, to meet a kernel or a filesystem that says less.
var alterStatx func(unix.Statx_t) unix.Statx_t

// statusOf believes only the fields that statx says it has filled, and asks for the others in another way.
func statusOf(fd int) (status, error) {
	s, filled, err := statx(fd, new(byte))
	if err == nil && filled&unix.STATX_BASIC_STATS != unix.STATX_BASIC_STATS {
		s.Attr, err = attrOf(fd, 0)
		s.key.ino = s.FileID
	}
	if err == nil && filled&unix.STATX_MNT_ID == 0 {
		s.mount, err = mountInProc(fd)
	}
	return s, err
}

// neededFields are those of statx that a status cannot do without.
const neededFields = unix.STATX_BASIC_STATS | unix.STATX_MNT_ID

// statx examines name in dir, or dir itself if name is empty. It follows and mounts nothing.
// filled says which fields count.
func statx(dir int, name *byte) (s status, filled uint32, err error) {
	var x unix.Statx_t
	_, _, errno := unix.Syscall6(unix.SYS_STATX, uintptr(dir), uintptr(unsafe.Pointer(name)),
		unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, neededFields|unix.STATX_BTIME, uintptr(unsafe.Pointer(&x)), 0)
	if errno != 0 {
		return status{}, 0, errno
	}
	if alterStatx != nil {
		x = alterStatx(x)
	}
	s.mount, s.Attr = mountID(x.Mnt_id), Attr{
		Type: typeOf(uint32(x.Mode)), Mode: uint32(x.Mode) & modeBits, Nlink: x.Nlink, UID: x.Uid, GID: x.Gid,
		Size: x.Size, Used: x.Blocks * 512, Rdev: Device{x.Rdev_major, x.Rdev_minor}, FileID: x.Ino,
		Atime: Time{x.Atime.Sec, x.Atime.Nsec}, Mtime: Time{x.Mtime.Sec, x.Mtime.Nsec}, Ctime: Time{x.Ctime.Sec, x.Ctime.Nsec},
	}
	if x.Mask&unix.STATX_BTIME != 0 {
		s.birth = Time{x.Btime.Sec, x.Btime.Nsec}
	}
	s.key = inodeKey{unix.Mkdev(x.Dev_major, x.Dev_minor), s.FileID}
	s.Change = changeOf(s.key, s.Ctime)
	s.knownFlags, s.flags = x.Attributes_mask, x.Attributes&x.Attributes_mask
	return s, x.Mask, nil
}

// mountInProc is the way to a file's mount on a kernel whose statx lacks it, such as
// RHEL 8's. A thread that acts as a caller may not read there.
func mountInProc(fd int) (mountID, error) {
	info, err := os.ReadFile("/proc/self/fdinfo/" + strconv.Itoa(fd))
	if transient(err) {
		return 0, errnoOf(err)
	}
	for line := range bytes.Lines(info) {
		if value, ok := bytes.CutPrefix(line, []byte("mnt_id:")); ok {
			if id, err := strconv.ParseUint(string(bytes.TrimSpace(value)), 10, 64); err == nil {
				return mountID(id), nil
			}
		}
	}
	return 0, unix.ENOSYS
}

// attrOf is the cheaper part of statusOf.
func attrOf(fd int, fsid uint64) (Attr, error) {
	var s unix.Stat_t
	if err := unix.Fstat(fd, &s); err != nil {
		return Attr{}, err
	}
	return Attr{
		Type: typeOf(s.Mode), Mode: s.Mode & modeBits, Nlink: uint32(s.Nlink), UID: s.Uid, GID: s.Gid,
		Size: uint64(s.Size), Used: uint64(s.Blocks) * 512, Rdev: Device{unix.Major(s.Rdev), unix.Minor(s.Rdev)},
		FSID: fsid, FileID: s.Ino, Atime: timeOf(s.Atim), Mtime: timeOf(s.Mtim), Ctime: timeOf(s.Ctim),
		Change: changeOf(inodeKey{s.Dev, s.Ino}, timeOf(s.Ctim)),
	}, nil
}

func timeOf(t unix.Timespec) Time { return Time{t.Sec, uint32(t.Nsec)} }

// A file is an open descriptor, and its status when it was opened.
type file struct {
	fd       int
	readable bool // it is open for reading, and not O_PATH
	status
}

// examine takes the results of a call that opens a file.
func examine(fd int, err error) (file, error) {
	if err != nil {
		return file{}, err
	}
	s, err := statusOf(fd)
	if err != nil {
		unix.Close(fd)
		return file{}, err
	}
	return file{fd: fd, status: s}, nil
}

func (f *file) close() { unix.Close(f.fd) }
