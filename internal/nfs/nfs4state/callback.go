package nfs4state

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// callbackSize is the largest call that the server makes, with the longest owner.
	callbackSize = 2048
	// A callback that fails for the moment is made again after firstRetry, and then ever later.
	firstRetry, lastRetry = 10 * time.Millisecond, time.Second
)

var errNoBackchannel = errors.New("the client has no back channel")

// A backchannel is the state of a session's calls to its client. They use one slot.
type backchannel struct {
	turn     chan struct{} // is full while a call has the slot, and guards sequence
	sequence nfs4proto.SequenceID

	// The session's mutex guards these.
	minor  nfs4proto.Minor
	header *oncrpc.CallHeader // nil if the client accepts no flavor that the server has
	roomy  bool               // the client's limits allow the server's calls
	wanted bool               // the client has bound a connection, and is told when that is lost
	faulty bool               // the two sides no longer agree on the slot
}

// open comes before anyone else knows the session's id.
func (b *backchannel) open(minor nfs4proto.Minor, args *nfs4proto.CreateSessionArgs) {
	b.minor, b.roomy = minor, args.Back.MaxCall >= callbackSize && args.Back.MaxOperations >= 2 && args.Back.Slots >= 1
	b.header = headerFor(&args.Callback)
}

func headerFor(cb *nfs4proto.Callback) *oncrpc.CallHeader {
	for _, cred := range cb.Creds {
		if cred.Flavor == oncrpc.AuthNone || cred.Flavor == oncrpc.AuthSys {
			cred.Machine = slices.Clone(cred.Machine)
			return &oncrpc.CallHeader{Program: cb.Program, Version: nfs4proto.CallbackVersion, Procedure: nfs4proto.ProcCompound, Cred: cred}
		}
	}
	return nil
}

func (b *backchannel) usable() bool { return b.header != nil && b.roomy && !b.faulty }

// SetCallback changes how the client is called.
func (s *Session) SetCallback(cb *nfs4proto.Callback) error {
	header := headerFor(cb)
	if header == nil {
		return nfs4proto.ErrNoEnt // RFC 5661, 18.33.3: the server knows none of its contexts
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.back.header = header
	return nil
}

// wayBack returns the newest connection for callbacks, or nil. The caller holds s.mu.
func (s *Session) wayBack() *oncrpc.Backchannel {
	for _, conn := range slices.Backward(s.conns) {
		if conn.back != nil && !conn.ended() {
			return conn.back
		}
	}
	return nil
}

// reachable returns a session by which the client can be called, or nil. The caller holds the table's mutex.
func (c *Client) reachable() *Session {
	for _, s := range slices.Backward(c.sessions) {
		s.mu.Lock()
		ok := s.back.usable() && s.wayBack() != nil
		s.mu.Unlock()
		if ok {
			return s
		}
	}
	return nil
}

// tell makes a callback until the client has taken it, or until ctx ends. A recall can
// overtake the reply that grants the delegation, so the client's ignorance may pass too.
// heard gets the outcome of each try.
func (c *Client) tell(ctx context.Context, args *nfs4proto.CallbackArgs, heard func(error)) {
	t := c.table
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		t.mu.Lock()
		s := c.reachable()
		t.mu.Unlock()
		err := errNoBackchannel
		if s != nil {
			err = s.call(ctx, args)
			heard(err)
		}
		if status, answered := errors.AsType[nfs4proto.Status](err); err == nil || answered && !passing(status, args.Op) {
			return
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

func passing(status nfs4proto.Status, op nfs4proto.CallbackOpcode) bool {
	switch status {
	case nfs4proto.ErrDelay, nfs4proto.ErrRetryUncachedRep, nfs4proto.ErrSeqMisordered, nfs4proto.ErrBadSession:
		return true
	case nfs4proto.ErrBadHandle, nfs4proto.ErrBadStateid:
		return op == nfs4proto.CallbackRecall
	}
	return false
}

// call waits for the slot until ctx ends. Once the call is sent it waits for a lease,
// since only the reply tells the slot's number.
func (s *Session) call(ctx context.Context, args *nfs4proto.CallbackArgs) error {
	t, b := s.client.table, &s.back
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	s.mu.Lock()
	way, header, usable := s.wayBack(), b.header, b.usable()
	args.Minor, args.Position = b.minor, nfs4proto.Position{Session: s.id, Sequence: b.sequence + 1}
	s.mu.Unlock()
	if way == nil || !usable {
		return errNoBackchannel
	}
	ctx, cancel := context.WithTimeout(t.ctx, t.cfg.Lease)
	defer cancel()
	var res nfs4proto.CallbackResult
	reply, err := way.Call(ctx, *header, xdr.Append(nil, args))
	if err == nil {
		err = xdr.Parse(reply, &res)
	}
	switch {
	case errors.Is(err, oncrpc.ErrClientClosed), t.ctx.Err() != nil:
		return errNoBackchannel // it goes again with the same number
	case err != nil:
		s.fault(err)
		return err
	case res.Count > 0 && res.Sequence == nfs4proto.OK:
		b.sequence++
	case res.Status != nfs4proto.ErrDelay && res.Status != nfs4proto.ErrBadSession:
		s.fault(res.Status)
	}
	if res.Status != nfs4proto.OK {
		return res.Status
	}
	return nil
}

// fault makes the client replace the session.
func (s *Session) fault(reason error) {
	s.mu.Lock()
	s.back.faulty = true
	s.mu.Unlock()
	s.client.table.log.Log(slog.LevelWarn, s.client.who.addr, "an NFSv4 client does not take callbacks", slog.String("reason", reason.Error()))
}
