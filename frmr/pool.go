// Package frmr lends registered memory under a limit, and builds the
// REG_MR → RDMA_READ → LOCAL_INV bundles that pull Read chunks into it.
//
// # Who owns the bytes
//
// A [Region] has one owner, from [Account.Get] to [Region.Release]. While a
// posted request refers to it the device shares it, so the owner releases it
// only after that request has succeeded, or after the queue pair's Poll has
// returned an error. A flushed completion is not enough.
//
// A region is not cleared between owners. Its owner sends, stores and parses
// only bytes that it wrote itself or that a completed bundle pulled.
package frmr

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

// DefaultLimit is the default of [Config.Limit].
const DefaultLimit = 1 << 30

// Config sets a pool's limits, in bytes. One that is not positive selects its default.
type Config struct {
	// Limit bounds the memory that the pool keeps registered.
	Limit int
	// Share bounds what one address has on loan, and shrinks in step with what
	// the other addresses leave. The default is a quarter of Limit.
	Share int
	// Logger hears of the addresses that have to wait, at a limited rate.
	Logger *slog.Logger
}

// Stats describes a pool.
type Stats struct {
	// OnLoan and Registered are in bytes. The difference is kept for reuse,
	// and freed after some seconds.
	OnLoan, Registered int
	// Waits counts the loans that had to wait for memory.
	Waits uint64
	// Bundles counts the bundles that succeeded.
	Bundles uint64
	// Retired counts the regions destroyed because their key's state was unknown.
	Retired uint64
}

// A Pool is a bounded set of regions. It is safe for concurrent use.
type Pool struct {
	loans            *bufpool.Pool[*Region]
	bundles, retired atomic.Uint64
}

// NewPool returns a pool that registers memory as it is needed.
func NewPool(cfg Config) *Pool {
	limit := cmp.Or(max(cfg.Limit, 0), DefaultLimit)
	p, log := &Pool{loans: bufpool.NewPool[*Region](limit, cmp.Or(max(cfg.Share, 0), limit/4))}, lograte.New(cfg.Logger)
	p.loans.Waiting = func(peer netip.Addr) {
		log.Log(slog.LevelInfo, peer, "RDMA calls wait: the limit of bulk memory, or the address's share of it, is reached")
	}
	return p
}

// Stats returns the current figures.
func (p *Pool) Stats() Stats {
	s := p.loans.Stats()
	return Stats{OnLoan: s.OnLoan, Registered: s.Allocated, Waits: s.Waits, Bundles: p.bundles.Load(), Retired: p.retired.Load()}
}

// An Account borrows regions for one connection. It is safe for concurrent use.
type Account struct {
	loans *bufpool.Account[*Region]
}

// Open starts an account for a connection from peer. Connections with the same
// domain reuse one another's regions.
func (p *Pool) Open(domain backend.Domain, peer netip.Addr) *Account {
	return &Account{p.loans.Open(registrar{p, domain}, peer)}
}

// Close ends an account whose regions are all released. Call it before closing
// the queue pair: the last account of a domain frees the domain's regions.
func (a *Account) Close() { a.loans.Close() }

// Get waits for a region of at least size bytes. Its caller must hold no other
// region, or the limit could deadlock. When the system will register no more,
// Get waits for other regions, and fails only if none is on loan. No region is
// larger than 1 GiB.
func (a *Account) Get(ctx context.Context, size int) (*Region, error) {
	return a.GetAs(ctx, size, bufpool.Ordinary)
}

// GetAs is Get for package svcrdma, whose calls may have been given a share already.
func (a *Account) GetAs(ctx context.Context, size int, priority bufpool.Priority) (*Region, error) {
	loan, err := a.loans.Borrow(ctx, size, priority)
	return regionOf(loan), err
}

// TryGetAs is like GetAs, but returns nil where that would wait or register memory.
func (a *Account) TryGetAs(size int, priority bufpool.Priority) *Region {
	return regionOf(a.loans.TryBorrow(size, priority))
}

func regionOf(loan *bufpool.Loan[*Region]) *Region {
	if loan == nil {
		return nil
	}
	loan.Buffer.loan = loan
	return loan.Buffer
}

// A registrar makes the regions of one domain.
type registrar struct {
	pool   *Pool
	domain backend.Domain
}

func (g registrar) Alloc(size int) (*Region, error) {
	mem, err := g.domain.Alloc(size, backend.LocalWrite|backend.HugePages)
	if err != nil {
		return nil, err
	}
	key, err := g.domain.AllocRegion()
	if err != nil {
		return nil, errors.Join(err, g.domain.Free(mem))
	}
	return &Region{pool: g.pool, mem: mem, key: key}, nil
}

// Free ignores errors: they mean that the device is gone, and the domain frees
// whatever is left when it ends.
func (g registrar) Free(r *Region) {
	_ = g.domain.FreeRegion(r.key)
	_ = g.domain.Free(r.mem)
}
