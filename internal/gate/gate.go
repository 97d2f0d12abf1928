// Package gate stands between the RPC programs and the filesystem. It turns a
// call and its handle, or a MOUNT path, into an export and the identity and
// rights that the caller has there, and turns the outcome into an NFS status.
//
// Nothing is remembered from a mount: every call is checked against the current
// table, so a new table applies to mounted clients at once.
package gate

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/exports"
	"github.com/nfsrdma/nfsrdma/internal/localfs"
	"github.com/nfsrdma/nfsrdma/internal/lograte"
)

// Config is what New needs.
type Config struct {
	// FS is told its exports by the gate. The caller closes it.
	FS    *localfs.FS
	Table *exports.Table
	// Groups, if set, replaces the supplementary groups that callers send, of
	// which AUTH_SYS carries only 16. See [SystemGroups].
	Groups GroupSource
	// Stall is how long none of an export's running calls may end before those
	// that wait behind them are told to try again. The default is five seconds.
	Stall time.Duration
	// MaxCalls is how many calls the system has threads and descriptors for. One
	// export runs half as many.
	MaxCalls int
	// MaxAbandoned is how many calls of ended connections an export may run before
	// every address that has one among them has to wait for it.
	MaxAbandoned int
	Logger       *slog.Logger
}

// A Gate admits calls. Its methods are safe for concurrent use.
type Gate struct {
	fs     *localfs.FS
	log    *lograte.Logger
	groups *groupCache // nil unless groups are looked up
	links  linkReader
	totals *totals
	gone   *load    // of the exports that no longer exist
	uid    uint32   // of the server
	peers  sync.Map // by connection; see peerOf

	reload  sync.Mutex // makes the FS and current agree on the last table
	current atomic.Pointer[view]

	refusedCalls, refusedMounts, turnedAway atomic.Uint64
}

// A view is a table, indexed. It never changes.
type view struct {
	table *exports.Table
	byID  map[localfs.ExportID]*export
}

type export struct {
	*exports.Export
	// load outlasts reloads, as the calls that it counts may.
	load *load
}

// New returns a gate to the exports of cfg.Table.
func New(cfg Config) (*Gate, error) {
	g := &Gate{fs: cfg.FS, log: lograte.New(cfg.Logger), totals: newTotals(&cfg), uid: uint32(os.Geteuid())}
	g.gone = g.totals.newLoad()
	g.links.read, g.links.patience = exports.ReadLink, g.totals.stall
	if cfg.Groups != nil {
		g.groups = newGroupCache(cfg.Groups, g.log)
	}
	g.current.Store(&view{})
	if err := g.SetTable(cfg.Table); err != nil {
		return nil, err
	}
	return g, nil
}

// SetTable replaces the exports, for every call that starts after it returns, and
// forgets the groups that were looked up. On failure nothing has changed.
func (g *Gate) SetTable(table *exports.Table) error {
	g.reload.Lock()
	defer g.reload.Unlock()
	old := g.current.Load()
	next := &view{table: table, byID: make(map[localfs.ExportID]*export)}
	var dirs []localfs.Export
	for _, e := range table.All() { // one that is left out still keeps crossmnt from serving its filesystem
		dir := directory(e)
		id := dir.ID()
		if twin := next.byID[id]; twin != nil {
			return fmt.Errorf("exports %q and %q would have the same file handles: give one an fsid= of its own", twin.Path, e.Path)
		}
		if before := old.byID[id]; before != nil {
			next.byID[id] = &export{e, before.load}
		} else {
			next.byID[id] = &export{e, g.totals.newLoad()}
		}
		dirs = append(dirs, dir)
	}
	if err := g.fs.SetExports(dirs); err != nil {
		return err
	}
	g.current.Store(next)
	if g.groups != nil {
		g.groups.known.Purge()
	}
	return nil
}

func directory(e *exports.Export) localfs.Export {
	return localfs.Export{Path: e.Path, FSID: e.FSID, Mountpoint: e.Mountpoint, Contested: e.Contested}
}

// Table returns the current exports.
func (g *Gate) Table() *exports.Table { return g.current.Load().table }

// ExportPath returns the path of a current export, or "" if there is none with that id.
func (g *Gate) ExportPath(id localfs.ExportID) string {
	if e := g.current.Load().byID[id]; e != nil {
		return e.Path
	}
	return ""
}

// FS returns the filesystem behind the gate, for use within [Gate.Do].
func (g *Gate) FS() *localfs.FS { return g.fs }

// Admits reports whether any export may admit addr. It never waits: while that
// depends on a name that is not known yet, or on a mistake, the answer is yes, and
// each call is still checked by itself.
func (g *Gate) Admits(addr netip.Addr) bool {
	table := g.Table()
	return table.Incomplete() || !errors.Is(table.AdmitsNow(addr), exports.ErrRefused)
}

// Stats counts what a gate did not let through.
type Stats struct {
	// RefusedCalls counts calls from an address or port that their export does
	// not admit, and RefusedMounts the mounts that failed for any reason.
	RefusedCalls, RefusedMounts uint64
	// TurnedAway counts calls that were told to try again because their export hangs.
	TurnedAway uint64
}

// Stats returns the counts since New.
func (g *Gate) Stats() Stats {
	return Stats{RefusedCalls: g.refusedCalls.Load(), RefusedMounts: g.refusedMounts.Load(), TurnedAway: g.turnedAway.Load()}
}
