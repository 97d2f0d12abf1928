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
	maxProof       = 32
	digestSize     = 8
	birthSize      = 8
	generationSize = 4
	saltSize       = 8

	atHandleFID   = 0x200      // AT_HANDLE_FID
	getGeneration = 0x80087601 // FS_IOC_GETVERSION
)

// fits reports whether a proof of this kind may have size bytes.
func (k kind) fits(size int) bool {
	switch k {
	case kindKernel, kindPacked:
		return size > 0 && size <= maxProof
	case kindDigest:
		return size == digestSize
	case kindGeneration:
		return size == birthSize+generationSize
	case kindBirth:
		return size == birthSize
	case kindNumber:
		return size == 0
	case kindCovered:
		return size == 0 || size == saltSize
	}
	return false
}

// An identity is the part of a handle that proves which file it names.
type identity struct {
	kind             kind
	kernelType, size uint8
	proof            [maxProof]byte
	border           bool // see isBorder
}

func (id *identity) bytes() []byte { return id.proof[:id.size] }

// identify returns the best identity that f has.
func (v *volume) identify(f *file) (identity, error) {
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

func (v *volume) identifyAs(k kind, f *file) (identity, error) {
	id := identity{kind: k}
	proof := id.proof[:0]
	birth := uint64(f.birth.Sec)*1e9 + uint64(f.birth.Nsec)
	switch k {
	case kindKernel, kindDigest, kindPacked:
		var h kernelHandle
		if err := v.kernelHandle(k, f.fd, &h); err != nil {
			return id, err
		}
		if k == kindDigest {
			proof = binary.BigEndian.AppendUint64(proof, digest("handle", string(h.b[:h.size]), uint64(h.typ)))
			break
		}
		if h.size == 0 || uint32(h.typ) > 0xff {
			return id, unix.EOVERFLOW
		}
		handle := h.b[:h.size]
		if k == kindPacked {
			handle = h.pack(proof, &v.topHandle)
		}
		if len(handle) > v.scope.room() {
			if k == kindPacked {
				v.noteLongHandle(min(len(handle), int(h.size)))
			}
			return id, unix.EOVERFLOW
		}
		id.kernelType, proof = uint8(h.typ), append(proof, handle...)
	case kindGeneration:
		generation, err := v.generation(f)
		if err != nil {
			return id, err
		}
		proof = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(proof, birth), generation)
	case kindBirth:
		if birth == 0 || v.layered {
			return id, unix.EOPNOTSUPP
		}
		proof = binary.BigEndian.AppendUint64(proof, birth)
	}
	id.size = uint8(len(proof))
	return id, nil
}

func (v *volume) kernelHandle(k kind, fd int, h *kernelHandle) error {
	if v.unstableHandles {
		return unix.EOPNOTSUPP
	}
	if v.fs.denyHandle != nil {
		return v.fs.denyHandle
	}
	if v.subvolumes && v.seal == nil {
		return unix.EOPNOTSUPP
	}
	err := h.read(fd, 0)
	if k == kindDigest && v.layered && errors.Is(err, unix.EOPNOTSUPP) {
		return h.read(fd, atHandleFID)
	}
	if err == nil {
		h.size += uint32(copy(h.b[h.size:], v.seal))
	}
	return err
}

// A seal ends the kernel's handles on btrfs, and tells one filesystem from another.
// Its generations count transactions where others' are random, so the first files
// of a new filesystem get the very handles of those on the one that it replaces.
type seal []byte

func sealOf(uuid [16]byte) seal {
	return binary.BigEndian.AppendUint32(nil, uint32(digest("filesystem", string(uuid[:]))))
}

// btrfsSeal returns nil if the volume's top has never been readable. The UUID is
// asked for because f_fsid may depend on the device number.
func (v *volume) btrfsSeal() (seal, error) {
	if uuid, err := btrfsUUID(v.top.fd); err == nil {
		v.fs.seals.Store(v.kernelFSID, sealOf(uuid))
	} else if transient(err) {
		return nil, err
	}
	known, _ := v.fs.seals.Load(v.kernelFSID)
	s, _ := known.(seal)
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
	if f.Type != h.fileType() || f.Nlink == 0 {
		return false, nil
	}
	id, err := v.identifyAs(h.kind(), f)
	if errors.Is(err, unix.EACCES) && h.kind() == kindGeneration {
		// Its owner must be able to undo a chmod 0.
		id, _ = v.identifyAs(kindBirth, f)
		return bytes.HasPrefix(h.proof(), id.bytes()), nil
	}
	if transient(err) {
		return false, err
	}
	return err == nil && id.kernelType == h.b[offKernelType] && bytes.Equal(id.bytes(), h.proof()), nil
}

// A salt sets the numbers and the FSID of a btrfs subvolume apart. It is 0 for
// the subvolume that a volume starts in, and on other filesystems.
type salt uint64

func (s salt) number(ino uint64) number { return number(ino ^ uint64(s)) }

func (v *volume) saltOf(f *file) (salt, error) {
	if !v.subvolumes || f.key.dev == v.top.key.dev {
		return 0, nil
	}
	var s unix.Statfs_t
	if err := unix.Fstatfs(f.fd, &s); err != nil {
		return 0, err
	}
	// Btrfs mixes the subvolume's id into f_fsid by exclusive or, so the rest cancels out.
	return salt(digest("subvolume", "", packFSID(s.Fsid)^v.kernelFSID)), nil
}

func packFSID(id unix.Fsid) uint64 { return uint64(uint32(id.Val[0]))<<32 | uint64(uint32(id.Val[1])) }

// describe returns the handle and the attributes of f. Handles take their scope
// from the handle that led to them, so those of one client never change.
func (v *volume) describe(sc scope, f *file) (Object, error) {
	if v.fs.secrets.has(f.key) {
		return Object{}, unix.EACCES
	}
	s, err := v.saltOf(f)
	if err != nil {
		return Object{}, err
	}
	id, err := v.identify(f)
	if err != nil {
		return Object{}, err
	}
	id.border = v.isBorder(f, s)
	o := Object{v.fs.signer.mint(sc, f.Type, s.number(f.FileID), &id), f.Attr}
	o.Attr.FSID = v.fsid ^ uint64(s)
	o.Attr.FileID = o.Handle.fileID(o.Attr.FSID, f.FileID)
	return o, nil
}

// isBorder reports whether a client can reach f from a directory with another FSID.
// Linux's client shows such a file under that directory's device number, where its
// inode number may be taken: the root of every ext4 has 2, and of every subvolume 256.
// So its FileID is its FSID. The handle records that, because a client takes a handle
// for stale when its FileID changes, as it otherwise would with the exports.
func (v *volume) isBorder(f *file, s salt) bool {
	const subvolumeRoot = 256
	if f.key != v.top.key {
		return s != 0 && f.FileID == subvolumeRoot
	}
	return v.scope.child != 0 || v.scope.height == 0 && v.export.nested.Load()
}
