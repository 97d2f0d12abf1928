package gate

import (
	"errors"
	"log/slog"
	"strconv"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/exports"
	"github.com/nfsrdma/nfsrdma/internal/localfs"
	"github.com/nfsrdma/nfsrdma/internal/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var (
	errNotExported = errors.New("the path is in no export")
	errNotReady    = errors.New("the export's directory is missing, or its filesystem is not mounted")
)

// Mount returns the handle of the directory that path leads to, through the deepest
// export above it that admits call. The status is one of those that MOUNT has, and
// is the same for all paths outside those exports, whether they exist or not.
func (g *Gate) Mount(call *oncrpc.Call, path string) (localfs.Handle, nfsproto.Status) {
	root, err := g.mount(call, path)
	if err == nil {
		return root, nfsproto.OK
	}
	g.refusedMounts.Add(1)
	g.log.Log(slog.LevelWarn, call.Peer.Addr(), "mount refused", slog.String("path", printable(path)), slog.String("reason", err.Error()))
	return localfs.Handle{}, mountStatusOf(err)
}

func (g *Gate) mount(call *oncrpc.Call, path string) (root localfs.Handle, err error) {
	r := g.newRequest(call)
	defer r.release()
	place, client, err := g.choose(r.view, call, path)
	if err != nil {
		return root, err
	}
	id := directory(place.Export).ID()
	r.export = r.view.byID[id]
	// The path is walked as root, as rpc.mountd does: an automounter is squashed,
	// and must still reach a home below a directory that only its group may search.
	r.grant(client)
	if place.Rest == "." {
		place.Rest = ""
	}
	err = g.run(r, func(r *Request) (err error) {
		root, err = g.fs.Mount(&r.Call, id, place.Rest)
		return err
	})
	if errors.Is(err, syscall.EAGAIN) {
		err = errNotReady
	}
	return root, err
}

func (g *Gate) choose(v *view, call *oncrpc.Call, path string) (exports.Place, *exports.Client, error) {
	if g.Admits(call.Peer.Addr()) { // a stranger causes no look-up on disk
		path = g.links.resolve(call.Context(), v.table, path)
	}
	places := v.table.Covering(path)
	if len(places) == 0 {
		return exports.Place{}, nil, errNotExported
	}
	place, client, err := exports.Choose(call.Context(), places, call.Peer.Addr())
	if err != nil {
		return place, nil, err
	}
	return place, client, g.believe(place.Export, client, call)
}

func mountStatusOf(err error) nfsproto.Status {
	switch {
	case errors.Is(err, errNotExported), errors.Is(err, errNotBelieved), errors.Is(err, exports.ErrLeftOut):
		return nfsproto.ErrAccess
	case errors.Is(err, errNotReady), errors.Is(err, syscall.ESTALE):
		return nfsproto.ErrNoEnt
	}
	switch status := statusOf(err); status {
	case nfsproto.ErrPerm, nfsproto.ErrNoEnt, nfsproto.ErrAccess, nfsproto.ErrNotDir,
		nfsproto.ErrInval, nfsproto.ErrNameTooLong, nfsproto.ErrNotSupp:
		return status
	case nfsproto.ErrJukebox:
		return nfsproto.ErrServerFault
	}
	return nfsproto.ErrIO
}

// printable escapes whatever in a client's text could act on a terminal.
func printable(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}
