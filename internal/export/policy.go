// Package export decides who may do what, and as whom. It turns a call and its handle, or a
// path to mount, into an [Access] or an error, which each protocol maps to its own status.
//
// Nothing is remembered from a mount: every call is checked against the current
// table, so a new table applies to mounted clients at once.
package export

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Config is what New needs.
type Config struct {
	// FS is told its exports by the policy. The caller closes it.
	FS    *localfs.FS
	Table *exports.Table
	// Groups, if set, replaces the supplementary groups that callers send, of
	// which AUTH_SYS carries only 16. See [SystemGroups].
	Groups exports.GroupSource
	// DirectIO lists the paths of the exports whose large transfers bypass the page cache, in any table.
	DirectIO []string
	// LinkPatience is how long a mount waits to read a symbolic link. The default is five seconds.
	LinkPatience time.Duration
	// Source, if set, is where tables come from without being asked for.
	Source Source
	Logger *slog.Logger
}

// A Policy applies the table of exports. Its methods are safe for concurrent use.
type Policy struct {
	fs     *localfs.FS
	log    *lograte.Logger
	groups *exports.GroupCache // nil unless groups are looked up
	links  linkReader
	source Source // or nil
	direct []string
	uid    uint32   // of the server
	peers  sync.Map // by connection; see peerOf

	reload  sync.Mutex // makes the FS and current agree on the last table
	current atomic.Pointer[view]

	refusedCalls, refusedMounts atomic.Uint64
}

// A view is a table, indexed. It never changes.
type view struct {
	table     *exports.Table
	byID      map[localfs.ExportID]*exports.Export
	namespace *namespace
}

// New returns the policy of cfg.Table.
func New(cfg Config) (*Policy, error) {
	p := &Policy{fs: cfg.FS, log: lograte.New(cfg.Logger), uid: uint32(os.Geteuid()), direct: cfg.DirectIO, source: cfg.Source}
	p.links.read, p.links.patience = exports.ReadLink, cmp.Or(cfg.LinkPatience, oncrpc.DefaultHungAfter)
	if cfg.Groups != nil {
		p.groups = exports.NewGroupCache(cfg.Groups, p.log)
	}
	if err := p.SetTable(cfg.Table); err != nil {
		return nil, err
	}
	return p, nil
}

// SetTable replaces the exports, for every call that starts after it returns, and
// the groups that were looked up, which may take five seconds. On failure nothing has changed.
func (p *Policy) SetTable(table *exports.Table) error {
	err := p.setExports(table, p.fs.SetExports)
	if err == nil && p.groups != nil {
		p.groups.Renew()
	}
	return err
}

// ChangeTable is SetTable for a change that concerns only some exports. It renews neither
// the groups, nor where the other exports' paths may lead.
func (p *Policy) ChangeTable(table *exports.Table) error {
	return p.setExports(table, p.fs.ChangeExports)
}

func (p *Policy) setExports(table *exports.Table, serve func([]localfs.Export) error) error {
	p.reload.Lock()
	defer p.reload.Unlock()
	next := &view{table: table, byID: make(map[localfs.ExportID]*exports.Export), namespace: newNamespace(table)}
	var dirs []localfs.Export
	for _, e := range table.All() { // one that is left out still keeps crossmnt from serving its filesystem
		dir := directory(e)
		dir.Direct = slices.Contains(p.direct, e.Path)
		id := dir.ID()
		if twin := next.byID[id]; twin != nil {
			return fmt.Errorf("exports %q and %q would have the same file handles: give one an fsid= of its own", twin.Path, e.Path)
		}
		next.byID[id] = e
		dirs = append(dirs, dir)
	}
	if err := serve(dirs); err != nil {
		return err
	}
	p.current.Store(next)
	return nil
}

func directory(e *exports.Export) localfs.Export {
	return localfs.Export{Path: e.Path, FSID: e.FSID, Mountpoint: e.Mountpoint, Contested: e.Contested}
}

// Table returns the current exports.
func (p *Policy) Table() *exports.Table { return p.current.Load().table }

// ExportPath returns the path of a current export, or "" if there is none with that id.
func (p *Policy) ExportPath(id localfs.ExportID) string {
	if e := p.current.Load().byID[id]; e != nil {
		return e.Path
	}
	return ""
}

// Diagnose returns the condition of an export's disk. It never waits.
func (p *Policy) Diagnose(e *exports.Export) localfs.Diagnosis {
	return p.fs.Diagnose(directory(e).ID())
}

// Explain returns err, unless the condition of the call's export says better why it has failed.
func (a *Access) Explain(err error) error {
	if found := a.policy.fs.Diagnose(a.Handle.Export()); found.Condition != localfs.Available {
		return fmt.Errorf("the export %v", found)
	}
	return err
}

// FS returns the filesystem that an [Access] is for.
func (p *Policy) FS() *localfs.FS { return p.fs }

// Admits reports whether any export may admit addr. It never waits: while that
// depends on a name that is not known yet, or on a mistake, the answer is yes, and
// each call is still checked by itself.
func (p *Policy) Admits(addr netip.Addr) bool {
	table := p.Table()
	return table.Incomplete() || !errors.Is(table.AdmitsNow(addr), exports.ErrRefused)
}

// Stats counts what a policy did not let through.
type Stats struct {
	// RefusedCalls counts calls from an address or port that their export does
	// not admit, and RefusedMounts the mounts that failed for any reason.
	RefusedCalls, RefusedMounts uint64
}

// Stats returns the counts since New.
func (p *Policy) Stats() Stats {
	return Stats{RefusedCalls: p.refusedCalls.Load(), RefusedMounts: p.refusedMounts.Load()}
}
