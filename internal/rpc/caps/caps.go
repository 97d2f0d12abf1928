// Package caps limits the bandwidth and the calls of a user, a network or a volume.
//
// Each limit is a token bucket, and a call passes all that apply to it, one after another.
// Where a bucket is empty the call waits, holding neither memory nor a thread, and the
// users that wait there take turns.
//
// A waiting call does hold a part of its client's window: a credit, or a slot of a session.
// Once a client's window is full of them, the calls of its other users queue in the client,
// where the server cannot reach them. So on a connection with several callers, waiting calls
// get three quarters of the window, and the rest are told to come back. So is a call that
// would wait until its client times out.
package caps

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

const (
	// maxWait is half of the time after which a Linux client sends a call again, or fails it.
	maxWait = 30 * time.Second
	// sharedFor is how long a connection counts as shared after its caller has changed.
	sharedFor = time.Minute
)

// ErrComeBack is the answer to a call that cannot wait here.
var ErrComeBack = fmt.Errorf("the caller is at its cap, and the call has to wait in the client: %w", syscall.EAGAIN)

// A UID is a user's number.
type UID uint32

// A Target is the calls that a cap applies to. One of its fields is set.
type Target struct {
	User    UID
	IsUser  bool
	Network netip.Prefix
	// VolumeName is as in [Request].
	VolumeName string
}

// Rates are the limits of a cap, for each second. Zero is no limit.
type Rates struct{ Bytes, Calls uint64 }

// A Caller is a user at work on a volume.
type Caller struct {
	// A cap on either id applies: the one that the call names, or the one that it runs with.
	User, ActsAs UID
	Volume       bulkhead.Volume
}

// Stats describes a [Limiter].
type Stats struct {
	// Waiting is the calls that wait now.
	Waiting int
	// Delayed counts the calls that had to wait, and SentBack those that got [ErrComeBack].
	Delayed, SentBack uint64
}

// A Limiter applies caps. It is safe for concurrent use.
type Limiter struct {
	start time.Time
	table atomic.Pointer[table] // nil without caps, and replaced under mu

	// mu guards all buckets, and what tickets and connections know of waiting. Only
	// capped calls take it, and it is never held while one resumes.
	mu    sync.Mutex
	stats Stats
}

// New returns a limiter without caps.
func New() *Limiter { return &Limiter{start: time.Now()} }

func (l *Limiter) now() time.Duration { return time.Since(l.start) }

// Stats returns the current figures.
func (l *Limiter) Stats() Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.stats
}

// A table is a set of caps. It never changes, though its buckets do.
type table struct {
	caps     map[Target]pair
	networks []netip.Prefix
}

// A pair is the buckets of a cap. One may be nil.
type pair struct{ bytes, calls *bucket }

// Set replaces the caps, also for the calls that wait. A limit that stays keeps its tokens and its queue.
func (l *Limiter) Set(caps map[Target]Rates) {
	var decided outcomes
	l.mu.Lock()
	old, next := l.table.Load(), &table{caps: map[Target]pair{}}
	if old == nil {
		old = new(table)
	}
	for target, rates := range caps {
		was := old.caps[target]
		next.caps[target] = pair{l.keepOrMake(was.bytes, rates.Bytes, true), l.keepOrMake(was.calls, rates.Calls, false)}
		if target.Network.IsValid() {
			next.networks = append(next.networks, target.Network)
		}
	}
	slices.SortFunc(next.networks, func(a, b netip.Prefix) int { return b.Bits() - a.Bits() })
	if len(caps) == 0 {
		l.table.Store(nil)
	} else {
		l.table.Store(next)
	}
	var displaced []*Ticket
	for target, was := range old.caps {
		is := next.caps[target]
		displaced = append(displaced, was.bytes.retireUnless(is.bytes)...)
		displaced = append(displaced, was.calls.retireUnless(is.calls)...)
	}
	for _, t := range displaced {
		t.restart(next, &decided)
	}
	l.mu.Unlock()
	decided.resume()
}

func (l *Limiter) keepOrMake(b *bucket, rate uint64, countsBytes bool) *bucket {
	switch {
	case rate == 0:
		return nil
	case b != nil && b.rate == rate:
		return b
	}
	return &bucket{limiter: l, rate: rate, countsBytes: countsBytes, paidUntil: l.now()}
}

// appendBuckets adds those that a call must pass. The narrowest come first, so that a user's
// waiting calls take nothing from a cap that it shares with others.
func (tb *table) appendBuckets(list []*bucket, addr netip.Addr, r *Request) []*bucket {
	add := func(target Target) {
		p := tb.caps[target]
		if p.calls != nil {
			list = append(list, p.calls)
		}
		if p.bytes != nil && r.Bytes > 0 {
			list = append(list, p.bytes)
		}
	}
	if add(Target{User: r.User, IsUser: true}); r.ActsAs != r.User {
		add(Target{User: r.ActsAs, IsUser: true})
	}
	for _, network := range tb.networks {
		if network.Contains(addr) {
			add(Target{Network: network})
		}
	}
	add(Target{VolumeName: r.VolumeName})
	return list
}
