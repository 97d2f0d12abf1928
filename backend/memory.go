package backend

// A Key names registered memory: a 24-bit index above an 8-bit variant.
// Zero is never a valid key.
type Key uint32

// Index is the part of the key that stays the same for a region's life.
func (k Key) Index() uint32 { return uint32(k >> 8) }

// Variant is the part that the consumer changes at each REG_MR.
func (k Key) Variant() uint8 { return uint8(k) }

// Next returns the key with the following variant.
func (k Key) Next() Key { return k&^0xff | Key(k.Variant()+1) }

// Access is a set of rights to memory. Local reading is always allowed.
type Access uint8

// The rights. RemoteWrite needs LocalWrite too.
const (
	LocalWrite Access = 1 << iota
	RemoteRead
	RemoteWrite
)

// HugePages is no right, but a hint to [Domain.Alloc]: all of the memory will be used,
// so it may as well lie in huge pages.
const HugePages Access = 1 << 7

// Remote reports whether the peer has any right.
func (a Access) Remote() bool { return a&(RemoteRead|RemoteWrite) != 0 }

// A Span is a range of local registered memory.
type Span struct {
	// Key is the LKey of a [Memory], or the current key of a region.
	Key    Key
	Length uint32
	Addr   uint64
}

// Memory is a registered buffer.
type Memory struct {
	// Bytes is page-aligned and starts out zero. It must not be touched after
	// [Domain.Free].
	Bytes []byte
	// Addr is the address of Bytes[0] in spans, in regions over it and on the
	// wire. It need not be a real pointer.
	Addr uint64
	// LKey goes in spans. RKey is for the peer, and zero without remote rights.
	LKey, RKey Key
}

// Span returns the range of length bytes at offset.
func (m *Memory) Span(offset, length int) Span {
	return Span{Key: m.LKey, Length: uint32(length), Addr: m.Addr + uint64(offset)}
}

// A Domain is a protection domain. Its methods are safe for concurrent use,
// and its values are comparable.
type Domain interface {
	// Alloc maps and registers size bytes. It may block, and fails with
	// ErrNoMemory at a limit such as RLIMIT_MEMLOCK. Neither LOCAL_INV nor the
	// peer may invalidate the keys.
	Alloc(size int, access Access) (Memory, error)
	// Free releases memory that no outstanding request refers to.
	Free(m Memory) error
	// AllocRegion returns the key of a fast-registration region. The region
	// maps nothing until REG_MR, and again after LOCAL_INV.
	AllocRegion() (Key, error)
	// FreeRegion destroys a region in any state; the key's variant is ignored.
	// It is the only remedy for a region whose REG_MR or LOCAL_INV was flushed.
	FreeRegion(k Key) error
}
