package nlm

import (
	"context"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// linkIdle is how long an unused connection is kept. It spans the hand-overs of
// a busy lock, and is over before a client can restart on another port.
const linkIdle = 2 * time.Second

// A route is the way back to a client's lock manager.
type route struct {
	nsm.Peer
	transport oncrpc.Transport
}

func routeOf(call *oncrpc.Call) route {
	if call.Transport == oncrpc.UDP {
		return route{peerOf(call), oncrpc.UDP}
	}
	return route{peerOf(call), oncrpc.TCP}
}

func callTo(procedure oncrpc.ProcedureNumber, args []byte) *oncrpc.Request {
	return &oncrpc.Request{
		CallHeader: oncrpc.CallHeader{Program: ProgramNumber, Version: Version, Procedure: procedure, Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys}},
		Args:       args,
	}
}

// links shares one connection among the calls on a route.
type links struct {
	dialer nsm.Dialer

	mu     sync.Mutex
	open   map[route]*link
	timers sync.WaitGroup
}

type link struct {
	dial   sync.Once
	client *oncrpc.Client
	err    error

	// The mutex of links guards these.
	users int
	idle  *time.Timer // set while it is due
}

// use connects and runs f, and gives each of the two until timeout. A connection
// on which f fails is not used again.
func (ls *links) use(ctx context.Context, r route, timeout time.Duration, f func(context.Context, *oncrpc.Client) error) (err error) {
	l := ls.get(r)
	defer func() { ls.put(r, l, err == nil) }()
	l.dial.Do(func() {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		l.client, l.err = ls.dialer.Dial(ctx, r.Peer, ProgramNumber, Version, r.transport)
	})
	if l.err != nil {
		return l.err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return f(ctx, l.client)
}

func (ls *links) get(r route) *link {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.open == nil {
		ls.open = make(map[route]*link)
	}
	l := ls.open[r]
	if l == nil {
		l = new(link)
		ls.open[r] = l
	}
	// The timer counts as a user. If it has fired, it lets go by itself.
	if l.users++; l.idle != nil && l.idle.Stop() {
		l.users--
		ls.timers.Done()
	}
	l.idle = nil
	return l
}

func (ls *links) put(r route, l *link, keep bool) {
	ls.mu.Lock()
	if !keep && ls.open[r] == l {
		delete(ls.open, r)
	}
	if l.users == 1 && ls.open[r] == l {
		ls.timers.Add(1)
		l.idle = time.AfterFunc(linkIdle, func() {
			defer ls.timers.Done()
			ls.put(r, l, false)
		})
	} else {
		l.users--
	}
	last := l.users == 0
	ls.mu.Unlock()
	if last && l.client != nil {
		l.client.Close()
	}
}

// close must not overlap use.
func (ls *links) close() {
	ls.mu.Lock()
	for _, l := range ls.open {
		if l.idle != nil && l.idle.Stop() {
			l.idle.Reset(0)
		}
	}
	ls.mu.Unlock()
	ls.timers.Wait()
}
