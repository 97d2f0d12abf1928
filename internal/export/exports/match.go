package exports

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"
)

// The ways in which matching fails. They are returned as they are, never wrapped.
var (
	// ErrRefused says that no entry admits the address.
	ErrRefused = errors.New("not exported to this address")
	// ErrLookup says that the answer depends on a name that cannot be looked up
	// at present. A later attempt may succeed.
	ErrLookup = errors.New("a name look-up is failing")
	// ErrLeftOut says that an entry that is left out may be meant for the address.
	ErrLeftOut = errors.New("an entry that may be for this address is left out; run 'nfsrdmad exports check'")
	// ErrUnsupported is the ErrLeftOut of an entry that has no mistake, and so may
	// never be corrected.
	ErrUnsupported = fmt.Errorf("%w, which names the option that cannot be honoured", ErrLeftOut)
	// ErrWouldBlock says that the answer has to wait for a name look-up.
	ErrWouldBlock = errors.New("a name look-up is needed")
)

// maxLookupWait is the longest that a call waits for look-ups, which go on without it.
const maxLookupWait = 10 * time.Second

// eagerTries is how often a call tries again as soon as an answer comes. Then it pauses
// in between, or it would try once for each of thousands of names.
const eagerTries = 4

// maxKeyed is how many entries may name one address before matching allocates.
const maxKeyed = 32

// A kind is a way to name clients. Lower kinds are tried first.
type kind uint8

const (
	kindHost   kind = iota
	kindUnread      // it could not be read, and may have been meant as a host
	kindNetwork
	kindWildcard
	kindNetgroup
	kindAnyone
)

// A rule tells whether an address belongs to a client entry. It never waits, but
// it starts the look-ups that it lacks.
type rule func(addr netip.Addr) verdict

type verdict struct {
	outcome outcome
	// done is set with pending and overdue, and is closed when it is worth asking again.
	done <-chan struct{}
}

type outcome uint8

const (
	no outcome = iota
	yes
	pending  // a look-up is running
	overdue  // a look-up is running, and will probably fail
	failed   // a look-up failed
	unlikely // a host's name does not resolve, but the address has other names
)

func decided(match bool) verdict {
	if match {
		return verdict{outcome: yes}
	}
	return verdict{outcome: no}
}

// Match returns the entry that admits addr, or ErrRefused, ErrLookup or ErrLeftOut.
// It waits for name look-ups until ctx ends, and for ten seconds at most.
func (e *Export) Match(ctx context.Context, addr netip.Addr) (*Client, error) {
	return await(ctx, func() (*Client, <-chan struct{}, error) { return e.match(addr, nil) })
}

// MatchNow is like Match, but returns ErrWouldBlock where that would wait.
func (e *Export) MatchNow(addr netip.Addr) (*Client, error) {
	c, _, err := e.match(addr, nil)
	return c, err
}

// Admits returns nil if any export admits addr. It waits and fails as
// [Export.Match] does.
func (t *Table) Admits(ctx context.Context, addr netip.Addr) error {
	_, err := await(ctx, func() (*Client, <-chan struct{}, error) { return t.match(addr) })
	return err
}

// AdmitsNow is like Admits, but returns ErrWouldBlock where that would wait.
func (t *Table) AdmitsNow(addr netip.Addr) error {
	_, _, err := t.match(addr)
	return err
}

// match asks only the exports that list a client that addr may be. The others would refuse it.
func (t *Table) match(addr netip.Addr) (*Client, <-chan struct{}, error) {
	if !addr.IsValid() {
		return nil, nil, ErrRefused
	}
	var room [maxKeyed]int
	p := poll{table: t, addr: addr.Unmap(), failure: ErrRefused}
	s := t.clients.selectFor(p.addr, room[:0])
	for i := s.next(); i >= 0 && !p.over; i = s.next() {
		p.askListersOf(i)
	}
	for _, group := range s.unsettled {
		for _, i := range group.positions {
			if p.over {
				break
			}
			p.askListersOf(i)
		}
	}
	switch {
	case p.found != nil:
		return p.found, nil, nil
	case p.wait != nil:
		return nil, p.wait, ErrWouldBlock
	}
	return nil, nil, p.failure
}

// A poll asks exports about an address, in any order.
type poll struct {
	table *Table
	addr  netip.Addr
	asked int
	over  bool

	found    *Client
	wait     <-chan struct{}
	failure  error
	failedAt int // the last export's failure counts
}

func (p *poll) askListersOf(client int) {
	t := p.table
	if t.clients.entries[client].rule(p.addr).outcome == no {
		return
	}
	if listers := t.listedBy[client]; p.asked+len(listers) <= len(t.exports) {
		for n := 0; n < len(listers) && !p.over; n++ {
			p.ask(listers[n])
		}
		return
	}
	// The same exports keep coming up, so it is cheaper to ask each once.
	for i := 0; i < len(t.exports) && !p.over; i++ {
		p.ask(i)
	}
	p.over = true
}

func (p *poll) ask(export int) {
	p.asked++
	switch c, done, err := p.table.exports[export].match(p.addr, nil); {
	case c != nil:
		p.found, p.over = c, true
	case done != nil:
		p.wait = done
	case !errors.Is(err, ErrRefused) && export >= p.failedAt:
		p.failure, p.failedAt = err, export
	}
}

// Choose returns the export through which addr mounts a path, and the entry that
// admits it there: the deepest export above the path that does. It waits and fails
// as [Export.Match] does. places comes from [Table.Covering].
func Choose(ctx context.Context, places []Place, addr netip.Addr) (chosen Place, c *Client, err error) {
	c, err = await(ctx, func() (c *Client, wait <-chan struct{}, err error) {
		chosen, c, wait, err = choose(places, addr)
		return c, wait, err
	})
	return chosen, c, err
}

func choose(places []Place, addr netip.Addr) (Place, *Client, <-chan struct{}, error) {
	if len(places) == 0 {
		return Place{}, nil, nil, ErrRefused
	}
	inner := places[0]
	c, wait, err := inner.Export.match(addr, nil)
	if c != nil {
		return inner, c, nil, nil
	}
	outer, fallback, outerWait, outerErr := choose(places[1:], addr)
	switch {
	case errors.Is(err, ErrRefused):
		return outer, fallback, outerWait, outerErr
	case fallback != nil:
		if c, wait, err = inner.Export.match(addr, fallback); c.Is(fallback) {
			return outer, c, nil, nil
		}
	case wait == nil && outerWait != nil:
		return inner, nil, outerWait, outerErr
	}
	return inner, c, wait, err
}

// A candidate is an entry that may be meant for an address, but cannot be
// used: it is left out, or its look-up has no answer.
type candidate struct {
	entry    *Client
	position int
	verdict
}

// blocks reports whether this entry keeps a later entry from being used.
func (d candidate) blocks(later *Client) bool {
	if d.outcome == pending && d.entry.served() {
		// The answer is near, and running jobs would fail with fewer rights.
		return d.entry.Options != later.Options
	}
	return d.entry.unknownRights || !later.within(&d.entry.Options)
}

func (d candidate) failure() error {
	switch {
	case d.entry.unsupported:
		return ErrUnsupported
	case !d.entry.served():
		return ErrLeftOut
	}
	return ErrLookup
}

// match finds the first entry that admits addr, or else takes fallback, which may
// be nil. An earlier entry that cannot be decided, or is left out, stands in its way
// only if it might take rights away. So one bad entry does not block the others.
func (e *Export) match(addr netip.Addr, fallback *Client) (*Client, <-chan struct{}, error) {
	if !addr.IsValid() {
		return nil, nil, ErrRefused
	}
	addr = addr.Unmap()
	var room [maxKeyed]int
	s := e.index.selectFor(addr, room[:0])
	r := ruling{found: fallback, end: len(e.entries), blockedAt: -1, failure: ErrRefused}
	candidates := make([]candidate, 0, 4)
	for i := s.next(); i >= 0; i = s.next() {
		c := e.entries[i]
		if v := c.rule(addr); v.outcome == yes && c.served() {
			r.found, r.end = c, i
			break
		} else if v.outcome != no {
			candidates = append(candidates, candidate{c, i, v})
		}
	}
	for _, d := range candidates {
		if done := r.weigh(d); done != nil {
			return nil, done, ErrWouldBlock
		}
	}
	for _, group := range s.unsettled {
		if done := r.weighNames(e.entries, group, addr); done != nil {
			return nil, done, ErrWouldBlock
		}
	}
	switch {
	case r.found == nil || r.blockedAt >= 0:
		return nil, nil, r.failure
	case r.found.Async && r.promisedSync:
		synced := *r.found
		synced.Async = false
		return &synced, nil, nil
	}
	return r.found, nil, nil
}

// A ruling weighs the candidates that come before the entry that was found, in any order.
type ruling struct {
	found *Client // or nil
	end   int     // its position, or one after all

	blockedAt    int // the last candidate in the way, or -1
	failure      error
	promisedSync bool // the caller may be a host that was
}

// weigh returns what to wait for, if there can be no ruling without that.
func (r *ruling) weigh(d candidate) <-chan struct{} {
	if d.outcome == unlikely {
		if r.blockedAt < 0 {
			r.failure = ErrLookup
		}
		return nil
	}
	r.promisedSync = r.promisedSync || !d.entry.Async
	if r.found != nil && !d.blocks(r.found) {
		return nil
	}
	if d.position > r.blockedAt {
		r.blockedAt, r.failure = d.position, d.failure()
	}
	return d.done
}

func (r *ruling) weighNames(entries []*Client, group cohort, addr netip.Addr) <-chan struct{} {
	if r.found != nil && group.rights != nil && *group.rights == r.found.Options {
		return nil // whatever they turn out to be, they change nothing
	}
	for _, i := range group.positions {
		if i >= r.end {
			break
		}
		c := entries[i]
		switch v := c.rule(addr); {
		case v.outcome == no:
		case v.outcome == yes && c.served():
			return atOnce // it has been answered during this match
		default:
			if done := r.weigh(candidate{c, i, v}); done != nil {
				return done
			}
		}
	}
	return nil
}

var atOnce = func() <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

// await repeats try for as long as it names a look-up to wait for.
func await(ctx context.Context, try func() (*Client, <-chan struct{}, error)) (*Client, error) {
	c, done, err := try()
	if done == nil {
		return c, err
	}
	ctx, cancel := context.WithTimeout(ctx, maxLookupWait)
	defer cancel()
	for tries, pause := 1, time.Millisecond; done != nil; tries++ {
		if tries > eagerTries {
			time.Sleep(pause)
			pause = min(2*pause, surveyStep)
		}
		select {
		case <-done:
		case <-ctx.Done():
			return nil, ErrLookup
		}
		c, done, err = try()
	}
	return c, err
}

// setNetwork makes c an entry for the addresses of p. It turns ::ffff:10.0.0.0/104 into
// 10.0.0.0/8, since the addresses that it is to match are unmapped.
func (c *Client) setNetwork(p netip.Prefix) {
	const mappedBits = 96
	if p.Addr().Is4In6() && p.Bits() >= mappedBits {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-mappedBits)
	}
	c.network, c.bounds = p.Masked(), p.Masked()
	c.rule = func(addr netip.Addr) verdict { return decided(p.Contains(addr.WithZone(""))) }
}

func anyone(netip.Addr) verdict { return decided(true) }
func noOne(netip.Addr) verdict  { return decided(false) }
