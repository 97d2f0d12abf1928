package rdma

import (
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// A poller is the state of polling, and belongs to the one caller that polls.
type poller struct {
	completions [64]backend.Completion
	header      rpcrdma.Header
	drained     bool // the provider touches no memory any more

	// What one Poll leaves to be done once mu is released.
	receives      []backend.RecvRequest
	invalidations []backend.WorkRequest
	finished      []*slot
	fatal         error
}

// await waits for the end of a pending call, and polls if no one else does.
func (c *Conn) await(s *slot) error {
	select {
	case <-s.done:
	case p := <-c.idlePoller:
		for len(s.done) == 0 {
			c.poll(p)
		}
		c.idlePoller <- p
		<-s.done
	}
	return s.err
}

// poll waits for completions and handles them. After the last it ends all calls.
func (c *Conn) poll(p *poller) {
	n, err := c.qp.Poll(p.completions[:])
	if err != nil {
		c.end(backend.Cause(err))
		c.endCalls()
		p.drained = true
		return
	}
	p.receives, p.invalidations, p.finished = p.receives[:0], p.invalidations[:0], p.finished[:0]
	c.mu.Lock()
	for _, completion := range p.completions[:n] {
		c.complete(p, completion)
	}
	if len(p.finished) > 0 {
		c.expectBurst = len(p.finished) > 1
	}
	c.mu.Unlock()
	c.flush(p)
}

func (c *Conn) complete(p *poller, completion backend.Completion) {
	switch {
	case p.fatal != nil, completion.Status == backend.StatusFlushed:
	case completion.Status != backend.StatusOK:
		p.fatal = fmt.Errorf("%v failed: %v", completion.Op, completion.Status)
	case completion.Op == backend.OpRecv:
		c.receive(p, c.recvMemory.Bytes[int(completion.ID)*c.inline:][:completion.Length], completion.Invalidated)
		p.receives = append(p.receives, c.receiveRequest(completion.ID))
	default:
		c.step(p, &c.slots[completion.ID])
	}
}

func (c *Conn) receiveRequest(id backend.RequestID) backend.RecvRequest {
	return backend.RecvRequest{ID: id, Local: c.recvMemory.Span(int(id)*c.inline, c.inline)}
}

// receive takes one message from the server, whose Send invalidated a key, or not.
func (c *Conn) receive(p *poller, msg []byte, invalidated backend.Key) {
	body, err := p.header.Parse(msg)
	s := c.pending[oncrpc.XID(p.header.XID)]
	if s == nil || s.replied || len(msg) < 4 {
		if invalidated != 0 {
			p.fatal = violation("a stray message invalidated a key")
		}
		return
	}
	if !c.invalidateRegions(p, s, invalidated) {
		p.fatal = violation("a reply invalidated a key of another call")
		return
	}
	if err != nil {
		s.err = fmt.Errorf("%w: %w", ErrProtocol, err)
	} else {
		c.setGrant(p.header.Credits)
		s.err = s.accept(&p.header, body)
	}
	s.replied = true
	c.step(p, s)
}

// invalidateRegions invalidates the regions that the server has not. It reports
// whether the key that the server did invalidate, if any, is the call's.
func (c *Conn) invalidateRegions(p *poller, s *slot, invalidated backend.Key) bool {
	for i := range s.chunks {
		switch cb := &s.chunks[i]; {
		case !cb.mapped:
		case cb.region == invalidated:
			invalidated = 0
		default:
			p.invalidations = append(p.invalidations, backend.WorkRequest{ID: s.id(), Op: backend.OpLocalInv, Flags: backend.Signaled, Key: cb.region})
			s.awaited++
		}
	}
	return invalidated == 0
}

// step notes one of the events that a call waits for.
func (c *Conn) step(p *poller, s *slot) {
	if s.awaited--; s.awaited == 0 {
		delete(c.pending, s.xid)
		p.finished = append(p.finished, s)
	}
}

// flush posts before it wakes callers, so that a call never goes out without a
// receive for its reply.
func (c *Conn) flush(p *poller) {
	if p.fatal != nil {
		c.end(p.fatal)
	} else if err := c.postBatch(p); err != nil {
		c.postFailed(err)
	}
	for _, s := range p.finished {
		s.done <- struct{}{}
	}
}

func (c *Conn) postBatch(p *poller) (err error) {
	if len(p.receives) > 0 {
		_, err = c.qp.PostRecv(p.receives)
	}
	if err == nil && len(p.invalidations) > 0 {
		_, err = c.qp.PostSend(p.invalidations)
	}
	return err
}

// endCalls wakes the calls that are left. A reply that did arrive still counts.
func (c *Conn) endCalls() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.pending {
		if !s.replied {
			s.err = c.err
		}
		s.done <- struct{}{}
	}
	clear(c.pending)
}
