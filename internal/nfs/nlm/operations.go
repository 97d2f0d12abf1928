package nlm

import (
	"errors"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// An operation is a procedure on a file, in either of its forms.
type operation struct {
	name string
	run  func(*Manager, *request) error
	// givesUp says that it can only free what is its caller's own.
	givesUp bool
}

var operations = map[oncrpc.ProcedureNumber]operation{
	procTest:             {"TEST", (*Manager).test, false},
	procLock:             {"LOCK", (*Manager).lock, false},
	procCancel:           {"CANCEL", (*Manager).cancel, true},
	procUnlock:           {"UNLOCK", (*Manager).unlock, true},
	procShare:            {"SHARE", (*Manager).share, false},
	procUnshare:          {"UNSHARE", (*Manager).unshare, true},
	procNonMonitoredLock: {"NM_LOCK", (*Manager).lock, false},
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

// fileOf checks that the caller may read, or write, the file.
func (m *Manager) fileOf(r *request, write bool) (locks.File, error) {
	fs, call, handle := m.policy.FS(), r.access.Call, r.access.Handle
	if r.access.Options.InsecureLocks {
		call.Cred = localfs.Cred{}
	}
	f, err := fs.Open(&call, &handle)
	if err != nil {
		return locks.File{}, err
	}
	defer f.Close()
	return locks.File{Key: r.key(), Privileged: privileged(r.call), Reclaim: r.reclaim, Open: func(write bool) (locks.Descriptor, error) {
		f, err := fs.Open(&call, &handle)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		return f.OpenPrivate(&call, write)
	}}, f.MayLock(&call, write)
}

func (m *Manager) test(r *request) error {
	// Whoever may use the file in any way may ask about any lock.
	file, err := m.fileOf(r, false)
	if errors.Is(err, syscall.EACCES) && file.Open != nil {
		open := file.Open
		file.Open = func(bool) (locks.Descriptor, error) { return open(true) }
		if _, cannotWrite := m.fileOf(r, true); cannotWrite == nil {
			err = nil
		}
	}
	if err != nil {
		return err
	}
	if r.holder, err = m.table.Test(file, r.wanted); r.holder != nil {
		return locks.ErrConflict
	}
	return err
}

func (m *Manager) lock(r *request) error {
	file, err := m.fileOf(r, r.exclusive)
	if err != nil {
		return err
	}
	if r.procedure() == procNonMonitoredLock { // its client can be neither notified nor called back
		return m.table.Lock(file, r.wanted, nil)
	}
	state := nsm.State(r.state)
	if !m.policy.MayAnnounceRestart(r.call) {
		state = 0 // a higher one would be taken for a restart
	}
	var granted func(*locks.Grant)
	if r.block && !r.reclaim {
		c := &callback{args: r.args, who: r.wanted.Owner, route: routeOf(r.call), asMessage: r.isMessage}
		granted = func(g *locks.Grant) { m.spawn(c.who.Addr, func() { m.deliver(c, g) }) }
	}
	return m.monitor.Watch(peerOf(r.call), nsm.Hostname(r.caller), state, func() error { return m.table.Lock(file, r.wanted, granted) })
}

// cancel is denied if it comes too late. Linux then unlocks.
func (m *Manager) cancel(r *request) error {
	if m.table.Cancel(r.key(), r.wanted) {
		return locks.ErrConflict
	}
	return nil
}

func (m *Manager) unlock(r *request) error {
	return m.table.Unlock(r.key(), r.wanted.Owner, r.wanted.Range)
}

func (m *Manager) share(r *request) error {
	file, err := m.fileOf(r, r.share.Access&locks.Write != 0)
	if err != nil {
		return err
	}
	return m.monitor.Watch(peerOf(r.call), nsm.Hostname(r.caller), 0, func() error { return m.table.Share(file, r.wanted.Owner, r.share) })
}

func (m *Manager) unshare(r *request) error {
	m.table.Unshare(r.key(), r.wanted.Owner)
	return nil
}

// freeAll is how a client without a status monitor says that it has restarted.
func (m *Manager) freeAll(call *oncrpc.Call, _ *oncrpc.Reply) error {
	d := xdr.NewDecoder(call.Args)
	name, _ := nsm.Hostname(d.Opaque(maxName)), d.Uint32()
	if d.Err() != nil {
		return oncrpc.GarbageArgs
	}
	addr := call.Peer.Addr()
	if gone, ok := nsm.Identify(name, addr, m.monitor.Holders(addr)); ok && m.policy.MayAnnounceRestart(call) && mayGiveUpAll(m.policy, call) {
		m.table.Release(locks.Client{Addr: addr, ClientID: gone})
	}
	return nil
}
