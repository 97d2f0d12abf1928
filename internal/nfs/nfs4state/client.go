package nfs4state

import (
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Caller is a call, and who is known to make it.
type Caller struct {
	*oncrpc.Call
	export.Principal
	Minor nfs4proto.Minor
}

// An identity tells clients apart. The RFC goes by the owner alone, which is a host
// name. With the host, two machines of one name do not destroy each other's locks. With the
// server's address and transport, Linux does not put an RDMA mount on an earlier TCP connection.
type identity struct {
	host
	owner     string
	server    netip.Addr
	transport oncrpc.Transport
}

// A Client is one start of a client, from its EXCHANGE_ID until it is forgotten.
type Client struct {
	table      *Table
	id         nfs4proto.ClientID
	who        identity
	user       export.Principal
	verifier   nfs4proto.Verifier
	minor      nfs4proto.Minor
	protection nfs4proto.StateProtection
	account    *account

	renewed  atomic.Int64 // since the table's start
	revoked  atomic.Int32 // delegations that the client has yet to free
	creating sync.Mutex   // held across a CREATE_SESSION, and guards these two
	sequence nfs4proto.SequenceID
	created  *nfs4proto.CreateSessionResult

	// The table's mutex guards these.
	confirmed, forgotten bool
	reclaimed            bool // it has sent RECLAIM_COMPLETE
	sessions             []*Session
	opens                map[ownerKey]*open
	lockers              map[ownerKey]*locker
	lastNumber           nfs4proto.StateNumber

	// Changing states, or the part of one that [Client.Check] reads, takes both mutexes.
	mu     sync.Mutex
	states map[nfs4proto.StateNumber]stateful
}

// An ownerKey names what one owner has of one file.
type ownerKey struct {
	owner  string
	handle localfs.Handle
}

// Name implements [locks.ClientID]. Linux's owner ends with its host name.
func (c *Client) Name() string {
	if rest, ok := strings.CutPrefix(c.who.owner, "Linux NFSv4."); ok {
		return rest[strings.LastIndexAny(rest, " /")+1:]
	}
	return c.who.owner
}

func (c *Client) lockClient() locks.Client { return locks.Client{Addr: c.who.addr, ClientID: c} }

func (c *Client) renew() { c.renewed.Store(int64(time.Since(c.table.born))) }

// silence returns for how long the client has made no call. The caller holds the table's mutex.
func (c *Client) silence() time.Duration {
	for _, s := range c.sessions {
		if s.busy() {
			return 0
		}
	}
	return time.Since(c.table.born) - time.Duration(c.renewed.Load())
}

func (c *Client) expired() bool { return c.silence() > c.table.cfg.Lease }

// ExchangeID introduces a client (RFC 5661, 18.35.4). An earlier start of it keeps its
// state until the new one has a session.
func (t *Table) ExchangeID(from Caller, args *nfs4proto.ExchangeIDArgs) (nfs4proto.ExchangeIDResult, error) {
	switch {
	case args.Flags&^nfs4proto.ExchangeAskable != 0, args.Protection.How == nfs4proto.ProtectMachine && !hasIntegrity(from.Call):
		return nfs4proto.ExchangeIDResult{}, nfs4proto.ErrInval
	case args.Protection.How == nfs4proto.ProtectSecret:
		return nfs4proto.ExchangeIDResult{}, nfs4proto.ErrEncrAlgUnsupp
	}
	res := nfs4proto.ExchangeIDResult{
		Flags: nfs4proto.ExchangeNoPNFS, Scope: t.derive("scope"), Server: t.derive(fmt.Sprint("server ", from.Transport, " ", from.Local)),
	}
	who := identity{host{from.Peer.Addr(), from.Privileged}, string(args.Owner), from.Local.Addr(), from.Transport}
	if t.isEarly(who) {
		return res, nfs4proto.ErrDelay
	}
	var after cleanup
	t.mu.Lock()
	c, err := t.introduce(who, from, args, &after)
	if err == nil && c.confirmed {
		res.Flags |= nfs4proto.ExchangeConfirmed
	}
	t.mu.Unlock()
	if after.run(); err != nil {
		return res, err
	}
	c.creating.Lock()
	defer c.creating.Unlock()
	res.Client, res.Sequence, res.Protection = c.id, c.sequence+1, c.protection
	return res, nil
}

func (t *Table) introduce(who identity, from Caller, args *nfs4proto.ExchangeIDArgs, after *cleanup) (*Client, error) {
	known, update := t.confirmed[who], args.Flags&nfs4proto.ExchangeUpdate != 0
	switch {
	case t.released(who.server):
		return nil, nfs4proto.ErrDelay
	case known == nil && update:
		return nil, nfs4proto.ErrNoEnt
	case known == nil && t.awaitsOther(who, from.Name):
		return nil, nfs4proto.ErrClientIDInUse
	case known == nil:
	case known.user == from.Principal && known.Guard(from.Call) != nil:
		return nil, nfs4proto.ErrWrongCred
	case known.user == from.Principal && known.verifier == args.Verifier:
		return known, nil
	case update && known.user != from.Principal:
		return nil, nfs4proto.ErrPerm
	case update:
		return nil, nfs4proto.ErrNotSame
	case known.user != from.Principal && !known.idle() && !known.expired():
		return nil, nfs4proto.ErrClientIDInUse
	case known.user != from.Principal:
		known.forget(after)
	}
	if earlier := t.unconfirmed[who]; earlier != nil {
		earlier.unlist()
	}
	has := t.accounts[who.host]
	if has == nil {
		has = new(account)
	}
	if err := t.within(who.host, "clients", has.Clients, t.cfg.Limits.Clients); err != nil {
		return nil, err
	}
	c := &Client{
		table: t, id: nfs4proto.ClientID(secret()), who: who, user: from.Principal, verifier: args.Verifier, minor: from.Minor, account: has,
		protection: grantProtection(args.Protection),
		opens:      make(map[ownerKey]*open), lockers: make(map[ownerKey]*locker), states: make(map[nfs4proto.StateNumber]stateful),
	}
	c.renew()
	has.Clients++
	t.clients[c.id], t.unconfirmed[who], t.accounts[who.host] = c, c, has
	return c, nil
}

func (c *Client) idle() bool { return len(c.sessions) == 0 && len(c.states) == 0 }

// confirm puts c in the place of its earlier start.
func (c *Client) confirm(after *cleanup) {
	t := c.table
	if earlier := t.confirmed[c.who]; earlier != nil {
		if len(earlier.states) > 0 {
			t.log.Log(slog.LevelInfo, c.who.addr, "an NFSv4 client has restarted, and its opens and locks end; "+
				"if this repeats, containers at that address share a host name", slog.String("client", fmt.Sprintf("%+q", c.Name())))
		}
		earlier.forget(after)
	}
	delete(t.unconfirmed, c.who)
	t.confirmed[c.who], c.confirmed = c, true
}

// DestroyClient forgets a client that has nothing left.
func (t *Table) DestroyClient(from Caller, id nfs4proto.ClientID) error {
	var after cleanup
	defer after.run()
	t.mu.Lock()
	defer t.mu.Unlock()
	switch c := t.clients[id]; {
	case c == nil || c.who.privileged != from.Privileged:
		return nfs4proto.ErrStaleClientID
	case c.Guard(from.Call) != nil:
		return nfs4proto.ErrWrongCred
	case !c.idle():
		return nfs4proto.ErrClientIDBusy
	default:
		c.forget(&after)
		return nil
	}
}

// forget ends all that the client has. It learns of that when its session is unknown.
// Its record goes before its locks do, or after a restart it could reclaim what
// others have had since (RFC 5661, 8.4.3).
func (c *Client) forget(after *cleanup) {
	t := c.table
	if c.forgotten {
		return
	}
	if c.confirmed {
		c.dropRecord(after)
	}
	c.dropState(after)
	for len(c.sessions) > 0 {
		c.sessions[0].end()
	}
	c.unlist()
	after.add(func() { t.cfg.Locks.Release(c.lockClient()) })
}

func (c *Client) unlist() {
	t := c.table
	c.forgotten = true
	delete(t.clients, c.id)
	if c.confirmed {
		delete(t.confirmed, c.who)
	} else {
		delete(t.unconfirmed, c.who)
	}
	if c.account.Clients--; c.account.Clients == 0 {
		delete(t.accounts, c.who.host)
	}
}

// dropState ends the client's stateids, and leaves its locks in their table.
func (c *Client) dropState(after *cleanup) {
	for _, s := range c.states {
		s.drop(after)
	}
}

// Release forgets the clients at an address, and stops waiting for them to reclaim.
// It reports whether there were any.
func (t *Table) Release(addr netip.Addr) (known bool) {
	var after cleanup
	t.mu.Lock()
	for _, c := range t.clients {
		if c.who.addr == addr {
			known = true
			c.forget(&after)
		}
	}
	for key := range t.records.entries {
		if key.addr == addr {
			known = true
			t.unrecord(key, &after)
		}
	}
	t.mu.Unlock()
	after.run()
	t.grace.EndIfDue()
	return known
}
