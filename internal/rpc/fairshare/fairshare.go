// Package fairshare keeps a user with one call in flight from being queued behind another's thousands.
//
// Those queues lie in the disk, in the scheduler of the CPU and in the network, where the server
// can neither see nor reorder them. What it can do is to pause the heavy users, and see whether
// the light ones get faster. So while both kinds are at work, time passes in rounds:
//
//	open: all run │ drain: heavy users start no calls │ quiet: light users have the server
//
// If no light user is more than twice as fast in the quiet part, that part is only a probe of a
// hundredth of the time. Otherwise it grows until the slowest gets half of its quiet rate, so
// never beyond half of the time. Where a drain takes long, as on a deep disk queue, heavy users
// also get a window of fewer calls at once, which keeps the rounds short.
//
// A call touches only counters of its own connection. A timer does the rest, and runs only
// while there are calls.
package fairshare

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// wantedShare is the part of its quiet rate that a light user should keep.
	wantedShare = 0.5
	// probeShare is the least part of the time that is quiet.
	probeShare = 0.01

	// probe is the length of a quiet part that only measures.
	probe = 20 * time.Millisecond
	// slice is the least length of other open and quiet parts. It is long beside the few
	// milliseconds in which the queues of the network and the CPU fill and empty.
	slice    = 50 * time.Millisecond
	maxOpen  = 2 * time.Second
	maxQuiet = 500 * time.Millisecond
	// enoughCalls tell a light user's rate. A quiet part waits for them for up to maxSample.
	enoughCalls = 4
	maxSample   = 100 * time.Millisecond
	// shortDrain is what windows keep a drain to.
	shortDrain = 20 * time.Millisecond
	// drainPatience is how long a drain goes on although no heavy call ends.
	drainPatience = 150 * time.Millisecond
	// step is how often the scheduler looks whether a drain or a sample has ended.
	step = time.Millisecond
	// censusInterval is how often it looks who is at work.
	censusInterval = 250 * time.Millisecond
	// maxWindow is the largest window that is a limit.
	maxWindow = 64
)

// A Scheduler shares the server's time. It is safe for concurrent use.
type Scheduler struct {
	paused atomic.Int64 // a duration
	closed chan struct{}

	mu      sync.Mutex
	arrived []*flow // those that the next census adds
	due     bool    // run is under way, or its timer is set

	// running is held by run, and guards the rest.
	running    sync.Mutex
	known      map[*flow]progress
	census     census
	censusAt   time.Time
	held       party   // the flows that have a window
	quietShare float64 // of the time
	window     int
	// everyVolume says to pause all heavy users, and not only those on the light users' volumes.
	everyVolume bool
}

// New returns a scheduler that has no calls.
func New() *Scheduler { return &Scheduler{closed: make(chan struct{}), known: map[*flow]progress{}} }

// Paused returns for how long heavy users have been kept from starting calls.
func (s *Scheduler) Paused() time.Duration { return time.Duration(s.paused.Load()) }

// Close lets all calls run from now on, and waits for a round that is under way.
func (s *Scheduler) Close() {
	s.mu.Lock()
	if !s.isClosed() {
		close(s.closed)
	}
	s.mu.Unlock()
	s.running.Lock()
	defer s.running.Unlock()
	clear(s.known)
}

func (s *Scheduler) isClosed() bool {
	select {
	case <-s.closed:
		return true
	default:
		return false
	}
}

func (s *Scheduler) sleep(d time.Duration) {
	select {
	case <-s.closed:
	case <-time.After(d):
	}
}

// list tells the scheduler of a flow that has become active.
func (s *Scheduler) list(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed() {
		return
	}
	if s.arrived = append(s.arrived, f); !s.due {
		s.due = true
		time.AfterFunc(censusInterval, s.run)
	}
}

// run takes a census, and runs rounds for as long as the server is contested.
func (s *Scheduler) run() {
	s.running.Lock()
	defer s.running.Unlock()
	s.quietShare, s.window = probeShare, unlimited
	// The first round's open part is short, so that a light user soon gets its share.
	for open := probe; s.contested(); {
		if open > 2*censusInterval {
			// Users come and go during a long open part, so only its end is measured.
			s.hold(s.held, s.window)
			s.sleep(censusInterval)
			open -= censusInterval
		} else {
			open = s.round(open)
		}
	}
	s.hold(party{}, unlimited)

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.due = len(s.known)+len(s.arrived) > 0 && !s.isClosed(); s.due {
		time.AfterFunc(censusInterval, s.run)
	}
}

// contested reports whether both light and heavy users are at work.
func (s *Scheduler) contested() bool {
	if time.Since(s.censusAt) >= censusInterval {
		s.census, s.censusAt = s.takeCensus(), time.Now()
	}
	return len(s.census.light) > 0 && len(s.census.heavy.flows) > 0 && !s.isClosed()
}

// hold gives a window to some flows, and frees all others.
func (s *Scheduler) hold(p party, window int) {
	stays := make(map[*flow]bool, len(p.flows))
	for _, f := range p.flows {
		stays[f] = true
		if window == 0 || window == unlimited {
			f.setWindow(window)
		} else {
			f.setWindow(window + f.running()) // calls that outlast a round may hang, and must not stop the rest
		}
	}
	for _, f := range s.held.flows {
		if !stays[f] {
			f.setWindow(unlimited)
		}
	}
	s.held = p
}

// round runs one, and returns how long the open part of the next should be.
func (s *Scheduler) round(open time.Duration) time.Duration {
	light, heavy := s.census.light, s.census.neighbours()
	if s.everyVolume || len(heavy.flows) == 0 {
		heavy = s.census.heavy
	}
	s.hold(heavy, s.window)
	opened := readCounts(light)
	s.sleep(open)

	s.hold(heavy, 0)
	shut := readCounts(light)
	s.drain(&heavy, shut)

	drained := readCounts(light)
	busy := drained.at.Sub(opened.at)
	shortest := s.shortestQuiet()
	s.sleep(min(max(scale(busy, s.quietShare/(1-s.quietShare)), shortest), maxQuiet))
	for ; time.Since(drained.at) < maxSample && drained.awaitsSample() && !s.isClosed(); shortest = time.Since(drained.at) {
		s.sleep(step)
	}
	end := readCounts(light)
	s.paused.Add(int64(end.at.Sub(shut.at)))

	drain := drained.at.Sub(shut.at)
	s.adapt(neededShare(opened, drained, end), drain)
	shortest = max(shortest, s.shortestQuiet())
	return min(max(scale(shortest, (1-s.quietShare)/s.quietShare)-drain, slice), maxOpen)
}

func (s *Scheduler) shortestQuiet() time.Duration {
	if s.quietShare == probeShare {
		return probe
	}
	return slice
}

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

// drain waits until the heavy users' calls are out of the light users' way: they have ended or
// hang, or each light user has finished a call that it began after the last of them.
func (s *Scheduler) drain(heavy *party, shut counts) {
	ended, moved := heavy.ended(), shut.at
	for heavy.running() > 0 && time.Since(moved) < drainPatience && !shut.allMade(2) && !s.isClosed() {
		s.sleep(step)
		if now := heavy.ended(); now != ended {
			ended, moved = now, time.Now()
		}
	}
}

// adapt sets the quiet share by what the last round has shown to be needed. It rises at once, and falls by halves.
func (s *Scheduler) adapt(needed float64, drain time.Duration) {
	if needed == 0 && s.quietShare == probeShare {
		s.everyVolume = !s.everyVolume // the CPU, or a disk, may be shared between volumes
	}
	s.quietShare = max(needed, (s.quietShare+needed)/2, probeShare)
	switch {
	case needed > wantedShare/2 && drain > shortDrain:
		s.window = max(scaleWindow(min(s.window, maxWindow), drain), 1)
	case needed > 0 && drain > shortDrain/4:
	case s.window < maxWindow:
		s.window *= 2
	default:
		s.window = unlimited
	}
}

// scaleWindow returns the window that would have drained within shortDrain.
func scaleWindow(window int, drain time.Duration) int {
	return int(time.Duration(window) * shortDrain / drain)
}

// counts are the calls that some parties had finished at one moment.
type counts struct {
	at      time.Time
	parties []*party
	ended   []uint64
}

func readCounts(parties []*party) counts {
	c := counts{at: time.Now(), parties: parties, ended: make([]uint64, len(parties))}
	for i, p := range parties {
		c.ended[i] = p.ended()
	}
	return c
}

// allMade reports whether each party has finished so many calls since.
func (c counts) allMade(calls uint64) bool {
	for i, p := range c.parties {
		if p.ended()-c.ended[i] < calls {
			return false
		}
	}
	return true
}

// awaitsSample reports whether a party is at work, and has finished too few calls since to tell its rate.
func (c counts) awaitsSample() bool {
	for i, p := range c.parties {
		if p.ended()-c.ended[i] < enoughCalls && p.running() > 0 {
			return true
		}
	}
	return false
}

// neededShare returns the part of the time that must be quiet for each light user to keep wantedShare.
func neededShare(opened, drained, end counts) (share float64) {
	for i := range end.ended {
		calls := end.ended[i] - drained.ended[i]
		quiet := float64(calls) / end.at.Sub(drained.at).Seconds()
		busy := float64(drained.ended[i]-opened.ended[i]) / drained.at.Sub(opened.at).Seconds()
		if calls >= enoughCalls && busy < wantedShare*quiet {
			share = max(share, (wantedShare*quiet-busy)/(quiet-busy))
		}
	}
	return share
}
