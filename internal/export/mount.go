package export

import (
	"errors"
	"log/slog"
	"strconv"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The failures of [Policy.Mount], besides those of the filesystem and of [Policy.Check].
var (
	ErrNotExported = errors.New("the path is in no export")
	ErrNotReady    = errors.New("the export's directory is missing, or its filesystem is not mounted")
)

// Mount returns the handle of the directory that path leads to, through the deepest
// export above it that admits call. The error is the same for all paths outside those
// exports, whether they exist or not.
func (p *Policy) Mount(call *oncrpc.Call, path string) (root localfs.Handle, err error) {
	if err = call.TurnedAway; err == nil {
		root, err = p.mount(call, path)
	}
	if err != nil {
		p.refusedMounts.Add(1)
		p.log.Log(slog.LevelWarn, call.Peer.Addr(), "mount refused", slog.String("path", printable(path)), slog.String("reason", err.Error()))
		return localfs.Handle{}, err
	}
	return root, nil
}

// Refuse counts and logs a mount that is refused before it names a path.
func (p *Policy) Refuse(call *oncrpc.Call, reason error) {
	p.refusedMounts.Add(1)
	p.log.Log(slog.LevelWarn, call.Peer.Addr(), "mount refused", slog.String("path", "(any)"), slog.String("reason", reason.Error()))
}

func (p *Policy) mount(call *oncrpc.Call, path string) (root localfs.Handle, err error) {
	a := &Access{policy: p, rpc: call, view: p.current.Load()}
	place, client, err := p.choose(a.view, call, path)
	if err != nil {
		return root, err
	}
	// The path is walked as root, as rpc.mountd does: an automounter is squashed,
	// and must still reach a home below a directory that only its group may search.
	if a.grant(client); place.Rest == "." {
		place.Rest = ""
	}
	root, err = p.fs.Mount(&a.Call, directory(place.Export).ID(), place.Rest)
	if err = a.Outcome(err); errors.Is(err, syscall.EAGAIN) {
		err = ErrNotReady
	}
	return root, err
}

func (p *Policy) choose(v *view, call *oncrpc.Call, path string) (exports.Place, *exports.Client, error) {
	if !errors.Is(v.table.AdmitsNow(call.Peer.Addr()), exports.ErrRefused) { // a stranger causes no look-up on disk
		path = p.links.resolve(call.Context(), v.table, path)
	}
	places := v.table.Covering(path)
	if len(places) == 0 {
		return exports.Place{}, nil, ErrNotExported
	}
	place, client, err := exports.Choose(call.Context(), places, call.Peer.Addr())
	if err != nil {
		return place, nil, err
	}
	return place, client, p.believe(place.Export, client, call, true)
}

// printable escapes whatever in a client's text could act on a terminal.
func printable(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}
