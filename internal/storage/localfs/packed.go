package localfs

import (
	"bytes"
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// pack appends a fid of kindPacked: the size of h, one bit for each of its bytes,
// set if that differs from base's, the bytes that differ, and base's mark. The handles
// of one filesystem have much in common, such as its UUID or the zeros of an unused field.
func (h *kernelHandle) pack(raw []byte, base *kernelHandle) []byte {
	raw = append(raw, uint8(h.size))
	bitmap := len(raw)
	for range (h.size + 7) / 8 {
		raw = append(raw, 0)
	}
	for i, b := range h.b[:h.size] {
		if b != base.b[i] {
			raw[bitmap+i/8] |= 0x80 >> (i % 8)
			raw = append(raw, b)
		}
	}
	return base.appendMark(raw)
}

// appendMark ties a packed handle to its base. What is packed away is just what tells
// one filesystem from another, so with another base it could name another file.
func (h *kernelHandle) appendMark(raw []byte) []byte {
	return binary.BigEndian.AppendUint32(raw, uint32(digest("base", string(h.b[:h.size]))))
}

// unpack undoes pack, and gives ESTALE for another base.
func (h *kernelHandle) unpack(raw []byte, base *kernelHandle) error {
	raw, ours := bytes.CutSuffix(raw, base.appendMark(nil))
	if !ours || len(raw) == 0 {
		return unix.ESTALE
	}
	size := int(raw[0])
	head := 1 + (size+7)/8
	if size > len(h.b) || head > len(raw) {
		return unix.ESTALE
	}
	bitmap, differing := raw[1:head], raw[head:]
	h.size, h.b = uint32(size), base.b
	for i := range size {
		if bitmap[i/8]&(0x80>>(i%8)) == 0 {
			continue
		}
		if len(differing) == 0 {
			return unix.ESTALE
		}
		h.b[i], differing = differing[0], differing[1:]
	}
	return nil
}

// LongHandles is a filesystem with files whose handles are too long even when
// packed, so that the server has to find them by name.
type LongHandles struct {
	Dir    string // where the export reaches it
	Remedy string // what to export instead
}

// noteLongHandle says once what to do about a volume with a handle that needs size bytes.
func (v *volume) noteLongHandle(size int) {
	long := LongHandles{v.path, "export the filesystem that stores the files, on the host that has it"}
	if size <= maxFID {
		long.Remedy = "give this directory an export of its own, which leaves more room than crossmnt"
	}
	e := v.export
	e.mu.Lock()
	_, known := e.long[v.scope.child]
	if !known {
		e.long[v.scope.child] = long
	}
	e.mu.Unlock()
	if !known {
		v.fs.log.Warn("file handles are too long: finding a file again can take a scan of the whole filesystem",
			"directory", long.Dir, "remedy", long.Remedy)
	}
}
