package svcrdma

import (
	"log/slog"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/prefetch"
)

// A received is a message that no call has taken up yet.
type received struct {
	buffer, length int
}

// A backlog holds messages in order of arrival. It has a slot for each receive.
type backlog struct {
	slots      []received
	first, len int
}

func (b *backlog) push(r received) {
	b.slots[(b.first+b.len)%len(b.slots)] = r
	b.len++
}

func (b *backlog) pop() received {
	r := b.slots[b.first]
	b.first = (b.first + 1) % len(b.slots)
	b.len--
	return r
}

// nextCall pairs the oldest message with a free call. Calls and their send
// buffers are added only as the client's depth demands, so that a quiet
// connection pins little.
func (c *conn) nextCall() *call {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.backlog.len == 0 || c.draining || c.broken {
		return nil
	}
	last := len(c.free) - 1
	if last < 0 {
		if have := len(c.calls); !c.growing && have < c.maxCalls {
			c.growing = true
			more := min(3*have, c.maxCalls-have)
			c.workers.Go(func() { c.grow(more) })
		}
		return nil
	}
	k := c.free[last]
	c.free = c.free[:last]
	k.draft = c.takeDraft()
	k.message = c.backlog.pop()
	return k
}

// warm prefetches what the next few calls of the backlog will use.
func (c *conn) warm() {
	const most = 8
	c.mu.Lock()
	defer c.mu.Unlock()
	next := c.free[len(c.free)-min(c.backlog.len, len(c.free), most):]
	for _, k := range next {
		prefetch.Value(k)
	}
	prefetch.Room(c.queue.receives, len(next))
	for _, k := range next {
		prefetch.Head(k.send.bytes)
		prefetch.Room(k.chain, 1)
	}
}

// takeDraft needs c.mu.
func (c *conn) takeDraft() *draft {
	last := len(c.drafts) - 1
	if last < 0 {
		return &draft{exchange: c.session.NewExchange()}
	}
	d := c.drafts[last]
	c.drafts = c.drafts[:last]
	return d
}

// grow runs on its own goroutine, as registering memory can block.
func (c *conn) grow(n int) {
	err := c.addCalls(n)
	c.mu.Lock()
	c.growing = false
	if err != nil {
		c.maxCalls = len(c.calls)
	}
	c.mu.Unlock()
	if err != nil && c.ctx.Err() == nil {
		c.server.log.Log(slog.LevelWarn, c.origin.Peer.Addr(), "a connection runs fewer calls at once for lack of memory",
			slog.String("reason", err.Error()))
	}
	c.advance()
}

func (c *conn) addCalls(n int) error {
	size := c.server.cfg.InlineSize
	mem, err := c.qp.Domain().Alloc(n*size, backend.LocalWrite)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.memory = append(c.memory, mem)
	for offset := 0; offset < n*size; offset += size {
		k := &call{
			conn: c, id: backend.RequestID(len(c.calls)),
			send: area{mem.Bytes[offset : offset+size : offset+size], mem.Span(offset, size)},
		}
		k.work, k.convoyWork = k.resume, k.resumeInConvoy
		c.calls, c.free = append(c.calls, k), append(c.free, k)
	}
	return nil
}

// finish frees a call whose reply has been sent, or that has none.
func (k *call) finish() {
	c := k.conn
	k.releaseRegion()
	c.mu.Lock()
	c.free = append(c.free, k)
	drained := c.draining && len(c.free) == len(c.calls)
	c.mu.Unlock()
	if drained {
		c.fail(nil)
	}
}

func (k *call) releaseRegion() {
	if k.region != nil {
		k.region.Release()
		k.region = nil
	}
}
