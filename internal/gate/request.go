package gate

import (
	"errors"
	"log/slog"
	"sync"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/exports"
	"github.com/nfsrdma/nfsrdma/internal/localfs"
	"github.com/nfsrdma/nfsrdma/internal/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const msgHung = "export hangs: further calls are told to try again"

var errGroups = errors.New("the user's groups cannot be looked up")

// A Request is an admitted call. It lasts until the function that got it returns.
type Request struct {
	// Call and File are what the methods of [localfs.FS] take.
	Call localfs.Call
	File localfs.Handle
	// Options is the caller's entry in the export, and must not be changed.
	Options *exports.Options

	gate   *Gate
	rpc    *oncrpc.Call
	view   *view
	export *export
	// undecided is why Enters could not tell.
	undecided error
}

var requests = sync.Pool{New: func() any { return new(Request) }}

func (g *Gate) newRequest(call *oncrpc.Call) *Request {
	r := requests.Get().(*Request)
	r.gate, r.rpc, r.view = g, call, g.current.Load()
	return r
}

func (r *Request) release() {
	groups := r.Call.Groups[:0]
	*r = Request{}
	r.Call.Groups = groups
	requests.Put(r)
}

// Do runs op if the export of handle admits call, and returns the status that the
// call has earned. It does not authenticate the handle: the filesystem does that
// when op uses it. Under [oncrpc.Call.NoWait], ErrJukebox means that the call has
// to be run again without. Do allocates nothing for a call that succeeds.
func (g *Gate) Do(call *oncrpc.Call, handle nfsproto.Handle, op func(*Request) error) nfsproto.Status {
	r := g.newRequest(call)
	defer r.release()
	err := g.admit(r, handle)
	if err == nil {
		err = g.run(r, op)
	}
	if err == nil {
		return nfsproto.OK
	}
	status := statusOf(err)
	g.report(r, status, err)
	return status
}

// DoRefused runs op for a call that Do has refused, but that may still give up what
// its caller holds. That can hang too, so it is capped with the export of handle, or
// with all the exports that are gone. It returns false if op was turned away.
func (g *Gate) DoRefused(call *oncrpc.Call, handle nfsproto.Handle, op func()) bool {
	if file, err := localfs.ParseHandle(handle); err == nil {
		if e := g.current.Load().byID[file.Export()]; e != nil {
			return e.load.run(call, op) == nil // Do has logged the call
		}
	}
	err := g.gone.run(call, op)
	if err != nil {
		g.turnedAway.Add(1)
		g.log.Log(slog.LevelWarn, call.Peer.Addr(), msgHung, slog.String("export", "(removed)"), slog.String("reason", err.Error()))
	}
	return err == nil
}

func (g *Gate) admit(r *Request, handle nfsproto.Handle) (err error) {
	if r.File, err = localfs.ParseHandle(handle); err != nil {
		return err
	}
	if r.export = r.view.byID[r.File.Export()]; r.export == nil {
		return r.view.missing()
	}
	client, err := g.match(r.export.Export, r.rpc)
	if err != nil {
		return err
	}
	r.grant(client)
	return g.identify(r)
}

// missing is the error for a handle whose export is not in the table.
func (v *view) missing() error {
	if v.table.Incomplete() {
		return exports.ErrLeftOut
	}
	return syscall.ESTALE
}

// match finds the entry of e that admits call.
func (g *Gate) match(e *exports.Export, call *oncrpc.Call) (client *exports.Client, err error) {
	if call.NoWait {
		client, err = e.MatchNow(call.Peer.Addr())
	} else {
		client, err = e.Match(call.Context(), call.Peer.Addr())
	}
	if err != nil {
		return nil, err
	}
	return client, g.believe(e, client, call)
}

func (r *Request) grant(client *exports.Client) {
	r.Options = &client.Options
	r.Call.ReadOnly, r.Call.Async, r.Call.CrossMounts = client.ReadOnly, client.Async, client.CrossMount
	r.Call.NoWait, r.Call.Nested = r.rpc.NoWait, (*crossing)(r)
}

// identify sets who the call acts as.
func (g *Gate) identify(r *Request) error {
	claimed, o := &r.rpc.Cred, r.Options
	if claimed.Flavor != oncrpc.AuthSys {
		r.Call.UID, r.Call.GID = o.AnonUID, o.AnonGID
		return nil
	}
	gid, groups, err := g.groupsOf(r)
	if err != nil {
		return err
	}
	if g.groups != nil && !o.AllSquash {
		if groups, err = g.groups.get(r.rpc); err != nil {
			return err
		}
	}
	r.Call.UID, r.Call.GID = o.SquashUID(uint32(claimed.UID)), o.SquashGID(uint32(gid))
	r.Call.Groups = exports.AppendGroups(r.Call.Groups, o, groups)
	return nil
}

// run runs op in its turn. A call that cannot block needs none.
func (g *Gate) run(r *Request, op func(*Request) error) (err error) {
	if r.rpc.NoWait {
		err = op(r)
	} else if hung := r.export.load.run(r.rpc, func() { err = op(r) }); hung != nil {
		g.turnedAway.Add(1)
		return hung
	}
	if r.undecided != nil {
		return r.undecided
	}
	return err
}

// report logs the failures that an administrator can do something about.
func (g *Gate) report(r *Request, status nfsproto.Status, err error) {
	var msg string
	switch {
	case errors.Is(err, exports.ErrRefused), errors.Is(err, errNotBelieved):
		g.refusedCalls.Add(1)
		msg = "call refused"
	case r.rpc.NoWait && status == nfsproto.ErrJukebox:
		return
	case errors.Is(err, errHung):
		msg = msgHung
	case status == nfsproto.ErrJukebox:
		msg = "call told to try again"
	case status == nfsproto.ErrIO:
		msg = "call failed with an I/O error"
	default:
		return
	}
	export := "(unknown)"
	if r.export != nil {
		export = r.export.Path
	}
	g.log.Log(slog.LevelWarn, r.rpc.Peer.Addr(), msg, slog.String("export", export), slog.String("reason", err.Error()))
}

// Second returns the other handle of a RENAME or LINK. It must belong to the
// same export, since only that one has admitted the caller.
func (r *Request) Second(handle nfsproto.Handle) (localfs.Handle, error) {
	h, err := localfs.ParseHandle(handle)
	switch {
	case err != nil || h.Export() == r.File.Export():
		return h, err
	case r.view.byID[h.Export()] == nil:
		return localfs.Handle{}, r.view.missing()
	}
	return localfs.Handle{}, syscall.EXDEV
}

// A crossing is a Request as the [localfs.Admitter] of its look-ups.
type crossing Request

func (c *crossing) Enters(id localfs.ExportID) bool {
	inner := c.view.byID[id]
	if inner == nil || !inner.NoHide && !c.Options.CrossMount {
		return false
	}
	client, err := c.gate.match(inner.Export, c.rpc)
	if err != nil && statusOf(err) == nfsproto.ErrJukebox && !errors.Is(err, exports.ErrUnsupported) {
		// The client would cache the empty directory that it got for a no.
		c.undecided = err
	}
	return err == nil && (client.NoHide || c.Options.CrossMount)
}
