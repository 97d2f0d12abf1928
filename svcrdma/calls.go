package svcrdma

import (
	"log/slog"

	"github.com/nfsrdma/nfsrdma/backend"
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

// nextCall pairs the oldest message with a free call. starter says that the caller got
// the last one. Calls and their send buffers are added only as the client's depth
// demands, so that a quiet connection pins little.
func (c *conn) nextCall(starter bool) *call {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.starting && !starter {
		return nil
	}
	c.starting = false
	if c.backlog.len == 0 || c.draining || c.broken {
		return nil
	}
	last := len(c.free) - 1
	if last < 0 {
		if !c.growing && c.busy < c.maxCalls {
			c.growing = true
			more := min(3*c.busy, c.maxCalls-c.busy)
			c.users.Go(func() { c.grow(more) })
		}
		return nil
	}
	k := c.free[last]
	c.free, c.starting = c.free[:last], true
	c.busy++
	c.users.Add(1)
	k.message = c.backlog.pop()
	k.behind = c.backlog.len
	return k
}

// grow runs on its own goroutine, as registering memory can block.
func (c *conn) grow(n int) {
	err := c.addCalls(n)
	c.mu.Lock()
	c.growing = false
	if err != nil {
		c.maxCalls = c.busy + len(c.free)
	}
	c.mu.Unlock()
	if err != nil && c.ctx.Err() == nil {
		c.log(slog.LevelWarn, "a connection runs fewer calls at once for lack of memory", slog.String("reason", err.Error()))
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
		k := c.newCall(mem, offset)
		k.exchange = c.session.NewExchange(k)
		c.free = append(c.free, k)
	}
	return nil
}

// newCall makes a call whose send buffer starts at offset in mem. c.mu is held.
func (c *conn) newCall(mem backend.Memory, offset int) *call {
	k := &call{conn: c, id: backend.RequestID(len(c.calls)), send: area{mem.Bytes, mem.Span(0, 0)}.slice(offset, c.server.cfg.InlineSize)}
	c.calls = append(c.calls, k)
	return k
}

// finish frees a call whose last Send has ended, or that has none.
func (k *call) finish() {
	c := k.conn
	defer c.users.Done()
	if k.exchange == nil {
		c.callbacks.free <- k
		return
	}
	k.releaseRegion()
	k.exchange.Finish()
	c.mu.Lock()
	c.free = append(c.free, k)
	c.busy--
	drained := c.draining && c.busy == 0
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
