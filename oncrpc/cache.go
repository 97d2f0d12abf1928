package oncrpc

import (
	"cmp"
	"context"
	"hash/maphash"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

// The reply cache, which is also called the duplicate request cache.
//
// A client retransmits the calls whose replies it is missing, and those are the
// last ones of a broken connection. So each connection keeps its own latest
// replies, which no other traffic can push out, and leaves them to its address
// when it ends. They are found by address alone, as RDMA clients reconnect from
// a new port. Only the results are kept, and in the clear, since under RPCSEC_GSS each
// copy of a call has a sequence number of its own, which its reply must be signed for.
//
// Lock order: replyCache.mu, then indexPart.mu. No lock is taken under connReplies.mu.

const (
	// closedLife covers the first two retransmissions of a Linux client, which
	// come after 60 and 180 seconds.
	closedLife = 5 * time.Minute
	sweepEvery = 30 * time.Second
	// maxClosed is what one address keeps from the connections that have ended.
	maxClosed = 16384
	// scarceWindow is what a connection keeps once the cache is full.
	scarceWindow = 128
	// bulkChecked is how much of a bulk argument tells two calls apart.
	bulkChecked = 256
	// firstUnprivileged is the lowest port that any user can send from.
	firstUnprivileged = 1024
)

type replyCache struct {
	limit  int64 // for live, and again for closed
	seed   maphash.Seed
	live   atomic.Int64 // replies of open connections
	closed atomic.Int64 // replies of the others; changes only under mu
	hits   atomic.Uint64

	mu    sync.Mutex
	peers map[netip.Addr]*peerCache
	swept time.Time
}

type peerCache struct {
	index index

	// replyCache.mu guards these.
	sessions int
	closed   queue // replies of its connections that have ended
}

// A callKey is the same for a call and its retransmission, whichever parts of
// them travelled in chunks.
type callKey struct {
	hash uint64 // places it in the index
	args uint64 // a hash
	// bulk is zero, unless an earlier call had the same key but other data.
	bulk      uint64
	xid       XID
	program   ProgramNumber
	version   Version
	procedure ProcedureNumber
	flavor    Flavor
	uid       UID
	gid       GID
	principal string
	transport Transport
	// privileged keeps a reply to root on the peer from any of its users.
	privileged bool
}

// An entry is in its address's index. Once it has a reply, it is in a queue too.
type entry struct {
	key     callKey
	running bool
	bulk    uint64           // a hash of the start of the bulk argument
	answers *connReplies     // while it runs: the latest connection that is to get the reply
	ticket  *bulkhead.Ticket // while it runs, if its client has not been seen elsewhere
	done    chan struct{}    // made by the first duplicate that waits
	latest  *replyAuth       // while it runs: of a copy that has left the reply to it
	reply   []byte           // the results
	expires time.Time        // set once its connection has ended
	next    *entry           // in its queue
	chain   *entry           // in the index
}

type queue struct {
	first, last *entry
	len         int
}

func (q *queue) push(e *entry) {
	if q.len++; q.first == nil {
		q.first = e
	} else {
		q.last.next = e
	}
	q.last = e
}

func (q *queue) pop() *entry {
	e := q.first
	q.first, e.next = e.next, nil
	q.len--
	return e
}

// A connReplies is one connection's part of the cache.
type connReplies struct {
	cache  *replyCache
	addr   netip.Addr
	peer   *peerCache
	window int

	mu      sync.Mutex
	replies queue
	spare   queue // entries out of the index, for reuse
}

func (c *replyCache) init(limit int) {
	c.limit, c.seed, c.peers = int64(limit), maphash.MakeSeed(), make(map[netip.Addr]*peerCache)
}

func (c *replyCache) open(r *connReplies, addr netip.Addr, window int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := time.Now(); now.Sub(c.swept) >= sweepEvery {
		c.swept = now
		c.sweep(now)
	}
	p := c.peers[addr]
	if p == nil {
		p = new(peerCache)
		c.peers[addr] = p
	}
	p.sessions++
	*r = connReplies{cache: c, addr: addr, peer: p, window: window}
}

func (c *replyCache) sweep(now time.Time) {
	for addr, p := range c.peers {
		for p.closed.len > 0 && now.After(p.closed.first.expires) {
			c.forgetOldest(p)
		}
		c.dropIfUnused(addr, p)
	}
}

func (c *replyCache) forgetOldest(p *peerCache) {
	p.index.remove(p.closed.pop())
	c.closed.Add(-1)
}

func (c *replyCache) dropIfUnused(addr netip.Addr, p *peerCache) {
	if p.sessions == 0 && p.closed.len == 0 {
		delete(c.peers, addr)
	}
}

func (r *connReplies) close() {
	c := r.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	r.leaveToAddress()
	if c.closed.Load() > c.limit {
		c.shed()
	}
}

// leaveToAddress leaves the connection's replies to its address. Its calls have all ended.
func (r *connReplies) leaveToAddress() {
	c, p := r.cache, r.peer
	c.live.Add(-int64(r.replies.len))
	c.closed.Add(int64(r.replies.len))
	expires := time.Now().Add(closedLife)
	for r.replies.len > 0 {
		e := r.replies.pop()
		e.expires = expires
		p.closed.push(e)
	}
	for p.closed.len > maxClosed {
		c.forgetOldest(p)
	}
	p.sessions--
	c.dropIfUnused(r.addr, p)
}

// shed takes the replies of ended connections from the addresses that have the most. It frees an eighth
// of the limit, so that it runs seldom.
func (c *replyCache) shed() {
	over := func() bool { return c.closed.Load() > c.limit-c.limit/8 }
	for share := maxClosed / 2; over(); share /= 2 {
		for addr, p := range c.peers {
			for p.closed.len > share && over() {
				c.forgetOldest(p)
			}
			c.dropIfUnused(addr, p)
		}
	}
}

func (c *replyCache) keyOf(call *Call) callKey {
	key := callKey{
		args: maphash.Bytes(c.seed, call.Args),
		xid:  call.XID, program: call.Program, version: call.Version, procedure: call.Procedure,
		flavor: call.Cred.Flavor, uid: call.Cred.UID, gid: call.Cred.GID, principal: call.Cred.Name(),
		transport:  call.Transport,
		privileged: call.Transport != RDMA && call.Peer.Port() < firstUnprivileged,
	}
	// The fields are packed, since a struct with padding is hashed one field at a time.
	pair := func(a, b uint32) uint64 { return uint64(a)<<32 | uint64(b) }
	key.hash = maphash.Comparable(c.seed, [...]uint64{
		key.args, pair(uint32(key.xid), uint32(key.program)), pair(uint32(key.version), uint32(key.procedure)), pair(uint32(key.uid), uint32(key.gid)),
	})
	return key
}

// An original is the state of an earlier call with the same key.
type original uint8

const (
	noOriginal    original = iota
	answered               // the duplicate gets the reply, or none if that is nil
	runsElsewhere          // the duplicate has to await it
)

// find looks for the original of a call that has just arrived, whose bulk argument is
// not there yet. While the original runs that makes no difference: were the data another,
// the two calls would race to store theirs in one place, and either might lose.
func (r *connReplies) find(key *callKey, auth *replyAuth, hasBulk bool) (_ original, reply []byte) {
	p := r.peer.index.lock(key)
	defer p.mu.Unlock()
	switch e := p.find(key); {
	case e == nil, !e.running && hasBulk:
		return noOriginal, nil
	case !e.running:
		return answered, r.replay(e)
	case r.join(e, auth):
		return runsElsewhere, nil
	}
	return answered, nil
}

// join reports whether a duplicate of the running call e needs a reply of its own.
func (r *connReplies) join(e *entry, auth *replyAuth) bool {
	if e.answers == r && e.key.transport == TCP {
		// Linux repeats a hung call on TCP every minute or so, and the copies would
		// soon be all the calls that the connection may have. So the original
		// replies, as the latest copy would, since the client believes no other.
		if auth.context != nil {
			e.latest = cmp.Or(e.latest, new(replyAuth))
			*e.latest, *auth = *auth, *e.latest
		}
		return false
	}
	if e.answers == r {
		return true
	}
	if e.answers = r; e.ticket != nil {
		e.ticket.Abandon()
		e.ticket = nil
	}
	return true
}

func (r *connReplies) replay(e *entry) []byte {
	r.cache.hits.Add(1)
	return append([]byte{}, e.reply...) // not nil, even if there are no results
}

// await returns the reply of a call that was running, or nil if it leaves none or ctx ends.
func (r *connReplies) await(ctx context.Context, key *callKey) []byte {
	p := r.peer.index.lock(key)
	defer p.mu.Unlock()
	for e := p.find(key); e != nil; e = p.find(key) {
		if !e.running {
			return r.replay(e)
		}
		if !p.wait(ctx, e) {
			break
		}
	}
	return nil
}

// begin returns an entry if the call is new: the caller runs it, then calls finish.
// For a duplicate it returns the original's reply or nil, after waiting if need be.
func (r *connReplies) begin(call *Call, key *callKey, auth *replyAuth, ticket *bulkhead.Ticket) (running *entry, reply []byte) {
	bulk, fresh := maphash.Bytes(r.cache.seed, call.Bulk[:min(len(call.Bulk), bulkChecked)]), r.newEntry()
	p := r.peer.index.lock(key)
	defer p.mu.Unlock()
	for e := p.find(key); e != nil; e = p.find(key) {
		switch {
		case e.bulk != bulk:
			key.bulk = bulk
		case !e.running:
			return nil, r.replay(e)
		case !r.join(e, auth) || !p.wait(call.Context(), e):
			return nil, nil
		}
	}
	fresh.key, fresh.bulk, fresh.running, fresh.answers, fresh.ticket = *key, bulk, true, r, ticket
	p.add(fresh)
	return fresh, nil
}

func (r *connReplies) newEntry() *entry {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.spare.len > 0 {
		return r.spare.pop()
	}
	return new(entry)
}

// wait unlocks p.mu until e has run, and returns false if ctx ends first.
func (p *indexPart) wait(ctx context.Context, e *entry) bool {
	if e.done == nil {
		e.done = make(chan struct{})
	}
	done := e.done
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}

// finish ends a running call. Unless it has run and has results, a duplicate runs anew.
// latest, if it has a context, replaces what the call's reply is signed with.
func (r *connReplies) finish(e *entry, results []byte, ran bool) (latest replyAuth) {
	p, keep := r.peer.index.lock(&e.key), ran && results != nil
	if e.latest != nil {
		latest, e.latest = *e.latest, nil
	}
	if e.running, e.answers, e.ticket = false, nil, nil; e.done != nil {
		close(e.done)
		e.done = nil
	}
	if keep {
		e.reply = append(e.reply[:0], results...)
	} else {
		p.remove(e)
	}
	p.mu.Unlock()
	if keep {
		if e = r.keep(e); e == nil {
			return latest
		}
		r.peer.index.remove(e)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.spare.push(e)
	return latest
}

// keep adds e to the connection's replies, and returns the one that has to go, if any.
func (r *connReplies) keep(e *entry) *entry {
	c := r.cache
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replies.push(e)
	if r.replies.len <= r.window && (r.replies.len <= scarceWindow || c.live.Load() < c.limit) {
		c.live.Add(1)
		return nil
	}
	return r.replies.pop()
}
