package svcrdma

import (
	"slices"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
)

// A chainKind says what the work requests that a call waits for are for.
type chainKind uint8

const (
	noChain chainKind = iota
	pullChain
	replyChain
	callbackChain
	chainKinds
)

// A sendQueue gathers what a connection's calls want posted, so that one post
// carries many. Whichever goroutine finds nobody posting does it for all; the
// others do not wait. conn.mu guards it.
type sendQueue struct {
	slots    int // free in the provider's send queue
	waiting  []*call
	receives []backend.RecvRequest
	posting  bool

	// The poster's own, outside the lock.
	sendBatch []backend.WorkRequest
	recvBatch []backend.RecvRequest
}

// park queues k.chain. The caller must not touch k afterwards. A reply's header is
// written here, because its grant depends on its place in the queue.
func (c *conn) park(k *call, kind chainKind, on rpc.Goroutine) {
	c.users.Add(1)
	defer c.advanceFrom(on)
	c.mu.Lock()
	ended := c.ended
	if !ended {
		k.parked = kind
		c.watch.parked[kind]++
		c.queue.waiting = append(c.queue.waiting, k)
		if kind == replyChain {
			k.header.Credits = c.grant.next(c.credits)
			k.header.Append(k.send.bytes[:0])
			c.repost(k.message)
		}
	}
	c.mu.Unlock()
	if ended {
		if kind == pullChain {
			k.region.Drop()
		}
		k.finish()
	}
}

// repost queues a receive buffer whose message is no longer needed. c.mu is held.
func (c *conn) repost(r received) {
	c.queue.receives = append(c.queue.receives, c.receiveRequest(r.buffer))
}

// unpark returns the call whose chain has succeeded.
func (c *conn) unpark(id backend.RequestID) *call {
	c.mu.Lock()
	defer c.mu.Unlock()
	k := c.calls[id]
	c.queue.slots += len(k.chain)
	c.watch.parked[k.parked]--
	c.watch.progress[k.parked] = true
	k.parked = noChain
	return k
}

// flush posts the queued receives, then as many whole chains as have room. So
// the receive for a credit is always posted before the reply that frees it.
func (c *conn) flush() {
	q := &c.queue
	c.mu.Lock()
	if q.posting {
		c.mu.Unlock()
		return
	}
	var err error
	for err == nil && !c.broken && q.gather() {
		q.posting = true
		c.mu.Unlock()
		if len(q.recvBatch) > 0 {
			_, err = c.qp.PostRecv(q.recvBatch)
		}
		if len(q.sendBatch) > 0 && err == nil {
			_, err = c.qp.PostSend(q.sendBatch)
		}
		c.mu.Lock()
		q.posting = err != nil // after a failure nobody posts again
	}
	c.mu.Unlock()
	if err != nil {
		c.fail(err)
	}
}

// gather fills the batches, and reports whether there is anything to post.
func (q *sendQueue) gather() bool {
	q.recvBatch, q.receives = q.receives, q.recvBatch[:0]
	q.sendBatch = q.sendBatch[:0]
	taken := 0
	for _, k := range q.waiting {
		if len(k.chain) > q.slots {
			break
		}
		q.slots -= len(k.chain)
		q.sendBatch = append(q.sendBatch, k.chain...)
		taken++
	}
	q.waiting = slices.Delete(q.waiting, 0, taken)
	return taken > 0 || len(q.recvBatch) > 0
}
