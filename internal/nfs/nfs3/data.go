package nfs3

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// clamp cuts a count that the client asks for to the largest transfer.
func clamp(count uint32) int { return int(min(count, nfsproto.MaxTransfer)) }

func planRead(_ *Request, args *nfsproto.RangeArgs, plan *oncrpc.Plan) {
	plan.Room.Bulk = clamp(args.Count)
}

func read(r *Request, args *nfsproto.RangeArgs) {
	buf := r.Reply.Bulk[:clamp(args.Count)]
	if n, attr := Splice(r.Reply, r.File, &r.Call, args.Offset, len(buf)); n > 0 {
		res := nfsproto.ReadResult{Count: uint32(n), EOF: args.Offset+uint64(n) == attr.Size, Attr: PostOp(&attr)}
		res.XDR(&r.Results)
		return
	}
	// Success always comes with attributes. Linux's client learns from the first reply where
	// the data starts, so one without them would make it corrupt the data of all later ones.
	n, eof, attr, err := r.File.Read(&r.Call, args.Offset, buf)
	r.Reply.Bulk = buf[:n]
	res := nfsproto.ReadResult{Status: r.Status(err), Count: uint32(n), EOF: eof, Attr: PostOp(&attr)}
	res.XDR(&r.Results)
}

func readCached(r *Request, args *nfsproto.RangeArgs) bool {
	buf := r.Reply.Bulk[:clamp(args.Count)]
	n, eof, attr, ok := r.FS.CachedRead(&r.Call, &r.Handle, args.Offset, buf)
	if ok {
		res := nfsproto.ReadResult{Count: uint32(n), EOF: eof, Attr: PostOp(&attr)}
		res.XDR(&r.Results)
		r.Reply.Bulk = buf[:n]
	}
	return ok
}

// Splice makes some of a file the bulk result without a copy, if the transport can. It
// returns 0 otherwise, and leaves every failure and the end of the file to the ordinary way.
func Splice(reply *oncrpc.Reply, f localfs.File, call *localfs.Call, offset uint64, count int) (n int, attr localfs.Attr) {
	if !reply.CanSplice() {
		return 0, attr
	}
	attr, err := f.GetAttr()
	if err != nil || offset >= attr.Size {
		return 0, attr
	}
	// The attributes are older than the data, which must not go past their size.
	count = int(min(uint64(count), attr.Size-offset))
	// From a direct descriptor the disk fills pages of the pipe's own.
	file := f.DirectReader(call, offset, count)
	if file == nil {
		if file, err = f.Reader(call); err != nil {
			return 0, attr
		}
	}
	defer file.Release()
	n, _ = reply.ReadFile(file.Fd(), int64(offset), count)
	return n, attr
}

func planWrite(r *Request, args *nfsproto.WriteArgs, _ *oncrpc.Plan) {
	if args.Stable == nfsproto.Unstable {
		r.Use = localfs.UnstableWrite(args.Offset, clamp(args.Count))
	}
}

func write(r *Request, args *nfsproto.WriteArgs) {
	w, err := r.File.Write(&r.Call, args.Offset, r.RPC.Bulk, localfs.Stability(args.Stable))
	res := nfsproto.WriteResult{
		Status: r.Status(err), WCC: nfsproto.WCC{After: PostOp(&w.After)},
		Count: uint32(w.Count), Committed: nfsproto.Stability(w.Committed), Verifier: nfsproto.Verifier(w.Verifier),
	}
	res.XDR(&r.Results)
}

// commit syncs the whole file whatever the range, as RFC 1813, 3.3.21 allows.
func commit(r *Request, _ *nfsproto.RangeArgs) {
	verifier, attr, err := r.File.Commit(&r.Call)
	res := nfsproto.CommitResult{Status: r.Status(err), WCC: nfsproto.WCC{After: PostOp(&attr)}, Verifier: nfsproto.Verifier(verifier)}
	res.XDR(&r.Results)
}

func planReadlink(_ *Request, _ *nfsproto.HandleArgs, plan *oncrpc.Plan) {
	plan.Room.Bulk = nfsproto.MaxPath
}

func readlink(r *Request, _ *nfsproto.HandleArgs) {
	buf := r.Reply.Bulk[:nfsproto.MaxPath]
	n, attr, err := r.File.Readlink(buf)
	if err == nil {
		r.Reply.Bulk = buf[:n]
	}
	res := nfsproto.ReadlinkResult{Status: r.Status(err), TargetLen: uint32(n), Attr: PostOp(&attr)}
	res.XDR(&r.Results)
}
