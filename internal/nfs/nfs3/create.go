package nfs3

import (
	"encoding/binary"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func planCreate(r *Request, args *nfsproto.CreateArgs, _ *oncrpc.Plan) {
	if args.How != nfsproto.Exclusive {
		r.Use = localfs.Naming
	}
}

func create(r *Request, args *nfsproto.CreateArgs) {
	how := localfs.CreateHow{Mode: localfs.CreateMode(args.How), Attr: change(&args.Attr)}
	binary.BigEndian.PutUint64(how.Verifier[:], uint64(args.Verifier))
	r.created(r.File.Create(&r.Call, args.Where.Name, &how))
}

func mkdir(r *Request, args *nfsproto.MkdirArgs) {
	r.created(r.File.Mkdir(&r.Call, args.Where.Name, new(change(&args.Attr))))
}

func symlink(r *Request, args *nfsproto.SymlinkArgs) {
	r.created(r.File.Symlink(&r.Call, args.Where.Name, r.RPC.Bulk, new(change(&args.Attr))))
}

func mknod(r *Request, args *nfsproto.MknodArgs) {
	switch args.Type {
	case nfsproto.TypeRegular, nfsproto.TypeDirectory, nfsproto.TypeSymlink:
		r.created(localfs.Object{}, localfs.WCC{}, nfsproto.ErrBadType)
	default:
		r.created(r.File.Mknod(&r.Call, args.Where.Name, localfs.Type(args.Type), localfs.Device(args.Device), new(change(&args.Attr))))
	}
}

// created answers a call that makes a file in a directory.
func (r *Request) created(made localfs.Object, dir localfs.WCC, err error) {
	res := nfsproto.CreateResult{Status: r.Status(err), File: made.Handle.Bytes(), Attr: PostOp(&made.Attr), DirWCC: wireWCC(&dir)}
	res.XDR(&r.Results)
}
