package rdma

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// cancelTimeout is how long a cancelled call waits before it ends the connection.
	cancelTimeout = 100 * time.Millisecond
	// maxVerifier is the room that a Reply chunk leaves for a verifier (RFC 5531, 8.2).
	maxVerifier = 400
	// maxChunk keeps lengths well within a segment's 32 bits.
	maxChunk = 1 << 30
)

// A slot holds one call. Its caller has it alone, except from when it becomes
// pending until done is signalled; in between it is guarded by Conn.mu.
type slot struct {
	index  int
	done   chan struct{}
	chunks [chunksPerCall]chunkBuffer
	call

	// Storage that is kept between calls.
	header   rpcrdma.Header
	requests []backend.WorkRequest
	// message holds the RPC call, less its bulk item, and later the RPC reply.
	message []byte
}

type call struct {
	xid     oncrpc.XID
	awaited int // the reply, and each signalled request
	replied bool
	err     error
	// written and long are the bytes that the server says it put in the Write
	// and Reply chunks.
	written, long int
}

func (s *slot) id() backend.RequestID { return backend.RequestID(s.index) }

// Do makes a call as [oncrpc.Client.Do] does. req.XID must differ from that of
// any other call in progress, and maxResults bounds reply.Results. If ctx ends and
// the reply does not follow at once, Do ends the connection.
func (c *Conn) Do(ctx context.Context, req *oncrpc.Request, reply *oncrpc.Reply, maxResults int) error {
	var sink []byte
	if req.BulkResult != nil {
		sink = reply.Bulk[:cap(reply.Bulk)]
	}
	if size := max(len(req.Args)+len(req.Bulk), len(sink), maxResults); size > maxChunk {
		return fmt.Errorf("rpcrdma: a chunk of %d bytes is too long", size)
	}
	s, err := c.acquire(ctx)
	if err != nil {
		return err
	}
	defer c.release(s)

	s.reset(req.XID, len(c.slots))
	if err := c.offerReply(s, sink, maxResults); err != nil {
		return err
	}
	if err := c.encode(s, req); err != nil {
		return err
	}
	if err := c.post(s); err != nil {
		return err
	}
	if err := c.wait(ctx, s); err != nil {
		return err
	}
	return s.decode(req, reply)
}

func (s *slot) reset(xid oncrpc.XID, credits int) {
	s.xid, s.requests = xid, s.requests[:0]
	for i := range s.chunks {
		s.chunks[i].bytes, s.chunks[i].mapped = nil, false
	}
	h := &s.header
	h.XID, h.Version, h.Credits, h.Type = rpcrdma.XID(xid), rpcrdma.Version1, uint32(credits), rpcrdma.TypeMsg
	h.Chunks.Reset()
}

// offerReply provides chunks for what may not fit inline (RFC 8166, 4.3.3).
func (c *Conn) offerReply(s *slot, sink []byte, maxResults int) error {
	lists := &s.header.Chunks
	size := oncrpc.ReplyHeaderSize + maxResults
	if len(sink) > 0 && s.header.Size()+size+xdr.Roundup(len(sink)) > c.replyLimit {
		if err := c.offer(s, writeChunk, c.registered(sink), len(sink)); err != nil {
			return err
		}
		lists.Writes = append(lists.Writes, s.chunks[writeChunk].segment[:])
	}
	if s.header.Size()+size > c.replyLimit {
		if err := c.offer(s, replyChunk, nil, xdr.Roundup(size)+maxVerifier); err != nil {
			return err
		}
		lists.Reply, lists.HasReply = s.chunks[replyChunk].segment[:], true
	}
	return nil
}

// encode builds the Send in the cheapest of the three forms that fits: all
// inline, the bulk item in a Read chunk, or the whole call at position zero.
func (c *Conn) encode(s *slot, req *oncrpc.Request) error {
	s.message = append(req.Append(s.message[:0]), req.Args...)
	message, bulk := s.message, req.Bulk
	whole := len(message) + xdr.Roundup(len(bulk))

	if h, cb := &s.header, &s.chunks[readChunk]; h.Size()+whole > c.sendLimit {
		h.Chunks.Reads = append(h.Chunks.Reads, chunk.ReadChunk{Segments: cb.segment[:]})
		if len(bulk) > 0 && h.Size()+len(message) <= c.sendLimit {
			h.Chunks.Reads[0].Position = uint32(len(message))
			memory := c.registered(bulk)
			if err := c.offer(s, readChunk, memory, len(bulk)); err != nil {
				return err
			}
			if memory == nil {
				copy(cb.bytes, bulk)
			}
		} else {
			if err := c.offer(s, readChunk, nil, whole); err != nil {
				return err
			}
			xdr.AppendFixed(append(cb.bytes[:0], message...), bulk)
			h.Type, message = rpcrdma.TypeNoMsg, nil
		}
		bulk = nil
	}

	offset := s.index * c.inline
	send := s.header.Append(c.sendMemory.Bytes[offset:offset])
	send = xdr.AppendFixed(append(send, message...), bulk)
	s.requests = append(s.requests, backend.WorkRequest{
		ID: s.id(), Op: backend.OpSend, Flags: backend.Signaled, Local: c.sendMemory.Span(offset, len(send)),
	})
	return nil
}

// post makes the call pending. If it returns nil, done will be signalled.
func (c *Conn) post(s *slot) error {
	c.mu.Lock()
	err := c.err
	if err == nil && c.pending[s.xid] != nil {
		err = fmt.Errorf("rpcrdma: XID %#x belongs to a call in progress", s.xid)
	}
	if err != nil {
		c.mu.Unlock()
		return err
	}
	c.pending[s.xid], s.awaited = s, 2
	for i := range s.chunks {
		// The keys can advance now: a post that fails ends the connection.
		if cb := &s.chunks[i]; cb.mapped {
			cb.region = cb.segment[0].Key
		}
	}
	c.outbox = append(c.outbox, s.requests...)
	if !c.posting {
		c.postOutbox()
	}
	c.mu.Unlock()
	return nil
}

// postOutbox posts the outbox until it stays empty. Calls that are queued during one
// post share the next, since a post costs far more than a request: on soft, that doubles
// the rate of 4 KiB READs at depth 32. The caller holds mu, which is released during each post.
func (c *Conn) postOutbox() {
	c.posting = true
	if c.expectBurst {
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
	}
	for len(c.outbox) > 0 {
		c.sending, c.outbox = c.outbox, c.sending[:0]
		c.mu.Unlock()
		if _, err := c.qp.PostSend(c.sending); err != nil {
			c.postFailed(err)
		}
		c.mu.Lock()
	}
	c.posting = false
}

// postFailed ends the connection. If it has ended already, Poll knows best why.
func (c *Conn) postFailed(err error) {
	if !errors.Is(err, backend.ErrClosed) {
		c.end(err)
	}
}

// wait is like await, but ends the connection if no reply comes within cancelTimeout
// of the end of ctx.
func (c *Conn) wait(ctx context.Context, s *slot) error {
	if ctx.Done() == nil {
		return c.await(s)
	}
	returned := make(chan struct{})
	defer close(returned)
	defer context.AfterFunc(ctx, func() {
		select {
		case <-returned:
		case <-time.After(cancelTimeout):
			c.end(errors.New("a call was cancelled before its reply"))
		}
	})()
	err := c.await(s)
	if errors.Is(err, oncrpc.ErrClientClosed) && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}
