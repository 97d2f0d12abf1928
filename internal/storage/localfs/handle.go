package localfs

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash"
	"sync"
)

// MaxHandleSize is the most bytes in a handle.
const MaxHandleSize = 64

// The layout of a handle, which docs/formats.md explains. Clients keep handles
// for as long as they stay mounted, so none of this may change.
const (
	handleVersion = 1

	offFlags      = 1 // flagBorder | the file's Type << 4 | flagChild | kind
	offKernelType = 2
	offHeight     = 3
	offExport     = 4
	offRoot       = 12
	offNumber     = 16
	offChild      = 24 // only with flagChild; the fid and the MAC follow

	flagBorder = 0x80
	typeMask   = 0x70
	flagChild  = 0x08
	kindMask   = 0x07
	childSize  = 8
	macSize    = 8
)

// A Handle names a file within an export. Handles can be compared and used as
// map keys. The zero value names nothing.
type Handle struct {
	size uint8
	b    [MaxHandleSize]byte
}

// ParseHandle copies a handle from the wire, or fails with ErrBadHandle. It
// checks the shape only: the method that is given the handle authenticates it.
func ParseHandle(b []byte) (Handle, error) {
	var h Handle
	if len(b) < offChild+macSize || len(b) > MaxHandleSize || b[0] != handleVersion {
		return Handle{}, ErrBadHandle
	}
	h.size = uint8(copy(h.b[:], b))
	if h.Type() < Regular || !h.kind().fits(len(b)-macSize-h.fidOffset()) {
		return Handle{}, ErrBadHandle
	}
	return h, nil
}

// Bytes returns the handle as it goes on the wire. The result aliases h.
func (h *Handle) Bytes() []byte { return h.b[:h.size] }

// Valid reports whether h is other than the zero value.
func (h *Handle) Valid() bool { return h.size != 0 }

// Export returns the export that h claims to belong to. A false claim makes
// every method fail.
func (h *Handle) Export() ExportID { return ExportID(binary.BigEndian.Uint64(h.b[offExport:])) }

// Type returns the type of the file.
func (h *Handle) Type() Type { return Type(h.b[offFlags] & typeMask >> 4) }

// Covered reports whether h names the empty stand-in for a filesystem that is not served.
func (h *Handle) Covered() bool { return h.kind() == kindCovered }

// String returns the handle in hexadecimal, without the MAC that would let a
// reader of the log use it.
func (h *Handle) String() string { return hex.EncodeToString(h.b[:max(int(h.size)-macSize, 0)]) }

func (h *Handle) kind() kind     { return kind(h.b[offFlags] & kindMask) }
func (h *Handle) height() uint8  { return h.b[offHeight] }
func (h *Handle) root() uint32   { return binary.BigEndian.Uint32(h.b[offRoot:]) }
func (h *Handle) number() number { return number(binary.BigEndian.Uint64(h.b[offNumber:])) }
func (h *Handle) fid() []byte    { return h.b[h.fidOffset() : h.size-macSize] }

// fileID returns the FileID of h's file, given its FSID and its inode number.
func (h *Handle) fileID(fsid, ino uint64) uint64 {
	if h.b[offFlags]&flagBorder != 0 {
		return fsid
	}
	return ino
}

// child returns 0 for a file on the filesystem of the export's root.
func (h *Handle) child() childID {
	if h.b[offFlags]&flagChild == 0 {
		return 0
	}
	return childID(binary.BigEndian.Uint64(h.b[offChild:]))
}

func (h *Handle) fidOffset() int {
	if h.b[offFlags]&flagChild == 0 {
		return offChild
	}
	return offChild + childSize
}

// A scope is the part of a handle that the files of one volume share.
type scope struct {
	export ExportID
	root   uint32
	height uint8
	child  childID
}

func (h *Handle) scope() scope { return scope{h.Export(), h.root(), h.height(), h.child()} }

// room returns how long a fid may be.
func (s scope) room() int {
	if s.child != 0 {
		return maxFID - childSize
	}
	return maxFID
}

// A signer makes and checks the MACs of handles.
type signer struct{ pool sync.Pool }

type macState struct {
	hash hash.Hash
	buf  [MaxHandleSize]byte // keeps handles from escaping through the interface
}

func newSigner(key [32]byte) *signer {
	return &signer{pool: sync.Pool{New: func() any {
		return &macState{hash: hmac.New(sha256.New, key[:])}
	}}}
}

func (s *signer) mac(body []byte) (mac [macSize]byte) {
	m := s.pool.Get().(*macState)
	m.hash.Reset()
	m.hash.Write(m.buf[:copy(m.buf[:], body)])
	copy(mac[:], m.hash.Sum(m.buf[:0]))
	s.pool.Put(m)
	return mac
}

func (s *signer) authentic(h *Handle) bool {
	if !h.Valid() {
		return false
	}
	mac := s.mac(h.b[:h.size-macSize])
	return hmac.Equal(mac[:], h.b[h.size-macSize:h.size])
}

func (s *signer) mint(sc scope, t Type, num number, id *fid) (h Handle) {
	flags := byte(t)<<4 | byte(id.kind)
	if id.border {
		flags |= flagBorder
	}
	if sc.child != 0 {
		flags |= flagChild
	}
	b := append(h.b[:0], handleVersion, flags, id.kernelType, sc.height)
	b = binary.BigEndian.AppendUint64(b, uint64(sc.export))
	b = binary.BigEndian.AppendUint32(b, sc.root)
	b = binary.BigEndian.AppendUint64(b, uint64(num))
	if sc.child != 0 {
		b = binary.BigEndian.AppendUint64(b, uint64(sc.child))
	}
	b = append(b, id.raw[:id.size]...)
	mac := s.mac(b)
	h.size = uint8(len(append(b, mac[:]...)))
	return h
}

// digest hashes a label and some values for use in a handle.
func digest(label, text string, values ...uint64) uint64 {
	b := append(append(make([]byte, 0, 128), label...), 0)
	for _, v := range values {
		b = binary.BigEndian.AppendUint64(b, v)
	}
	sum := sha256.Sum256(append(b, text...))
	return binary.BigEndian.Uint64(sum[:])
}
