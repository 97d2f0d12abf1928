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

func (t Time) append(dst []byte) []byte {
	return xdr.AppendUint32(xdr.AppendUint32(dst, t.Sec), t.Nsec)
}

func decodeTime(d *xdr.Decoder) Time { return Time{Sec: d.Uint32(), Nsec: d.Uint32()} }

// A Device is the number of a block or character device.
type Device struct {
	Major, Minor uint32
}

func (v Device) append(dst []byte) []byte {
	return xdr.AppendUint32(xdr.AppendUint32(dst, v.Major), v.Minor)
}

func decodeDevice(d *xdr.Decoder) Device { return Device{Major: d.Uint32(), Minor: d.Uint32()} }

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

func (a *Attr) append(dst []byte) []byte {
	dst = xdr.AppendUint32(dst, a.Type)
	dst = xdr.AppendUint32(dst, a.Mode)
	dst = xdr.AppendUint32(dst, a.Nlink)
	dst = xdr.AppendUint32(dst, a.UID)
	dst = xdr.AppendUint32(dst, a.GID)
	dst = xdr.AppendUint64(dst, a.Size)
	dst = xdr.AppendUint64(dst, a.Used)
	dst = a.Rdev.append(dst)
	dst = xdr.AppendUint64(dst, a.FSID)
	dst = xdr.AppendUint64(dst, a.FileID)
	return a.Ctime.append(a.Mtime.append(a.Atime.append(dst)))
}

func decodeAttr(d *xdr.Decoder) Attr {
	return Attr{
		Type: FileType(d.Uint32()), Mode: Mode(d.Uint32()), Nlink: d.Uint32(),
		UID: oncrpc.UID(d.Uint32()), GID: oncrpc.GID(d.Uint32()),
		Size: d.Uint64(), Used: d.Uint64(), Rdev: decodeDevice(d),
		FSID: d.Uint64(), FileID: FileID(d.Uint64()),
		Atime: decodeTime(d), Mtime: decodeTime(d), Ctime: decodeTime(d),
	}
}

// PostOpAttr holds a file's attributes after a call, if the server sent them.
type PostOpAttr struct {
	Present bool
	Attr
}

func (a *PostOpAttr) append(dst []byte) []byte {
	if dst = xdr.AppendBool(dst, a.Present); !a.Present {
		return dst
	}
	return a.Attr.append(dst)
}

func decodePostOpAttr(d *xdr.Decoder) PostOpAttr {
	if !d.Bool() {
		return PostOpAttr{}
	}
	return PostOpAttr{Present: true, Attr: decodeAttr(d)}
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

func (w *WCC) append(dst []byte) []byte {
	if dst = xdr.AppendBool(dst, w.Before.Present); w.Before.Present {
		dst = w.Before.Ctime.append(w.Before.Mtime.append(xdr.AppendUint64(dst, w.Before.Size)))
	}
	return w.After.append(dst)
}

func decodeWCC(d *xdr.Decoder) (w WCC) {
	if d.Bool() {
		w.Before = PreOpAttr{Present: true, Size: d.Uint64(), Mtime: decodeTime(d), Ctime: decodeTime(d)}
	}
	w.After = decodePostOpAttr(d)
	return w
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

func appendOptionalWord[T Mode | oncrpc.UID | oncrpc.GID](dst []byte, o Optional[T]) []byte {
	if dst = xdr.AppendBool(dst, o.Present); !o.Present {
		return dst
	}
	return xdr.AppendUint32(dst, o.Value)
}

func decodeOptionalWord[T Mode | oncrpc.UID | oncrpc.GID](d *xdr.Decoder) Optional[T] {
	if !d.Bool() {
		return Optional[T]{}
	}
	return Some(T(d.Uint32()))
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

func (t SetTime) append(dst []byte) []byte {
	if dst = xdr.AppendUint32(dst, t.How); t.How != ClientTime {
		return dst
	}
	return t.Time.append(dst)
}

func decodeSetTime(d *xdr.Decoder) SetTime {
	t := SetTime{How: decodeEnum(d, ClientTime)}
	if t.How == ClientTime {
		t.Time = decodeTime(d)
	}
	return t
}

// SetAttr lists the attributes to change (sattr3). The zero value changes none.
type SetAttr struct {
	Mode         Optional[Mode]
	UID          Optional[oncrpc.UID]
	GID          Optional[oncrpc.GID]
	Size         Optional[uint64]
	Atime, Mtime SetTime
}

func (s *SetAttr) append(dst []byte) []byte {
	dst = appendOptionalWord(dst, s.Mode)
	dst = appendOptionalWord(dst, s.UID)
	dst = appendOptionalWord(dst, s.GID)
	if dst = xdr.AppendBool(dst, s.Size.Present); s.Size.Present {
		dst = xdr.AppendUint64(dst, s.Size.Value)
	}
	return s.Mtime.append(s.Atime.append(dst))
}

func decodeSetAttr(d *xdr.Decoder) (s SetAttr) {
	s.Mode = decodeOptionalWord[Mode](d)
	s.UID = decodeOptionalWord[oncrpc.UID](d)
	s.GID = decodeOptionalWord[oncrpc.GID](d)
	if d.Bool() {
		s.Size = Some(d.Uint64())
	}
	s.Atime, s.Mtime = decodeSetTime(d), decodeSetTime(d)
	return s
}

// decodeEnum reads an enum whose values run from 0 to last.
func decodeEnum[T ~uint32](d *xdr.Decoder, last T) T {
	v := T(d.Uint32())
	if v > last {
		d.Fail(xdr.ErrValue)
		return 0
	}
	return v
}
