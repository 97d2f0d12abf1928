package export

import (
	"errors"
	"log/slog"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Temporary reports whether err is a refusal that may not last, so that the caller should try again.
func Temporary(err error) bool {
	return errors.Is(err, exports.ErrLookup) || errors.Is(err, exports.ErrLeftOut) || errors.Is(err, exports.ErrGroups)
}

// An Access is what one call may do with one handle, and as whom.
type Access struct {
	// Call and Handle are what package localfs takes. It authenticates the handle.
	Call   localfs.Call
	Handle localfs.Handle
	// Options is the caller's entry in the export, and must not be changed.
	Options *exports.Options

	policy *Policy
	rpc    *oncrpc.Call
	view   *view
	export *exports.Export
	// pending says that the decision waits for a name, a user's groups or a socket's owner.
	pending bool
	// undecided is why Enters could not tell.
	undecided error
}

// Check fills in a, or returns why call is refused. It never waits, and allocates
// nothing. a may be used only once [Access.Await] has succeeded, or if it is [Access.Ready].
func (p *Policy) Check(call *oncrpc.Call, handle []byte, a *Access) (err error) {
	groups := a.Call.Groups[:0]
	*a = Access{policy: p, rpc: call, view: p.current.Load()}
	a.Call.UID, a.Call.GID, a.Call.Groups = nobody, nobody, groups // which the storage refuses, and not root
	if a.Handle, err = localfs.ParseHandle(handle); err != nil {
		return err
	}
	if a.export = a.view.byID[a.Handle.Export()]; a.export == nil {
		return a.view.missing()
	}
	if err = a.decide(false); errors.Is(err, exports.ErrWouldBlock) {
		a.pending, err = true, nil
	}
	return err
}

// Ready reports whether Check has left nothing to wait for.
func (a *Access) Ready() bool { return !a.pending }

// Await completes what Check has begun.
func (a *Access) Await() error {
	if !a.pending {
		return nil
	}
	a.pending = false
	return a.decide(true)
}

func (a *Access) decide(wait bool) error {
	client, err := a.policy.match(a.export, a.rpc, wait)
	if err == nil {
		a.grant(client)
		err = a.identify(wait)
	}
	if errors.Is(err, exports.ErrRefused) || errors.Is(err, ErrNotBelieved) {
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

// match finds the entry of e that admits call.
func (p *Policy) match(e *exports.Export, call *oncrpc.Call, wait bool) (client *exports.Client, err error) {
	if wait {
		client, err = e.Match(call.Context(), call.Peer.Addr())
	} else {
		client, err = e.MatchNow(call.Peer.Addr())
	}
	if err != nil {
		return nil, err
	}
	return client, p.believe(e, client, call, wait)
}

func (a *Access) grant(client *exports.Client) {
	a.Options, a.Call.Nested = &client.Options, (*crossing)(a)
	a.Call.ReadOnly, a.Call.Async, a.Call.CrossMounts = client.ReadOnly, client.Async, client.CrossMount
}

// identify sets who the call acts as.
func (a *Access) identify(wait bool) error {
	claimed, o := &a.rpc.Cred, a.Options
	if claimed.Flavor != oncrpc.AuthSys {
		a.Call.UID, a.Call.GID = o.AnonUID, o.AnonGID
		return nil
	}
	gid, groups, err := a.claimedGroups(wait)
	if err == nil && a.policy.groups != nil && !o.AllSquash {
		groups, err = a.policy.groups.Get(a.rpc, wait)
	}
	a.Call.UID, a.Call.GID = o.SquashUID(uint32(claimed.UID)), o.SquashGID(uint32(gid))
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
	client, err := c.policy.match(inner, c.rpc, true)
	if Temporary(err) && !errors.Is(err, exports.ErrUnsupported) {
		c.undecided = err
	}
	return err == nil && (client.NoHide || c.Options.CrossMount)
}
