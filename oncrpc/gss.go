package oncrpc

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// RPCSEC_GSS (RFC 2203). A caller first sets up a context, by calls to procedure 0. Each later
// call names that, and has a sequence number and a checksum of its header. This file takes
// such a call up to its plan. gsscontext.go keeps the contexts, and gssbody.go checks and
// protects the bodies of calls and replies.

const (
	gssVersion = 1
	// sequenceLimit is the first sequence number that is too high.
	sequenceLimit = 1 << 31

	// GSS-API's major statuses.
	gssComplete       = 0
	gssContinueNeeded = 1
	gssNoContext      = 8 << 16
	gssFailure        = 13 << 16
)

// A gssProcedure says what a call does with its context.
type gssProcedure uint32

const (
	gssData gssProcedure = iota
	gssInit
	gssContinue
	gssDestroy
)

// errReplay ends a connection. The RFC has the call dropped in silence, but NFSv4 sends a call
// again only on a new connection, and so would wait for ever.
var errReplay = errors.New("a call's sequence number has been used before, or is too old")

// A gssCredential is the credential of RPCSEC_GSS.
type gssCredential struct {
	procedure gssProcedure
	sequence  uint32
	flavor    Flavor
	handle    []byte
}

func parseGSSCredential(body []byte, called ProcedureNumber) (c gssCredential, err error) {
	d := xdr.NewDecoder(body)
	version := d.Uint32()
	c.procedure, c.sequence = gssProcedure(d.Uint32()), d.Uint32()
	c.flavor, c.handle = GSSFlavor(GSSService(d.Uint32())), d.Opaque(maxAuthBody)
	switch {
	case d.Err() != nil, len(d.Rest()) > 0, c.procedure > gssDestroy, c.procedure != gssData && called != 0:
		return c, AuthBadCred
	case c.setsUp() && version != gssVersion:
		return c, AuthRejectedCred
	case !c.setsUp() && (version != gssVersion || c.flavor == AuthGSS), c.procedure == gssInit && len(c.handle) > 0:
		return c, AuthBadCred
	}
	return c, nil
}

func (c *gssCredential) setsUp() bool { return c.procedure == gssInit || c.procedure == gssContinue }

// authenticate takes a call of RPCSEC_GSS on from its header, on a goroutine of its own.
func (x *exchange) authenticate() {
	growStack(false)
	var results []byte
	cred, err := parseGSSCredential(x.proof.credential.body, x.call.Procedure)
	if err == nil {
		err = x.guard(func() (err error) {
			if cred.setsUp() {
				results, err = x.setUp(&cred)
				return err
			}
			return x.verify(&cred)
		})
	}
	switch {
	case errors.Is(err, errReplay):
		x.session.link.Fail(err)
		x.answer(nil)
	case err == nil && cred.procedure != gssData:
		x.answer(x.replyWith(results))
	default:
		x.makePlan(err)
		x.schedule(rpc.Own)
	}
}

// answer ends a call that reaches no procedure.
func (x *exchange) answer(message []byte) {
	if _, ok := x.transfer.Layout(rpc.Needs{Refused: true}, rpc.Own); ok {
		x.transfer.Skip()
		x.send(rpc.Reply{Message: message}, rpc.Own)
	}
}

// setUp passes the call's token to the mechanism, and returns the results (RFC 2203, 5.2.3.1).
func (x *exchange) setUp(cred *gssCredential) (results []byte, err error) {
	mux, d := x.session.mux, xdr.NewDecoder(x.call.Args)
	token := d.Opaque(len(x.call.Args))
	switch _, err := mux.find(&x.call.CallHeader); {
	case x.proof.verifier.flavor != AuthNone:
		return nil, AuthBadVerf
	case err != nil:
		return nil, err
	case d.Err() != nil || x.message.Reduced:
		return nil, GarbageArgs
	}
	c, token, err := mux.contexts.accept(&x.call, cred, token)
	var handle []byte
	var major, minor uint32 = gssComplete, 0
	if err == nil {
		defer c.release()
		handle = binary.BigEndian.AppendUint64(nil, uint64(c.handle))
		if c.principal.Load() == nil {
			major = gssContinueNeeded
		} else {
			err = x.auth.sign(c, sequenceWindow)
		}
	}
	if err != nil {
		if handle, token, major = nil, nil, gssFailure; x.call.Context().Err() == nil {
			mux.contexts.refused.Add(1)
			mux.log.Log(slog.LevelWarn, x.call.Peer.Addr(), "security context refused", slog.String("reason", err.Error()))
		}
		if e, ok := errors.AsType[*GSSError](err); ok && e.Major > gssContinueNeeded {
			major, minor = e.Major, e.Minor
		}
	}
	results = xdr.AppendUint32(xdr.AppendUint32(xdr.AppendOpaque(nil, handle), major), minor)
	return xdr.AppendOpaque(xdr.AppendUint32(results, uint32(sequenceWindow)), token), nil
}

// verify checks a call against its context, and leaves its plain arguments (RFC 2203, 5.3.3).
func (x *exchange) verify(cred *gssCredential) error {
	c := x.session.mux.contexts.find(cred.handle)
	if c == nil {
		return AuthGSSCredProblem
	}
	x.auth.context = c
	who, now := c.principal.Load(), time.Now()
	switch {
	case who == nil, x.proof.verifier.flavor != AuthGSS, c.VerifyMIC(x.proof.header, x.proof.verifier.body) != nil:
		return AuthGSSCredProblem
	case cred.sequence >= sequenceLimit, now.After(who.Expires):
		return AuthGSSCtxProblem
	case !c.use(cred, now):
		return errReplay
	case x.auth.sign(c, cred.sequence) != nil:
		return AuthGSSCtxProblem
	}
	x.auth.flavor, x.auth.sequence = cred.flavor, cred.sequence
	x.call.Cred = Credential{Flavor: cred.flavor, Principal: who, UID: noID, GID: noID}
	if u := who.User; u != nil {
		x.call.Cred.UID, x.call.Cred.GID, x.call.Cred.Groups = u.UID, u.GID, u.Groups
	}
	if cred.procedure == gssDestroy {
		x.session.mux.contexts.remove(c)
		return nil
	}
	if !x.auth.wraps() {
		return nil
	}
	args, err := x.auth.unwrap(x.call.Args)
	if err == nil && x.message.Reduced {
		err = errUnprotectedChunk
	}
	if err != nil {
		x.session.mux.log.Log(slog.LevelWarn, x.call.Peer.Addr(), "call refused, since it has been damaged or changed on its way",
			slog.String("principal", who.Name), slog.String("reason", err.Error()))
		return GarbageArgs
	}
	x.call.Args = slices.Clip(args)
	return nil
}
