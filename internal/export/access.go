package export

import (
	"errors"
	"log/slog"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// negotiatingVersion is the version of NFS whose clients find a flavor by trying, so that a wrong one is no event.
const negotiatingVersion = 4

// Temporary reports whether err is a refusal that may not last, so that the caller should try again.
func Temporary(err error) bool {
	return errors.Is(err, exports.ErrLookup) || errors.Is(err, exports.ErrLeftOut) || errors.Is(err, exports.ErrGroups)
}

// An Access is what one call may do with one handle, and as whom.
type Access struct {
	// Call and Handle are what package localfs takes. It authenticates the handle.
	Call   localfs.Call
	Handle localfs.Handle
	// Options are those of the caller's entry in the export, for the call's flavor.
	Options exports.Options

	policy *Policy
	rpc    *oncrpc.Call
	view   *view
	export *exports.Export
	entry  *exports.Client
	// anyFlavor says that the entry's sec= does not apply.
	anyFlavor bool
	// pending says that the decision waits for a name, a user's groups or a socket's owner.
	pending bool
	// outdated says that it waits for a newer table.
	outdated bool
	// undecided is why Enters could not tell.
	undecided error
}

// Check fills in a, or returns why call is refused. It never waits, and allocates
// nothing. a may be used only once [Access.Await] has succeeded, or if it is [Access.Ready].
func (p *Policy) Check(call *oncrpc.Call, handle []byte, a *Access) error {
	return p.check(call, handle, a, false)
}

func (p *Policy) check(call *oncrpc.Call, handle []byte, a *Access, anyFlavor bool) (err error) {
	groups := a.Call.Groups[:0]
	*a = Access{policy: p, rpc: call, view: p.current.Load(), anyFlavor: anyFlavor}
	a.Call.UID, a.Call.GID, a.Call.Groups = nobody, nobody, groups // which the storage refuses, and not root
	if a.Handle, err = localfs.ParseHandle(handle); err != nil {
		return err
	}
	if a.export = a.view.byID[a.Handle.Export()]; a.export == nil {
		return a.unlessOutdated(a.view.missing())
	}
	if err = a.decide(false); errors.Is(err, exports.ErrWouldBlock) {
		a.pending, err = true, nil
	}
	return a.unlessOutdated(err)
}

// Ready reports whether Check has left nothing to wait for.
func (a *Access) Ready() bool { return !a.pending }

// Await completes what Check has begun.
func (a *Access) Await() error {
	if !a.pending {
		return nil
	}
	if a.pending = false; a.outdated && !a.catchUp() {
		return a.view.missing()
	}
	return a.decide(true)
}

func (a *Access) decide(wait bool) error {
	err := a.match(wait)
	if err == nil {
		err = a.identify(wait)
	}
	if errors.Is(err, exports.ErrRefused) || errors.Is(err, ErrNotBelieved) || WrongFlavor(err) && a.rpc.Version != negotiatingVersion {
		a.policy.refusedCalls.Add(1)
		a.Log("call refused", err)
	}
	return err
}

// missing is the error for a handle whose export is not in the table.
func (v *view) missing() error {
	if v.table.Incomplete() {
		return exports.ErrLeftOut
	}
	return syscall.ESTALE
}

// match finds the entry of the export that admits the call, and grants its rights.
func (a *Access) match(wait bool) (err error) {
	if wait {
		a.entry, err = a.export.Match(a.rpc.Context(), a.rpc.Peer.Addr())
	} else {
		a.entry, err = a.export.MatchNow(a.rpc.Peer.Addr())
	}
	if err != nil {
		return err
	}
	return a.grant(wait)
}

// grant fails unless the entry accepts the call's flavor, and the caller is believed.
func (a *Access) grant(wait bool) (err error) {
	o := &a.Options
	if *o, err = optionsFor(a.entry, a.rpc, a.anyFlavor); err == nil && !a.proven() {
		err = a.policy.believe(a.export, o, a.rpc, wait)
	}
	if err == nil {
		a.Call.Nested, a.Call.ReadOnly, a.Call.Async, a.Call.CrossMounts = (*crossing)(a), o.ReadOnly, o.Async, o.CrossMount
	}
	return err
}

// identify sets who the call acts as.
func (a *Access) identify(wait bool) (err error) {
	cred, o := &a.rpc.Cred, &a.Options
	if !cred.HasUser() {
		a.Call.UID, a.Call.GID = o.AnonUID, o.AnonGID
		return nil
	}
	gid, groups := cred.GID, cred.Groups // a principal's are this host's own
	if cred.Principal == nil {
		if gid, groups, err = a.claimedGroups(wait); err == nil && a.policy.groups != nil && !o.AllSquash {
			groups, err = a.policy.groups.Get(a.rpc, wait)
		}
	}
	a.Call.UID, a.Call.GID = o.SquashUID(uint32(cred.UID)), o.SquashGID(uint32(gid))
	a.Call.Groups = exports.AppendGroups(a.Call.Groups[:0], o, groups)
	return err
}

// Log tells the administrator, at a limited rate, what has become of the call.
func (a *Access) Log(msg string, reason error) {
	path := "(unknown)"
	if a.export != nil {
		path = a.export.Path
	}
	a.policy.log.Log(slog.LevelWarn, a.rpc.Peer.Addr(), msg, slog.String("export", path), slog.String("reason", reason.Error()))
}

// Open opens the call's file, for the caller to close.
func (a *Access) Open() (localfs.File, error) { return a.policy.fs.Open(&a.Call, &a.Handle) }

// OpenSecond opens the other file of a RENAME or LINK. It must belong to the
// same export, since only that one has admitted the caller.
func (a *Access) OpenSecond(handle []byte) (localfs.File, error) {
	switch h, err := localfs.ParseHandle(handle); {
	case err != nil:
		return localfs.File{}, err
	case h.Export() == a.Handle.Export():
		return a.policy.fs.Open(&a.Call, &h)
	case a.view.byID[h.Export()] == nil:
		return localfs.File{}, a.view.missing()
	}
	return localfs.File{}, syscall.EXDEV
}

// Outcome returns err, unless a look-up has met an inner export whose answer is not known
// yet. The client would cache the empty directory that it got for a no.
func (a *Access) Outcome(err error) error {
	if a.undecided != nil {
		return a.undecided
	}
	return err
}

// A crossing is an Access as the [localfs.Admitter] of its look-ups.
type crossing Access

func (c *crossing) Enters(id localfs.ExportID) bool {
	inner := c.view.byID[id]
	if inner == nil || !inner.NoHide && !c.Options.CrossMount {
		return false
	}
	there := Access{policy: c.policy, rpc: c.rpc, export: inner, anyFlavor: c.anyFlavor}
	err := there.match(true)
	if Temporary(err) && !errors.Is(err, exports.ErrUnsupported) {
		c.undecided = err
	}
	return err == nil && (there.Options.NoHide || c.Options.CrossMount)
}
