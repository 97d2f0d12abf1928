package svcrdma

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

const (
	// longestChain is a bundle for a chunk of the most segments.
	longestChain = chunk.MaxSegments + 2
	// sendDepth holds a reply to every credit, or some fifty 1 MiB transfers of
	// a Linux client on RoCE. More chains wait their turn.
	sendDepth = 512
	// maxReads is the ORD that we ask for.
	maxReads = 128
	// restrictedCredits is enough for a peer to learn that it is not welcome.
	restrictedCredits = 2
)

// accept takes over ep.
func (s *Server) accept(ep backend.Endpoint) {
	info := ep.Info()
	peer := info.Peer.Addr()
	refused := func(err error) {
		s.mu.Lock()
		s.past.Refused++
		s.mu.Unlock()
		s.log.Log(slog.LevelWarn, peer, "RDMA connection refused", slog.String("reason", err.Error()))
	}
	if err := s.door.Take(peer); err != nil {
		refused(err)
		ep.Reject()
		return
	}
	s.running.Go(func() {
		c := &conn{server: s, origin: oncrpc.Origin{Transport: oncrpc.RDMA, Peer: info.Peer, Local: info.Local, Device: info.Device}}
		got, err := s.host(c, ep, info)
		// Whoever learns of the refusal, or of the end from Stats, finds the seat free.
		s.door.Leave(peer)
		switch got {
		case seated:
			refused(err)
			ep.Reject()
		case opened:
			refused(err)
		case served:
			s.retire(c, err)
		}
	})
}

// A milestone is how far a connection has got.
type milestone uint8

const (
	seated milestone = iota // the endpoint is still to be answered
	opened                  // the endpoint is used up
	served                  // the connection is among Server.conns
)

// host takes a seated connection as far as it goes, and gives back its memory.
func (s *Server) host(c *conn, ep backend.Endpoint, info backend.Info) (milestone, error) {
	peer, readmits := info.Peer.Addr(), s.readmits.Load()
	c.admission = s.admit(c.origin)
	exit, err := s.door.Enter(s.closing, peer, c.admission != oncrpc.Admitted, nil)
	if err != nil {
		return seated, err
	}
	defer exit()
	if err := c.negotiate(info); err != nil {
		return seated, err
	}
	defer s.unreserve(peer, c.credits)
	if err := c.open(ep, info); err != nil {
		return opened, err
	}
	return served, s.serve(c, readmits)
}

// admit asks the configured function, whose panic refuses the peer.
func (s *Server) admit(origin oncrpc.Origin) (admission oncrpc.Admission) {
	defer func() {
		if cause := recover(); cause != nil {
			s.panicked(origin.Peer.Addr(), cause)
			admission = oncrpc.Refused
		}
	}()
	return s.cfg.Admit(origin)
}

// serve runs c, which was admitted after that many calls to Readmit.
func (s *Server) serve(c *conn, readmits uint64) error {
	s.mu.Lock()
	s.conns[c] = struct{}{}
	s.past.Accepted++
	s.mu.Unlock()
	s.log.Log(slog.LevelDebug, c.origin.Peer.Addr(), "RDMA connection accepted",
		slog.Int("credits", c.credits), slog.Int("inline", c.replyThreshold), slog.Bool("invalidate", c.invalidate))
	if s.readmits.Load() != readmits {
		c.readmit()
	}
	return c.run()
}

// retire accounts for a connection that has ended, because of err if that is set.
func (s *Server) retire(c *conn, err error) {
	s.mu.Lock()
	delete(s.conns, c)
	s.past.add(&c.count)
	if err != nil {
		s.past.Failed++
	}
	s.mu.Unlock()
	if err != nil {
		s.log.Log(slog.LevelWarn, c.origin.Peer.Addr(), "RDMA connection dropped", slog.String("reason", err.Error()))
	}
}

// negotiate decides what the peer gets, and reserves its receive memory.
func (c *conn) negotiate(info backend.Info) (err error) {
	s := c.server
	switch {
	case c.admission == oncrpc.Refused:
		return errors.New("the address is not admitted")
	case info.PeerIRD == 0:
		return errors.New("the peer serves no RDMA Reads (its IRD is 0)")
	case info.MaxQueues.Send < longestChain:
		return fmt.Errorf("the device's send queues hold only %d requests", info.MaxQueues.Send)
	}
	peer := rpcrdma.ParsePrivateData(info.PrivateData)
	c.replyThreshold, c.callThreshold = s.privateData(info).Thresholds(peer)
	c.invalidate = peer.RemoteInvalidate && s.privateData(info).RemoteInvalidate

	c.credits = s.cfg.Credits
	if c.admission == oncrpc.Restricted {
		c.credits = min(c.credits, restrictedCredits)
	}
	for c.credits > 1 && receivesFor(c.credits) > info.MaxQueues.Recv {
		c.credits /= 2
	}
	wanted := c.credits
	s.mu.Lock()
	c.credits, err = s.budget.reserve(c.origin.Peer.Addr(), wanted)
	s.mu.Unlock()
	if err == nil && c.credits < wanted {
		s.log.Log(slog.LevelInfo, c.origin.Peer.Addr(), "RDMA connection gets fewer credits: the limit of receive memory, or the address's share of it, is near",
			slog.Int("credits", c.credits))
	}
	return err
}

func (s *Server) unreserve(peer netip.Addr, credits int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.budget.release(peer, credits)
}

func (s *Server) privateData(info backend.Info) rpcrdma.PrivateData {
	return rpcrdma.PrivateData{
		SendSize: s.cfg.InlineSize, RecvSize: s.cfg.InlineSize,
		RemoteInvalidate: info.SendWithInv && !s.cfg.NoRemoteInvalidation,
	}
}

// open builds the connection and accepts it. If it fails, nothing is left.
func (c *conn) open(ep backend.Endpoint, info backend.Info) (err error) {
	s := c.server
	c.queue.slots = min(sendDepth, info.MaxQueues.Send)
	if c.qp, err = ep.Open(backend.Queues{Send: c.queue.slots, Recv: receivesFor(c.credits), AnyRecv: true}); err != nil {
		return err
	}
	c.ctx, c.cancel = context.WithCancel(s.aborting)
	c.session = s.mux.Open(c.ctx, c.origin, 4*receivesFor(c.credits))
	c.convoy.Init(&c.workers, c.advance)
	c.account = s.pool.Open(c.qp.Domain(), c.origin.Peer.Addr())
	if err = c.postReceives(); err == nil {
		ctx, cancel := context.WithTimeout(s.closing, s.cfg.StallTimeout)
		defer cancel()
		_, err = c.qp.Establish(ctx, backend.Params{PrivateData: s.privateData(info).Append(nil), ORD: maxReads})
	}
	if err != nil {
		c.fail(err)
		_ = c.run() // flushes the receives, and frees everything
	}
	return err
}

// postReceives registers the first buffers. When the system will not register
// that much, the connection makes do with fewer credits.
func (c *conn) postReceives() error {
	size := c.server.cfg.InlineSize
	if err := c.addCalls(1); err != nil {
		return err
	}
	for {
		mem, err := c.qp.Domain().Alloc(receivesFor(c.credits)*size, backend.LocalWrite)
		if err == nil {
			c.receives = mem
			c.memory = append(c.memory, mem)
			break
		}
		if c.credits == 1 || !errors.Is(err, backend.ErrNoMemory) {
			return err
		}
		c.credits /= 2
	}
	c.maxCalls = c.credits
	reqs := make([]backend.RecvRequest, receivesFor(c.credits))
	c.backlog.slots = make([]received, len(reqs))
	for i := range reqs {
		reqs[i] = c.receiveRequest(i)
	}
	_, err := c.qp.PostRecv(reqs)
	return err
}

func (c *conn) receiveRequest(buffer int) backend.RecvRequest {
	size := c.server.cfg.InlineSize
	return backend.RecvRequest{ID: backend.RequestID(buffer), Local: c.receives.Span(buffer*size, size)}
}
