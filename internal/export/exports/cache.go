package exports

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// lookupTimeout bounds one look-up, with its wait for a slot.
const lookupTimeout = 30 * time.Second

// A lifetime says how an answer ages. After refresh it is still used while a new
// one is fetched, so that a busy client never waits. After expire, calls wait
// until the look-up ends or is overdue.
type lifetime struct{ refresh, expire time.Duration }

// A service is what one kind of look-up shares: its timing and its limits.
type service struct {
	// After a failure, stale is the life of the answer before it, and failed holds if there is none.
	found, missing, stale, failed lifetime
	// slow is when a running look-up becomes overdue. slowRetry takes its place when
	// the look-up before has failed.
	slow, slowRetry time.Duration

	slots      chan struct{} // one for each look-up that may ask at once
	maxPending int32         // bounds those and the ones that wait for a slot
	pending    atomic.Int32
	// epoch counts the times that all answers were made to expire.
	epoch atomic.Uint32
}

// An answer is the result of a look-up. If that failed, the one before it stands,
// so that an outage of DNS does not cut off the clients that are at work.
type answer[T any] struct {
	value      T
	found      bool
	err        error // set only if no look-up has ever succeeded
	at         time.Time
	life       lifetime
	lastFailed bool
	epoch      uint32 // in which it was asked for
}

// A cachedLookup caches the answer to one question.
type cachedLookup[T any] struct {
	service *service
	// ask returns [ErrNoSuchName] for a definite "there is none".
	ask func(ctx context.Context) (T, error)
	// answered, if set, hears the value of each answer before that is stored.
	answered func(T)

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
func (c *cachedLookup[T]) get() (*answer[T], verdict) {
	// In this order, an answer that has just been replaced starts no further look-up.
	l, a := c.running.Load(), c.latest.Load()
	age := time.Duration(math.MaxInt64)
	if a != nil && a.epoch == c.service.epoch.Load() {
		age = time.Since(a.at)
	}
	if a == nil || age >= a.life.refresh {
		if l == nil {
			l = c.start(a)
		}
		switch {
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
// too many are pending. The goroutine belongs to no call, since many may share it,
// and nobody waits for it: the C library cannot be interrupted.
func (c *cachedLookup[T]) start(old *answer[T]) *lookup {
	s, slow := c.service, c.service.slow
	if old != nil && old.lastFailed {
		slow = s.slowRetry
	}
	for {
		if l := c.running.Load(); l != nil {
			return l
		}
		if s.pending.Load() >= s.maxPending {
			return nil
		}
		prompt, end := context.WithTimeout(context.Background(), slow)
		l := &lookup{make(chan struct{}), prompt}
		if !c.running.CompareAndSwap(nil, l) {
			end()
			continue
		}
		s.pending.Add(1)
		go func() {
			if c.latest.Load() == old {
				c.latest.Store(c.fetch(old))
			}
			s.pending.Add(-1)
			c.running.Store(nil)
			end()
			close(l.done)
		}()
		return l
	}
}

// wait returns the latest answer once no look-up is pending, or when ctx ends. It may be nil.
func (c *cachedLookup[T]) wait(ctx context.Context) *answer[T] {
	for _, v := c.get(); v.done != nil && ctx.Err() == nil; _, v = c.get() {
		select {
		case <-v.done:
		case <-ctx.Done():
		}
	}
	return c.latest.Load()
}

func (a *answer[T]) succeeded() bool { return a != nil && a.err == nil }

func (c *cachedLookup[T]) fetch(old *answer[T]) *answer[T] {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	s, a, epoch := c.service, new(answer[T]), c.service.epoch.Load()
	select {
	case s.slots <- struct{}{}:
		a.value, a.err = c.ask(ctx)
		<-s.slots
	case <-ctx.Done():
		a.err = ctx.Err()
	}
	switch {
	case a.err == nil:
		a.found, a.life = true, s.found
	case errors.Is(a.err, ErrNoSuchName):
		a.err, a.life = nil, s.missing
	case old.succeeded():
		a = &answer[T]{value: old.value, found: old.found, life: s.stale, lastFailed: true}
	default:
		a.life, a.lastFailed = s.failed, true
	}
	if c.answered != nil && a.err == nil {
		c.answered(a.value)
	}
	a.at, a.epoch = time.Now(), epoch
	return a
}

// A lookupMap holds about limit look-ups, so that callers may choose the keys. Reading takes no lock.
type lookupMap[K comparable, T any] struct {
	service *service
	limit   int
	ask     func(context.Context, K) (T, error)
	// prepare, if set, sees each new look-up before anyone else does.
	prepare func(K, *cachedLookup[T])

	entries sync.Map
	adding  sync.Mutex
	size    int // guarded by adding
}

// find returns the look-up of key, which it adds if there is none.
func (m *lookupMap[K, T]) find(key K) *cachedLookup[T] {
	c, ok := m.entries.Load(key)
	if !ok {
		m.adding.Lock()
		defer m.adding.Unlock()
		if m.size++; m.size > m.limit {
			m.shrink()
		}
		ask := func(ctx context.Context) (T, error) { return m.ask(ctx, key) }
		added := &cachedLookup[T]{service: m.service, ask: ask}
		if m.prepare != nil {
			m.prepare(key, added)
		}
		c, _ = m.entries.LoadOrStore(key, added)
	}
	return c.(*cachedLookup[T])
}

// shrink makes a quarter of the room free. What was not found goes first, so that a scan
// of the network does not push out the clients, and then the older answer.
func (m *lookupMap[K, T]) shrink() {
	type entry struct {
		key any
		*answer[T]
	}
	var found, missing []entry
	unanswered := &answer[T]{at: time.Now()}
	for key, c := range m.entries.Range {
		if e := (entry{key, cmp.Or(c.(*cachedLookup[T]).latest.Load(), unanswered)}); e.found {
			found = append(found, e)
		} else {
			missing = append(missing, e)
		}
	}
	byAge := func(a, b entry) int { return a.at.Compare(b.at) }
	slices.SortFunc(found, byAge)
	slices.SortFunc(missing, byAge)
	all := slices.Concat(missing, found)
	m.size = min(len(all), m.limit*3/4)
	for _, e := range all[:len(all)-m.size] {
		m.entries.Delete(e.key)
	}
}
