// Package nsm is the status monitor that lets locks outlast a restart.
//
// Locks live in memory. What is stored is only who may hold any. After a restart
// those clients are notified and, for a grace period, they alone may lock, and
// only to reclaim what they had. A client that restarts notifies the server in
// the same way, and its locks are released.
//
// A client is on record before it gets a lock, and is off it before anyone else
// can get a lock that it failed to reclaim. So it cannot reclaim that lock at the
// next restart, unless it has taken another and is on record again.
package nsm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const defaultLinger = 30 * time.Second

// Config is what Open needs.
type Config struct {
	Store  Store
	Table  *locks.Table
	Dialer Dialer
	// Statd is this host's own status monitor, if it can have one.
	Statd *Statd
	// MayNotify, if set, says whose word of a restart is taken.
	MayNotify func(*oncrpc.Call) bool
	// Cluster is nil for a server on its own.
	Cluster Cluster
	// Linger is how long at least a client without locks stays on record, so that
	// one that locks now and then does not wait for the disk each time.
	Linger time.Duration
	Logger *slog.Logger
}

// A Monitor keeps the record of clients. Its methods are safe for concurrent use.
type Monitor struct {
	cfg     Config
	limited *lograte.Logger
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	grace   *locks.Grace
	// holdsGrace says that Open found clients on record.
	holdsGrace bool

	// The order is recovering, watching or the grace period's mutex, saving or a host's mu, mu.
	recovering sync.Mutex   // held to start a grace period
	watching   sync.RWMutex // shared by the calls of Watch
	saving     sync.Mutex
	saved      atomic.Uint64 // the generation that is on disk

	mu         sync.Mutex
	state      State
	generation uint64 // counts changes to the record
	afterGrace uint64 // the first generation without those who failed to reclaim
	hosts      map[netip.Addr]*host
	// stopNotifying ends the attempts to tell the awaited clients.
	stopNotifying context.CancelFunc
}

// A host is an address on record.
type host struct {
	// The monitor's mutex guards these.
	servers    []netip.Addr
	generation uint64 // the first that has all of servers and states
	calls      int    // that are about to lock
	used       bool   // since the last sweep
	awaited    bool   // it may reclaim

	// mu is held while locks are released, so that new ones come after.
	mu sync.Mutex
	// states goes by the name in calls. Changing it takes the monitor's mutex too.
	states map[Hostname]State
	// unmatched has the restarts that were announced under other names.
	unmatched map[Hostname]State
}

// Open reads the record. If anyone is on it, the table is in its grace period,
// whose time runs from Start at the earliest.
func Open(cfg Config) (*Monitor, error) {
	cfg.Linger = cmp.Or(cfg.Linger, defaultLinger)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	r, err := load(cfg.Store)
	if errors.Is(err, state.ErrDamaged) {
		return nil, fmt.Errorf("%w; remove it to start anyway, and clients lose the locks that they hold", err)
	} else if err != nil {
		return nil, err
	}
	m := &Monitor{cfg: cfg, limited: lograte.New(cfg.Logger), grace: cfg.Table.Grace(), hosts: make(map[netip.Addr]*host)}
	m.holdsGrace, m.stopNotifying = len(r.peers) > 0, func() {}
	if err := m.await(r); err != nil {
		return nil, err
	}
	m.grace.Register(m)
	m.ctx, m.stop = context.WithCancel(context.Background())
	return m, nil
}

// Start notifies the clients on record. They must be able to find the lock
// manager by now.
func (m *Monitor) Start() {
	m.recovering.Lock()
	defer m.recovering.Unlock()
	if m.holdsGrace {
		m.startGrace()
	}
	m.running.Go(func() {
		for sleep(m.ctx, m.cfg.Linger) {
			m.report(m.sweep(func(h *host) bool { return !h.awaited && !h.used }))
		}
	})
}

// Close takes the clients that have no locks off the record, so the table must
// still be open. No call to Watch may run or follow.
func (m *Monitor) Close() error {
	m.recovering.Lock()
	m.stop()
	m.grace.Hold() // those who have yet to reclaim stay on record
	m.recovering.Unlock()
	m.running.Wait()
	return m.sweep(func(h *host) bool { return !h.awaited })
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Watch runs lock once the client is durably on record. If the client's state
// shows that it has restarted, its earlier locks are released first.
func (m *Monitor) Watch(p Peer, name Hostname, s State, lock func() error) error {
	m.watching.RLock()
	defer m.watching.RUnlock()
	if m.Released(p.Server) {
		return ErrReleased
	}
	m.mu.Lock()
	h := m.add(p)
	h.calls++
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		h.calls, h.used = h.calls-1, true
	}()
	m.learn(h, boot{p.Client, name, s})
	m.mu.Lock()
	generation := max(h.generation, m.afterGrace)
	m.mu.Unlock()
	if err := m.save(generation); err != nil {
		return err
	}
	return lock()
}

// add needs m.mu.
func (m *Monitor) add(p Peer) *host {
	h := m.hosts[p.Client]
	if h == nil {
		h = &host{states: make(map[Hostname]State), unmatched: make(map[Hostname]State)}
		m.hosts[p.Client] = h
	}
	if !slices.Contains(h.servers, p.Server) {
		m.generation++
		h.servers, h.generation = append(h.servers, p.Server), m.generation
	}
	return h
}

// save returns once a generation, or a later one, is on disk. Those who wait for
// one write share the next.
func (m *Monitor) save(generation uint64) error {
	if m.saved.Load() >= generation {
		return nil
	}
	m.saving.Lock()
	defer m.saving.Unlock()
	if m.saved.Load() >= generation {
		return nil
	}
	m.mu.Lock()
	r, generation := m.record(func(*host) bool { return true }), m.generation
	m.mu.Unlock()
	if err := m.cfg.Store.Write(RecordName, r.format()); err != nil {
		return fmt.Errorf("%w: %w", ErrRecord, err)
	}
	m.saved.Store(generation)
	return nil
}

// ErrRecord reports that the record could not be written.
var ErrRecord = errors.New("cannot write the record of lock holders")

// record needs m.mu.
func (m *Monitor) record(include func(*host) bool) record {
	r := record{state: m.state}
	for client, h := range m.hosts {
		if !include(h) {
			continue
		}
		for _, server := range h.servers {
			r.peers = append(r.peers, Peer{client, server})
		}
		for name, s := range h.states {
			r.boots = append(r.boots, boot{client, name, s})
		}
	}
	return r
}

// sweep takes hosts off the record that have no locks and that may go.
func (m *Monitor) sweep(mayGo func(*host) bool) error {
	m.mu.Lock()
	for addr, h := range m.hosts {
		if h.calls == 0 && len(m.Holders(addr)) == 0 && mayGo(h) {
			delete(m.hosts, addr)
			m.generation++
		}
		h.used = false
	}
	generation := m.generation
	m.mu.Unlock()
	return m.save(generation)
}

func (m *Monitor) report(err error) {
	if err != nil {
		m.cfg.Logger.Error("the record of lock holders is out of date", "reason", err.Error())
	}
}

// HasHolders reports whether any client has locks, or is yet to reclaim them.
func (m *Monitor) HasHolders() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for addr, h := range m.hosts {
		if h.awaited || len(m.Holders(addr)) > 0 {
			return true
		}
	}
	return false
}

// Release frees all that the clients at addr hold or wait for, and stops waiting
// for them to reclaim. It returns how many things it freed, and whether it knew
// the address at all.
func (m *Monitor) Release(addr netip.Addr) (items int, known bool, err error) {
	m.mu.Lock()
	gone := m.hosts[addr]
	if gone != nil {
		gone.awaited = false
	}
	m.mu.Unlock()
	items = m.cfg.Table.Release(m.cfg.Table.Clients(addr)...)
	err = m.sweep(func(h *host) bool { return h == gone })
	m.grace.EndIfDue()
	return items, gone != nil || items > 0, err
}
