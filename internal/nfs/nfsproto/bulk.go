package nfsproto

import "github.com/nfsrdma/nfsrdma/xdr"

// The functions in this file find the length word of a bulk item in a message
// that nothing has checked yet. ok is false if the message is malformed, or is a
// failure, which has no bulk item.

// FirstHandle returns the handle with which the arguments of every procedure of NFS and NFSACL begin.
func FirstHandle(args []byte) Handle {
	d := xdr.NewDecoder(args)
	return decodeHandle(&d)
}

// SymlinkBulk finds the target in the arguments of SYMLINK.
func SymlinkBulk(args []byte) (offset int, ok bool) {
	d := xdr.NewDecoder(args)
	new(SymlinkArgs).decode(&d)
	return lastWord(&d)
}

// ReadBulk finds the data in the results of READ.
func ReadBulk(results []byte) (offset int, ok bool) {
	d := xdr.NewDecoder(results)
	var r ReadResult
	if r.decode(&d); r.Status != OK {
		return 0, false
	}
	return lastWord(&d)
}

// ReadlinkBulk finds the target in the results of READLINK.
func ReadlinkBulk(results []byte) (offset int, ok bool) {
	d := xdr.NewDecoder(results)
	if Status(d.Uint32()) != OK {
		return 0, false
	}
	decodePostOpAttr(&d)
	d.Uint32()
	return lastWord(&d)
}

func lastWord(d *xdr.Decoder) (offset int, ok bool) {
	if d.Err() != nil {
		return 0, false
	}
	return d.Offset() - xdr.Unit, true
}
