package nfs4proto

import (
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A ClientID names one start of a client to one start of a server. It is the
// argument of DESTROY_CLIENTID.
type ClientID uint64

// XDR implements [xdr.Value].
func (id *ClientID) XDR(c *xdr.Codec) { xdr.Uint64(c, id) }

// A SessionID is 16 bytes that only the server looks into, and the argument of DESTROY_SESSION.
type SessionID struct {
	Client ClientID
	Secret uint64
}

// XDR implements [xdr.Value].
func (id *SessionID) XDR(c *xdr.Codec) {
	id.Client.XDR(c)
	xdr.Uint64(c, &id.Secret)
}

// A SequenceID numbers the calls on a slot.
type SequenceID uint32

// A SlotID names one of the calls that a session may have outstanding.
type SlotID uint32

// ExchangeFlags are those of EXCHANGE_ID.
type ExchangeFlags uint32

// The flags.
const (
	ExchangeNoPNFS    ExchangeFlags = 0x00010000
	ExchangeUpdate    ExchangeFlags = 0x40000000
	ExchangeConfirmed ExchangeFlags = 0x80000000
	// ExchangeAskable are all that a client may set.
	ExchangeAskable ExchangeFlags = 0x40070103
)

// A Protection is how a client wants its state guarded from other users of its host.
type Protection uint32

// The kinds of protection. All but the first need RPCSEC_GSS.
const (
	ProtectNone Protection = iota
	ProtectMachine
	ProtectSecret
)

// An OpcodeSet has a bit for each operation of version 4.1.
type OpcodeSet uint64

// OpcodeSetOf returns the set of some operations.
func OpcodeSetOf(codes ...Opcode) (set OpcodeSet) {
	for _, code := range codes {
		set |= 1 << code
	}
	return set
}

// Has reports whether an operation is in the set.
func (s OpcodeSet) Has(code Opcode) bool { return s>>code&1 != 0 }

// XDR implements [xdr.Value]. It drops the bits of later versions.
func (s *OpcodeSet) XDR(c *xdr.Codec) {
	const maxWords = 8
	words := []uint32{uint32(*s), uint32(*s >> 32)}
	xdr.Array(c, &words, maxWords, func(w *uint32) { xdr.Uint32(c, w) })
	words = append(words, 0, 0)
	*s = OpcodeSet(words[0]) | OpcodeSet(words[1])<<32
}

// A StateProtection is what a client asks for, or is given.
type StateProtection struct {
	How Protection
	// Enforce are the operations that only the machine's principal may send. Allow are
	// those that it may send in place of a user.
	Enforce, Allow OpcodeSet
}

// XDR implements [xdr.Value], up to what only ProtectSecret has.
func (p *StateProtection) XDR(c *xdr.Codec) {
	if c.Require(xdr.Uint32(c, &p.How) <= ProtectSecret); p.How != ProtectNone {
		p.Enforce.XDR(c)
		p.Allow.XDR(c)
	}
}

// ExchangeIDArgs are those of EXCHANGE_ID, by which a client introduces itself.
type ExchangeIDArgs struct {
	// Verifier differs after each restart of the client, and Owner stays.
	Verifier   Verifier
	Owner      []byte
	Flags      ExchangeFlags
	Protection StateProtection
}

// XDR implements [xdr.Value].
func (a *ExchangeIDArgs) XDR(c *xdr.Codec) {
	a.Verifier.XDR(c)
	xdr.Opaque(c, &a.Owner, MaxOpaque)
	xdr.Uint32(c, &a.Flags)
	if a.Protection.XDR(c); a.Protection.How == ProtectSecret {
		skipList(c, MaxOpaque, skipOpaque) // hashes, ciphers, the window and the number of handles
		skipList(c, MaxOpaque, skipOpaque)
		xdr.Uint64(c, new(uint64))
	}
	skipList(c, 1, skipImplementation)
}

// skipImplementation passes the domain, the name and the date of a peer's software.
func skipImplementation(c *xdr.Codec) {
	skipOpaque(c)
	skipOpaque(c)
	xdr.Uint64(c, new(uint64))
	xdr.Uint32(c, new(uint32))
}

// An ExchangeIDResult is that of EXCHANGE_ID.
type ExchangeIDResult struct {
	Client     ClientID
	Sequence   SequenceID // for CREATE_SESSION
	Flags      ExchangeFlags
	Protection StateProtection
	// Server is equal for addresses that share their sessions, and Scope for
	// servers that take over each other's locks.
	Server, Scope []byte
}

// XDR implements [xdr.Value].
func (r *ExchangeIDResult) XDR(c *xdr.Codec) {
	r.Client.XDR(c)
	xdr.Uint32(c, &r.Sequence)
	xdr.Uint32(c, &r.Flags)
	r.Protection.XDR(c)
	c.Require(r.Protection.How != ProtectSecret)
	xdr.Uint64(c, new(uint64)) // the minor part of Server
	xdr.Opaque(c, &r.Server, MaxOpaque)
	xdr.Opaque(c, &r.Scope, MaxOpaque)
	skipList(c, 1, skipImplementation)
}

// A Channel is the limits of one direction of a session. Sizes include the RPC header.
type Channel struct {
	MaxCall, MaxReply, MaxCachedReply uint32
	MaxOperations, Slots              uint32
}

// XDR implements [xdr.Value].
func (ch *Channel) XDR(c *xdr.Codec) {
	xdr.Uint32(c, new(uint32)) // padding for RDMA, which nobody uses
	xdr.Uint32(c, &ch.MaxCall)
	xdr.Uint32(c, &ch.MaxReply)
	xdr.Uint32(c, &ch.MaxCachedReply)
	xdr.Uint32(c, &ch.MaxOperations)
	xdr.Uint32(c, &ch.Slots)
	skipList(c, 1, ignored32)
}

// SessionFlags are those of CREATE_SESSION.
type SessionFlags uint32

// The flags.
const (
	SessionPersistent SessionFlags = 1 << iota
	SessionBackchannel
	SessionSwitchToRDMA
)

// A Callback says how a client wants to be called. It is the argument of BACKCHANNEL_CTL.
type Callback struct {
	Program oncrpc.ProgramNumber
	// Creds are those that it accepts. Those of RPCSEC_GSS have only their flavor.
	Creds []oncrpc.Credential
}

// XDR implements [xdr.Value].
func (cb *Callback) XDR(c *xdr.Codec) {
	const maxCreds, maxMachineName = 64, 255
	xdr.Uint32(c, &cb.Program)
	xdr.Array(c, &cb.Creds, maxCreds, func(cred *oncrpc.Credential) {
		switch xdr.Uint32(c, &cred.Flavor) {
		case oncrpc.AuthNone:
		case oncrpc.AuthSys:
			xdr.Uint32(c, &cred.Stamp)
			xdr.Opaque(c, &cred.Machine, maxMachineName)
			xdr.Uint32(c, &cred.UID)
			xdr.Uint32(c, &cred.GID)
			xdr.Array(c, &cred.Groups, oncrpc.MaxGroups, func(gid *oncrpc.GID) { xdr.Uint32(c, gid) })
		case oncrpc.AuthGSS:
			xdr.Uint32(c, new(uint32)) // the service, and a handle from each side
			skipOpaque(c)
			skipOpaque(c)
		default:
			c.Require(false)
		}
	})
}

// SessionTerms are what a client asks of a session, and what it gets.
type SessionTerms struct {
	Sequence   SequenceID
	Flags      SessionFlags
	Fore, Back Channel
}

// XDR implements [xdr.Value].
func (t *SessionTerms) XDR(c *xdr.Codec) {
	xdr.Uint32(c, &t.Sequence)
	xdr.Uint32(c, &t.Flags)
	t.Fore.XDR(c)
	t.Back.XDR(c)
}

// CreateSessionArgs are those of CREATE_SESSION.
type CreateSessionArgs struct {
	Client ClientID
	SessionTerms
	Callback Callback
}

// XDR implements [xdr.Value].
func (a *CreateSessionArgs) XDR(c *xdr.Codec) {
	a.Client.XDR(c)
	a.SessionTerms.XDR(c)
	a.Callback.XDR(c)
}

// A CreateSessionResult is that of CREATE_SESSION.
type CreateSessionResult struct {
	Session SessionID
	SessionTerms
}

// XDR implements [xdr.Value].
func (r *CreateSessionResult) XDR(c *xdr.Codec) {
	r.Session.XDR(c)
	r.SessionTerms.XDR(c)
}

// A Direction says which channels of a session use a connection.
type Direction uint32

// The directions. In a call, Both and BackOrBoth leave the server a choice.
const (
	Fore       Direction = 1
	Back       Direction = 2
	Both       Direction = 3
	BackOrBoth Direction = 7
)

// A Binding is the argument and the result of BIND_CONN_TO_SESSION.
type Binding struct {
	Session   SessionID
	Direction Direction
}

// XDR implements [xdr.Value].
func (b *Binding) XDR(c *xdr.Codec) {
	b.Session.XDR(c)
	xdr.Uint32(c, &b.Direction)
	c.Require(b.Direction >= Fore && b.Direction <= Both || b.Direction == BackOrBoth)
	xdr.Bool(c, new(false)) // switch the connection to RDMA
}

// A Position is the place of one call in a session.
type Position struct {
	Session  SessionID
	Sequence SequenceID
	Slot     SlotID
	// Highest is the highest slot that the caller uses, or that the replier has.
	Highest SlotID
}

// XDR implements [xdr.Value].
func (p *Position) XDR(c *xdr.Codec) {
	p.Session.XDR(c)
	xdr.Uint32(c, &p.Sequence)
	xdr.Uint32(c, &p.Slot)
	xdr.Uint32(c, &p.Highest)
}

// SequenceArgs are those of SEQUENCE, which begins every call in a session.
type SequenceArgs struct {
	Position
	// Cache asks the server to keep the reply for a retransmission.
	Cache bool
}

// XDR implements [xdr.Value].
func (a *SequenceArgs) XDR(c *xdr.Codec) {
	a.Position.XDR(c)
	xdr.Bool(c, &a.Cache)
}

// Notices are what SEQUENCE tells a client about its session and its state.
type Notices uint32

// The notices.
const (
	NoticeNoBackchannel     Notices = 0x001
	NoticeDelegationRevoked Notices = 0x040
	NoticeBackchannelFault  Notices = 0x400
)

// A SequenceResult is that of SEQUENCE.
type SequenceResult struct {
	Position
	// Target is the highest slot that the server wants used.
	Target  SlotID
	Notices Notices
}

// XDR implements [xdr.Value].
func (r *SequenceResult) XDR(c *xdr.Codec) {
	r.Position.XDR(c)
	xdr.Uint32(c, &r.Target)
	xdr.Uint32(c, &r.Notices)
}

// ReclaimCompleteArgs are those of RECLAIM_COMPLETE.
type ReclaimCompleteArgs struct {
	// OneFS says that it concerns only the current filesystem, which has migrated.
	OneFS bool
}

// XDR implements [xdr.Value].
func (a *ReclaimCompleteArgs) XDR(c *xdr.Codec) { xdr.Bool(c, &a.OneFS) }
