package svcrdma

import (
	"fmt"
	"time"
)

// stallTicks is the number of the watchdog's ticks in a stall timeout.
const stallTicks = 4

// A watchdog ends a connection that is idle, or whose peer holds memory without
// making progress. It counts ticks, so that calls need not read the clock.
// conn.mu guards it.
type watchdog struct {
	timer *time.Timer

	// By kind of chain, since Sends go on while a Read is withheld.
	parked   [chainKinds]int
	progress [chainKinds]bool // a chain has succeeded since the last tick
	stalled  [chainKinds]int  // ticks

	// drainTicks counts the ticks for which a draining connection has left a call waiting.
	drainTicks int

	calls uint64 // received by the last tick
	idle  time.Duration
}

func (c *conn) startWatchdog() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watch.timer = time.AfterFunc(c.server.cfg.StallTimeout/stallTicks, c.tick)
}

func (c *conn) tick() {
	cfg, w := &c.server.cfg, &c.watch
	period := cfg.StallTimeout / stallTicks
	var cause error

	c.mu.Lock()
	for kind, what := range [chainKinds]string{pullChain: "RDMA Read", replyChain: "reply", callbackChain: "callback"} {
		if w.stalled[kind]++; w.parked[kind] == 0 || w.progress[kind] {
			w.stalled[kind] = 0
		}
		if w.progress[kind] = false; w.stalled[kind] >= stallTicks {
			cause = fmt.Errorf("no %s completed within the stall timeout of %v", what, cfg.StallTimeout)
		}
	}
	if c.draining && c.backlog.len > 0 {
		if w.drainTicks++; w.drainTicks >= stallTicks {
			cause = fmt.Errorf("it is closing, and a call did not end within the stall timeout of %v", cfg.StallTimeout)
		}
	}
	w.idle += period
	if calls := c.count.calls.Load(); calls != w.calls || c.busy > 0 {
		w.calls, w.idle = calls, 0
	}
	idle := w.idle >= cfg.IdleTimeout
	if !c.ended {
		w.timer.Reset(period)
	}
	c.mu.Unlock()

	if cause != nil {
		c.fail(cause)
	} else if idle {
		c.drain()
	}
}
