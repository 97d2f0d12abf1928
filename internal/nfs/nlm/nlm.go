// Package nlm is version 4 of the network lock manager. It keeps the locks in a
// [locks.Table], and leaves it to an [nsm.Monitor] to remember who has any.
//
// The calls of one owner on one export run in the order of their arrival, and a
// GRANTED callback is queued among them. Otherwise a CANCEL could overtake its
// LOCK and leave a lock that nobody frees, or a late GRANTED could end the owner's
// next wait.
//
// Any use of a file in the table can hang with its disk, so each call has its export's
// volume. A call gives up, without having run, when its owner's earlier one does not end.
package nlm

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// maxMessages bounds the messages whose results have yet to go out.
const maxMessages = 1024

// Config is what New needs. Lockd and Logger may be left out.
type Config struct {
	Policy  *export.Policy
	Table   *locks.Table
	Monitor *nsm.Monitor
	Dialer  nsm.Dialer
	Lockd   Lockd
	Logger  *slog.Logger
}

type timing struct {
	// call bounds connecting to a client, and then waiting for its answer.
	call time.Duration
	// pause lies before the second try, and doubles up to call.
	pause time.Duration
	// patience is how long a lock is kept for a client that cannot be reached.
	patience time.Duration
	// reclaim is the share of the grace period in which a reclaim waits for its file.
	// Linux reclaims one lock at a time, and needs the rest for its other files.
	reclaim float64
	// stall is how long an owner's job may run before those behind it give up.
	stall time.Duration
}

// A waiting Linux client asks again every 30 s, which settles its grant.
var usualTiming = timing{
	call: 5 * time.Second, pause: 50 * time.Millisecond, patience: 70 * time.Second, reclaim: 2.0 / 3, stall: 5 * time.Second,
}

// A Manager serves the program.
type Manager struct {
	policy  *export.Policy
	table   *locks.Table
	monitor *nsm.Monitor
	lockd   Lockd
	log     *lograte.Logger
	timing  timing

	queues   ownerQueues
	conns    connPool
	offers   sync.Map // by messageID, the channel that awaits a GRANTED_RES
	cache    statusCache
	messages chan struct{}
	relays   chan struct{}
	panics   atomic.Uint64

	ctx     context.Context
	mu      sync.Mutex // orders stop and running.Add
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a manager, which must be closed.
func New(cfg Config) *Manager {
	m := &Manager{
		policy: cfg.Policy, table: cfg.Table, monitor: cfg.Monitor, lockd: cfg.Lockd, log: lograte.New(cfg.Logger), timing: usualTiming,
		queues: ownerQueues{jobs: make(map[queueKey][]*job)},
		conns:  connPool{dialer: cfg.Dialer, open: make(map[route]*conn)},
		cache:  newStatusCache(), messages: make(chan struct{}, maxMessages), relays: make(chan struct{}, maxRelays),
	}
	m.ctx, m.stop = context.WithCancel(context.Background())
	return m
}

// Stop ends the calls to clients, and drops the reclaims that wait for their files,
// which would keep the transports from stopping. Their clients send them again.
func (m *Manager) Stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stop()
}

// Close stops the manager, and waits for that. The transports must have stopped.
func (m *Manager) Close() {
	m.Stop()
	m.running.Wait()
	m.conns.closeIdle(func(*conn) bool { return true })
}

// Panics counts the work in the background that has failed through a bug.
func (m *Manager) Panics() uint64 { return m.panics.Load() }

// spawn runs f for peer in the background, unless the manager is closed.
func (m *Manager) spawn(peer netip.Addr, f func()) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return false
	}
	m.running.Go(func() {
		defer func() {
			if cause := recover(); cause != nil {
				m.panics.Add(1)
				m.log.Log(slog.LevelError, peer, "call panicked", slog.String("in", "nlm"),
					slog.String("panic", fmt.Sprint(cause)), slog.String("stack", string(debug.Stack())))
			}
		}()
		f()
	})
	return true
}

// Program returns the lock manager. It includes [Manager.HostProgram], and lacks the
// results of one-way messages, which Linux as a client never sends.
func (m *Manager) Program() oncrpc.Program {
	procedures := make([]oncrpc.Procedure, procFreeAll+1)
	copy(procedures, m.HostProgram().Procedures)
	procedures[procGranted+asResult] = oncrpc.Procedure{Name: "GRANTED_RES", Handler: oncrpc.HandlerFunc(m.serveGrantedResult)}
	procedures[procFreeAll] = oncrpc.Procedure{Name: "FREE_ALL", Handler: oncrpc.HandlerFunc(m.freeAll)}
	for number, op := range operations {
		procedures[number] = oncrpc.Procedure{Name: op.name, NewTask: func() oncrpc.Task { return &request{manager: m, op: op} }}
		if number < procGranted {
			procedures[number+asMessage] = oncrpc.Procedure{Name: op.name + "_MSG", NewTask: func() oncrpc.Task { return &request{manager: m, op: op, isMessage: true} }}
		}
	}
	return oncrpc.Program{Name: "nlm", Number: ProgramNumber, Version: Version, Procedures: procedures}
}
