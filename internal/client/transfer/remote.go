package transfer

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"math"
	"path"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

type remoteSide struct{ volume *client.Volume }

func (s remoteSide) name(path string) string { return s.volume.Name(path) }

func (s remoteSide) locate(ctx context.Context, name string, follow bool) (directory, entry, error) {
	place, err := s.volume.Locate(ctx, name, follow)
	if err != nil {
		return nil, entry{}, err
	}
	d := &remoteDir{volume: s.volume, handle: place.Where.Dir, shown: path.Dir(place.Path)}
	if string(place.Where.Name) == "." {
		d.shown = place.Path
	}
	return d, remoteEntry(string(place.Where.Name), place.File), nil
}

func remoteEntry(name string, f client.File) entry {
	if len(f.Handle) == 0 {
		return entry{name: name}
	}
	return entry{
		name: name, exists: true, mode: f.FileMode(), size: int64(min(f.Size, math.MaxInt64)), uid: uint32(f.UID), gid: uint32(f.GID),
		inode: uint64(f.FileID), mtime: f.Mtime.Time(), ctime: f.Ctime.Time(), handle: f.Handle,
	}
}

type remoteDir struct {
	volume *client.Volume
	handle nfsproto.Handle
	shown  string
}

func (d *remoteDir) close() {}

func (d *remoteDir) path(name string) string { return d.volume.Name(path.Join(d.shown, name)) }

func (d *remoteDir) where(name string) nfsproto.DirOp {
	return nfsproto.DirOp{Dir: d.handle, Name: nfsproto.Name(name)}
}

func (d *remoteDir) complete(ctx context.Context, name string, handle nfsproto.Handle, attr nfsproto.PostOpAttr) (entry, error) {
	file, err := d.volume.Complete(ctx, d.where(name), handle, attr)
	if errors.Is(err, nfsproto.ErrNoEnt) {
		return entry{name: name}, nil
	}
	return remoteEntry(name, file), err
}

func (d *remoteDir) lookup(ctx context.Context, name string) (entry, error) {
	return d.complete(ctx, name, nil, nfsproto.PostOpAttr{})
}

func (d *remoteDir) list(ctx context.Context) ([]entry, error) {
	listed, err := d.volume.List(ctx, d.handle)
	if err != nil {
		return nil, err
	}
	entries := make([]entry, len(listed))
	for i, l := range listed {
		e, err := d.complete(ctx, string(l.Name), l.File, l.Attr)
		if IsFatal(err) {
			return nil, err
		}
		e.err = err
		entries[i] = e
	}
	return entries, nil
}

func (d *remoteDir) enter(e entry) (directory, error) {
	return &remoteDir{volume: d.volume, handle: e.handle, shown: path.Join(d.shown, e.name)}, nil
}

func (d *remoteDir) readlink(ctx context.Context, e entry) (string, error) {
	return d.volume.Readlink(ctx, e.handle)
}

func (d *remoteDir) writable(ctx context.Context, e entry) error {
	res, err := d.volume.Access(ctx, nfsproto.AccessArgs{File: e.handle, Access: nfsproto.AccessModify})
	if err == nil && res.Access&nfsproto.AccessModify == 0 {
		return nfsproto.ErrAccess
	}
	return err
}

// created returns what a call has made. The caller knew the name to be free, so
// EXIST for a file of the wanted type is taken for a retransmission to a server that
// restarted and forgot its first reply.
func (d *remoteDir) created(ctx context.Context, name string, kind fs.FileMode, res nfsproto.CreateResult, err error) (entry, error) {
	if err != nil && !errors.Is(err, nfsproto.ErrExist) {
		return entry{}, err
	}
	e, err := d.complete(ctx, name, res.File, res.Attr)
	switch {
	case err != nil:
		return entry{}, err
	case !e.exists:
		return entry{}, nfsproto.ErrNoEnt
	case e.mode.Type() != kind:
		return entry{}, nfsproto.ErrExist
	}
	return e, nil
}

func withMode(mode fs.FileMode) nfsproto.SetAttr {
	return nfsproto.SetAttr{Mode: nfsproto.Some(nfsproto.Mode(modeBits(mode)))}
}

func (d *remoteDir) create(ctx context.Context, name string, mode fs.FileMode) (entry, error) {
	lingering, cancel := client.Linger(ctx)
	defer cancel()
	res, err := d.volume.Create(lingering, nfsproto.CreateArgs{Where: d.where(name), How: nfsproto.Guarded, Attr: withMode(mode)})
	return d.created(ctx, name, 0, res, err)
}

func (d *remoteDir) mkdir(ctx context.Context, name string, mode fs.FileMode) (entry, error) {
	res, err := d.volume.Mkdir(ctx, nfsproto.MkdirArgs{Where: d.where(name), Attr: withMode(mode)})
	return d.created(ctx, name, fs.ModeDir, res, err)
}

func (d *remoteDir) symlink(ctx context.Context, name, target string) (entry, error) {
	lingering, cancel := client.Linger(ctx)
	defer cancel()
	res, err := d.volume.Symlink(lingering, d.where(name), target, withMode(fs.ModePerm))
	return d.created(ctx, name, fs.ModeSymlink, res, err)
}

func (d *remoteDir) change(ctx context.Context, e entry, c changes) error {
	set := func(attr nfsproto.SetAttr) (err error) {
		if attr != (nfsproto.SetAttr{}) {
			_, err = d.volume.Setattr(ctx, nfsproto.SetattrArgs{File: e.handle, Attr: attr})
		}
		return err
	}
	if o := c.owner; o != nil && (o.uid != e.uid || o.gid != e.gid) {
		group := nfsproto.Some(oncrpc.GID(o.gid))
		if set(nfsproto.SetAttr{UID: nfsproto.Some(oncrpc.UID(o.uid)), GID: group}) != nil {
			_ = set(nfsproto.SetAttr{GID: group}) // as far as allowed
		}
	}
	var attr nfsproto.SetAttr
	if c.mode != nil && *c.mode != e.mode&^fs.ModeType {
		attr = withMode(*c.mode)
	}
	if !c.mtime.IsZero() {
		attr.Mtime = nfsproto.SetTime{How: nfsproto.ClientTime, Time: nfsproto.TimeOf(c.mtime)}
	}
	return set(attr)
}

func (d *remoteDir) rename(ctx context.Context, e entry, name string) error {
	_, err := d.volume.Rename(ctx, nfsproto.RenameArgs{From: d.where(e.name), To: d.where(name)})
	if errors.Is(err, nfsproto.ErrNoEnt) {
		// A retransmission finds the work done.
		if now, lookupErr := d.lookup(ctx, name); lookupErr == nil && bytes.Equal(now.handle, e.handle) {
			return nil
		}
	}
	return err
}

func (d *remoteDir) remove(ctx context.Context, name string) error {
	_, err := d.volume.Remove(ctx, d.where(name))
	return err
}
