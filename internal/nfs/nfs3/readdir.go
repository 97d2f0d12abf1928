package nfs3

import (
	"cmp"
	"errors"
	"math"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func planReaddir(_ *Request, args *nfsproto.ReaddirArgs, plan *oncrpc.Plan) {
	plan.Room.Results = max(clamp(args.Count), nfsproto.MaxReaddirFailure)
}

func planReaddirplus(_ *Request, args *nfsproto.ReaddirplusArgs, plan *oncrpc.Plan) {
	plan.Room.Results = max(clamp(args.MaxCount), nfsproto.MaxReaddirFailure)
}

func readdir(r *Request, args *nfsproto.ReaddirArgs) { list(r, args, &listing{}) }

func readdirplus(r *Request, args *nfsproto.ReaddirplusArgs) {
	list(r, &nfsproto.ReaddirArgs{Cookie: args.Cookie, Verifier: args.Verifier, Count: args.MaxCount},
		&listing{plus: true, nameRoom: cmp.Or(int(args.DirCount), math.MaxInt)})
}

// A listing collects encoded entries.
type listing struct {
	plus    bool
	entries xdr.Codec
	// room is how long entries may become, and nameRoom what is left of dircount.
	room, nameRoom int
}

// list answers READDIR and READDIRPLUS. The whole results stay within the count,
// the status included, since a client sizes its Reply chunk by it.
func list(r *Request, args *nfsproto.ReaddirArgs, l *listing) {
	// Cookies are the filesystem's own, and outlast changes to the directory. So
	// the verifier has nothing to tell, and is echoed.
	head, reply := nfsproto.ListingHead{Verifier: args.Verifier}, r.Reply
	count := min(clamp(args.Count), cap(reply.Results))
	l.room = count - nfsproto.ListingHeadSize - nfsproto.ListingEndSize
	if l.room > 0 {
		// The head has the attributes from after the reading, and is written last.
		l.entries.Out = reply.Results[nfsproto.ListingHeadSize:nfsproto.ListingHeadSize]
	}
	if l.plus && r.Options.NoReaddirPlus {
		head.Status = nfsproto.ErrNotSupp
		head.XDR(&r.Results)
		return
	}
	eof, attr, err := r.File.ReadDir(&r.Call, uint64(args.Cookie), count, l.plus, l.take)
	switch {
	case errors.Is(err, syscall.EINVAL):
		err = nfsproto.ErrBadCookie
	case err == nil && (l.room < 0 || len(l.entries.Out) == 0 && !eof):
		err = nfsproto.ErrTooSmall
	}
	head.Status, head.DirAttr = r.Status(err), PostOp(&attr)
	if head.XDR(&r.Results); head.Status == nfsproto.OK {
		// The entries are in place already, unless the head lacks its attributes.
		r.Results.Out = xdr.AppendBool(xdr.AppendBool(append(r.Results.Out, l.entries.Out...), false), eof)
	}
}

// take adds an entry, if it fits.
func (l *listing) take(from *localfs.Entry) bool {
	entry := nfsproto.Entry{FileID: nfsproto.FileID(from.FileID), Name: from.Name, Cookie: nfsproto.Cookie(from.Cookie)}
	if !l.plus {
		if len(l.entries.Out)+entry.Size() > l.room {
			return false
		}
		xdr.Bool(&l.entries, new(true))
		entry.XDR(&l.entries)
		return true
	}
	plus := nfsproto.EntryPlus{Entry: entry, Attr: PostOp(&from.Attr), File: from.Handle.Bytes()}
	// dircount only advises, so it never keeps a listing from making progress.
	l.nameRoom -= entry.Size()
	if len(l.entries.Out)+plus.Size() > l.room || l.nameRoom < 0 && len(l.entries.Out) > 0 {
		return false
	}
	xdr.Bool(&l.entries, new(true))
	plus.XDR(&l.entries)
	return true
}
