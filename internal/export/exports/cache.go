package exports

import (
	"context"
	"errors"
	"hash/maphash"
	"net/netip"
	"sync/atomic"
	"time"
)

const (
	// lookupTimeout bounds one look-up, with its wait for one of the maxRunning slots.
	lookupTimeout = 30 * time.Second
	// slowLookup is when a running look-up becomes overdue. It is just above the time
	// after which a resolver turns to its second server. slowRetry takes its place
	// when the look-up before has failed.
	slowLookup, slowRetry = 6 * time.Second, time.Second
	// maxRunning is how many look-ups ask the name services at once.
	maxRunning = 64
	// maxPendingPeers bounds the look-ups that unknown addresses can cause.
	maxPendingPeers = 4096
)

// A lifetime says how an answer ages. After refresh it is still used while a new
// one is fetched, so that a busy client never waits. After expire, calls wait
// until the look-up ends or is overdue.
type lifetime struct{ refresh, expire time.Duration }

var (
	foundLife   = lifetime{5 * time.Minute, 10 * time.Minute}
	missingLife = lifetime{15 * time.Second, 30 * time.Second}
	failedLife  = lifetime{5 * time.Second, time.Minute}
)

// An answer is the result of a look-up. If that failed, the one before it stands,
// so that an outage of DNS does not cut off the clients that are at work.
type answer[T any] struct {
	value T
	err   error // set only if no look-up has ever succeeded
	at    time.Time
	life  lifetime
}

// A cachedLookup caches the answer to one question.
type cachedLookup[T any] struct {
	// ask reports a definite "there is none" as found == false, not as an error.
	ask func(ctx context.Context) (value T, found bool, err error)
	// backlog, if set, counts running look-ups against maxPendingPeers.
	backlog *atomic.Int32

	latest  atomic.Pointer[answer[T]]
	running atomic.Pointer[lookup]
}

// A lookup is a question that is being asked.
type lookup struct {
	done chan struct{} // closed after the answer is stored
	// prompt ends with done, or by its deadline when the look-up is overdue.
	prompt context.Context
}

func (l *lookup) overdue() bool { return errors.Is(l.prompt.Err(), context.DeadlineExceeded) }

// get returns the answer, or else a verdict that is pending, overdue or failed.
func (c *cachedLookup[T]) get(n *names) (*answer[T], verdict) {
	a := c.latest.Load()
	var age time.Duration
	if a != nil {
		age = time.Since(a.at)
	}
	if a == nil || age >= a.life.refresh {
		switch l := c.start(n, a); {
		case l == nil && a == nil:
			return nil, verdict{outcome: failed}
		case l == nil, a != nil && age < a.life.expire:
		case !l.overdue():
			return nil, verdict{outcome: pending, done: l.prompt.Done()}
		case a == nil || a.err != nil:
			return nil, verdict{outcome: overdue, done: l.done}
		}
	}
	if a.err != nil {
		return nil, verdict{outcome: failed}
	}
	return a, verdict{}
}

// start begins a look-up to replace old, unless one is running. It returns nil if
// the backlog is full. The goroutine belongs to no call, since many may share it,
// and ends within lookupTimeout.
func (c *cachedLookup[T]) start(n *names, old *answer[T]) *lookup {
	slow := slowLookup
	if old != nil && old.life == failedLife {
		slow = slowRetry
	}
	for {
		if l := c.running.Load(); l != nil {
			return l
		}
		if c.backlog != nil && c.backlog.Load() >= maxPendingPeers {
			return nil
		}
		prompt, end := context.WithTimeout(context.Background(), slow)
		l := &lookup{make(chan struct{}), prompt}
		if !c.running.CompareAndSwap(nil, l) {
			end()
			continue
		}
		c.count(1)
		go func() {
			if c.latest.Load() == old {
				c.latest.Store(c.fetch(n, old))
			}
			c.count(-1)
			c.running.Store(nil)
			end()
			close(l.done)
		}()
		return l
	}
}

// inherit takes over another cachedLookup's answer as expired: the question is asked
// again, and that answer stands only if the name service fails.
func (c *cachedLookup[T]) inherit(from *cachedLookup[T]) {
	if from == nil {
		return
	}
	if a := from.latest.Load(); a != nil && a.err == nil {
		c.latest.Store(&answer[T]{value: a.value, life: a.life})
	}
}

func (c *cachedLookup[T]) count(delta int32) {
	if c.backlog != nil {
		c.backlog.Add(delta)
	}
}

func (c *cachedLookup[T]) fetch(n *names, old *answer[T]) *answer[T] {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	// Look-ups of callers' addresses have their own semaphore, so that they cannot
	// starve the names in the file.
	slots := n.fileSlots
	if c.backlog != nil {
		slots = n.peerSlots
	}
	a := &answer[T]{life: missingLife}
	var found bool
	select {
	case slots <- struct{}{}:
		a.value, found, a.err = c.ask(ctx)
		<-slots
	case <-ctx.Done():
		a.err = ctx.Err()
	}
	switch {
	case a.err != nil:
		a.life = failedLife
		if old != nil && old.err == nil {
			a.value, a.err = old.value, nil
		}
	case found:
		a.life = foundLife
	}
	a.at = time.Now()
	return a
}

const (
	peerSets = 2048
	peerWays = 16
)

// A peerCache holds the names of up to peerSets × peerWays addresses. An address
// can be in any slot of one set, so that reading needs no lock.
type peerCache struct {
	seed maphash.Seed
	sets [peerSets][peerWays]atomic.Pointer[peer]
}

type peer struct {
	addr netip.Addr
	cachedLookup[peerNames]
}

// find returns the entry for addr, which create makes if there is none.
func (pc *peerCache) find(addr netip.Addr, create func(netip.Addr) *peer) *peer {
	bytes := addr.As16()
	set := &pc.sets[maphash.Bytes(pc.seed, bytes[:])%peerSets]
	for {
		var (
			slot   *atomic.Pointer[peer]
			victim *peer
		)
		for i := range set {
			p := set[i].Load()
			if p == nil { // slots fill in order, and are never emptied
				slot, victim = &set[i], nil
				break
			}
			if p.addr == addr {
				return p
			}
			if victim == nil || p.worthLess(victim) {
				slot, victim = &set[i], p
			}
		}
		if p := create(addr); slot.CompareAndSwap(victim, p) {
			return p
		}
	}
}

// worthLess puts nameless addresses before named ones, so that a scan of the
// network does not push out the clients, and then the older answer first.
func (p *peer) worthLess(q *peer) bool {
	a, b := p.latest.Load(), q.latest.Load()
	named := func(a *answer[peerNames]) bool { return a != nil && len(a.value) > 0 }
	if named(a) != named(b) {
		return named(b)
	}
	return a != nil && (b == nil || a.at.Before(b.at))
}
