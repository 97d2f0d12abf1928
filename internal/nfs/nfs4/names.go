package nfs4

import (
	"cmp"
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// changeInfo lets a client keep its cache of a directory, if only it has changed that.
func changeInfo(wcc *localfs.WCC) nfs4proto.ChangeInfo {
	return nfs4proto.ChangeInfo{Atomic: wcc.Before.Valid() && wcc.After.Valid(), Before: wcc.Before.Change, After: wcc.After.Change}
}

// returnChange makes the change of the current file an operation's result.
func (c *compound) returnChange(wcc localfs.WCC, err error) error {
	info := changeInfo(&wcc)
	info.XDR(&c.out)
	return err
}

// openDir opens the directory of a cursor, to change a name in it.
func (c *compound) openDir(cur *cursor, name nfs4proto.Name) (localfs.File, *localfs.Call, error) {
	if cur.set() && cur.fileType() != localfs.Directory {
		return localfs.File{}, nil, nfs4proto.ErrNotDir
	}
	dir, call, err := c.open(cur)
	return dir, call, cmp.Or(err, checkName(name))
}

// newSetting returns the attributes of a file that is about to be made in dir.
func (c *compound) newSetting(dir localfs.File, attrs *nfs4proto.Attrs, t localfs.Type) (setting, error) {
	s, err := c.parseSetting(attrs, t)
	if err == nil && s.Set&localfs.SetMode != 0 {
		s.Mode, err = dir.ModeOfNew(s.Mode, s.umask)
	}
	return s, err
}

// moveToNew makes a new file the current one, and gives it its ACLs. The file exists by now,
// so if that fails the result only lacks that attribute (RFC 5661, 18.4.3).
func (c *compound) moveToNew(made *localfs.Object, s *setting) error {
	if err := c.moveToFile(&made.Handle); err != nil {
		return err
	}
	if s.acls == nil {
		c.current.attr = made.Attr
	} else if f, call, err := c.open(&c.current); err != nil || s.setACLs(f, call) != nil {
		s.mask = s.mask.Without(nfs4proto.BitmapOf(nfs4proto.AttrACL))
	}
	return nil
}

func planCreate(c *compound, args *nfs4proto.CreateArgs) {
	if args.Type == nfs4proto.TypeDirectory {
		c.stepUse = localfs.Naming
	}
}

func create(c *compound, args *nfs4proto.CreateArgs) error {
	dir, call, err := c.openDir(&c.current, args.Name)
	switch {
	case err != nil:
		return err
	case args.Type <= nfs4proto.TypeRegular || args.Type > nfs4proto.TypeFIFO:
		return nfs4proto.ErrBadType
	}
	s, err := c.newSetting(dir, &args.Attrs, localfs.Type(args.Type))
	if err != nil {
		return err
	}
	var made localfs.Object
	var wcc localfs.WCC
	switch args.Type {
	case nfs4proto.TypeDirectory:
		made, wcc, err = dir.Mkdir(call, args.Name, &s.Change)
	case nfs4proto.TypeSymlink:
		made, wcc, err = dir.Symlink(call, args.Name, args.Target, &s.Change)
	default:
		made, wcc, err = dir.Mknod(call, args.Name, localfs.Type(args.Type), localfs.Device{Major: args.Major, Minor: args.Minor}, &s.Change)
	}
	if err == nil {
		err = c.moveToNew(&made, &s)
	}
	res := nfs4proto.CreateResult{Dir: changeInfo(&wcc), Set: s.mask}
	res.XDR(&c.out)
	return err
}

func remove(c *compound, name *nfs4proto.Name) error {
	dir, call, err := c.openDir(&c.current, *name)
	if err != nil {
		return err
	}
	wcc, err := dir.Remove(call, *name)
	if errors.Is(err, syscall.EISDIR) {
		wcc, err = dir.Rmdir(call, *name)
	}
	return c.returnChange(wcc, err)
}

func link(c *compound, name *nfs4proto.Name) error {
	if !c.saved.set() {
		return nfs4proto.ErrNoFileHandle
	}
	dir, call, err := c.openDir(&c.current, *name)
	switch {
	case err != nil:
		return err
	case c.saved.fileType() == localfs.Directory:
		return nfs4proto.ErrIsDir
	}
	file, _, err := c.open(&c.saved)
	if err != nil {
		return err
	}
	_, wcc, err := dir.Link(call, file, *name)
	return c.returnChange(wcc, err)
}

func rename(c *compound, args *nfs4proto.RenameArgs) error {
	to, call, err := c.openDir(&c.current, args.To)
	if err != nil {
		return err
	}
	from, _, err := c.openDir(&c.saved, args.From)
	if err != nil {
		return err
	}
	fromWCC, toWCC, err := from.Rename(call, args.From, to, args.To)
	res := nfs4proto.RenameResult{From: changeInfo(&fromWCC), To: changeInfo(&toWCC)}
	res.XDR(&c.out)
	return err
}

func planReadlink(c *compound, _ *nfs4proto.Void) { c.planBulkResult(nfsproto.MaxPath) }

func readlink(c *compound, _ *nfs4proto.Void) error {
	if c.current.set() && c.current.fileType() != localfs.Symlink {
		return nfs4proto.ErrWrongType
	}
	f, _, err := c.open(&c.current)
	if err != nil {
		return err
	}
	buf := c.buffer(nfsproto.MaxPath)
	n, _, err := f.Readlink(buf)
	if err == nil {
		err = c.fits(4 + n)
	}
	if err == nil {
		c.appendBulk(buf[:n])
	}
	return err
}
