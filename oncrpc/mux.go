package oncrpc

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/rpc/fairshare"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

// The defaults of [MuxConfig].
const (
	DefaultCacheEntries = 1 << 17
	DefaultMaxRunning   = 4096
	DefaultMaxContexts  = 1 << 15
	DefaultHungAfter    = 5 * time.Second
)

// MuxConfig configures a [Mux]. Zero selects a default.
type MuxConfig struct {
	// Logger receives the failures and panics of handlers.
	Logger *slog.Logger
	// CacheEntries is the size of the reply cache, at about 400 bytes an entry.
	// Open connections share that many, except that each may always keep 128.
	// As many again are kept from connections that have ended.
	CacheEntries int
	// MaxRunning is how many calls the system has threads and descriptors for. One
	// [Plan.Volume] runs half as many.
	MaxRunning int
	// MaxAbandoned is how many calls of ended connections a volume may run before each
	// address that has one among them must wait. The default is an eighth of MaxRunning.
	MaxAbandoned int
	// HungAfter is how long none of a volume's running calls may end before those
	// that wait behind them are [Call.TurnedAway].
	HungAfter time.Duration
	// Kerberos, if set, adds the flavors [Krb5], [Krb5i] and [Krb5p], on TCP and RDMA.
	Kerberos Mechanism
	// MaxContexts is how many security contexts are kept, of which one address gets an eighth.
	MaxContexts int
}

// MuxStats describes a [Mux].
type MuxStats struct {
	// CacheEntries is the number of replies kept for retransmissions.
	CacheEntries int
	// CacheHits counts the retransmissions that were answered without running.
	CacheHits uint64
	// Panics counts the handlers that panicked. Their callers got SYSTEM_ERR.
	Panics uint64
	// TurnedAway counts the calls that were [Call.TurnedAway].
	TurnedAway uint64
	// Abandoned is the number of calls to volumes that run on, though their clients
	// have left their connections.
	Abandoned int
	// Contexts is the number of security contexts, and RefusedContexts counts those that could not be set up.
	Contexts        int
	RefusedContexts uint64
}

// A Mux holds programs, and what their transports share: the reply cache, the security
// contexts, and the limits of volumes. It is safe for concurrent use.
type Mux struct {
	programs   []program
	contexts   contextTable
	cache      replyCache
	limiter    *bulkhead.Limiter
	caps       *caps.Limiter
	capped     cappedCalls
	fairShares *fairshare.Scheduler
	log        *lograte.Logger

	panics, turnedAway atomic.Uint64
}

type program struct {
	number     ProgramNumber
	version    Version
	procedures []*procedure // nil where there is none
}

type procedure struct {
	Procedure
	tasks sync.Pool
}

// NewMux serves programs with the default configuration.
func NewMux(programs ...Program) *Mux { return MuxConfig{}.NewMux(programs...) }

// NewMux serves programs. It panics if their declarations contradict each other.
func (cfg MuxConfig) NewMux(programs ...Program) *Mux {
	running := rpc.PositiveOr(cfg.MaxRunning, DefaultMaxRunning)
	m := &Mux{log: lograte.New(cfg.Logger), limiter: bulkhead.New(bulkhead.Config{
		MaxCalls: running, MaxAbandoned: rpc.PositiveOr(cfg.MaxAbandoned, running/8), Stall: rpc.PositiveOr(cfg.HungAfter, DefaultHungAfter),
	})}
	m.caps, m.fairShares = caps.New(), fairshare.New()
	m.cache.init(rpc.PositiveOr(cfg.CacheEntries, DefaultCacheEntries))
	m.contexts.init(cfg.Kerberos, rpc.PositiveOr(cfg.MaxContexts, DefaultMaxContexts))
	for _, p := range programs {
		if slices.ContainsFunc(m.programs, func(q program) bool { return q.number == p.Number && q.version == p.Version }) {
			panic(fmt.Sprintf("oncrpc: program %d version %d is given twice", p.Number, p.Version))
		}
		procedures := make([]*procedure, len(p.Procedures))
		for i, declared := range p.Procedures {
			if newTask := declared.Tasks(); newTask != nil {
				procedures[i] = &procedure{declared, sync.Pool{New: func() any { return newTask() }}}
			}
		}
		m.programs = append(m.programs, program{p.Number, p.Version, procedures})
	}
	return m
}

// Stats returns the current figures.
func (m *Mux) Stats() MuxStats {
	return MuxStats{
		CacheEntries: int(m.cache.live.Load() + m.cache.closed.Load()), CacheHits: m.cache.hits.Load(),
		Panics: m.panics.Load(), TurnedAway: m.turnedAway.Load(), Abandoned: m.limiter.Abandoned(),
		Contexts: m.contexts.len(), RefusedContexts: m.contexts.refused.Load(),
	}
}

// find returns the procedure that h calls, or the answer for one that is missing.
func (m *Mux) find(h *CallHeader) (*procedure, error) {
	var others MismatchError
	known := false
	for i := range m.programs {
		p := &m.programs[i]
		switch {
		case p.number != h.Program:
		case p.version != h.Version && !known:
			others, known = MismatchError{p.version, p.version}, true
		case p.version != h.Version:
			others = MismatchError{min(others.Low, p.version), max(others.High, p.version)}
		case uint64(h.Procedure) < uint64(len(p.procedures)) && p.procedures[h.Procedure] != nil:
			return p.procedures[h.Procedure], nil
		default:
			return nil, ProcUnavail
		}
	}
	if known {
		return nil, others
	}
	return nil, ProgUnavail
}
