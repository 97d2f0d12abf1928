package nfs4state

import (
	"context"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The limits of a session's fore channel.
const (
	// MaxOperations is how many a COMPOUND may have.
	MaxOperations = 64
	// MaxMessage holds a transfer of 1 MiB, with all that Linux reserves around it.
	MaxMessage     = 1<<20 + 4096
	maxCachedReply = 4096
	// minMessage holds the RPC header and a SEQUENCE.
	minMessage = 80

	// Linux asks for linuxSlots however many connections it has, and takes up to maxSlots.
	linuxSlots = 64
	maxSlots   = 1024
	// fewSlots is what a host gets whose sessions have used up its limit.
	fewSlots = 16
)

// A Session is a client's slots, and the connections that it uses them on.
type Session struct {
	client *Client
	id     nfs4proto.SessionID
	fore   nfs4proto.Channel
	back   backchannel

	mu      sync.Mutex
	slots   []*slot // each is made by its first call
	running int
	conns   []connection
}

// A connection is one that has carried a call of the session.
type connection struct {
	ctx  context.Context // ends with it, and tells it from others
	back *oncrpc.Backchannel
}

// Client returns the session's client.
func (s *Session) Client() *Client { return s.client }

// ID returns the session's id.
func (s *Session) ID() nfs4proto.SessionID { return s.id }

// Limits returns those of the fore channel.
func (s *Session) Limits() *nfs4proto.Channel { return &s.fore }

// Session returns the session with an id, or nil.
func (t *Table) Session(id nfs4proto.SessionID) *Session {
	s, _ := t.sessions.Load(id)
	session, _ := s.(*Session)
	return session
}

// CreateSession confirms a client, and gives it a session (RFC 5661, 18.36.4).
func (t *Table) CreateSession(from Caller, args *nfs4proto.CreateSessionArgs) (res nfs4proto.CreateSessionResult, err error) {
	t.mu.Lock()
	c := t.clients[args.Client]
	collides := c != nil && (c.who.privileged != from.Privileged || !c.confirmed && c.user != from.Principal)
	t.mu.Unlock()
	switch {
	case args.Flags >= nfs4proto.SessionSwitchToRDMA<<1:
		return res, nfs4proto.ErrInval
	case min(args.Fore.MaxCall, args.Fore.MaxReply, args.Back.MaxCall, args.Back.MaxReply) < minMessage, args.Fore.Slots == 0:
		return res, nfs4proto.ErrTooSmall
	case c == nil:
		return res, nfs4proto.ErrStaleClientID
	case c.Guard(from.Call) != nil:
		return res, nfs4proto.ErrWrongCred
	case collides:
		return res, nfs4proto.ErrClientIDInUse
	}
	c.creating.Lock()
	defer c.creating.Unlock()
	switch {
	case args.Sequence == c.sequence && c.created != nil:
		return *c.created, nil
	case args.Sequence != c.sequence+1:
		return res, nfs4proto.ErrSeqMisordered
	}
	s, err := c.newSession(args.Fore)
	if err != nil {
		return res, err
	}
	s.back.open(from.Minor, args)
	res = nfs4proto.CreateSessionResult{Session: s.id, SessionTerms: nfs4proto.SessionTerms{Sequence: args.Sequence, Fore: s.fore, Back: args.Back}}
	if args.Flags&nfs4proto.SessionBackchannel != 0 && s.back.usable() {
		res.Flags = nfs4proto.SessionBackchannel
	}
	s.bind(from.Call, res.Flags != 0)
	c.sequence, c.created = args.Sequence, &res
	return res, nil
}

func (c *Client) newSession(asked nfs4proto.Channel) (*Session, error) {
	var after cleanup
	defer after.run()
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.forgotten {
		return nil, nfs4proto.ErrStaleClientID
	}
	if err := t.within(c.who.host, "sessions", c.account.Sessions, t.cfg.Limits.Sessions); err != nil {
		return nil, err
	}
	if !c.confirmed {
		c.confirm(&after)
	}
	slots := int(asked.Slots)
	if slots >= linuxSlots {
		slots = maxSlots
	}
	slots = min(slots, max(t.cfg.Limits.Slots-c.account.Slots, fewSlots))
	s := &Session{client: c, id: nfs4proto.SessionID{Client: c.id, Secret: secret()}, slots: make([]*slot, slots), fore: nfs4proto.Channel{
		MaxCall: min(asked.MaxCall, MaxMessage), MaxReply: min(asked.MaxReply, MaxMessage), MaxCachedReply: min(asked.MaxCachedReply, maxCachedReply),
		MaxOperations: min(asked.MaxOperations, MaxOperations), Slots: uint32(slots),
	}}
	s.back.turn = make(chan struct{}, 1)
	c.sessions = append(c.sessions, s)
	c.account.Sessions++
	c.account.Slots += slots
	c.renew()
	t.sessions.Store(s.id, s)
	return s, nil
}

// DestroySession ends a session, if the call comes on one of its connections.
func (t *Table) DestroySession(call *oncrpc.Call, id nfs4proto.SessionID) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.Session(id)
	if s == nil {
		return nfs4proto.ErrBadSession
	}
	if err := s.client.Guard(call); err != nil {
		return err
	}
	// After a lost connection the client may have no other to say it on.
	s.mu.Lock()
	s.conns = slices.DeleteFunc(s.conns, connection.ended)
	foreign := len(s.conns) > 0 && s.indexOf(call) < 0
	s.mu.Unlock()
	if foreign {
		return nfs4proto.ErrConnNotBoundToSession
	}
	s.end()
	return nil
}

// end needs the table's mutex.
func (s *Session) end() {
	c := s.client
	c.table.sessions.Delete(s.id)
	c.sessions = slices.DeleteFunc(c.sessions, func(other *Session) bool { return other == s })
	c.account.Sessions--
	c.account.Slots -= len(s.slots)
}

// Bind adds the call's connection to a session, and returns the direction that it gets.
func (t *Table) Bind(call *oncrpc.Call, b nfs4proto.Binding) (nfs4proto.Binding, error) {
	s := t.Session(b.Session)
	if s == nil {
		return b, nfs4proto.ErrBadSession
	}
	if err := s.client.Guard(call); err != nil {
		return b, err
	}
	if b.Direction == nfs4proto.BackOrBoth {
		b.Direction = nfs4proto.Both
	}
	s.bind(call, b.Direction != nfs4proto.Fore)
	return b, nil
}

func (s *Session) bind(call *oncrpc.Call, back bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.join(call); back {
		s.conns[i].back, s.back.wanted = call.Backchannel(), true
	}
}

// join returns the index of the call's connection, which it adds if need be.
func (s *Session) join(call *oncrpc.Call) int {
	if i := s.indexOf(call); i >= 0 {
		return i
	}
	s.conns = append(slices.DeleteFunc(s.conns, connection.ended), connection{ctx: call.Context()})
	return len(s.conns) - 1
}

func (s *Session) indexOf(call *oncrpc.Call) int {
	ctx := call.Context()
	return slices.IndexFunc(s.conns, func(c connection) bool { return c.ctx == ctx })
}

func (c connection) ended() bool { return c.ctx.Err() != nil }

// Window returns each connection's part of the slots.
func (s *Session) Window() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return max(len(s.slots)/max(len(s.conns), 1), 1)
}

func (s *Session) busy() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.running > 0
}
