package nlm

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// reclaimPause is how often a reclaim is tried while its file is out of reach.
const reclaimPause = 100 * time.Millisecond

var (
	errGrace = errors.New("not allowed in, or outside, the grace period")
	errRange = errors.New("the range reaches past the largest offset")
)

// A request is a call to an operation, and its [oncrpc.Task].
type request struct {
	manager   *Manager
	op        operation
	isMessage bool

	args
	call    *oncrpc.Call
	wanted  locks.Lock
	inRange bool // otherwise wanted has no Range
	job     *job
	access  export.Access
	refusal error // of the export
	holder  *locks.Lock
}

func (r *request) check() {
	r.refusal = r.manager.policy.CheckAnyFlavor(r.call, []byte(r.handle), &r.access)
}
func (r *request) admitted() bool { return r.refusal == nil && r.access.Ready() }

// released reports whether the address that was called is on its way to another server.
func (r *request) released() bool { return r.manager.monitor.Released(r.call.Local.Addr()) }

// procedure is the same for both forms of an operation.
func (r *request) procedure() oncrpc.ProcedureNumber {
	if r.isMessage {
		return r.call.Procedure - asMessage
	}
	return r.call.Procedure
}

func (r *request) isShare() bool {
	return r.call.Procedure == procShare || r.call.Procedure == procUnshare
}

func (r *request) key() locks.Key { return locks.Key(r.handle) }

// An ownerID is the [locks.OwnerID] of NLM: a process, or the holder of a share.
type ownerID struct {
	// server is the address that the client has mounted. Linux numbers its
	// processes anew for each.
	server  netip.Addr
	process uint32
	// isShare and handle tell apart the owners of shares, which have no process.
	isShare bool
	handle  string
}

func (id ownerID) Process() uint32 { return id.process }

// asLock returns the arguments as a lock. It reports false if their range is too large.
func (r *request) asLock() (l locks.Lock, inRange bool) {
	id := ownerID{server: r.call.Local.Addr(), process: r.process}
	if r.isShare() {
		id.isShare, id.handle = true, r.owner
	}
	l.Owner = locks.Owner{Client: locks.Client{Addr: r.call.Peer.Addr(), ClientID: nsm.Hostname(r.caller)}, OwnerID: id}
	if l.Mode = locks.Shared; r.exclusive {
		l.Mode = locks.Exclusive
	}
	l.Range, inRange = locks.NewRange(r.offset, r.length)
	return l, inRange
}

// Plan queues the call behind its owner's others, since only here do calls come in order.
func (r *request) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	*r = request{manager: r.manager, op: r.op, isMessage: r.isMessage, call: call}
	c := xdr.Decoding(call.Args)
	if r.pass(&c, r.procedure()); c.Decoder.Err() != nil {
		return oncrpc.Plan{}, oncrpc.GarbageArgs
	}
	r.wanted, r.inRange = r.asLock()
	r.job = r.manager.queues.add(r.wanted.Owner, r.handle, new(call.XID))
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
	if r.job != nil {
		r.job.finish()
		r.job = nil
	}
}

// serveMessage replies with nothing, and calls back with the results.
func (m *Manager) serveMessage(r *request) error {
	select {
	case m.messages <- struct{}{}:
	default:
		m.log.Log(slog.LevelWarn, r.wanted.Addr, "lock message dropped for its sender to repeat: the limit of unanswered one-way messages is reached; look for a hung export, or a client that cannot be called back",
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
	// A forged source address must not make the server call a host that is no client.
	if err != nil || !r.admitted() && len(m.monitor.Holders(r.wanted.Addr)) == 0 {
		return nil
	}
	j, to, procedure := r.job, routeOf(r.call), r.procedure()
	if sending = m.spawn(r.wanted.Addr, func() {
		defer func() { j.finish(); <-m.messages }()
		m.sendResult(to, procedure, res)
	}); sending {
		r.job = nil // it lasts until the results are sent
	}
	return nil
}

// sendResult answers a one-way message.
func (m *Manager) sendResult(to route, procedure oncrpc.ProcedureNumber, res result) {
	var err error
	for range 2 { // the first connection may be one that the client has closed
		err = m.conns.use(m.ctx, to, m.timing.call, func(ctx context.Context, c *oncrpc.Client) error {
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

// run runs the operation after its owner's earlier ones. It fails only if the call
// is to go unanswered.
func (m *Manager) run(r *request) (result, error) {
	patience := m.timing.stall
	if r.call.TurnedAway != nil {
		patience = 0
	} else if r.refusal == nil {
		r.refusal = r.access.Await()
	}
	stalled := r.job.wait(patience)
	if s, ok := m.cache.find(r); ok {
		return result{cookie: r.cookie, status: s}, nil
	}
	switch {
	case r.call.TurnedAway != nil:
		_ = nfs3.Report(&r.access, r.call.TurnedAway) // for the log
	case stalled != nil:
		m.log.Log(slog.LevelWarn, r.wanted.Addr, "lock call put off: its owner's last one waits for a disk, or for the client to answer a callback")
	}
	if errors.Is(stalled, errRunning) {
		return result{}, oncrpc.ErrNoReply // the original may yet succeed
	}
	if stalled != nil || r.call.TurnedAway != nil || r.released() || !m.awaitAdoption(r) {
		return r.putOff()
	}
	s, err := m.runWithRetries(r)
	if err != nil {
		return result{}, err
	}
	if r.released() { // meanwhile, so the outcome is void
		return r.putOff()
	}
	// Linux asks again while it waits, and takes a refusal as final without a CANCEL.
	refused := s != granted && s != blocked && s != deniedGracePeriod
	if refused && r.block && r.inRange && !r.op.givesUp && m.mayGiveUp(r) {
		m.table.StopWaiting(r.key(), r.wanted)
	}
	m.cache.keep(r, s)
	return result{r.cookie, s, r.holder}, nil
}

// putOff makes the client send a call again. Linux takes the status of the grace
// period as final for a CANCEL and a reclaim, but repeats whatever gets no reply.
func (r *request) putOff() (result, error) {
	if r.reclaim || r.procedure() == procCancel {
		return result{}, oncrpc.ErrNoReply
	}
	return result{cookie: r.cookie, status: deniedGracePeriod}, nil
}

// runWithRetries runs the operation, and repeats a reclaim while its file is out of reach.
func (m *Manager) runWithRetries(r *request) (status, error) {
	for {
		s, later := m.try(r)
		if later && r.procedure() == procCancel {
			return 0, oncrpc.ErrNoReply // see putOff
		}
		if !later || !r.reclaim || !m.reclaimMayWait(r) {
			return s, nil
		}
		// Told to come back, Linux would give the lock up. Its file may be out of
		// reach for a moment: without root, a restarted server has to search for it.
		select {
		case <-time.After(reclaimPause):
			if r.check(); r.refusal == nil {
				r.refusal = r.access.Await()
			}
		case <-r.call.Context().Done():
			return 0, oncrpc.ErrNoReply
		case <-m.ctx.Done():
			return 0, oncrpc.ErrNoReply
		}
	}
}

// reclaimMayWait reports whether enough of the grace period is left to try r again.
func (m *Manager) reclaimMayWait(r *request) bool {
	passed, left := m.table.Grace().Progress()
	return m.monitor.MayReclaim(r.wanted.Addr) && (passed+left == 0 || passed.Seconds() < m.timing.reclaim*(passed+left).Seconds())
}

// try runs the operation once. later says that the cause of its failure will pass.
func (m *Manager) try(r *request) (s status, later bool) {
	err := r.refusal
	if err == nil || r.op.givesUp && m.mayGiveUp(r) {
		err = m.runIfAllowed(r)
		if s, decided := m.statusOf(r, err); decided {
			return s, errors.Is(err, locks.ErrLeftover)
		}
	}
	switch nfs3.Report(&r.access, err) {
	case nfsproto.ErrJukebox:
		return deniedGracePeriod, true // the only status that makes a client try again
	case nfsproto.ErrStale, nfsproto.ErrBadHandle:
		return staleHandle, false
	case nfsproto.ErrROFS:
		return readOnly, false
	}
	return failed, false
}

// runIfAllowed applies the rules of the grace period.
func (m *Manager) runIfAllowed(r *request) error {
	reclaim := r.reclaim && !r.op.givesUp
	inGrace := m.table.Grace().Active()
	if r.op.givesUp { // which takes nothing from the clients of other servers
		inGrace = m.table.Grace().Own()
	}
	allowed := reclaim && m.monitor.MayReclaim(r.wanted.Addr) || !reclaim && !inGrace
	switch isCancel := r.procedure() == procCancel; {
	case !r.inRange && (allowed || isCancel):
		return errRange
	case allowed:
		return r.op.run(m, r)
	case isCancel:
		// Linux does not send it again, and waiters live through an adoption.
		return cmp.Or(r.op.run(m, r), errGrace)
	case reclaim && r.inRange && !r.isShare() && m.table.Holds(r.key(), r.wanted):
		// Refused a lock that it has, Linux would leave it out of all later reclaims.
		return nil
	}
	return errGrace
}

// mayGiveUp lets a client that has lost the export free what it has, but keeps its
// ordinary users from freeing what its kernel has.
func (m *Manager) mayGiveUp(r *request) bool {
	return r.admitted() || privileged(r.call) || m.table.Unprivileged(r.key(), r.wanted.Owner)
}

// statusOf translates the errors that NFS has no status for.
func (m *Manager) statusOf(r *request, err error) (s status, ok bool) {
	switch {
	case err == nil:
		return granted, true
	case errors.Is(err, locks.ErrConflict), errors.Is(err, locks.ErrLeftover):
		return denied, true
	case errors.Is(err, locks.ErrQueued):
		return blocked, true
	case errors.Is(err, locks.ErrDeadlock):
		return deadlock, true
	case errors.Is(err, errGrace), errors.Is(err, locks.ErrGrace), errors.Is(err, nsm.ErrReleased):
		return deniedGracePeriod, true
	case errors.Is(err, errRange):
		return tooBig, true
	case errors.Is(err, locks.ErrLimit):
		m.log.Log(slog.LevelWarn, r.wanted.Addr, "lock denied: the client has reached --max-locks-per-address, or its share of --max-descriptors")
	case errors.Is(err, nsm.ErrRecord):
		m.log.Log(slog.LevelError, r.wanted.Addr, "lock denied: it could not outlast a restart", slog.String("reason", err.Error()))
	case errors.Is(err, syscall.ENOLCK), errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
		m.log.Log(slog.LevelWarn, r.wanted.Addr, "lock denied: the server is out of descriptors, or the filesystem has no locks", slog.String("reason", err.Error()))
	default:
		return failed, false
	}
	return deniedNoLocks, true
}
