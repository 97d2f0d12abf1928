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
// export above it that admits call, and the flavors to use it with. The error is the same
// for all paths outside those exports, whether they exist or not.
func (p *Policy) Mount(call *oncrpc.Call, path string) (root localfs.Handle, flavors []oncrpc.Flavor, err error) {
	a := &Access{policy: p, rpc: call, anyFlavor: true} // clients call MOUNT with AUTH_SYS
	if err = call.TurnedAway; err == nil {
		p.CatchUp(call.Context())
		a.view = p.current.Load()
		root, err = a.mount(path)
	}
	if err != nil {
		p.refuseMount(call, printable(path), err)
		return localfs.Handle{}, nil, err
	}
	return root, a.Flavors(), nil
}

// Refuse counts and logs a mount that is refused before it names a path.
func (p *Policy) Refuse(call *oncrpc.Call, reason error) { p.refuseMount(call, "(any)", reason) }

func (p *Policy) refuseMount(call *oncrpc.Call, path string, reason error) {
	p.refusedMounts.Add(1)
	p.log.Log(slog.LevelWarn, call.Peer.Addr(), "mount refused", slog.String("path", path), slog.String("reason", reason.Error()))
}

func (a *Access) mount(path string) (root localfs.Handle, err error) {
	rest, err := a.choose(path)
	if err != nil {
		return root, err
	}
	// The path is walked as root, as rpc.mountd does: an automounter is squashed,
	// and must still reach a home below a directory that only its group may search.
	if rest == "." {
		rest = ""
	}
	root, err = a.policy.fs.Mount(&a.Call, directory(a.export).ID(), rest)
	if err = a.Outcome(err); errors.Is(err, syscall.EAGAIN) {
		err = ErrNotReady
	}
	return root, err
}

// choose grants the export through which path is mounted, and returns the path from there.
func (a *Access) choose(path string) (rest string, err error) {
	table, ctx, peer := a.view.table, a.rpc.Context(), a.rpc.Peer.Addr()
	if !errors.Is(table.AdmitsNow(peer), exports.ErrRefused) { // a stranger causes no look-up on disk
		path = a.policy.links.resolve(ctx, table, path)
	}
	places := table.Covering(path)
	if len(places) == 0 {
		return "", ErrNotExported
	}
	place, entry, err := exports.Choose(ctx, places, peer)
	if err != nil {
		return "", err
	}
	a.export, a.entry = place.Export, entry
	return place.Rest, a.grant(true)
}

// printable escapes whatever in a client's text could act on a terminal.
func printable(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}
