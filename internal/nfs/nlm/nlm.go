// Package nlm is version 4 of the network lock manager. It keeps the locks in a
// [locks.Table], and leaves it to an [nsm.Monitor] to remember who has any.
//
// The calls of one owner on one export run in the order of their arrival, and a
// GRANTED callback takes its turn among them. Otherwise a CANCEL could overtake its
// LOCK and leave a lock that nobody frees, or a late GRANTED could end the owner's
// next wait.
//
// Any use of a file in the table can hang with its disk, so each call has its export's
// volume. A call gives up, without having run, when its owner's earlier one does not end.
package nlm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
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

// A Manager serves the program.
type Manager struct {
	policy  *export.Policy
	table   *locks.Table
	monitor *nsm.Monitor
	lockd   Lockd
	log     *lograte.Logger
	timing  timing

	turns    turns
	links    links
	answers  answers
	repeats  repeats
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
		links: links{dialer: cfg.Dialer}, repeats: newRepeats(), messages: make(chan struct{}, maxMessages), relays: make(chan struct{}, maxRelays),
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
	m.links.close()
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

// An operation is a procedure on a file, in either of its forms.
type operation struct {
	name   string
	decode func(*args, *xdr.Decoder)
	run    func(*Manager, *request) error
	// givesUp says that it can only free what is its caller's own.
	givesUp bool
}

var operations = map[oncrpc.ProcedureNumber]operation{
	procTest:             {"TEST", (*args).decodeTest, (*Manager).test, false},
	procLock:             {"LOCK", (*args).decodeLock, (*Manager).lock, false},
	procCancel:           {"CANCEL", (*args).decodeCancel, (*Manager).cancel, true},
	procUnlock:           {"UNLOCK", (*args).decodeUnlock, (*Manager).unlock, true},
	procShare:            {"SHARE", (*args).decodeShare, (*Manager).share, false},
	procUnshare:          {"UNSHARE", (*args).decodeShare, (*Manager).unshare, true},
	procNonMonitoredLock: {"NM_LOCK", (*args).decodeLock, (*Manager).lockUnmonitored, false},
}

// Program returns the lock manager. It includes [Manager.HostProgram], and lacks the
// results of one-way messages, which Linux as a client never sends.
func (m *Manager) Program() oncrpc.Program {
	procedures := make([]oncrpc.Procedure, procFreeAll+1)
	copy(procedures, m.HostProgram().Procedures)
	procedures[procGranted+asResult] = oncrpc.Procedure{Name: "GRANTED_RES", Handler: oncrpc.HandlerFunc(m.answers.serve)}
	procedures[procFreeAll] = oncrpc.Procedure{Name: "FREE_ALL", Handler: oncrpc.HandlerFunc(m.freeAll)}
	for number, op := range operations {
		procedures[number] = oncrpc.Procedure{Name: op.name, NewTask: func() oncrpc.Task { return &request{manager: m, op: op} }}
		if number < procGranted {
			procedures[number+asMessage] = oncrpc.Procedure{Name: op.name + "_MSG", NewTask: func() oncrpc.Task { return &request{manager: m, op: op, isMessage: true} }}
		}
	}
	return oncrpc.Program{Name: "nlm", Number: ProgramNumber, Version: Version, Procedures: procedures}
}

// Plan takes the call's turn, since only here do calls come in order.
func (r *request) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	*r = request{manager: r.manager, op: r.op, isMessage: r.isMessage, call: call}
	d := xdr.NewDecoder(call.Args)
	if r.op.decode(&r.args, &d); d.Err() != nil {
		return oncrpc.Plan{}, oncrpc.GarbageArgs
	}
	r.who = r.lockOwner()
	r.turn = r.manager.turns.take(r.arrival())
	r.check()
	return oncrpc.Plan{Room: oncrpc.Room{Results: maxResults}, Volume: r.access.Volume()}, nil
}

func (r *request) ServeRPC(_ *oncrpc.Call, reply *oncrpc.Reply) error {
	if r.isMessage {
		return r.manager.serveMessage(r)
	}
	res, err := r.manager.run(r)
	if err != nil {
		return err
	}
	if reply.Results = res.append(reply.Results); r.isShare() {
		reply.Results = xdr.AppendUint32(reply.Results, uint32(0)) // a sequence number that nobody uses
	}
	return nil
}

func (r *request) Release() {
	if r.turn != nil {
		r.turn.end()
		r.turn = nil
	}
}

// serveMessage replies with nothing, and calls back with the results.
func (m *Manager) serveMessage(r *request) error {
	select {
	case m.messages <- struct{}{}:
	default:
		m.log.Log(slog.LevelWarn, r.who.Addr, "lock message dropped for its sender to repeat: the limit of unanswered one-way messages is reached; look for a hung export, or a client that cannot be called back",
			slog.Int("limit", maxMessages))
		return oncrpc.ErrNoReply
	}
	sending := false
	defer func() {
		if !sending {
			<-m.messages
		}
	}()
	res, err := m.run(r)
	// A forged source address must not make the server call a stranger.
	if err != nil || !r.admitted() && len(m.monitor.Holders(r.who.Addr)) == 0 {
		return nil
	}
	turn, to, procedure := r.turn, routeOf(r.call), r.procedure()
	if sending = m.spawn(r.who.Addr, func() {
		defer func() { turn.end(); <-m.messages }()
		m.sendResult(to, procedure, res)
	}); sending {
		r.turn = nil // it lasts until the results are sent
	}
	return nil
}

// sendResult answers a one-way message.
func (m *Manager) sendResult(to route, procedure oncrpc.ProcedureNumber, res result) {
	var err error
	for range 2 { // the first connection may be one that the client has closed
		err = m.links.use(m.ctx, to, m.timing.call, func(ctx context.Context, c *oncrpc.Client) error {
			return c.Do(ctx, callTo(procedure+asResult, res.append(nil)), nil)
		})
		if err == nil || errors.Is(err, context.DeadlineExceeded) {
			break
		}
	}
	if err != nil && m.ctx.Err() == nil {
		m.log.Log(slog.LevelWarn, to.Client, "cannot send a lock's result to the client", slog.String("reason", err.Error()))
	}
}

// freeAll is how a client without a status monitor says that it has restarted.
func (m *Manager) freeAll(call *oncrpc.Call, _ *oncrpc.Reply) error {
	d := xdr.NewDecoder(call.Args)
	name, _ := nsm.Hostname(d.Opaque(maxName)), d.Uint32()
	if d.Err() != nil {
		return oncrpc.GarbageArgs
	}
	addr := call.Peer.Addr()
	if gone, ok := nsm.Identify(name, addr, m.monitor.Holders(addr)); ok && mayGiveUpAll(m.policy, call) {
		m.table.Release(locks.Client{Addr: addr, ClientID: gone})
	}
	return nil
}
