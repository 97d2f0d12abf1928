package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// sessionMessage bounds the calls and replies of a session. It is what Linux asks for its back channel.
const sessionMessage = 4096

// A Session is one of NFS 4.1 or 4.2, with one slot and no back channel. It is enough to
// try a mount. It does not outlast its connection, and is not safe for concurrent use.
type Session struct {
	Minor nfs4proto.Minor
	ID    nfs4proto.ClientID

	client   *Client
	position nfs4proto.Position
}

// NewSession introduces a new client to the server, in the newest minor version that both
// have. Its name is random, so it never replaces the state of this host's mounts.
func (c *Client) NewSession(ctx context.Context) (*Session, error) {
	s := &Session{client: c, Minor: 2}
	var id nfs4proto.ExchangeIDResult
	exchange := nfs4proto.Op{Code: nfs4proto.OpExchangeID, Result: &id, Args: &nfs4proto.ExchangeIDArgs{
		Owner: fmt.Appendf(nil, "nfsrdmad %016x", rand.Uint64()), Verifier: nfs4proto.Verifier(rand.Uint64()),
	}}
	_, err := s.compound(ctx, exchange)
	if errors.Is(err, nfs4proto.ErrMinorVersMismatch) {
		s.Minor = 1
		_, err = s.compound(ctx, exchange)
	}
	if err != nil {
		return nil, fmt.Errorf("EXCHANGE_ID: %w", err)
	}
	s.ID = id.Client

	const callbackProgram, operations = 0x40000000, 8
	limits := nfs4proto.Channel{MaxCall: sessionMessage, MaxReply: sessionMessage, MaxCachedReply: sessionMessage, MaxOperations: operations, Slots: 1}
	var created nfs4proto.CreateSessionResult
	if _, err := s.compound(ctx, nfs4proto.Op{Code: nfs4proto.OpCreateSession, Result: &created, Args: &nfs4proto.CreateSessionArgs{
		Client: id.Client, SessionTerms: nfs4proto.SessionTerms{Sequence: id.Sequence, Fore: limits, Back: limits},
		Callback: nfs4proto.Callback{Program: callbackProgram, Creds: []oncrpc.Credential{{Flavor: oncrpc.AuthNone}}},
	}}); err != nil {
		_, _ = s.compound(ctx, nfs4proto.Op{Code: nfs4proto.OpDestroyClientID, Args: &s.ID}) // or it ends with its lease
		return nil, fmt.Errorf("CREATE_SESSION: %w", err)
	}
	s.position.Session = created.Session
	return s, nil
}

// compound makes one call, and returns how many operations succeeded. The results own their memory.
func (s *Session) compound(ctx context.Context, ops ...nfs4proto.Op) (done int, err error) {
	c := s.client
	x := c.begin(nfs4proto.ProcCompound, sessionMessage)
	defer x.free()
	x.Version, x.XID, x.Args = nfs4proto.Version, oncrpc.XID(c.lastXID.Add(1)), nfs4proto.AppendCompound(nil, s.Minor, ops...)
	if err := c.attempt(ctx, c.conn.Load(), x); err != nil {
		return 0, err
	}
	return nfs4proto.ParseReply(slices.Clone(x.reply.Results), ops...)
}

// Do runs operations behind a SEQUENCE. It repeats them after DELAY, until ctx ends. A
// status other than OK is returned as an error of type [nfs4proto.Status].
func (s *Session) Do(ctx context.Context, ops ...nfs4proto.Op) error {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		args := nfs4proto.SequenceArgs{Position: s.position}
		args.Sequence++
		sequence := nfs4proto.Op{Code: nfs4proto.OpSequence, Args: &args, Result: new(nfs4proto.SequenceResult)}
		done, err := s.compound(ctx, append([]nfs4proto.Op{sequence}, ops...)...)
		if done > 0 {
			s.position = args.Position
		}
		if !errors.Is(err, nfs4proto.ErrDelay) || sleep(ctx, pause) != nil {
			return err
		}
	}
}

// Walk looks up a path from the server's root, name by name as a mount does. It follows no symbolic link.
func (s *Session) Walk(ctx context.Context, path string) (nfs4proto.Handle, nfs4proto.FileType, error) {
	var handle nfs4proto.Handle
	var attrs nfs4proto.Attrs
	describe := []nfs4proto.Op{
		{Code: nfs4proto.OpGetFH, Result: &handle},
		{Code: nfs4proto.OpGetattr, Args: new(nfs4proto.BitmapOf(nfs4proto.AttrType)), Result: &attrs},
	}
	err := s.Do(ctx, append([]nfs4proto.Op{{Code: nfs4proto.OpPutRootFH}}, describe...)...)
	for _, name := range splitPath(path) {
		if err == nil {
			lookup := []nfs4proto.Op{{Code: nfs4proto.OpPutFH, Args: new(handle)}, {Code: nfs4proto.OpLookup, Args: new(nfs4proto.Name(name))}}
			err = s.Do(ctx, append(lookup, describe...)...)
		}
	}
	if err != nil {
		return nil, 0, err
	}
	values := xdr.NewDecoder(attrs.Values)
	fileType := nfs4proto.FileType(values.Uint32())
	return handle, fileType, badReply(values.Err())
}

// Destroy makes the server forget the session and its client.
func (s *Session) Destroy(ctx context.Context) error {
	for _, op := range []nfs4proto.Op{{Code: nfs4proto.OpDestroySession, Args: &s.position.Session}, {Code: nfs4proto.OpDestroyClientID, Args: &s.ID}} {
		if _, err := s.compound(ctx, op); err != nil {
			return fmt.Errorf("%v: %w", op.Code, err)
		}
	}
	return nil
}

// PaddedNull4 is [Client.PaddedNull] in version 4.
func (c *Client) PaddedNull4(ctx context.Context, size int) error {
	x := c.begin(nfsproto.ProcNull, 0)
	defer x.free()
	x.Version, x.Cred, x.args.Out = nfs4proto.Version, oncrpc.Credential{}, make([]byte, xdr.Roundup(size))
	return c.call(ctx, x)
}

// OnlyNFS4 reports whether a call of NFSv3 failed because the server has only version 4.
func OnlyNFS4(err error) bool {
	mismatch, ok := errors.AsType[oncrpc.MismatchError](err)
	return ok && mismatch.Low == nfs4proto.Version
}
