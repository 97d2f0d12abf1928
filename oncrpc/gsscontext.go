package oncrpc

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// sequenceWindow is how far a call may lag behind the newest of its context. That is four
	// times what a Linux client has in flight on its 16 connections.
	sequenceWindow = 8192

	// An address sets up so many contexts at once, and all addresses so many. The others wait.
	setUpsPerAddress, maxSetUps = 4, 64
	// refusalPause is how long a refused set-up keeps its address's turn.
	refusalPause = 100 * time.Millisecond
	// contextLinger is how long a context is kept while it is incomplete, and once it has expired.
	contextLinger = time.Minute
	// addressShare divides [MuxConfig.MaxContexts] into what one address may have.
	addressShare = 8
)

var errNoContext = &GSSError{Major: gssNoContext, Reason: "the context to continue is unknown"}

// A contextTable has the contexts of RPCSEC_GSS. They belong to no connection: Linux sets
// each up on one of its own, and by TCP even for an RDMA mount.
type contextTable struct {
	mechanism Mechanism
	limit     int
	turns     chan struct{}
	refused   atomic.Uint64
	byHandle  sync.Map // changes only under mu

	mu        sync.Mutex
	count     int
	addresses map[netip.Addr]*contextOwner
}

// A contextOwner is an address that has contexts, or is setting some up.
type contextOwner struct {
	addr     netip.Addr
	turns    chan struct{}
	callers  int // that have a turn, or wait for one
	contexts map[*gssContext]struct{}
}

type contextHandle uint64

type gssContext struct {
	SecurityContext
	handle contextHandle
	owner  *contextOwner
	expiry *time.Timer
	// refs counts the table and the calls. Whoever takes it to zero closes the context.
	refs atomic.Int32

	accepting sync.Mutex
	overhead  Overhead                  // set before principal
	principal atomic.Pointer[Principal] // nil while the context is incomplete

	mu     sync.Mutex
	next   uint32                      // one above the highest sequence number so far
	seen   [sequenceWindow / 64]uint64 // a ring of bits, by sequence number
	flavor Flavor                      // of the latest call
	used   time.Time
}

func (t *contextTable) init(mechanism Mechanism, limit int) {
	t.mechanism, t.limit = mechanism, limit
	t.turns, t.addresses = make(chan struct{}, maxSetUps), make(map[netip.Addr]*contextOwner)
}

// find returns a context, for the caller to release, or nil.
func (t *contextTable) find(handle []byte) *gssContext {
	if len(handle) != 8 {
		return nil
	}
	found, _ := t.byHandle.Load(contextHandle(binary.BigEndian.Uint64(handle)))
	c, _ := found.(*gssContext)
	for c != nil {
		if n := c.refs.Load(); n == 0 {
			return nil
		} else if c.refs.CompareAndSwap(n, n+1) {
			break
		}
	}
	return c
}

func (c *gssContext) release() {
	if c.refs.Add(-1) == 0 {
		go c.Close() // the last call may finish on the goroutine that receives
	}
}

// use reports whether a verified call's sequence number is new, and within the window.
func (c *gssContext) use(cred *gssCredential, now time.Time) bool {
	place := func(n uint32) (*uint64, uint64) { return &c.seen[n%sequenceWindow/64], 1 << (n % 64) }
	c.mu.Lock()
	defer c.mu.Unlock()
	if cred.sequence >= c.next+sequenceWindow {
		c.next = cred.sequence + 1 - sequenceWindow
	}
	for ; c.next <= cred.sequence; c.next++ {
		word, bit := place(c.next)
		*word &^= bit
	}
	word, bit := place(cred.sequence)
	if c.next-cred.sequence > sequenceWindow || *word&bit != 0 {
		return false
	}
	*word |= bit
	c.flavor, c.used = cred.flavor, now
	return true
}

// accept waits for its turn, and gives a token to a new context, or to the one that cred
// continues. The caller releases the context.
func (t *contextTable) accept(call *Call, cred *gssCredential, token []byte) (c *gssContext, reply []byte, err error) {
	owner := t.enter(call.Peer.Addr())
	defer t.leave(owner)
	select {
	case owner.turns <- struct{}{}:
		defer func() { <-owner.turns }()
	case <-call.Context().Done():
		return nil, nil, call.Context().Err()
	}
	if cred.procedure == gssInit {
		c = t.newContext(owner)
	} else if c = t.find(cred.handle); c == nil {
		err = errNoContext
	}
	if c != nil {
		if reply, err = t.step(c, owner, token); err != nil {
			c.release()
		}
	}
	if err != nil {
		time.Sleep(refusalPause)
		return nil, nil, err
	}
	return c, reply, nil
}

func (t *contextTable) newContext(owner *contextOwner) *gssContext {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	c := &gssContext{SecurityContext: t.mechanism.NewContext(), handle: contextHandle(binary.BigEndian.Uint64(random[:])), owner: owner}
	c.refs.Store(1)
	return c
}

// step lists c if the mechanism takes the token.
func (t *contextTable) step(c *gssContext, from *contextOwner, token []byte) ([]byte, error) {
	c.accepting.Lock()
	defer c.accepting.Unlock()
	if c.principal.Load() != nil || c.owner != from {
		return nil, errNoContext
	}
	t.turns <- struct{}{}
	defer func() { <-t.turns }()
	reply, who, err := c.Accept(token)
	switch {
	case err != nil:
		t.remove(c)
		return nil, err
	case who == nil:
		t.keep(c, contextLinger)
	default:
		c.overhead = c.Overhead()
		c.mu.Lock()
		c.used = time.Now()
		c.mu.Unlock()
		c.principal.Store(who)
		t.keep(c, max(time.Until(who.Expires.Add(contextLinger)), 0))
	}
	return reply, nil
}

func (t *contextTable) enter(addr netip.Addr) *contextOwner {
	t.mu.Lock()
	defer t.mu.Unlock()
	o := t.addresses[addr]
	if o == nil {
		o = &contextOwner{addr: addr, turns: make(chan struct{}, setUpsPerAddress), contexts: make(map[*gssContext]struct{})}
		t.addresses[addr] = o
	}
	o.callers++
	return o
}

func (t *contextTable) leave(o *contextOwner) {
	t.mu.Lock()
	defer t.mu.Unlock()
	o.callers--
	t.dropIfUnused(o)
}

func (t *contextTable) dropIfUnused(o *contextOwner) {
	if o.callers == 0 && len(o.contexts) == 0 {
		delete(t.addresses, o.addr)
	}
}

// keep lists c for some time. Past a limit, the address with the most contexts loses the one
// that it has not used for longest, and sets that up again when it needs it.
func (t *contextTable) keep(c *gssContext, life time.Duration) {
	t.mu.Lock()
	if _, listed := c.owner.contexts[c]; listed {
		c.expiry.Reset(life)
		t.mu.Unlock()
		return
	}
	var surplus *gssContext
	if len(c.owner.contexts) >= max(t.limit/addressShare, 1) {
		surplus = c.owner.stalest()
	} else if t.count >= t.limit {
		byCount := func(a, b *contextOwner) int { return cmp.Compare(len(a.contexts), len(b.contexts)) }
		surplus = slices.MaxFunc(slices.Collect(maps.Values(t.addresses)), byCount).stalest()
	}
	if surplus != nil {
		t.unlist(surplus)
		defer surplus.release()
	}
	c.refs.Add(1)
	t.count++
	c.owner.contexts[c], c.expiry = struct{}{}, time.AfterFunc(life, func() { t.remove(c) })
	t.byHandle.Store(c.handle, c)
	t.mu.Unlock()
}

func (o *contextOwner) stalest() (stalest *gssContext) {
	var oldest time.Time
	for c := range o.contexts {
		if _, used := c.latest(); stalest == nil || used.Before(oldest) {
			stalest, oldest = c, used
		}
	}
	return stalest
}

func (c *gssContext) latest() (Flavor, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.flavor, c.used
}

// remove ends c for new calls. Those that have it can still reply.
func (t *contextTable) remove(c *gssContext) {
	t.mu.Lock()
	_, listed := c.owner.contexts[c]
	if listed {
		t.unlist(c)
	}
	t.mu.Unlock()
	if listed {
		c.release()
	}
}

func (t *contextTable) unlist(c *gssContext) {
	c.expiry.Stop()
	t.count--
	t.byHandle.Delete(c.handle)
	delete(c.owner.contexts, c)
	t.dropIfUnused(c.owner)
}

// A ContextInfo describes a security context.
type ContextInfo struct {
	Principal
	// Peer is who set it up.
	Peer netip.Addr
	// Flavor is that of its latest call, or AuthGSS before the first.
	Flavor Flavor
	Used   time.Time
}

// Contexts lists the contexts that are established and have not expired.
func (m *Mux) Contexts() (list []ContextInfo) {
	now := time.Now()
	for _, value := range m.contexts.byHandle.Range {
		c := value.(*gssContext)
		if who := c.principal.Load(); who != nil && !now.After(who.Expires) {
			flavor, used := c.latest()
			list = append(list, ContextInfo{*who, c.owner.addr, cmp.Or(flavor, AuthGSS), used})
		}
	}
	return list
}

func (t *contextTable) len() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.count
}
