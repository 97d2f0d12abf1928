package svcrdma

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// callbacks are the send buffers for calls to the client (RFC 8167), which never use
// chunks. They are apart from those of replies, so that neither waits for the other.
type callbacks struct {
	used atomic.Bool
	once sync.Once
	free chan *call
	err  error // of making them
}

func (c *conn) sendCall(ctx context.Context, msg []byte) error {
	h := rpcrdma.Header{XID: rpcrdma.XID(binary.BigEndian.Uint32(msg)), Version: rpcrdma.Version1, Credits: rpc.MaxCallbacks, Type: rpcrdma.TypeMsg}
	if size := h.Size() + len(msg); size > c.replyThreshold {
		return fmt.Errorf("svcrdma: a callback of %d bytes exceeds the inline threshold of %d", size, c.replyThreshold)
	}
	c.mu.Lock()
	if c.broken {
		c.mu.Unlock()
		return backend.ErrClosed
	}
	c.users.Add(1)
	c.mu.Unlock()
	defer c.users.Done()
	if c.callbacks.once.Do(c.addCallbacks); c.callbacks.err != nil {
		return c.callbacks.err
	}
	select {
	case k := <-c.callbacks.free:
		c.users.Add(1) // until k.finish
		k.chain = k.chain[:0]
		k.chainSend(len(append(h.Append(k.send.bytes[:0]), msg...)), 0)
		c.park(k, callbackChain, rpc.Foreign)
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *conn) addCallbacks() {
	b, size := &c.callbacks, c.server.cfg.InlineSize
	var mem backend.Memory
	if mem, b.err = c.qp.Domain().Alloc(rpc.MaxCallbacks*size, backend.LocalWrite); b.err != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.memory, b.free = append(c.memory, mem), make(chan *call, rpc.MaxCallbacks)
	for i := range rpc.MaxCallbacks {
		b.free <- c.newCall(mem, i*size)
	}
	b.used.Store(true)
}

// deliver reports whether msg was the reply to a callback. That must not wait in the
// backlog, as the calls ahead of it may be waiting for it.
func (c *conn) deliver(msg []byte) bool {
	if !c.callbacks.used.Load() {
		return false
	}
	var h rpcrdma.Header
	body, err := h.Parse(msg)
	if err != nil || h.Type != rpcrdma.TypeMsg || !c.session.Awaits(body) {
		return false
	}
	c.session.Deliver(body, min(int(h.Credits), c.credits)) // no more than there are spare receives
	return true
}
