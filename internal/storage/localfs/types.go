package localfs

import (
	"errors"
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"
)

var (
	// ErrBadHandle reports bytes that are not shaped like a handle. One that
	// is well formed but not authentic gives ESTALE.
	ErrBadHandle = errors.New("malformed file handle")

	// ErrNotSync reports that the guard of SetAttr differs from the ctime.
	ErrNotSync = errors.New("file changed since the guard was read")
)

// Cred is who a call acts as, after squashing. The id 0xffffffff is refused
// with EACCES.
type Cred struct {
	UID, GID uint32
	Groups   []uint32 // of any length; not kept after the call

	// thread is where [FS.Go] has put the call, if home is this very Cred and no copy.
	thread *thread
	home   *Cred
}

// Call holds what is known of one call's sender. No method keeps it.
type Call struct {
	Cred

	// ReadOnly makes every change fail with EROFS, and Access deny it.
	ReadOnly bool

	// Async skips all syncs, while reporting data as stable.
	Async bool

	// CrossMounts lets the call see filesystems that are mounted beneath the
	// export. Without it a mount point looks like an empty directory or file
	// that cannot be changed. Btrfs subvolumes are always seen. With it, a Lookup
	// of an automount point mounts its filesystem.
	CrossMounts bool

	// Nested decides about mount points that are exports themselves. If it is
	// nil they look empty.
	Nested Admitter

	use Use // as [FS.Go] was told

	// opened is the node that [FS.OpenOnce] has just opened, and openedAttr its attributes then.
	opened     *node
	openedAttr Attr
}

// An Admitter says whether a caller passes from one export into another.
type Admitter interface {
	// Enters reports whether a Lookup that reaches the root of the export id
	// may return that export's handle: the export admits the caller, and
	// either it is nohide or the outer one is crossmnt.
	Enters(id ExportID) bool
}

// Type is a kind of file. The values are those of ftype3 in RFC 1813, and are
// stored in handles.
type Type uint8

// The kinds of file.
const (
	Regular Type = 1 + iota
	Directory
	BlockDevice
	CharDevice
	Symlink
	Socket
	FIFO
)

var typeBits = [...]uint32{
	Regular: unix.S_IFREG, Directory: unix.S_IFDIR, BlockDevice: unix.S_IFBLK, CharDevice: unix.S_IFCHR,
	Symlink: unix.S_IFLNK, Socket: unix.S_IFSOCK, FIFO: unix.S_IFIFO,
}

func typeOf(mode uint32) Type {
	for t := Regular; t <= FIFO; t++ {
		if typeBits[t] == mode&unix.S_IFMT {
			return t
		}
	}
	return 0
}

// Time is a time stamp since the Unix epoch.
type Time struct {
	Sec  int64
	Nsec uint32
}

// Device is the number of a block or character device.
type Device struct{ Major, Minor uint32 }

// Attr is a file's attributes. The zero value stands for "not known".
type Attr struct {
	Type                Type
	Mode                uint32 // the low 12 bits
	Nlink               uint32
	UID, GID            uint32
	Size                uint64
	Used                uint64 // bytes of storage
	Rdev                Device
	FSID                uint64 // lasts as long as handles do
	FileID              uint64
	Atime, Mtime, Ctime Time
	Change              uint64 // differs after each change; see change.go
}

// Valid reports whether the attributes are known.
func (a *Attr) Valid() bool { return a.Type != 0 }

// WCC is a file's attributes on both sides of a change. Before is valid only
// if no other call's change can lie between the two.
type WCC struct{ Before, After Attr }

// Field is a set of attributes to change.
type Field uint16

// The attributes that can be changed. The two that end in Now take the
// server's time, and override the given one.
const (
	SetMode Field = 1 << iota
	SetUID
	SetGID
	SetSize
	SetAtime
	SetMtime
	SetAtimeNow
	SetMtimeNow
)

// Change holds new values for the attributes in Set.
type Change struct {
	Set          Field
	Mode         uint32
	UID, GID     uint32
	Size         uint64
	Atime, Mtime Time
}

// Object is a file that was found or made.
type Object struct {
	Handle Handle
	Attr   Attr
}

// Rights is a set of things that a caller may do. The values are those of
// ACCESS in RFC 1813.
type Rights uint32

// The rights.
const (
	MayRead Rights = 1 << iota
	MayLookup
	MayModify
	MayExtend
	MayDelete
	MayExecute
)

// Stability says how much of a write is on stable storage. The values are
// those of stable_how in RFC 1813.
type Stability uint32

// The levels of stability.
const (
	Unstable Stability = iota
	DataSync
	FileSync
)

// Verifier changes whenever unstable writes may have been lost.
type Verifier uint64

// Written is the result of Write.
type Written struct {
	Count     int
	Committed Stability
	Verifier  Verifier
	After     Attr
}

// CreateMode says what Create does about an existing file. The values are
// those of createmode3 in RFC 1813.
type CreateMode uint32

// The modes of Create.
const (
	Unchecked CreateMode = iota
	Guarded
	Exclusive
)

// CreateHow describes a new regular file.
type CreateHow struct {
	Mode     CreateMode
	Attr     Change  // if Exclusive, no times, and a mode from [File.ModeOfNew]
	Verifier [8]byte // if Exclusive
}

// Entry is one name in a directory.
type Entry struct {
	Name   []byte
	FileID uint64
	Cookie uint64 // where to go on after this entry
	Kind   Type   // zero if the directory does not say

	// Object is filled in only on request. Even then it is zero for mount points,
	// and for a name that changed or that the caller may not look up.
	Object
}

// Usage is the space and the inodes of a filesystem. Avail is the part of
// Free that ordinary users may take.
type Usage struct {
	TotalBytes, FreeBytes, AvailBytes uint64
	TotalFiles, FreeFiles, AvailFiles uint64
}

// Limits is what a filesystem can hold.
type Limits struct {
	NameMax, LinkMax uint32
	MaxFileSize      uint64
	CaseInsensitive  bool
}

// errnoOf strips what the standard library wraps around an errno.
func errnoOf(err error) error {
	var errno syscall.Errno
	switch {
	case err == nil:
		return nil
	case errors.As(err, &errno):
		return errno
	case errors.Is(err, fs.ErrNotExist):
		return unix.ENOENT
	}
	return unix.EIO
}
