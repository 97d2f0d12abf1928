package localfs

import "encoding/binary"

// btrfsPlaceholder is the inode number of the empty directory that a snapshot has
// in the place of each subvolume. The kernel cannot open one by its handle.
const btrfsPlaceholder = 2

// cover returns the empty, unchangeable file that a caller sees as name in n, in
// the place of one of type t that is not served.
func (n *node) cover(name []byte, t Type) Object {
	if t != Directory {
		t = Regular
	}
	id := fid{kind: kindCovered}
	if s := n.fsid ^ n.vol.fsid; s != 0 {
		id.size = uint8(len(binary.BigEndian.AppendUint64(id.raw[:0], s)))
	}
	num := number(digest("covered", string(name), uint64(n.handle.number())))
	h := n.vol.fs.signer.mint(n.handle.scope(), t, num, &id)
	return Object{h, n.vol.coveredAttr(&h)}
}

// coveredAttr returns the attributes that go with a handle of kindCovered.
func (v *volume) coveredAttr(h *Handle) Attr {
	attr := Attr{Type: Directory, Mode: 0o555, Nlink: 2, FSID: v.fsid, FileID: uint64(h.number())}
	if h.Type() != Directory {
		attr.Type, attr.Mode, attr.Nlink = Regular, 0o444, 1
	}
	if subvolume := h.fid(); len(subvolume) == subvolumeSize {
		attr.FSID ^= binary.BigEndian.Uint64(subvolume)
	}
	return attr
}

// listCovered lists the two entries of an empty directory.
func listCovered(attr *Attr, cookie uint64, plus bool, emit func(*Entry) bool) (eof bool) {
	for ; cookie < 2; cookie++ {
		e := Entry{Name: []byte("..")[:cookie+1], FileID: attr.FileID, Cookie: cookie + 1}
		if plus {
			e.Attr = *attr
		}
		if !emit(&e) {
			return false
		}
	}
	return true
}
