package nfs3

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

func lookup(r *Request, args *nfsproto.DirOp) {
	found, dirAttr, err := r.File.Lookup(&r.Call, args.Name)
	res := nfsproto.LookupResult{Status: r.Status(err), File: found.Handle.Bytes(), Attr: PostOp(&found.Attr), DirAttr: PostOp(&dirAttr)}
	res.XDR(&r.Results)
}

func remove(r *Request, args *nfsproto.DirOp) { r.changed(r.File.Remove(&r.Call, args.Name)) }
func rmdir(r *Request, args *nfsproto.DirOp)  { r.changed(r.File.Rmdir(&r.Call, args.Name)) }

func rename(r *Request, args *nfsproto.RenameArgs) {
	var from, to localfs.WCC
	toDir, err := r.OpenSecond(args.To.Dir)
	if err == nil {
		defer toDir.Close()
		from, to, err = r.File.Rename(&r.Call, args.From.Name, toDir, args.To.Name)
	}
	res := nfsproto.RenameResult{Status: r.Status(err), FromWCC: wireWCC(&from), ToWCC: wireWCC(&to)}
	res.XDR(&r.Results)
}

func linkDir(args *nfsproto.LinkArgs) nfsproto.Handle { return args.Link.Dir }

func link(r *Request, args *nfsproto.LinkArgs) {
	var attr localfs.Attr
	var wcc localfs.WCC
	file, err := r.OpenSecond(args.File)
	if err == nil {
		defer file.Close()
		attr, wcc, err = r.File.Link(&r.Call, file, args.Link.Name)
	}
	res := nfsproto.LinkResult{Status: r.Status(err), Attr: PostOp(&attr), DirWCC: wireWCC(&wcc)}
	res.XDR(&r.Results)
}
