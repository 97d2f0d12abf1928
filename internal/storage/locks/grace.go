package locks

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// A Record is one protocol's durable list of the clients that may reclaim locks. Its
// methods run under the mutex of the [Grace], so they may call only [Grace.Active].
type Record interface {
	// Awaited counts the clients that may still reclaim.
	Awaited() int
	// EndGrace stops awaiting them, and forgets those that have reclaimed nothing.
	// It comes before anyone else can get what they held.
	EndGrace()
}

// A Grace is the period after a restart or a takeover in which clients reclaim their
// locks. No waiter is granted a lock in it, and each protocol refuses its own new ones.
// It ends for all protocols at once: when its time is up, or when none awaits a client.
type Grace struct {
	table  *Table
	usual  time.Duration
	log    *slog.Logger
	active atomic.Bool
	others atomic.Bool // see WaitForOthers

	mu      sync.Mutex // taken before any file's
	records []Record
	length  time.Duration // of this period
	extra   time.Duration // that reclaims have added to it
	holds   int           // calls to Hold that Start has yet to follow
	timer   *time.Timer   // set while the time runs
	started time.Time
}

// Register adds a protocol's record.
func (g *Grace) Register(r Record) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.records = append(g.records, r)
}

// Active reports whether only reclaims may succeed.
func (g *Grace) Active() bool { return g.active.Load() || g.others.Load() }

// Hold begins a grace period, or stops the time of the current one. The period
// cannot end until a call to Start has followed each call to Hold.
func (g *Grace) Hold() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.holds++
	g.active.Store(true)
	g.stopTimer()
}

// Lengthen makes this period, which the caller holds, last at least so long.
func (g *Grace) Lengthen(length time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.length = max(g.length, length)
}

// Start says that the caller's clients can reclaim now. The last call starts the time anew.
func (g *Grace) Start() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.holds--; g.holds > 0 {
		return
	}
	awaited := g.awaited()
	if awaited == 0 {
		g.end()
		return
	}
	g.log.Info("grace period: new locks wait while clients reclaim theirs", "clients", awaited, "lasts", g.length.String())
	g.started, g.extra, g.timer = time.Now(), 0, time.AfterFunc(g.length, g.EndIfDue)
}

// Reclaimed says that a client is still reclaiming. If the period is about to end it goes
// on for a tenth of its length, until it has lasted twice that.
func (g *Grace) Reclaimed() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.timer == nil {
		return
	}
	passed := time.Since(g.started)
	if end := min(passed+g.length/10, 2*g.length); end > g.length+g.extra {
		g.extra = end - g.length
		g.timer.Reset(end - passed)
	}
}

// EndIfDue ends the period if its time is up, or if no protocol awaits a client.
func (g *Grace) EndIfDue() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.timer != nil && (time.Since(g.started) >= g.length+g.extra || g.awaited() == 0) {
		g.end()
	}
}

// Progress returns how much of the period has passed, and how much is left. Both are
// zero unless its time runs.
func (g *Grace) Progress() (passed, left time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.timer == nil {
		return 0, 0
	}
	passed = min(time.Since(g.started), g.length+g.extra)
	return passed, g.length + g.extra - passed
}

func (g *Grace) awaited() (clients int) {
	for _, r := range g.records {
		clients += r.Awaited()
	}
	return clients
}

func (g *Grace) stopTimer() {
	if g.timer != nil {
		g.timer.Stop()
		g.timer = nil
	}
}

func (g *Grace) end() {
	g.stopTimer()
	for _, r := range g.records {
		r.EndGrace()
	}
	g.length = g.usual
	g.active.Store(false)
	g.table.each((*file).wake)
	g.log.Info("the grace period is over")
}
