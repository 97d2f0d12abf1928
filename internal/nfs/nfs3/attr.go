package nfs3

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// modeBits are all that a mode may carry. Some clients add the file's type.
const modeBits = 0o7777

func getattr(r *Request, _ *nfsproto.HandleArgs) {
	attr, err := r.File.AttrFor(&r.Call)
	res := nfsproto.GetattrResult{Status: r.Status(err), Attr: PostOp(&attr).Attr}
	res.XDR(&r.Results)
}

func getattrCached(r *Request, _ *nfsproto.HandleArgs) bool {
	attr, ok := r.FS.CachedAttr(&r.Call, &r.Handle)
	res := nfsproto.GetattrResult{Attr: PostOp(&attr).Attr}
	res.XDR(&r.Results)
	return ok
}

func setattr(r *Request, args *nfsproto.SetattrArgs) {
	var guard *localfs.Time
	if args.Guard.Present {
		guard = new(localTime(args.Guard.Value))
	}
	r.changed(r.File.SetAttr(&r.Call, new(change(&args.Attr)), guard))
}

// changed answers a call whose results are the attributes around its change.
func (r *Request) changed(wcc localfs.WCC, err error) {
	res := nfsproto.WCCResult{Status: r.Status(err), WCC: wireWCC(&wcc)}
	res.XDR(&r.Results)
}

func access(r *Request, args *nfsproto.AccessArgs) {
	rights, attr, err := r.File.Access(&r.Call, localfs.Rights(args.Access))
	res := nfsproto.AccessResult{Status: r.Status(err), Access: nfsproto.Access(rights), Attr: PostOp(&attr)}
	res.XDR(&r.Results)
}

func accessCached(r *Request, args *nfsproto.AccessArgs) bool {
	rights, attr, ok := r.FS.CachedAccess(&r.Call, &r.Handle, localfs.Rights(args.Access))
	res := nfsproto.AccessResult{Access: nfsproto.Access(rights), Attr: PostOp(&attr)}
	res.XDR(&r.Results)
	return ok
}

func change(a *nfsproto.SetAttr) localfs.Change {
	c := localfs.Change{
		Mode: uint32(a.Mode.Value & modeBits), UID: uint32(a.UID.Value), GID: uint32(a.GID.Value), Size: a.Size.Value,
		Atime: localTime(a.Atime.Time), Mtime: localTime(a.Mtime.Time),
	}
	set := func(field localfs.Field, wanted bool) {
		if wanted {
			c.Set |= field
		}
	}
	set(localfs.SetMode, a.Mode.Present)
	set(localfs.SetUID, a.UID.Present)
	set(localfs.SetGID, a.GID.Present)
	set(localfs.SetSize, a.Size.Present)
	set(localfs.SetAtime, a.Atime.How == nfsproto.ClientTime)
	set(localfs.SetMtime, a.Mtime.How == nfsproto.ClientTime)
	set(localfs.SetAtimeNow, a.Atime.How == nfsproto.ServerTime)
	set(localfs.SetMtimeNow, a.Mtime.How == nfsproto.ServerTime)
	return c
}

func localTime(t nfsproto.Time) localfs.Time { return localfs.Time{Sec: int64(t.Sec), Nsec: t.Nsec} }

// PostOp converts attributes for the wire. Unknown ones are absent.
func PostOp(a *localfs.Attr) nfsproto.PostOpAttr {
	if !a.Valid() {
		return nfsproto.PostOpAttr{}
	}
	return nfsproto.PostOpAttr{Present: true, Attr: nfsproto.Attr{
		Type: nfsproto.FileType(a.Type), Mode: nfsproto.Mode(a.Mode), Nlink: a.Nlink,
		UID: oncrpc.UID(a.UID), GID: oncrpc.GID(a.GID),
		Size: a.Size, Used: a.Used, Rdev: nfsproto.Device(a.Rdev),
		FSID: a.FSID, FileID: nfsproto.FileID(a.FileID),
		Atime: wireTime(a.Atime), Mtime: wireTime(a.Mtime), Ctime: wireTime(a.Ctime),
	}}
}

// wireWCC converts the attributes around a change for the wire.
func wireWCC(w *localfs.WCC) nfsproto.WCC {
	wcc := nfsproto.WCC{After: PostOp(&w.After)}
	if b := &w.Before; b.Valid() {
		wcc.Before = nfsproto.PreOpAttr{Present: true, Size: b.Size, Mtime: wireTime(b.Mtime), Ctime: wireTime(b.Ctime)}
	}
	return wcc
}

func wireTime(t localfs.Time) nfsproto.Time { return nfsproto.UnixTime(t.Sec, t.Nsec) }
