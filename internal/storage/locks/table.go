package locks

import (
	"cmp"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// The defaults of [Config].
const (
	DefaultLimit = 1 << 17
	DefaultGrace = 45 * time.Second
	defaultStall = 5 * time.Second
)

// Config is what New needs.
type Config struct {
	// Limit bounds the locks, waiters and shares of one address, taken together.
	Limit int
	// Descriptors bounds the pairs of owner and file of one address. The default is Limit.
	Descriptors int
	// Stall is how long [Table.Release] waits for a file.
	Stall time.Duration
	// Grace is how long clients have to reclaim their locks.
	Grace time.Duration
	// OthersMayReclaim, if set, makes this one of several servers of a filesystem. It is
	// asked about the others' clients after each new lock is taken, and must not answer from a cache.
	OthersMayReclaim func() bool
	Logger           *slog.Logger
}

// A Table holds locks. Its methods are safe for concurrent use.
type Table struct {
	limit, descriptors int
	grace              *Grace
	othersMayReclaim   func() bool
	stall              time.Duration
	polls, releases    sync.WaitGroup

	// mu is taken after a file's, and is never held across a system call, so a
	// filesystem that hangs holds up only its own files.
	mu       sync.Mutex
	byKey    map[Key]*file
	byInode  map[inode]*file
	accounts map[netip.Addr]*account
	waits    map[Owner][]*waiter
}

// An account is what one address has. It exists while it has a holding.
type account struct {
	items       int // spans, waiters and shares
	descriptors int // one for each holding
	holdings    map[Client]map[*holding]struct{}
}

// New returns an empty table.
func New(cfg Config) *Table {
	t := &Table{
		limit: cmp.Or(cfg.Limit, DefaultLimit), descriptors: cmp.Or(cfg.Descriptors, cfg.Limit, DefaultLimit),
		stall: cmp.Or(cfg.Stall, defaultStall), othersMayReclaim: cfg.OthersMayReclaim,
		byKey: make(map[Key]*file), byInode: make(map[inode]*file),
		accounts: make(map[netip.Addr]*account), waits: make(map[Owner][]*waiter),
	}
	length := cmp.Or(cfg.Grace, DefaultGrace)
	t.grace = &Grace{table: t, usual: length, length: length, log: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))}
	return t
}

// Grace returns the table's grace period.
func (t *Table) Grace() *Grace { return t.grace }

// addHolding fails if h's address has all the descriptors that it may have.
func (t *Table) addHolding(h *holding) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.accounts[h.owner.Addr]
	if a == nil {
		a = &account{holdings: make(map[Client]map[*holding]struct{})}
		t.accounts[h.owner.Addr] = a
	} else if a.descriptors >= t.descriptors {
		return false
	}
	if a.holdings[h.owner.Client] == nil {
		a.holdings[h.owner.Client] = make(map[*holding]struct{})
	}
	a.holdings[h.owner.Client][h] = struct{}{}
	a.descriptors++
	return true
}

func (t *Table) removeHolding(h *holding) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a, client := t.accounts[h.owner.Addr], h.owner.Client
	if delete(a.holdings[client], h); len(a.holdings[client]) == 0 {
		delete(a.holdings, client)
	}
	if a.descriptors--; a.descriptors == 0 {
		delete(t.accounts, client.Addr)
	}
}

// charge counts items against the limit of h's address. Unless forced, it fails
// if they would pass it.
func (t *Table) charge(h *holding, items int, forced bool) error {
	if items == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.accounts[h.owner.Addr]
	if items > 0 && a.items+items > t.limit && !forced {
		return ErrLimit
	}
	a.items += items
	return nil
}

func (t *Table) refund(h *holding, items int) { _ = t.charge(h, -items, true) }

// Unprivileged reports whether the owner has anything of a file, and got none of
// it by a privileged call.
func (t *Table) Unprivileged(key Key, owner Owner) (is bool) {
	t.with(key, owner, func(_ *file, h *holding) { is = !h.privileged })
	return is
}

// Clients returns those at addr that hold or wait for anything.
func (t *Table) Clients(addr netip.Addr) []Client {
	t.mu.Lock()
	defer t.mu.Unlock()
	if a := t.accounts[addr]; a != nil {
		return slices.Collect(maps.Keys(a.holdings))
	}
	return nil
}

// Blocking returns the clients whose locks a waiter is known to wait for.
func (t *Table) Blocking() map[Client]bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	clients := make(map[Client]bool)
	for _, waiters := range t.waits {
		for _, w := range waiters {
			clients[w.blocker.Client] = true
		}
	}
	return clients
}

// Close drops everything, and grants nothing. No other call may run or follow,
// except those of a [Grant].
func (t *Table) Close() {
	t.grace.Hold()
	t.each(func(f *file) {
		for _, h := range f.holdings {
			f.clear(h)
		}
	})
	t.releases.Wait()
	t.polls.Wait()
}
