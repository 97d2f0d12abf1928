package nlm

import (
	"cmp"
	"errors"
	"log/slog"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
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
	who     locks.Owner
	turn    *turn
	access  export.Access
	refusal error // of the export
	holder  *locks.Lock
}

func (r *request) check()         { r.refusal = r.manager.policy.Check(r.call, []byte(r.handle), &r.access) }
func (r *request) admitted() bool { return r.refusal == nil && r.access.Ready() }

// procedure is the same for both forms of an operation.
func (r *request) procedure() oncrpc.ProcedureNumber {
	if p := r.call.Procedure; p > procGranted && p < procGranted+asMessage {
		return p - asMessage
	}
	return r.call.Procedure
}

func (r *request) isShare() bool {
	return r.call.Procedure == procShare || r.call.Procedure == procUnshare
}

func (r *request) key() locks.Key { return locks.Key(r.handle) }

func peerOf(call *oncrpc.Call) nsm.Peer {
	return nsm.Peer{Client: call.Peer.Addr(), Server: call.Local.Addr()}
}

func (r *request) wanted() (locks.Lock, error) {
	l := locks.Lock{Owner: r.who, Mode: locks.Shared}
	if r.exclusive {
		l.Mode = locks.Exclusive
	}
	var ok bool
	if l.Range, ok = locks.NewRange(r.offset, r.length); !ok {
		return l, errRange
	}
	return l, nil
}

// run runs the operation when its turn is due. It fails only if the call is to go unanswered.
func (m *Manager) run(r *request) (result, error) {
	patience := m.timing.stall
	if r.call.TurnedAway != nil {
		patience = 0
	} else if r.refusal == nil {
		r.refusal = r.access.Await()
	}
	stalled := r.turn.wait(patience)
	if s, ok := m.repeats.find(r); ok {
		return result{cookie: r.cookie, status: s}, nil
	}
	switch {
	case r.call.TurnedAway != nil:
		_ = nfs3.Report(&r.access, r.call.TurnedAway) // for the log
	case stalled != nil:
		m.log.Log(slog.LevelWarn, r.who.Addr, "lock call put off: its owner's last one waits for a disk, or for the client to answer a callback")
	}
	if errors.Is(stalled, errRunning) {
		return result{}, oncrpc.ErrNoReply // the original may yet succeed
	}
	if stalled != nil || r.call.TurnedAway != nil {
		return r.putOff()
	}
	s, err := m.persist(r)
	if err != nil {
		return result{}, err
	}
	// Linux asks again while it waits, and takes a refusal as final without a CANCEL.
	if r.block && !r.op.givesUp && s != granted && s != blocked && s != deniedGracePeriod {
		if l, err := r.wanted(); err == nil && m.mayGiveUp(r) {
			m.table.StopWaiting(r.key(), l)
		}
	}
	m.repeats.keep(r, s)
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

// persist runs the operation, and a reclaim for as long as there is hope.
func (m *Manager) persist(r *request) (status, error) {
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
	return m.monitor.MayReclaim(r.who.Addr) && (passed+left == 0 || passed.Seconds() < m.timing.reclaim*(passed+left).Seconds())
}

// try runs the operation once. later says that the cause of its failure will pass.
func (m *Manager) try(r *request) (s status, later bool) {
	err := r.refusal
	if err == nil || r.op.givesUp && m.mayGiveUp(r) {
		err = m.runIfDue(r)
		if s, decided := m.statusOf(r, err); decided {
			return s, false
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

// runIfDue applies the rules of the grace period.
func (m *Manager) runIfDue(r *request) error {
	op := r.op
	switch reclaim := r.reclaim && !op.givesUp; {
	case reclaim && m.monitor.MayReclaim(r.who.Addr), !reclaim && !m.table.Grace().Active():
		return op.run(m, r)
	case reclaim && !r.isShare():
		// Refused a lock that it has, Linux would leave it out of all later reclaims.
		if l, err := r.wanted(); err == nil && m.table.Holds(r.key(), l) {
			return nil
		}
	case r.procedure() == procCancel:
		// Linux does not send it again, and waiters live through an adoption.
		return cmp.Or(op.run(m, r), errGrace)
	}
	return errGrace
}

// mayGiveUp lets a client that has lost the export free what it has, but keeps its
// ordinary users from freeing what its kernel has.
func (m *Manager) mayGiveUp(r *request) bool {
	return r.admitted() || privileged(r.call) || m.table.Unprivileged(r.key(), r.who)
}

// statusOf translates the errors that NFS has no status for.
func (m *Manager) statusOf(r *request, err error) (s status, ok bool) {
	switch {
	case err == nil:
		return granted, true
	case errors.Is(err, locks.ErrConflict):
		return denied, true
	case errors.Is(err, locks.ErrQueued):
		return blocked, true
	case errors.Is(err, locks.ErrDeadlock):
		return deadlock, true
	case errors.Is(err, errGrace):
		return deniedGracePeriod, true
	case errors.Is(err, errRange):
		return tooBig, true
	case errors.Is(err, locks.ErrLimit):
		m.log.Log(slog.LevelWarn, r.who.Addr, "lock denied: the client has reached --max-locks-per-address, or its share of --max-descriptors")
	case errors.Is(err, nsm.ErrRecord):
		m.log.Log(slog.LevelError, r.who.Addr, "lock denied: it could not outlast a restart", slog.String("reason", err.Error()))
	case errors.Is(err, syscall.ENOLCK), errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
		m.log.Log(slog.LevelWarn, r.who.Addr, "lock denied: the server is out of descriptors, or the filesystem has no locks", slog.String("reason", err.Error()))
	default:
		return failed, false
	}
	return deniedNoLocks, true
}

// privileged reports whether only root on the client can have sent call.
func privileged(call *oncrpc.Call) bool { return call.Peer.Port() < 1024 }

// mayGiveUpAll keeps an ordinary user from freeing a host's locks, unless an
// export trusts that host's ordinary users.
func mayGiveUpAll(p *export.Policy, call *oncrpc.Call) bool {
	if privileged(call) {
		return true
	}
	for _, e := range p.Table().Exports() {
		if client, err := e.Match(call.Context(), call.Peer.Addr()); err == nil && !client.Secure {
			return true
		}
	}
	return false
}

// reach checks that the caller may read, or write, the file.
func (m *Manager) reach(r *request, write bool) (locks.File, error) {
	fs, call, handle := m.policy.FS(), r.access.Call, r.access.Handle
	if r.access.Options.InsecureLocks {
		call.Cred = localfs.Cred{}
	}
	f, err := fs.Open(&call, &handle)
	if err != nil {
		return locks.File{}, err
	}
	defer f.Close()
	return locks.File{Key: r.key(), Privileged: privileged(r.call), Open: func(write bool) (locks.Descriptor, error) {
		f, err := fs.Open(&call, &handle)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		return f.OpenPrivate(&call, write)
	}}, f.MayLock(&call, write)
}

func (m *Manager) test(r *request) error {
	l, err := r.wanted()
	if err != nil {
		return err
	}
	// Whoever may use the file in any way may ask about any lock.
	file, err := m.reach(r, false)
	if errors.Is(err, syscall.EACCES) && file.Open != nil {
		open := file.Open
		file.Open = func(bool) (locks.Descriptor, error) { return open(true) }
		if _, cannotWrite := m.reach(r, true); cannotWrite == nil {
			err = nil
		}
	}
	if err != nil {
		return err
	}
	if r.holder, err = m.table.Test(file, l); r.holder != nil {
		return locks.ErrConflict
	}
	return err
}

func (m *Manager) prepare(r *request) (locks.File, locks.Lock, error) {
	l, err := r.wanted()
	if err != nil {
		return locks.File{}, l, err
	}
	file, err := m.reach(r, r.exclusive)
	return file, l, err
}

func (m *Manager) lock(r *request) error {
	file, l, err := m.prepare(r)
	if err != nil {
		return err
	}
	var granted func(*locks.Grant)
	if r.block && !r.reclaim {
		c := &callback{args: r.args, who: r.who, route: routeOf(r.call), asMessage: r.call.Procedure != procLock}
		granted = func(g *locks.Grant) { m.spawn(c.who.Addr, func() { m.deliver(c, g) }) }
	}
	return m.monitor.Watch(peerOf(r.call), nsm.Hostname(r.caller), nsm.State(r.state), func() error { return m.table.Lock(file, l, granted) })
}

// lockUnmonitored is for clients that can be neither notified nor called back.
func (m *Manager) lockUnmonitored(r *request) error {
	file, l, err := m.prepare(r)
	if err != nil {
		return err
	}
	return m.table.Lock(file, l, nil)
}

// cancel is denied if it comes too late. Linux then unlocks.
func (m *Manager) cancel(r *request) error {
	l, err := r.wanted()
	if err == nil && m.table.Cancel(r.key(), l) {
		return locks.ErrConflict
	}
	return err
}

func (m *Manager) unlock(r *request) error {
	l, err := r.wanted()
	if err != nil {
		return err
	}
	return m.table.Unlock(r.key(), r.who, l.Range)
}

func (m *Manager) share(r *request) error {
	file, err := m.reach(r, r.share.Access&locks.Write != 0)
	if err != nil {
		return err
	}
	return m.monitor.Watch(peerOf(r.call), nsm.Hostname(r.caller), 0, func() error { return m.table.Share(file, r.who, r.share) })
}

func (m *Manager) unshare(r *request) error {
	m.table.Unshare(r.key(), r.who)
	return nil
}
