package nfs4state

import (
	"fmt"
	"log/slog"
	"time"
)

// A client that has been silent for a lease keeps its state by courtesy, until that is in
// another client's way. Nothing tells the server that a program on this host waits for
// one of its locks, so the courtesy has an end too. These are numbers of leases.
const (
	courtesyWithLocks = 6
	courtesy          = 80
	// checksPerLease is how often the table looks for what has run out.
	checksPerLease = 45
)

func (t *Table) expireUntilClosed() {
	period := t.cfg.Lease / checksPerLease
	tick := time.NewTicker(period)
	defer tick.Stop()
	for {
		select {
		case <-t.ctx.Done():
			return
		case <-tick.C:
			t.expireOnce(period)
		}
	}
}

// expireOnce ends what has run out, or will have before the next check.
func (t *Table) expireOnce(period time.Duration) {
	var after cleanup
	lease, now, blocking := t.cfg.Lease, time.Now(), t.cfg.Locks.Blocking()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.clients {
		switch silence := c.silence(); {
		case silence <= lease:
		case len(c.states) == 0:
			c.forget(&after)
		case blocking[c.lockClient()], len(c.lockers) > 0 && silence > courtesyWithLocks*lease, silence > courtesy*lease:
			c.expire(&after)
		}
	}
	for d := range t.recalling {
		if now.Sub(d.recalled) > lease-period || d.client.expired() {
			d.revoke(&after)
		}
	}
	// A disk that hangs must not stop the next check.
	if len(after) > 0 {
		t.background(after.run)
	}
	for w, end := range t.watches {
		if now.After(end) {
			delete(t.watches, w)
			t.background(func() { t.cfg.Locks.StopWaiting(w.key, w.lock) })
		}
	}
}

// expire forgets a client whose lease has ended.
func (c *Client) expire(after *cleanup) {
	t := c.table
	if c.forgotten {
		return
	}
	t.counts.Expired++
	t.log.Log(slog.LevelWarn, c.who.addr, "an NFSv4 client is silent, and loses its opens and locks",
		slog.String("client", fmt.Sprintf("%+q", c.Name())), slog.String("silent_for", c.silence().Round(time.Second).String()))
	c.forget(after)
}
