package rdma

import (
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// A batch is what one Poll leaves to be done once mu is released.
type batch struct {
	header        rpcrdma.Header
	receives      []backend.RecvRequest
	invalidations []backend.WorkRequest
	finished      []*slot
	fatal         error
}

// A poller is the state of polling, and belongs to the one caller that polls.
type poller struct {
	completions [64]backend.Completion
	batch       batch
	drained     bool // the provider touches no memory any more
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
	b := &p.batch
	b.receives, b.invalidations, b.finished = b.receives[:0], b.invalidations[:0], b.finished[:0]
	c.mu.Lock()
	for _, completion := range p.completions[:n] {
		c.complete(b, completion)
	}
	if len(b.finished) > 0 {
		c.expectBurst = len(b.finished) > 1
	}
	c.mu.Unlock()
	c.flush(b)
}

func (c *Conn) complete(b *batch, completion backend.Completion) {
	switch {
	case b.fatal != nil, completion.Status == backend.StatusFlushed:
	case completion.Status != backend.StatusOK:
		b.fatal = fmt.Errorf("%v failed: %v", completion.Op, completion.Status)
	case completion.Op == backend.OpRecv:
		c.receive(b, c.recvMemory.Bytes[int(completion.ID)*c.inline:][:completion.Length], completion.Invalidated)
		b.receives = append(b.receives, c.receiveRequest(completion.ID))
	default:
		c.step(b, &c.slots[completion.ID])
	}
}

func (c *Conn) receiveRequest(id backend.RequestID) backend.RecvRequest {
	return backend.RecvRequest{ID: id, Local: c.recvMemory.Span(int(id)*c.inline, c.inline)}
}

// receive takes one message from the server, whose Send invalidated a key, or not.
func (c *Conn) receive(b *batch, msg []byte, invalidated backend.Key) {
	body, err := b.header.Parse(msg)
	s := c.pending[oncrpc.XID(b.header.XID)]
	if s == nil || s.replied || len(msg) < 4 {
		if invalidated != 0 {
			b.fatal = violation("a stray message invalidated a key")
		}
		return
	}
	if !c.invalidateRegions(b, s, invalidated) {
		b.fatal = violation("a reply invalidated a key of another call")
		return
	}
	if err != nil {
		s.err = fmt.Errorf("%w: %w", ErrProtocol, err)
	} else {
		c.setGrant(b.header.Credits)
		s.err = s.accept(&b.header, body)
	}
	s.replied = true
	c.step(b, s)
}

// invalidateRegions invalidates the regions that the server has not. It reports
// whether the key that the server did invalidate, if any, is the call's.
func (c *Conn) invalidateRegions(b *batch, s *slot, invalidated backend.Key) bool {
	for i := range s.chunks {
		switch cb := &s.chunks[i]; {
		case !cb.mapped:
		case cb.region == invalidated:
			invalidated = 0
		default:
			b.invalidations = append(b.invalidations, backend.WorkRequest{ID: s.id(), Op: backend.OpLocalInv, Flags: backend.Signaled, Key: cb.region})
			s.awaited++
		}
	}
	return invalidated == 0
}

// step notes one of the events that a call waits for.
func (c *Conn) step(b *batch, s *slot) {
	if s.awaited--; s.awaited == 0 {
		delete(c.pending, s.xid)
		b.finished = append(b.finished, s)
	}
}

// flush posts before it wakes callers, so that a call never goes out without a
// receive for its reply.
func (c *Conn) flush(b *batch) {
	if b.fatal != nil {
		c.end(b.fatal)
	} else if err := c.postBatch(b); err != nil {
		c.postFailed(err)
	}
	for _, s := range b.finished {
		s.done <- struct{}{}
	}
}

func (c *Conn) postBatch(b *batch) (err error) {
	if len(b.receives) > 0 {
		_, err = c.qp.PostRecv(b.receives)
	}
	if err == nil && len(b.invalidations) > 0 {
		_, err = c.qp.PostSend(b.invalidations)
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
