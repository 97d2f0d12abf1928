package fairshare

import (
	"math"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

const (
	// unlimited is the window of a flow that is not held back.
	unlimited = math.MaxInt32
	// maxFlows is for each connection, whose client can claim any user. Idle ones make room,
	// and the calls of further users share a flow.
	maxFlows = 256
)

// A UID is a user's number.
type UID uint32

// A Caller is a user at work on a volume.
type Caller struct {
	User   UID
	Volume bulkhead.Volume
}

// A flow is the calls of one caller on one connection. Calls only count themselves in it,
// and obey its window. The scheduler reads the counts and sets the window.
type flow struct {
	conn *Conn
	Caller

	started, ended atomic.Uint64
	peak           atomic.Int32 // the most calls outstanding since the scheduler last looked
	listed         atomic.Bool  // the scheduler knows of it
	window         atomic.Int32 // how many calls may run

	mu      sync.Mutex
	waiting []*Ticket
	queued  atomic.Int32 // len(waiting), and a call that is about to join them
}

func (f *flow) running() int {
	ended := f.ended.Load()
	return int(f.started.Load() - ended)
}

func (f *flow) setWindow(calls int) {
	f.window.Store(int32(calls))
	f.admit()
}

// admit resumes the waiting calls that the window has room for.
func (f *flow) admit() {
	for f.queued.Load() > 0 {
		f.mu.Lock()
		if len(f.waiting) == 0 || f.running() >= int(f.window.Load()) {
			f.mu.Unlock()
			return
		}
		t := f.waiting[0]
		f.waiting = slices.Delete(f.waiting, 0, 1)
		f.started.Add(1)
		f.queued.Add(-1)
		f.mu.Unlock()
		t.resume()
	}
}

// A Conn is one connection's use of a scheduler.
type Conn struct {
	scheduler *Scheduler
	addr      netip.Addr
	latest    atomic.Pointer[flow] // the one that the next call most likely belongs to

	mu    sync.Mutex
	flows map[Caller]*flow
}

// Open starts a connection from addr.
func (s *Scheduler) Open(addr netip.Addr) *Conn { return &Conn{scheduler: s, addr: addr} }

func (c *Conn) flowOf(caller Caller) *flow {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flows[caller] == nil && len(c.flows) >= maxFlows {
		caller = Caller{}
	}
	f := c.flows[caller]
	if f == nil {
		f = &flow{conn: c, Caller: caller}
		f.window.Store(unlimited)
		if c.flows == nil {
			c.flows = map[Caller]*flow{}
		}
		c.flows[caller] = f
	}
	c.latest.Store(f)
	return f
}

// forget drops an idle flow, if the connection has many.
func (c *Conn) forget(f *flow) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.flows) > maxFlows/2 && c.flows[f.Caller] == f {
		delete(c.flows, f.Caller)
	}
}

// A Ticket takes one call at a time through the scheduler.
type Ticket struct {
	conn   *Conn
	resume func()
	flow   *flow // nil between calls
	queued time.Time
}

// NewTicket returns a ticket for the connection's calls. resume is told when one that had
// to wait may go on. It runs on any goroutine, and must not block.
func (c *Conn) NewTicket(resume func()) *Ticket { return &Ticket{conn: c, resume: resume} }

// Enter lets a call run, or has it wait. behind is about how many more have arrived on
// its connection, which shows the depth of a client whose calls are answered one by one.
func (t *Ticket) Enter(caller Caller, behind int) (waits bool) {
	f := t.conn.latest.Load()
	if f == nil || f.Caller != caller {
		f, behind = t.conn.flowOf(caller), 0 // those may be another's
	}
	t.flow = f
	if depth := int32(f.running()+behind) + f.queued.Load() + 1; depth > f.peak.Load() {
		f.peak.Store(depth)
	}
	if !f.listed.Load() && !f.listed.Swap(true) {
		t.conn.scheduler.list(f)
	}
	if f.window.Load() == unlimited {
		f.started.Add(1)
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	// From here on, a call that ends or a window that grows looks at the queue.
	f.queued.Add(1)
	if len(f.waiting) > 0 || f.running() >= int(f.window.Load()) {
		f.waiting, t.queued = append(f.waiting, t), time.Now()
		return true
	}
	f.queued.Add(-1)
	f.started.Add(1)
	return false
}

// Waited returns how long ago a call that had to wait began to.
func (t *Ticket) Waited() time.Duration { return time.Since(t.queued) }

// Leave ends the call, if one has entered.
func (t *Ticket) Leave() {
	if f := t.flow; f != nil {
		t.flow = nil
		f.ended.Add(1)
		f.admit()
	}
}
