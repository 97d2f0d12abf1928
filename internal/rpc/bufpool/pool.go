// Package bufpool lends large buffers under a limit, with a share for each address.
//
// A borrower takes one buffer for all that it needs, and holds none while it
// waits, so the limit cannot deadlock.
package bufpool

import (
	"cmp"
	"container/list"
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"
)

// An Allocator makes buffers. Its values are comparable, and accounts with
// equal allocators reuse one another's buffers.
type Allocator[B any] interface {
	Alloc(size int) (B, error)
	Free(buf B)
}

// Stats describes a pool.
type Stats struct {
	// OnLoan and Allocated are in bytes. The difference is kept for reuse.
	OnLoan, Allocated int
	// Waits counts the loans that had to wait.
	Waits uint64
}

// A Priority says which of a pool's limits a loan is held to.
type Priority uint8

const (
	// Ordinary loans count against their address's share.
	Ordinary Priority = iota
	// Admitted loans do not, since a bulkhead has given them their share. If they did,
	// those that hang on one disk would keep their address from using another.
	Admitted
	// Essential loans are the only ones of their volume, and may exceed the limit too.
	Essential
)

// A Pool lends buffers under one limit, with a capped share for each address.
type Pool[B any] struct {
	// Waiting, if set before first use, is told of each loan that has to wait.
	Waiting func(netip.Addr)

	limit, share int

	mu        sync.Mutex
	stats     Stats
	ceiling   int       // limit, or less for a while after the allocator failed
	turns     list.List // of the *peer that have waiters, next first
	starved   bool      // a waiter lacks room under the ceiling, so newcomers queue
	freeLists map[Allocator[B]]*freeList[B]
	peers     map[netip.Addr]*peer
	admitted  peer        // stands for all loans of that priority
	trimmer   *time.Timer // set while a trim is due
	trimming  uint64      // number of trims so far

	exhausted bool // the allocator has failed since the last trim
}

type peer struct {
	accounts, onLoan int
	waiters          list.List     // of *waiter, oldest first
	turn             *list.Element // in Pool.turns, while there are waiters
}

type waiter struct {
	size    int
	granted chan struct{}
}

// NewPool lends at most limit bytes, and at most share bytes to one address. The
// share shrinks in step with what the other addresses leave. A single buffer may
// exceed either, but is then lent alone.
func NewPool[B any](limit, share int) *Pool[B] {
	return &Pool[B]{
		limit: limit, share: share, ceiling: limit,
		freeLists: make(map[Allocator[B]]*freeList[B]),
		peers:     make(map[netip.Addr]*peer),
	}
}

// Stats returns the current figures.
func (p *Pool[B]) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// An Account borrows for one connection.
type Account[B any] struct {
	pool     *Pool[B]
	freeList *freeList[B]
	addr     netip.Addr
	peer     *peer
}

// A Loan is a borrowed buffer, at least as large as was asked for. It holds
// whatever its last borrower left in it.
type Loan[B any] struct {
	Buffer B

	class    class
	account  *Account[B] // nil while it is free
	returned uint64      // the pool's trimming count when it was returned
	peer     *peer       // whom it counts against; nil once it is detached
}

// Open starts an account for addr, whose buffers come from alloc.
func (p *Pool[B]) Open(alloc Allocator[B], addr netip.Addr) *Account[B] {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.freeLists[alloc] == nil {
		p.freeLists[alloc] = &freeList[B]{alloc: alloc}
	}
	if p.peers[addr] == nil {
		p.peers[addr] = new(peer)
	}
	a := &Account[B]{pool: p, freeList: p.freeLists[alloc], addr: addr, peer: p.peers[addr]}
	a.freeList.accounts++
	a.peer.accounts++
	return a
}

// Close ends an account that has nothing on loan. Once the last account of an
// allocator is closed, all of its buffers have been freed.
func (a *Account[B]) Close() {
	p := a.pool
	var out garbage[B]
	p.mu.Lock()
	if a.peer.accounts--; a.peer.accounts == 0 {
		delete(p.peers, a.addr)
	}
	a.freeList.accounts--
	last := a.freeList.accounts == 0
	if last {
		delete(p.freeLists, a.freeList.alloc)
		p.clear(&out, a.freeList, func(*Loan[B]) bool { return true })
	}
	p.mu.Unlock()
	out.free()
	if last {
		a.freeList.freeing.Wait()
	}
}

func (a *Account[B]) payer(priority Priority) *peer {
	if priority == Ordinary {
		return a.peer
	}
	return &a.pool.admitted
}

// TryBorrow lends a buffer only if that takes neither waiting nor allocating.
func (a *Account[B]) TryBorrow(size int, priority Priority) *Loan[B] {
	if size > maxSize {
		return nil
	}
	p, c, who := a.pool, classOf(size), a.payer(priority)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.admits(who, c.size(), priority) {
		return nil
	}
	loan := a.freeList.take(c)
	if loan != nil {
		loan.account, loan.peer = a, who
		p.charge(who, c.size())
	}
	return loan
}

// Borrow waits its turn for a buffer. If the allocator fails, Borrow waits for
// other loans to end, and gives up only when there are none.
func (a *Account[B]) Borrow(ctx context.Context, size int, priority Priority) (*Loan[B], error) {
	if size > maxSize {
		return nil, fmt.Errorf("no buffer is larger than %d bytes", maxSize)
	}
	p, c, who := a.pool, classOf(size), a.payer(priority)
	for {
		if err := p.reserve(ctx, a, c.size(), priority); err != nil {
			return nil, err
		}
		alone := p.Stats().OnLoan == c.size()
		loan, err := p.obtain(a.freeList, c)
		if err == nil {
			loan.account, loan.peer = a, who
			return loan, nil
		}
		p.mu.Lock()
		p.ceiling, p.exhausted = p.stats.OnLoan-c.size(), true
		p.scheduleTrim()
		p.refund(who, c.size())
		p.mu.Unlock()
		if alone {
			return nil, err
		}
	}
}

// Return gives the buffer back for reuse.
func (l *Loan[B]) Return() {
	if l.peer == nil {
		l.Discard()
		return
	}
	a := l.end()
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	l.returned = p.trimming
	a.freeList.put(l)
	p.scheduleTrim()
	p.refund(l.peer, l.class.size())
}

// Discard frees a buffer that must not be lent again.
func (l *Loan[B]) Discard() {
	a := l.end()
	a.freeList.alloc.Free(l.Buffer)
	l.detach(a.pool)
}

// Detach stops counting the buffer, which its borrower must now bound. Return then frees it.
func (l *Loan[B]) Detach() { l.detach(l.account.pool) }

func (l *Loan[B]) detach(p *Pool[B]) {
	if l.peer == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats.Allocated -= l.class.size()
	p.refund(l.peer, l.class.size())
	l.peer = nil
}

func (l *Loan[B]) end() *Account[B] {
	a := l.account
	if a == nil {
		panic("bufpool: buffer returned twice")
	}
	l.account = nil
	return a
}

// reserve waits until size bytes are charged to a.
func (p *Pool[B]) reserve(ctx context.Context, a *Account[B], size int, priority Priority) error {
	who := a.payer(priority)
	p.mu.Lock()
	if p.admits(who, size, priority) {
		p.charge(who, size)
		p.mu.Unlock()
		return nil
	}
	w := &waiter{size: size, granted: make(chan struct{})}
	place := who.waiters.PushBack(w)
	if who.turn == nil {
		who.turn = p.turns.PushBack(who)
	}
	p.stats.Waits++
	p.grant()
	p.mu.Unlock()
	if p.Waiting != nil {
		p.Waiting(a.addr)
	}

	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case <-w.granted:
		p.refund(who, size)
	default:
		p.dequeue(who, place)
		p.grant()
	}
	return ctx.Err()
}

func (p *Pool[B]) dequeue(who *peer, place *list.Element) {
	if who.waiters.Remove(place); who.waiters.Len() == 0 {
		p.turns.Remove(who.turn)
		who.turn = nil
	}
}

func fits(used, size, limit int) bool { return used == 0 || used+size <= limit }

// withinShare keeps a few addresses from holding everything between them.
func (p *Pool[B]) withinShare(who *peer, size int) bool {
	left := float64(p.limit-p.stats.OnLoan+who.onLoan) / float64(p.limit)
	return who == &p.admitted || fits(who.onLoan, size, int(left*float64(p.share)))
}

func (p *Pool[B]) hasRoom(size int) bool { return fits(p.stats.OnLoan, size, p.ceiling) }

func (p *Pool[B]) admits(who *peer, size int, priority Priority) bool {
	return priority == Essential && !p.exhausted || !p.starved && who.turn == nil && p.withinShare(who, size) && p.hasRoom(size)
}

func (p *Pool[B]) charge(who *peer, size int) {
	who.onLoan += size
	p.stats.OnLoan += size
}

func (p *Pool[B]) refund(who *peer, size int) {
	p.charge(who, -size)
	p.grant()
}

// grant serves the addresses in turn, and the waiters of each in order. An address
// that has used up its share is passed over in one step, so that it neither holds
// up nor slows down the others.
func (p *Pool[B]) grant() {
	p.starved = false
	for e := p.turns.Front(); e != nil && !p.starved; {
		who, next := e.Value.(*peer), e.Next()
		first := who.waiters.Front()
		switch w := first.Value.(*waiter); {
		case !p.withinShare(who, w.size):
		case !p.hasRoom(w.size):
			p.starved = true
		default:
			p.charge(who, w.size)
			close(w.granted)
			if p.dequeue(who, first); who.turn != nil {
				p.turns.MoveToBack(e)
				next = cmp.Or(next, e)
			}
		}
		e = next
	}
}
