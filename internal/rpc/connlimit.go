package rpc

import (
	"context"
	"fmt"
	"hash/maphash"
	"net/netip"
	"sync"
	"time"
)

// An address may open its limit of connections, or paceFloor if that is more, in
// each pacePeriod. A quarter of them need not wait.
const (
	pacePeriod = 5 * time.Second
	paceFloor  = 1024
)

// A connLimit bounds connections, in all and for each address.
type connLimit struct {
	limit, perAddress int
	seed              maphash.Seed
	start             time.Time

	mu   sync.Mutex
	open int
	by   map[netip.Addr]int
	// due is the time since start at which an address may next connect, by its
	// hash. Addresses with the same hash share their rate.
	due [1024]time.Duration
}

func newConnLimit(limit, perAddress int) *connLimit {
	return &connLimit{limit: limit, perAddress: perAddress, seed: maphash.MakeSeed(), start: time.Now(), by: make(map[netip.Addr]int)}
}

// take counts a connection from addr, or names the limit that forbids it.
func (l *connLimit) take(addr netip.Addr) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.open >= l.limit:
		return fmt.Errorf("the limit of %d connections is reached", l.limit)
	case l.by[addr] >= l.perAddress:
		return fmt.Errorf("the limit of %d connections per address is reached", l.perAddress)
	}
	l.open++
	l.by[addr]++
	return nil
}

func (l *connLimit) release(addr netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open--
	if l.by[addr]--; l.by[addr] == 0 {
		delete(l.by, addr)
	}
}

// pace delays a connection of an address that connects in a loop, until its turn
// or the end of ctx. It reports whether it had to.
func (l *connLimit) pace(ctx context.Context, addr netip.Addr) bool {
	now := time.Since(l.start)
	l.mu.Lock()
	due := &l.due[maphash.Comparable(l.seed, addr)%uint64(len(l.due))]
	*due = max(*due, now) + pacePeriod/time.Duration(max(l.perAddress, paceFloor))
	wait := *due - now - pacePeriod/4
	l.mu.Unlock()
	if wait <= 0 {
		return false
	}
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
	return true
}
