package nlm

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/internal/nfs/lockd"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// maxRelays bounds the callbacks that are being passed on. Any host may send them.
const maxRelays = 256

// A Lockd is the lock manager of this host's own NFS mounts, as [lockd.Lockd] is.
type Lockd interface {
	Forward(ctx context.Context, from, to netip.Addr, message []byte) error
}

// HostProgram returns only the procedures that are meant for this host as a client of
// other servers: their word that a lock which it waits for is granted.
func (m *Manager) HostProgram() oncrpc.Program {
	return oncrpc.Program{Name: "nlm", Number: ProgramNumber, Version: Version, Procedures: []oncrpc.Procedure{
		procNull:                oncrpc.Null(),
		procGranted:             {Name: "GRANTED", Handler: oncrpc.HandlerFunc(m.serveGranted), MaxResults: maxResults},
		procGranted + asMessage: {Name: "GRANTED_MSG", Handler: oncrpc.HandlerFunc(m.serveGranted)},
	}}
}

// serveGranted passes a callback to lockd, which sends GRANTED_RES itself.
//
// The reply to a GRANTED has to come from here, and lockd's is out of reach. It may
// have woken its waiter, so the lock is accepted: a denial would let the other server
// grant it a second time. A callback that did not reach lockd is denied. That frees the
// lock, and the waiter gets it when it next asks; unanswered, Linux would keep it blocked.
func (m *Manager) serveGranted(call *oncrpc.Call, reply *oncrpc.Reply) error {
	var a args
	if xdr.Parse(call.Args, &a) != nil {
		return oncrpc.GarbageArgs
	}
	select {
	case m.relays <- struct{}{}:
	default:
		return oncrpc.SystemErr // the sender tries again
	}
	res := result{cookie: a.cookie, status: granted}
	err := m.forward(call, &a)
	if err != nil {
		res.status = denied
	}
	waiterIsLeft := err != nil && !errors.Is(err, lockd.ErrAbsent)
	if waiterIsLeft {
		m.log.Log(slog.LevelWarn, call.Peer.Addr(), "cannot tell the kernel that a lock on another server is free, so its program waits until it asks again",
			slog.String("reason", err.Error()))
	}
	if call.Procedure == procGranted {
		reply.Results = res.append(reply.Results)
	} else if to := routeOf(call); waiterIsLeft && m.spawn(to.Client, func() {
		defer func() { <-m.relays }()
		m.sendResult(to, procGranted, res)
	}) {
		return nil
	}
	<-m.relays
	return nil
}

// forward encodes the call anew, so that nothing else of its sender's reaches lockd.
func (m *Manager) forward(call *oncrpc.Call, a *args) error {
	if m.lockd == nil {
		return lockd.ErrAbsent
	}
	ctx, cancel := context.WithTimeout(call.Context(), m.timing.call)
	defer cancel()
	header := oncrpc.CallHeader{XID: oncrpc.XID(rand.Uint32()), Program: ProgramNumber, Version: Version, Procedure: call.Procedure}
	return m.lockd.Forward(ctx, call.Peer.Addr(), call.Local.Addr(), xdr.Append(header.Append(nil), a))
}
