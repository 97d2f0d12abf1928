package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// caller fails for a host that has no export, which can so make the server keep nothing.
// Linux takes a refusal by RPC for a reason to try NFSv3, whose MOUNT logs the path.
func (c *compound) caller() (from nfs4state.Caller, err error) {
	c.cfg.Policy.CatchUp(c.call.Context())
	if !c.cfg.Policy.Admits(c.call.Peer.Addr()) {
		c.cfg.Policy.Refuse(c.call, exports.ErrRefused)
		return from, oncrpc.AuthTooWeak
	}
	from.Call, from.Minor = c.call, c.head.Minor
	from.Principal, err = c.cfg.Policy.PrincipalOf(c.call)
	return from, err
}

// client returns the client of a call that has passed SEQUENCE.
func (c *compound) client() *nfs4state.Client { return c.session.Client() }

func exchangeID(c *compound, args *nfs4proto.ExchangeIDArgs) error {
	from, err := c.caller()
	if err != nil {
		return err
	}
	res, err := c.cfg.State.ExchangeID(from, args)
	res.XDR(&c.out)
	return err
}

func createSession(c *compound, args *nfs4proto.CreateSessionArgs) error {
	from, err := c.caller()
	if err != nil {
		return err
	}
	res, err := c.cfg.State.CreateSession(from, args)
	res.XDR(&c.out)
	return err
}

func bindConnection(c *compound, args *nfs4proto.Binding) error {
	res, err := c.cfg.State.Bind(c.call, *args)
	res.XDR(&c.out)
	return err
}

func destroySession(c *compound, id *nfs4proto.SessionID) error {
	if c.turn.Held() && *id == c.session.ID() && c.index < len(c.steps)-1 {
		return nfs4proto.ErrNotOnlyOp
	}
	return c.cfg.State.DestroySession(c.call, *id)
}

func destroyClient(c *compound, id *nfs4proto.ClientID) error {
	from, err := c.caller()
	if err != nil {
		return err
	}
	return c.cfg.State.DestroyClient(from, *id)
}

// planSequence keeps the calls to one export, which may hang, to a part of the session's slots.
func planSequence(c *compound, args *nfs4proto.SequenceArgs) {
	if s := c.cfg.State.Session(args.Session); s != nil {
		c.plan.Window = s.Window()
	}
}

func sequence(c *compound, args *nfs4proto.SequenceArgs) error {
	if c.session = c.cfg.State.Session(args.Session); c.session == nil {
		return nfs4proto.ErrBadSession
	}
	const leastCallHeader = 40
	limits := c.session.Limits()
	switch size := len(c.call.Args) + int(c.bulkSize) + len(c.call.Tail); {
	case leastCallHeader+size > int(limits.MaxCall):
		return nfs4proto.ErrReqTooBig
	case c.head.Count > limits.MaxOperations:
		return nfs4proto.ErrTooManyOps
	}
	c.keep = args.Cache
	if err := c.fits(sequenceSize); err != nil {
		return err
	}
	res, err := c.session.Sequence(c.call, args.Position, c.digest, !c.hurried && c.call.TurnedAway == nil)
	switch c.turn = res.Turn; {
	case err != nil && c.hurried:
		return errWouldWait
	case err != nil:
		return err
	case res.Reply != nil:
		c.out.Out = append(c.out.Out[:0], res.Reply...)
		return errReplayed
	}
	c.uncached = res.Repeated
	res.XDR(&c.out)
	return nil
}

func setCallback(c *compound, args *nfs4proto.Callback) error {
	if err := c.client().Guard(c.call); err != nil {
		return err
	}
	return c.session.SetCallback(args)
}

// ssvArgs are those of SET_SSV.
type ssvArgs struct{ secret, digest nfs4proto.Bytes }

func (a *ssvArgs) XDR(c *xdr.Codec) {
	a.secret.XDR(c)
	a.digest.XDR(c)
}

// setSSV has the answer for a client that did not get that protection, and none does.
func setSSV(*compound, *ssvArgs) error { return nfs4proto.ErrInval }

func reclaimComplete(c *compound, args *nfs4proto.ReclaimCompleteArgs) error {
	switch {
	case !args.OneFS:
		return c.client().CompleteReclaim()
	case !c.current.set():
		return nfs4proto.ErrNoFileHandle
	}
	return nil // no filesystem ever migrates here
}
