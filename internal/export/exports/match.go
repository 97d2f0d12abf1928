package exports

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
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

func (t *Table) match(addr netip.Addr) (*Client, <-chan struct{}, error) {
	var wait <-chan struct{}
	failure := ErrRefused
	for _, e := range t.exports {
		c, done, err := e.match(addr, nil)
		switch {
		case c != nil:
			return c, nil, nil
		case done != nil:
			wait = done
		case !errors.Is(err, ErrRefused):
			failure = err
		}
	}
	if wait != nil {
		return nil, wait, ErrWouldBlock
	}
	return nil, nil, failure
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
	entry *Client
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
	found, failure, candidates := fallback, ErrRefused, make([]candidate, 0, 4)
entries:
	for _, c := range e.Entries() {
		switch v := c.rule(addr); {
		case v.outcome == no:
		case v.outcome == yes && c.served():
			found = c
			break entries
		case v.outcome == unlikely:
			failure = ErrLookup
		default:
			candidates = append(candidates, candidate{c, v})
		}
	}
	blocked := found == nil
	for _, d := range candidates {
		switch {
		case found != nil && !d.blocks(found):
		case d.done != nil:
			return nil, d.done, ErrWouldBlock
		default:
			blocked, failure = true, d.failure()
		}
	}
	switch {
	case blocked:
		return nil, nil, failure
	case found.Async && slices.ContainsFunc(candidates, func(d candidate) bool { return !d.entry.Async }):
		synced := *found // the caller may be one that was promised sync
		synced.Async = false
		return &synced, nil, nil
	}
	return found, nil, nil
}

// await repeats try for as long as it names a look-up to wait for.
func await(ctx context.Context, try func() (*Client, <-chan struct{}, error)) (*Client, error) {
	c, done, err := try()
	if done == nil {
		return c, err
	}
	ctx, cancel := context.WithTimeout(ctx, maxLookupWait)
	defer cancel()
	for done != nil {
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
	c.network = p.Masked()
	c.rule = func(addr netip.Addr) verdict { return decided(p.Contains(addr.WithZone(""))) }
}

func anyone(netip.Addr) verdict { return decided(true) }
func noOne(netip.Addr) verdict  { return decided(false) }
