package svcrdma

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// pollBatch is the most completions handled before replies are posted.
const pollBatch = 64

// A conn is one connection.
type conn struct {
	// These are fixed once the connection is established.
	server         *Server
	origin         oncrpc.Origin
	endpoint       backend.Endpoint // until it is opened
	admission      rpc.Admission
	readmits       uint64 // Server.readmits when it was admitted
	credits        int    // the limit of grant
	reserved       int    // credits, in the budget
	callThreshold  int
	replyThreshold int
	invalidate     bool
	qp             backend.QueuePair
	receives       backend.Memory
	session        rpc.Session
	account        *frmr.Account
	ctx            context.Context
	cancel         context.CancelFunc

	advanceSoon func()      // kept, so that starting it allocates nothing
	advanceDue  atomic.Bool // it has been started, and has yet to advance

	count     counters
	callbacks callbacks
	grant     grant
	// users counts the calls in progress, and the other goroutines that use the queue pair.
	users sync.WaitGroup

	// mu is never held across a call to the provider, the pool or a handler.
	mu       sync.Mutex
	memory   []backend.Memory // all that the connection has registered
	calls    []*call          // by index; see call.id
	free     []*call
	busy     int // calls in progress
	maxCalls int
	growing  bool
	starting bool // a goroutine is starting calls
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
	stopDrain := context.AfterFunc(c.server.conns.Closing, c.drain)
	stopAbort := context.AfterFunc(c.server.conns.Aborting, func() { c.fail(nil) })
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
		c.receive(received{buffer: int(wc.ID), length: int(wc.Length)})
	case wc.Op == backend.OpLocalInv:
		c.unpark(wc.ID).pulled()
	default:
		c.unpark(wc.ID).finish()
	}
}

// advance starts the calls that have arrived, and posts all that is queued. Whoever
// frees a call or queues a chain calls it afterwards. One goroutine at a time starts
// calls, so they start in order: that one is the [rpc.Receiver].
func (c *conn) advance() {
	for k := c.nextCall(false); k != nil; k = c.nextCall(true) {
		k.begin()
	}
	c.flush()
}

// advanceFrom sees to it that what a call has queued is posted. The caller has
// counted itself among c.users.
func (c *conn) advanceFrom(on rpc.Goroutine) {
	switch on {
	case rpc.Receiver:
		c.users.Done() // it advances anyway, once for all the calls that it has taken
	case rpc.Own:
		defer c.users.Done()
		c.advance()
	case rpc.Foreign:
		if c.advanceDue.Swap(true) {
			c.users.Done()
		} else {
			go c.advanceSoon()
		}
	}
}

func (c *conn) log(level slog.Level, msg string, attrs ...slog.Attr) {
	c.server.conns.Log.Log(level, c.Peer(), msg, attrs...)
}

// drain ends the connection once the running calls have been answered.
func (c *conn) drain() {
	c.mu.Lock()
	c.draining = true
	idle := c.busy == 0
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
		if k.parked != noChain {
			parked = append(parked, k)
		}
	}
	c.mu.Unlock()
	for _, k := range parked {
		k.finish()
	}
	c.users.Wait()
	c.session.Close()
	c.account.Close()
	// An error here means that the device is gone, and its resources with it.
	for _, mem := range c.memory {
		_ = c.qp.Domain().Free(mem)
	}
	_ = c.qp.Close()
}
