package nfsproto

import (
	"math"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A FileType is the kind of a file.
type FileType uint32

// The file types.
const (
	TypeRegular FileType = iota + 1
	TypeDirectory
	TypeBlock
	TypeChar
	TypeSymlink
	TypeSocket
	TypeFIFO
)

// Mode holds the permission, setuid, setgid and sticky bits, as chmod(2) has them.
type Mode uint32

// A FileID tells files apart within a filesystem.
type FileID uint64

// A Time counts from the start of 1970.
type Time struct {
	Sec, Nsec uint32
}

// UnixTime converts a Unix time. One outside the years 1970 to 2106 becomes the
// nearest that NFS can carry.
func UnixTime(sec int64, nsec uint32) Time {
	switch {
	case sec < 0:
		return Time{}
	case sec > math.MaxUint32:
		return Time{Sec: math.MaxUint32, Nsec: nsec}
	}
	return Time{Sec: uint32(sec), Nsec: nsec}
}

// TimeOf converts t as [UnixTime] does.
func TimeOf(t time.Time) Time { return UnixTime(t.Unix(), uint32(t.Nanosecond())) }

// Time converts t.
func (t Time) Time() time.Time { return time.Unix(int64(t.Sec), int64(t.Nsec)) }

func (t *Time) pass(c *xdr.Codec) {
	xdr.Uint32(c, &t.Sec)
	xdr.Uint32(c, &t.Nsec)
}

// A Device is the number of a block or character device.
type Device struct {
	Major, Minor uint32
}

func (v *Device) pass(c *xdr.Codec) {
	xdr.Uint32(c, &v.Major)
	xdr.Uint32(c, &v.Minor)
}

// Attr holds a file's attributes (fattr3).
type Attr struct {
	Type                FileType
	Mode                Mode
	Nlink               uint32
	UID                 oncrpc.UID
	GID                 oncrpc.GID
	Size, Used          uint64
	Rdev                Device
	FSID                uint64
	FileID              FileID
	Atime, Mtime, Ctime Time
}

func (a *Attr) pass(c *xdr.Codec) {
	xdr.Uint32(c, &a.Type)
	xdr.Uint32(c, &a.Mode)
	xdr.Uint32(c, &a.Nlink)
	xdr.Uint32(c, &a.UID)
	xdr.Uint32(c, &a.GID)
	xdr.Uint64(c, &a.Size)
	xdr.Uint64(c, &a.Used)
	a.Rdev.pass(c)
	xdr.Uint64(c, &a.FSID)
	xdr.Uint64(c, &a.FileID)
	a.Atime.pass(c)
	a.Mtime.pass(c)
	a.Ctime.pass(c)
}

// PostOpAttr holds a file's attributes after a call, if the server sent them.
type PostOpAttr struct {
	Present bool
	Attr
}

func (a *PostOpAttr) pass(c *xdr.Codec) {
	if xdr.Bool(c, &a.Present) {
		a.Attr.pass(c)
	}
}

// PreOpAttr holds what a client compares with its cache to learn whether anyone
// else changed a file before its own call did.
type PreOpAttr struct {
	Present      bool
	Size         uint64
	Mtime, Ctime Time
}

// WCC is weak cache consistency data: a file just before and after a call.
type WCC struct {
	Before PreOpAttr
	After  PostOpAttr
}

func (w *WCC) pass(c *xdr.Codec) {
	if xdr.Bool(c, &w.Before.Present) {
		xdr.Uint64(c, &w.Before.Size)
		w.Before.Mtime.pass(c)
		w.Before.Ctime.pass(c)
	}
	w.After.pass(c)
}

// An Optional is a value that may be left out.
type Optional[T Mode | oncrpc.UID | oncrpc.GID | uint64 | Time] struct {
	Present bool
	Value   T
}

// Some returns v, present.
func Some[T Mode | oncrpc.UID | oncrpc.GID | uint64 | Time](v T) Optional[T] {
	return Optional[T]{Present: true, Value: v}
}

func passOptionalWord[T Mode | oncrpc.UID | oncrpc.GID](c *xdr.Codec, o *Optional[T]) {
	if xdr.Bool(c, &o.Present) {
		xdr.Uint32(c, &o.Value)
	}
}

// TimeHow says where a new time comes from.
type TimeHow uint32

// The ways to set a time.
const (
	KeepTime TimeHow = iota
	ServerTime
	ClientTime
)

// SetTime is a change of a time. Time counts only with ClientTime.
type SetTime struct {
	How  TimeHow
	Time Time
}

func (t *SetTime) pass(c *xdr.Codec) {
	c.Require(xdr.Uint32(c, &t.How) <= ClientTime)
	if t.How == ClientTime {
		t.Time.pass(c)
	}
}

// SetAttr lists the attributes to change (sattr3). The zero value changes none.
type SetAttr struct {
	Mode         Optional[Mode]
	UID          Optional[oncrpc.UID]
	GID          Optional[oncrpc.GID]
	Size         Optional[uint64]
	Atime, Mtime SetTime
}

func (s *SetAttr) pass(c *xdr.Codec) {
	passOptionalWord(c, &s.Mode)
	passOptionalWord(c, &s.UID)
	passOptionalWord(c, &s.GID)
	if xdr.Bool(c, &s.Size.Present) {
		xdr.Uint64(c, &s.Size.Value)
	}
	s.Atime.pass(c)
	s.Mtime.pass(c)
}
