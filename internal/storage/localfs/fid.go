package localfs

import (
	"bytes"
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// A number is a file's inode number, made unique across the subvolumes of a volume.
type number uint64

// A childID names a filesystem that is mounted beneath an export.
type childID uint64

// A kind is a way to tell a file from a later one with the same number. The
// values are stored in handles, and up to kindNumber run from the best way to the worst.
type kind uint8

const (
	kindKernel     kind = 1 + iota // what name_to_handle_at gives
	kindDigest                     // a digest of that, if it is too long or cannot be opened
	kindGeneration                 // birth time and FS_IOC_GETVERSION
	kindBirth                      // birth time
	kindNumber                     // nothing
	kindCovered                    // no file: the empty one that stands for a mount point
	kindPacked                     // what name_to_handle_at gives, shortened; it ranks before kindDigest
)

const (
	maxFID         = 32
	digestSize     = 8
	birthSize      = 8
	generationSize = 4
	subvolumeSize  = 8

	atHandleFID   = 0x200      // AT_HANDLE_FID
	getGeneration = 0x80087601 // FS_IOC_GETVERSION
)

// fits reports whether a fid of this kind may have size bytes.
func (k kind) fits(size int) bool {
	switch k {
	case kindKernel, kindPacked:
		return size > 0 && size <= maxFID
	case kindDigest:
		return size == digestSize
	case kindGeneration:
		return size == birthSize+generationSize
	case kindBirth:
		return size == birthSize
	case kindNumber:
		return size == 0
	case kindCovered:
		return size == 0 || size == subvolumeSize
	}
	return false
}

// A fid, as Linux calls a file identifier, is the part of a handle that tells its
// file from a later one with the same inode number.
type fid struct {
	kind             kind
	kernelType, size uint8
	raw              [maxFID]byte
	border           bool // see isBorder
}

func (id *fid) bytes() []byte { return id.raw[:id.size] }

// identify returns the best fid that f has.
func (v *volume) identify(f *file) (fid, error) {
	for k := v.best; ; k++ {
		if k == kindDigest && v.byHandle {
			if id, err := v.identifyAs(kindPacked, f); err == nil || transient(err) {
				return id, err
			}
		}
		// Only a lasting failure may lead to a lesser kind, or a file would have two handles.
		if id, err := v.identifyAs(k, f); err == nil || transient(err) {
			return id, err
		}
	}
}

func (v *volume) identifyAs(k kind, f *file) (fid, error) {
	id := fid{kind: k}
	raw := id.raw[:0]
	birth := uint64(f.birth.Sec)*1e9 + uint64(f.birth.Nsec)
	switch k {
	case kindKernel, kindDigest, kindPacked:
		var h kernelHandle
		if err := v.kernelHandle(k, f.fd, &h); err != nil {
			return id, err
		}
		if k == kindDigest {
			raw = binary.BigEndian.AppendUint64(raw, digest("handle", string(h.b[:h.size]), uint64(h.typ)))
			break
		}
		if h.size == 0 || uint32(h.typ) > 0xff {
			return id, unix.EOVERFLOW
		}
		handle := h.b[:h.size]
		if k == kindPacked {
			handle = h.pack(raw, &v.topHandle)
		}
		if len(handle) > v.scope.room() {
			if k == kindPacked {
				v.noteLongHandle(min(len(handle), int(h.size)))
			}
			return id, unix.EOVERFLOW
		}
		id.kernelType, raw = uint8(h.typ), append(raw, handle...)
	case kindGeneration:
		generation, err := v.generation(f)
		if err != nil {
			return id, err
		}
		raw = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(raw, birth), generation)
	case kindBirth:
		if birth == 0 || v.layered {
			return id, unix.EOPNOTSUPP
		}
		raw = binary.BigEndian.AppendUint64(raw, birth)
	}
	id.size = uint8(len(raw))
	return id, nil
}

func (v *volume) kernelHandle(k kind, fd int, h *kernelHandle) error {
	if v.unstableHandles {
		return unix.EOPNOTSUPP
	}
	if v.fs.denyHandle != nil {
		return v.fs.denyHandle
	}
	if v.subvolumes && v.uuidSuffix == nil {
		return unix.EOPNOTSUPP
	}
	err := h.read(fd, new(byte), 0)
	if k == kindDigest && v.layered && errors.Is(err, unix.EOPNOTSUPP) {
		return h.read(fd, new(byte), atHandleFID)
	}
	if err == nil {
		h.size += uint32(copy(h.b[h.size:], v.uuidSuffix))
	}
	return err
}

// A uuidSuffix ends the kernel's handles on btrfs, and tells one filesystem from another.
// Its generations count transactions where others' are random, so the first files
// of a new filesystem get the very handles of those on the one that it replaces.
type uuidSuffix []byte

func uuidSuffixOf(uuid [16]byte) uuidSuffix {
	return binary.BigEndian.AppendUint32(nil, uint32(digest("filesystem", string(uuid[:]))))
}

// btrfsSuffix returns nil if the volume's top has never been readable. The UUID is
// asked for because f_fsid may depend on the device number.
func (v *volume) btrfsSuffix() (uuidSuffix, error) {
	if uuid, err := btrfsUUID(v.top.fd); err == nil {
		v.fs.uuidSuffixes.Store(v.kernelFSID, uuidSuffixOf(uuid))
	} else if transient(err) {
		return nil, err
	}
	known, _ := v.fs.uuidSuffixes.Load(v.kernelFSID)
	s, _ := known.(uuidSuffix)
	return s, nil
}

func (v *volume) generation(f *file) (uint32, error) {
	if f.Type != Regular && f.Type != Directory || v.layered || v.unstableHandles {
		return 0, unix.ENOTTY
	}
	fd, err := v.fs.proc.reopen(f.fd, unix.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	generation, err := unix.IoctlGetInt(fd, getGeneration)
	return uint32(generation), err
}

// matches reports whether f, which has h's number, is the file that h names.
func (v *volume) matches(h *Handle, f *file) (bool, error) {
	if f.Type != h.Type() || f.Nlink == 0 {
		return false, nil
	}
	id, err := v.identifyAs(h.kind(), f)
	if errors.Is(err, unix.EACCES) && h.kind() == kindGeneration {
		// Its owner must be able to undo a chmod 0.
		id, _ = v.identifyAs(kindBirth, f)
		return bytes.HasPrefix(h.fid(), id.bytes()), nil
	}
	if transient(err) {
		return false, err
	}
	return err == nil && id.kernelType == h.b[offKernelType] && bytes.Equal(id.bytes(), h.fid()), nil
}

// A subvolumeID sets the numbers and the FSID of a btrfs subvolume apart. It is 0 for
// the subvolume that a volume starts in, and on other filesystems.
type subvolumeID uint64

func (s subvolumeID) number(ino uint64) number { return number(ino ^ uint64(s)) }

func (v *volume) subvolumeOf(f *file) (subvolumeID, error) {
	if !v.subvolumes || f.key.dev == v.top.key.dev {
		return 0, nil
	}
	var s unix.Statfs_t
	if err := unix.Fstatfs(f.fd, &s); err != nil {
		return 0, err
	}
	// Btrfs mixes the subvolume's id into f_fsid by exclusive or, so the rest cancels out.
	return subvolumeID(digest("subvolume", "", packFSID(s.Fsid)^v.kernelFSID)), nil
}

func packFSID(id unix.Fsid) uint64 { return uint64(uint32(id.Val[0]))<<32 | uint64(uint32(id.Val[1])) }

// describe returns the handle and the attributes of f. Handles take their scope
// from the handle that led to them, so those of one client never change.
func (v *volume) describe(sc scope, f *file) (Object, error) {
	if v.fs.secrets.has(f.key) {
		return Object{}, unix.EACCES
	}
	s, err := v.subvolumeOf(f)
	if err != nil {
		return Object{}, err
	}
	id, err := v.identify(f)
	if err != nil {
		return Object{}, err
	}
	return v.object(sc, f, s, &id), nil
}

func (v *volume) object(sc scope, f *file, s subvolumeID, id *fid) Object {
	v.fs.inodes.see(f.key, f.Ctime)
	id.border = v.isBorder(f, s)
	o := Object{v.fs.signer.mint(sc, f.Type, s.number(f.FileID), id), f.Attr}
	o.Attr.FSID = v.fsid ^ uint64(s)
	o.Attr.FileID = o.Handle.fileID(o.Attr.FSID, f.FileID)
	return o
}

// isBorder reports whether a client can reach f from a directory with another FSID.
// Linux's client shows such a file under that directory's device number, where its
// inode number may be taken: the root of every ext4 has 2, and of every subvolume 256.
// So its FileID is its FSID. The handle records that, because a client takes a handle
// for stale when its FileID changes, as it otherwise would with the exports.
func (v *volume) isBorder(f *file, s subvolumeID) bool {
	const subvolumeRoot = 256
	if f.key != v.top.key {
		return s != 0 && f.FileID == subvolumeRoot
	}
	return v.scope.child != 0 || v.scope.height == 0 && v.export.nested.Load()
}
