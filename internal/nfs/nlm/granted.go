package nlm

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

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
		err := m.conns.use(m.ctx, c.route, m.timing.call, func(_ context.Context, client *oncrpc.Client) error {
			j := m.queues.add(c.who, c.handle, nil)
			defer j.finish()
			<-j.ready // without a limit: unlike a call, a callback holds none of a connection's credits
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
		return ask(ctx, client, procGranted, &c.args)
	}
	id, answer := messageID{c.who.Addr, c.cookie}, make(chan status, 1)
	m.offers.Store(id, answer)
	defer m.offers.Delete(id)
	if err := client.Do(ctx, callTo(procGranted+asMessage, xdr.Append(nil, &c.args)), nil); err != nil {
		return 0, err
	}
	select {
	case s := <-answer:
		return s, nil
	case <-ctx.Done():
		return 0, errors.New("GRANTED_MSG got no GRANTED_RES")
	}
}

type messageID struct {
	client netip.Addr
	cookie string
}

// serveGrantedResult passes a GRANTED_RES to whoever sent its GRANTED_MSG.
func (m *Manager) serveGrantedResult(call *oncrpc.Call, _ *oncrpc.Reply) error {
	d := xdr.NewDecoder(call.Args)
	res := decodeResult(&d)
	if d.Err() != nil {
		return oncrpc.GarbageArgs
	}
	if answer, ok := m.offers.LoadAndDelete(messageID{call.Peer.Addr(), res.cookie}); ok {
		answer.(chan status) <- res.status
	}
	return nil
}
