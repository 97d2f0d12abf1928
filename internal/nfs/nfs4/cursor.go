package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// A cursor is the current file of a COMPOUND, or the saved one. The zero value is none.
type cursor struct {
	// Either node is set, in the pseudo filesystem, or access and handle.
	node   *export.Node
	access *export.Access
	handle localfs.Handle
	// stateid is the last that an operation returned for it (RFC 5661, 16.2.3.1.2).
	stateid nfs4proto.Stateid

	// file is opened by the first operation that needs it.
	file   localfs.File
	opened bool
	// attr is what the last operation has read of it anyway, which spares a GETATTR its system call.
	attr localfs.Attr
}

func (cur *cursor) set() bool { return cur.node != nil || cur.access != nil }

func (cur *cursor) leave() {
	if cur.opened {
		cur.file.Close()
	}
	*cur = cursor{}
}

// copyOf makes cur name the same file as other.
func (cur *cursor) copyOf(other *cursor) {
	cur.leave()
	*cur = cursor{node: other.node, access: other.access, handle: other.handle, stateid: other.stateid}
}

func (cur *cursor) fileType() localfs.Type {
	if cur.node != nil {
		return localfs.Directory
	}
	return cur.handle.Type()
}

// mustBe returns the status for an operation that needs a regular file, or a directory.
func (cur *cursor) mustBe(want localfs.Type) error {
	if !cur.set() {
		return nfs4proto.ErrNoFileHandle
	}
	switch is := cur.fileType(); {
	case is == want:
		return nil
	case is == localfs.Symlink:
		return nfs4proto.ErrSymlink
	case want == localfs.Directory:
		return nfs4proto.ErrNotDir
	case is == localfs.Directory:
		return nfs4proto.ErrIsDir
	}
	return nfs4proto.ErrWrongType
}

// open returns the file of a cursor, and the caller's call for it. It lasts until the cursor
// moves. What cannot do without a real file would change the pseudo filesystem.
func (c *compound) open(cur *cursor) (f localfs.File, call *localfs.Call, err error) {
	switch {
	case !cur.set():
		return f, nil, nfs4proto.ErrNoFileHandle
	case cur.node != nil:
		return f, nil, nfs4proto.ErrROFS
	case c.hurried:
		return f, nil, errWouldWait
	case !cur.opened:
		cur.file, err = c.cfg.Policy.FS().OpenOnce(&cur.access.Call, &cur.handle)
		cur.opened = err == nil
	default:
		cur.access.Call.NextOperation()
	}
	// The operation may change the file, through either cursor.
	c.current.attr, c.saved.attr = localfs.Attr{}, localfs.Attr{}
	return cur.file, &cur.access.Call, err
}

// openAs is open for a file of one type.
func (c *compound) openAs(cur *cursor, want localfs.Type) (localfs.File, *localfs.Call, error) {
	if err := cur.mustBe(want); err != nil {
		return localfs.File{}, nil, err
	}
	return c.open(cur)
}

// moveTo makes a place the current one, if its export admits the caller.
func (c *compound) moveTo(place export.Place) error {
	if place.Node == nil {
		err := c.moveToFile(&place.Handle)
		c.current.attr = place.Attr
		return err
	}
	c.current.leave()
	c.current.node = place.Node
	return nil
}

func (c *compound) moveToFile(handle *localfs.Handle) error {
	c.current.leave()
	c.current.handle = *handle
	d := c.decide(c.current.handle.Bytes(), handle.Export())
	switch {
	case d.refusal != nil:
	case c.hurried && !d.Ready():
		return errWouldWait
	default:
		d.refusal = d.Await()
	}
	if d.refusal == nil {
		c.current.access = &d.Access
	}
	return d.refusal
}

// A decision is what the call may do in one export, or why it may do nothing.
type decision struct {
	export.Access
	refusal error
}

// An accessList has a decision for each export that the call has come to. The first is
// the one that a worker acts by.
type accessList struct {
	all  []*decision // those from used on are spare
	used int
}

func (l *accessList) first() *export.Access {
	if l.used == 0 {
		return nil
	}
	return &l.all[0].Access
}

func (l *accessList) reset() { l.used = 0 }

// decide never waits.
func (c *compound) decide(handle []byte, id localfs.ExportID) *decision {
	l := &c.accesses
	for _, d := range l.all[:l.used] {
		if d.Handle.Export() == id {
			return d
		}
	}
	if l.used == len(l.all) {
		l.all = append(l.all, new(decision))
	}
	d := l.all[l.used]
	l.used++
	d.refusal = c.cfg.Policy.Check(c.call, handle, &d.Access)
	return d
}
