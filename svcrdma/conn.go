package svcrdma

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/convoy"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// pollBatch is the most completions handled before replies are posted.
const pollBatch = 64

// A conn is one connection.
type conn struct {
	// These are fixed once the connection is established.
	server         *Server
	origin         oncrpc.Origin
	admission      oncrpc.Admission
	credits        int // the limit of grant
	callThreshold  int
	replyThreshold int
	invalidate     bool
	qp             backend.QueuePair
	receives       backend.Memory
	session        *oncrpc.Session
	account        *frmr.Account
	ctx            context.Context
	cancel         context.CancelFunc

	count   counters
	grant   grant
	workers sync.WaitGroup
	convoy  convoy.Convoy

	// mu is never held across a call to the provider, the pool or a handler.
	mu       sync.Mutex
	memory   []backend.Memory // all that the connection has registered
	calls    []*call          // by index; see call.id
	free     []*call
	drafts   []*draft // that no call has
	maxCalls int
	growing  bool
	backlog  backlog
	queue    sendQueue
	watch    watchdog
	draining bool  // no more calls start; disconnect when all are free
	broken   bool  // no more calls start, and nothing more is posted
	ended    bool  // Poll has failed, so the device touches no memory
	cause    error // the first failure noticed on this side
}

// run serves the connection until it ends, frees it, and returns why it failed.
func (c *conn) run() error {
	stopDrain := context.AfterFunc(c.server.closing, c.drain)
	stopAbort := context.AfterFunc(c.server.aborting, func() { c.fail(nil) })
	c.startWatchdog()

	err := c.poll()

	stopDrain()
	stopAbort()
	c.teardown()
	if err = backend.Cause(err); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}

func (c *conn) poll() error {
	var batch [pollBatch]backend.Completion
	for {
		n, err := c.qp.Poll(batch[:])
		if err != nil {
			return err
		}
		for i := range batch[:n] {
			c.complete(&batch[i])
		}
		if n > 1 && batch[n-1].Op == backend.OpRecv {
			c.warm()
		}
		c.advance()
	}
}

func (c *conn) complete(wc *backend.Completion) {
	switch {
	case wc.Status == backend.StatusFlushed:
		c.fail(nil)
	case wc.Status != backend.StatusOK:
		c.count.completionErrors.Add(1)
		c.fail(fmt.Errorf("%v failed: %v", wc.Op, wc.Status))
	case wc.Op == backend.OpRecv:
		c.count.calls.Add(1)
		c.mu.Lock()
		c.backlog.push(received{buffer: int(wc.ID), length: int(wc.Length)})
		c.mu.Unlock()
	case wc.Op == backend.OpLocalInv:
		c.unpark(wc.ID).pulled()
	default:
		c.unpark(wc.ID).finish()
	}
}

// advance starts the calls that have arrived, and posts all that is queued.
// Whoever frees a call or queues a chain calls it afterwards.
func (c *conn) advance() {
	for k := c.nextCall(); k != nil; k = c.nextCall() {
		k.begin()
	}
	c.flush()
}

// drain ends the connection once the running calls have been answered.
func (c *conn) drain() {
	c.mu.Lock()
	c.draining = true
	idle := len(c.free) == len(c.calls)
	c.mu.Unlock()
	if idle {
		c.fail(nil)
	}
}

// readmit drains the connection, and says so, if its peer's admission has changed.
func (c *conn) readmit() bool {
	changed := c.server.admit(c.origin) != c.admission
	if changed {
		c.drain()
	}
	return changed
}

// fail ends the connection. cause is nil if that is nobody's fault.
func (c *conn) fail(cause error) {
	c.mu.Lock()
	first := !c.broken
	c.broken = true
	if c.cause == nil && !errors.Is(cause, backend.ErrClosed) {
		c.cause = cause
	}
	c.mu.Unlock()
	if first {
		c.cancel()
		c.qp.Disconnect()
	}
}

// teardown runs once Poll has failed.
func (c *conn) teardown() {
	c.cancel()
	c.mu.Lock()
	c.broken, c.ended = true, true
	c.watch.timer.Stop()
	var parked []*call
	for _, k := range c.calls {
		if k.parked != notParked {
			parked = append(parked, k)
		}
	}
	c.mu.Unlock()
	// These go back first, so that a handler on a hung disk keeps only its own.
	for _, k := range parked {
		k.releaseRegion()
	}
	c.workers.Wait()
	for _, k := range c.calls {
		k.releaseRegion() // of a call that panicked
	}
	c.session.Close()
	c.account.Close()
	// An error here means that the device is gone, and its resources with it.
	for _, mem := range c.memory {
		_ = c.qp.Domain().Free(mem)
	}
	_ = c.qp.Close()
}
