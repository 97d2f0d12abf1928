package svcrdma

import (
	"fmt"
	"net/netip"
	"sync"
)

// A budget shares out [Config.ReceiveMemory]. A connection keeps its part until
// it ends, so grants shrink well before the memory is gone.
type budget struct {
	cfg *Config

	mu       sync.Mutex
	reserved int
	by       map[netip.Addr]int
}

// footprint is the most that a connection's receive and send buffers can take.
func (b *budget) footprint(credits int) int {
	return (receivesFor(credits) + credits) * b.cfg.InlineSize
}

// reserve grants peer at most the given credits, to be handed to release later.
func (b *budget) reserve(peer netip.Addr, credits int) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	limit, held := b.cfg.ReceiveMemory, b.by[peer]
	left := limit - b.reserved
	// No grant takes more than a quarter of what is left. In the last quarter of
	// the memory, grants are halved and then fall in step with what is left.
	most := left / 4
	if left < limit/4 {
		most = left / max(4, limit/2/b.footprint(b.cfg.Credits))
	}
	// Of what the other addresses leave, one may have half, and single credits
	// up to three quarters.
	available := left + held
	for credits > 1 && b.footprint(credits) > min(most, available/2-held) {
		credits /= 2
	}
	size := b.footprint(credits)
	switch {
	case size > left:
		return 0, fmt.Errorf("the limit of %d bytes of receive memory is reached", limit)
	case held > 0 && held+size > available-available/4:
		return 0, fmt.Errorf("the address's share of the %d bytes of receive memory is reached", limit)
	}
	b.reserved += size
	b.by[peer] += size
	return credits, nil
}

func (b *budget) release(peer netip.Addr, credits int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	size := b.footprint(credits)
	b.reserved -= size
	if b.by[peer] -= size; b.by[peer] == 0 {
		delete(b.by, peer)
	}
}

func (b *budget) used() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.reserved
}
