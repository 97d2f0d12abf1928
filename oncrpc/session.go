package oncrpc

import (
	"context"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/rpc/fairshare"
)

// A session is one connection to a [Mux], or one datagram.
type session struct {
	mux         *Mux
	origin      Origin
	link        rpc.Link
	replies     connReplies
	limits      *bulkhead.Conn
	caps        *caps.Conn
	fairShares  *fairshare.Conn
	backchannel Backchannel
	stop        func() bool
}

// Open is for the transports of this module.
func (m *Mux) Open(origin Origin, link rpc.Link) rpc.Session { return m.open(origin, link) }

func (m *Mux) open(origin Origin, link rpc.Link) *session {
	s := &session{mux: m, origin: origin, link: link, limits: m.limiter.Open(link.ID, origin.Peer.Addr())}
	m.cache.open(&s.replies, origin.Peer.Addr(), link.Window)
	s.backchannel.link = &s.link
	s.caps, s.fairShares = m.caps.Open(origin.Peer.Addr()), m.fairShares.Open(origin.Peer.Addr())
	s.stop = context.AfterFunc(link.Context, func() {
		s.limits.Lose()
		s.caps.Lose()
	})
	return s
}

func (s *session) NewExchange(t rpc.Transfer) rpc.Exchange { return s.newExchange(t) }

func (s *session) newExchange(t rpc.Transfer) *exchange {
	x := &exchange{session: s, transfer: t}
	x.onOwn, x.onWorker = func() { x.work(rpc.Own) }, func() { x.work(rpc.Foreign) }
	x.onAuthenticate = x.authenticate
	x.ticket = s.limits.NewTicket(func(err error) { x.admitted(err, rpc.Foreign) })
	x.capTicket, x.shareTicket = s.caps.NewTicket(x.capsPassed), s.fairShares.NewTicket(x.shareTaken)
	return x
}

// Close leaves the session's replies in the cache for some minutes.
func (s *session) Close() {
	s.stop()
	s.limits.Close()
	s.replies.close()
}
