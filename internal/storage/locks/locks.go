// Package locks keeps the byte-range locks of remote processes as real locks.
//
// Each owner has, for each file, an open file description of its own, and the
// kernel holds its locks on that. They therefore conflict with the fcntl locks
// of local programs and, on a cluster filesystem, with those of other servers.
// No other descriptor's closing affects them. The table keeps a copy of the
// ranges, to name holders, to count them and to know whom to wake.
//
// The kernel does not say when a local program lets go, so a file is polled for
// as long as such a lock is all that stands in a waiter's way.
//
// All protocols share one table and one [Grace]. The table only compares their
// clients and owners, and counts what each address has.
package locks

import (
	"errors"
	"math"
	"net/netip"
)

var (
	// ErrConflict reports that another owner has the range, or the share.
	ErrConflict = errors.New("locked by another owner")
	// ErrQueued reports that the request waits, and will get a [Grant].
	ErrQueued = errors.New("waiting for another owner")
	// ErrDeadlock reports that the holder waits, directly or not, for the caller.
	ErrDeadlock = errors.New("waiting would deadlock")
	// ErrLimit reports that the client has all the locks that it may have.
	ErrLimit = errors.New("the client has reached its limit of locks")
)

// A Client is a host, as one protocol knows it. Its limits are those of its address.
type Client struct {
	Addr netip.Addr
	ClientID
}

// A ClientID tells apart the clients at one address. Each protocol has a comparable
// type of its own, so the clients of two protocols are never equal.
type ClientID interface {
	// Name is what a listing shows. It need not be unique.
	Name() string
}

// An Owner holds locks on a client's behalf. Its locks never conflict with each other.
type Owner struct {
	Client
	OwnerID
}

// An OwnerID tells apart the owners of one client. Its type must be comparable.
type OwnerID interface {
	// Process is the number by which others are told of the owner, or 0 if it has none.
	Process() uint32
}

// MaxOffset is the last byte of any file. A range that ends there also covers
// whatever is appended.
const MaxOffset = math.MaxInt64

// A Range is the bytes from First to Last, both included.
type Range struct{ First, Last int64 }

// NewRange returns length bytes from offset, or all from there if length is 0.
// It fails if they reach past MaxOffset.
func NewRange(offset, length uint64) (r Range, ok bool) {
	if offset > MaxOffset || length > MaxOffset-offset+1 {
		return Range{}, false
	}
	if length == 0 {
		return Range{int64(offset), MaxOffset}, true
	}
	return Range{int64(offset), int64(offset + length - 1)}, true
}

// Length returns the number of bytes, or 0 for all to the end of the file.
func (r Range) Length() int64 {
	if r.Last == MaxOffset {
		return 0
	}
	return r.Last - r.First + 1
}

func (r Range) overlaps(other Range) bool { return r.First <= other.Last && other.First <= r.Last }

// A Mode is the way in which a range is locked.
type Mode uint8

// The modes, weakest first.
const (
	unlocked Mode = iota
	Shared
	Exclusive
)

func (m Mode) String() string { return [...]string{"unlocked", "shared", "exclusive"}[m] }

// A Lock is a range that is held or wanted. The lock of a program that is not
// one of the table's clients has the zero Client.
type Lock struct {
	Owner
	Range
	Mode Mode
}

// A Descriptor is an open file description that nothing else uses.
type Descriptor interface {
	Fd() int
	Close() error
}

// A Key names a file, and never another one. A file may have several.
type Key string

// A File is the way to a file, with the rights of one caller. The table does not
// keep it, and does not call Open if the owner has the file open already.
type File struct {
	Key Key
	// Open opens the file for reading and, if write is set, for writing.
	Open func(write bool) (Descriptor, error)
	// Privileged says that only root on the client can have made the call.
	Privileged bool
	// Reclaim says that the caller asks for what it had before a restart or a move.
	Reclaim bool
}
