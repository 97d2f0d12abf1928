package localfs

import "golang.org/x/sys/unix"

// An entryOp is a system call that changes a directory. The values are io_uring's opcodes.
type entryOp uint8

const (
	opOpenat   entryOp = 18
	opRenameat entryOp = 35
	opUnlinkat entryOp = 36
	opMkdirat  entryOp = 37
)

// An entryChange is such a call with its arguments. Its names have been checked.
type entryChange struct {
	op           entryOp
	dir, toDir   int
	name, toName []byte
	flags        int
	mode         uint32
}

// run makes the call with the identity of the calling thread. fd is -1 unless it opens a file.
func (e *entryChange) run() (fd int, err error) {
	switch name := string(e.name); e.op {
	case opOpenat:
		return unix.Openat(e.dir, name, e.flags, e.mode)
	case opRenameat:
		return -1, unix.Renameat(e.dir, name, e.toDir, string(e.toName))
	case opUnlinkat:
		return -1, unix.Unlinkat(e.dir, name, e.flags)
	default:
		return -1, unix.Mkdirat(e.dir, name, e.mode)
	}
}

// usesRings reports whether a change of a directory can do without a thread that acts as the caller.
func (v *volume) usesRings() bool { return v.judges && v.fs.rings.limit > 0 }

// changeEntry makes the call as c.
func (v *volume) changeEntry(c *Cred, e *entryChange) (fd int, err error) {
	fs := v.fs
	if v.usesRings() && !fs.self.is(c) && c.ownThread() == nil {
		if fd, ran, err := fs.rings.run(c, e); ran {
			return fd, err
		}
	}
	err = fs.as(c, func() (err error) {
		fd, err = e.run()
		return err
	})
	return fd, err
}
