package nlm

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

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
	// stall is how long an owner's turn may last before those behind it give up.
	stall time.Duration
}

// A waiting Linux client asks again every 30 s, which settles its grant.
var usualTiming = timing{
	call: 5 * time.Second, pause: 50 * time.Millisecond, patience: 70 * time.Second, reclaim: 2.0 / 3, stall: 5 * time.Second,
}

// A callback is how to tell a waiter that it has its lock.
type callback struct {
	args
	who       locks.Owner
	route     route
	asMessage bool
}

// deliver offers a lock to its waiter until the grant is settled.
//
// A client denies a lock that it does not wait for, and that includes one that it
// has just accepted. So once an offer has gone unanswered, the lock stays.
func (m *Manager) deliver(c *callback, g *locks.Grant) {
	unsure := false
	deadline := time.Now().Add(m.timing.patience)
	for pause := m.timing.pause; ; pause = min(2*pause, m.timing.call) {
		err := m.links.use(m.ctx, c.route, m.timing.call, func(_ context.Context, client *oncrpc.Client) error {
			t := m.turns.take(arrival{party: partyOf(c.who, c.handle)})
			defer t.end()
			<-t.due // it holds nothing of a transport's
			if !g.Offer() {
				return nil
			}
			answer, err := m.offer(client, c)
			switch {
			case err != nil:
				unsure = true
			case answer == granted || unsure:
				g.Keep()
			default:
				g.Revoke()
			}
			return err
		})
		if err == nil || m.ctx.Err() != nil {
			return
		}
		if pause > m.timing.pause {
			m.log.Log(slog.LevelWarn, c.who.Addr, "cannot tell a client that its lock is free, so it waits until it asks again; let this server reach its rpcbind and lockd",
				slog.String("reason", err.Error()))
		}
		select {
		case <-m.ctx.Done():
			return
		case <-g.Settled():
			return
		case <-time.After(pause):
		}
		if time.Now().After(deadline) {
			if !unsure {
				g.Revoke()
			}
			return
		}
	}
}

func (m *Manager) offer(client *oncrpc.Client, c *callback) (status, error) {
	ctx, cancel := context.WithTimeout(m.ctx, m.timing.call)
	defer cancel()
	c.cookie = rand.Text()[:16]
	if !c.asMessage {
		var reply oncrpc.Reply
		err := client.Do(ctx, callTo(procGranted, c.appendTest(nil)), &reply)
		d := xdr.NewDecoder(reply.Results)
		res := decodeResult(&d)
		if err != nil {
			return 0, err
		}
		return res.status, d.Err()
	}
	answer, forget := m.answers.expect(question{c.who.Addr, c.cookie})
	defer forget()
	if err := client.Do(ctx, callTo(procGranted+asMessage, c.appendTest(nil)), nil); err != nil {
		return 0, err
	}
	select {
	case s := <-answer:
		return s, nil
	case <-ctx.Done():
		return 0, errors.New("GRANTED_MSG got no GRANTED_RES")
	}
}

// answers passes each GRANTED_RES to whoever sent its message.
type answers struct {
	mu       sync.Mutex
	expected map[question]chan<- status
}

type question struct {
	client netip.Addr
	cookie string
}

func (a *answers) expect(q question) (answer <-chan status, forget func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.expected == nil {
		a.expected = make(map[question]chan<- status)
	}
	c := make(chan status, 1)
	a.expected[q] = c
	return c, func() { a.remove(q) }
}

func (a *answers) remove(q question) chan<- status {
	a.mu.Lock()
	defer a.mu.Unlock()
	defer delete(a.expected, q)
	return a.expected[q]
}

func (a *answers) serve(call *oncrpc.Call, _ *oncrpc.Reply) error {
	d := xdr.NewDecoder(call.Args)
	res := decodeResult(&d)
	if d.Err() != nil {
		return oncrpc.GarbageArgs
	}
	if c := a.remove(question{call.Peer.Addr(), res.cookie}); c != nil {
		c <- res.status
	}
	return nil
}
