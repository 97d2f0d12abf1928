// Package lean makes NFS calls over RDMA with as little work as a client can, so that
// a benchmark measures the server. It neither reconnects nor repeats a call.
package lean

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// callSize holds a GETATTR with the longest handle.
const callSize = 256

// A Conn keeps GETATTRs in progress from one goroutine.
type Conn struct {
	qp             backend.QueuePair
	calls, replies backend.Memory
	caller         *Caller
	depth          int
	answered       atomic.Uint64

	// Only Run uses these.
	granted, awaited int
	posted, sent     int // Sends; the n'th has the buffer n modulo depth
	sends            []backend.WorkRequest
	receives         []backend.RecvRequest
}

// Dial connects to a server, to ask it for the attributes of file.
func Dial(ctx context.Context, provider backend.Provider, addr netip.AddrPort, cred oncrpc.Credential, file nfsproto.Handle, depth int) (*Conn, error) {
	endpoint, err := provider.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	c := &Conn{caller: NewCaller(cred, nfsproto.ProcGetattr, nfsproto.LookupResult{File: file}, 0), depth: depth, granted: 1}
	if c.qp, err = endpoint.Open(backend.Queues{Send: depth, Recv: depth}); err != nil {
		return nil, err
	}
	if err := c.establish(ctx); err != nil {
		return nil, errors.Join(err, c.qp.Close())
	}
	return c, nil
}

func (c *Conn) establish(ctx context.Context) (err error) {
	if c.calls, err = c.qp.Domain().Alloc(c.depth*callSize, 0); err != nil {
		return err
	}
	if c.replies, err = c.qp.Domain().Alloc(c.depth*rpcrdma.MinInline, backend.LocalWrite); err != nil {
		return err
	}
	for i := range c.depth {
		c.expect(i)
	}
	_, err = c.qp.Establish(ctx, backend.Params{IRD: 1})
	return err
}

func (c *Conn) expect(buffer int) {
	span := c.replies.Span(buffer*rpcrdma.MinInline, rpcrdma.MinInline)
	c.receives = append(c.receives, backend.RecvRequest{ID: backend.RequestID(buffer), Local: span})
}

// Answered returns the calls that have succeeded so far.
func (c *Conn) Answered() uint64 { return c.answered.Load() }

// Run makes calls until ctx ends, and then frees the connection. Any failure before that is an error.
func (c *Conn) Run(ctx context.Context) error {
	defer c.qp.Close()
	defer context.AfterFunc(ctx, c.qp.Disconnect)()
	completions := make([]backend.Completion, 2*c.depth)
	for {
		err := c.post()
		if err == nil {
			err = c.reap(completions)
		}
		switch {
		case err == nil:
		case ctx.Err() != nil && errors.Is(err, backend.ErrClosed):
			return nil
		default:
			return err
		}
	}
}

// post sends the calls that are due as one chain, whose ID is the number of Sends up to its end.
func (c *Conn) post() error {
	if len(c.receives) > 0 {
		if _, err := c.qp.PostRecv(c.receives); err != nil {
			return err
		}
	}
	c.receives, c.sends = c.receives[:0], c.sends[:0]
	for ; c.awaited < min(c.depth, c.granted) && c.posted-c.sent < c.depth; c.awaited++ {
		at := c.posted % c.depth * callSize
		call := c.caller.AppendCall(c.calls.Bytes[at:at])
		c.posted++
		c.sends = append(c.sends, backend.WorkRequest{ID: backend.RequestID(c.posted), Op: backend.OpSend, Local: c.calls.Span(at, len(call))})
	}
	if len(c.sends) == 0 {
		return nil
	}
	c.sends[len(c.sends)-1].Flags = backend.Signaled
	_, err := c.qp.PostSend(c.sends)
	return err
}

func (c *Conn) reap(completions []backend.Completion) error {
	n, err := c.qp.Poll(completions)
	if err != nil {
		return err
	}
	before := c.awaited
	for _, done := range completions[:n] {
		switch {
		case done.Status == backend.StatusFlushed: // the next post says why
		case done.Status != backend.StatusOK:
			return fmt.Errorf("%v failed: %v", done.Op, done.Status)
		case done.Op == backend.OpSend:
			c.sent = int(done.ID)
		default:
			if err := c.caller.Check(c.replies.Bytes[int(done.ID)*rpcrdma.MinInline:][:done.Length]); err != nil {
				return err
			}
			c.granted, c.awaited = int(c.caller.reply.Credits), c.awaited-1
			c.expect(int(done.ID))
		}
	}
	c.answered.Add(uint64(before - c.awaited))
	return nil
}
