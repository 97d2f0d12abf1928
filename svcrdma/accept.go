package svcrdma

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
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

// The methods in this file make a conn an [rpc.Conn].

func (c *conn) Peer() netip.Addr { return c.origin.Peer.Addr() }
func (c *conn) HungUp() bool     { return false }

func (c *conn) Admit() rpc.Admission {
	c.readmits = c.server.readmits.Load()
	c.admission = c.server.admit(c.origin)
	return c.admission
}

func (c *conn) Reject() {
	if c.endpoint != nil {
		c.endpoint.Reject()
	}
}

func (c *conn) Open() error {
	info := c.endpoint.Info()
	if err := c.negotiate(info); err != nil {
		return err
	}
	err := c.establish(info)
	if err != nil {
		c.server.budget.release(c.Peer(), c.reserved)
	}
	return err
}

func (c *conn) Serve() error {
	defer c.server.budget.release(c.Peer(), c.reserved)
	c.log(slog.LevelDebug, "RDMA connection accepted", slog.Int("credits", c.credits), slog.Int("inline", c.replyThreshold), slog.Bool("invalidate", c.invalidate))
	if c.server.readmits.Load() != c.readmits {
		c.readmit()
	}
	return c.run()
}

// negotiate decides what the peer gets, and reserves its receive memory.
func (c *conn) negotiate(info backend.Info) (err error) {
	s := c.server
	switch {
	case info.PeerIRD == 0:
		return errors.New("the peer serves no RDMA Reads (its IRD is 0)")
	case info.MaxQueues.Send < longestChain:
		return fmt.Errorf("the device's send queues hold only %d requests", info.MaxQueues.Send)
	}
	peer := rpcrdma.ParsePrivateData(info.PrivateData)
	c.replyThreshold, c.callThreshold = s.privateData(info).Thresholds(peer)
	c.invalidate = peer.RemoteInvalidate && s.privateData(info).RemoteInvalidate

	c.credits = s.cfg.Credits
	if c.admission == rpc.Restricted {
		c.credits = min(c.credits, restrictedCredits)
	}
	for c.credits > 1 && receivesFor(c.credits) > info.MaxQueues.Recv {
		c.credits /= 2
	}
	if c.reserved, err = s.budget.reserve(c.Peer(), c.credits); err == nil && c.reserved < c.credits {
		c.credits = c.reserved
		c.log(slog.LevelInfo, "RDMA connection gets fewer credits: the limit of receive memory, or the address's share of it, is near", slog.Int("credits", c.credits))
	}
	return err
}

func (s *Server) privateData(info backend.Info) rpcrdma.PrivateData {
	return rpcrdma.PrivateData{
		SendSize: s.cfg.InlineSize, RecvSize: s.cfg.InlineSize,
		RemoteInvalidate: info.SendWithInv && !s.cfg.NoRemoteInvalidation,
	}
}

// establish builds the connection and accepts it. If it fails, nothing is left.
func (c *conn) establish(info backend.Info) (err error) {
	s, ep := c.server, c.endpoint
	c.endpoint = nil // Open uses it up
	c.queue.slots = min(sendDepth, info.MaxQueues.Send)
	if c.qp, err = ep.Open(backend.Queues{Send: c.queue.slots, Recv: receivesFor(c.credits)}); err != nil {
		return err
	}
	c.ctx, c.cancel = context.WithCancel(s.conns.Aborting)
	c.session = s.mux.Open(c.origin, rpc.Link{Context: c.ctx, ID: bulkhead.NewConnID(), Window: 8 * c.credits, SendCall: c.sendCall, Fail: c.fail})
	c.advanceSoon = func() {
		defer c.users.Done()
		c.advanceDue.Store(false)
		c.advance()
	}
	c.account = s.pool.Open(c.qp.Domain(), c.Peer())
	if err = c.postReceives(); err == nil {
		ctx, cancel := context.WithTimeout(s.conns.Closing, s.cfg.StallTimeout)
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
