package fairshare

import (
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bulkhead"
)

const (
	// heavyDepth is how many calls at once make a party heavy.
	heavyDepth = 4
	// seemingDepth is what a single call at a time can look like, since the next may
	// arrive before the last has ended here.
	seemingDepth = 2
	// maxLightConns is the most that a Linux client spreads one call at a time over.
	maxLightConns = 16
	// maxLightHosts is how many hosts a user can be busy on before all of them are heavy.
	maxLightHosts = 8
	// hungAfter is how long none of a flow's calls may end. It is then left to the bulkhead,
	// which turns the calls to a hung disk away.
	hungAfter = 3 * time.Second
)

type partyKey struct {
	addr netip.Addr
	user UID
}

// A party is one user on one host.
type party struct {
	flows []*flow
	// excess is the calls that its flows had beyond seemingDepth, and outstanding those that they have now.
	excess, outstanding int
}

func (p *party) ended() (calls uint64) {
	for _, f := range p.flows {
		calls += f.ended.Load()
	}
	return calls
}

func (p *party) running() (calls int) {
	for _, f := range p.flows {
		calls += f.running()
	}
	return calls
}

func (p *party) conns() int {
	conns := map[*Conn]bool{}
	for _, f := range p.flows {
		conns[f.conn] = true
	}
	return len(conns)
}

// progress is how many calls of a flow had ended when that last changed.
type progress struct {
	ended uint64
	at    time.Time
}

// A census is who has made calls since the last one.
type census struct {
	light []*party
	heavy party // all of them together
}

// takeCensus also drops the flows that have become idle.
func (s *Scheduler) takeCensus() (c census) {
	now := time.Now()
	s.mu.Lock()
	for _, f := range s.arrived {
		s.known[f] = progress{f.ended.Load(), now}
	}
	s.arrived = nil
	s.mu.Unlock()

	parties, hosts := map[partyKey]*party{}, map[UID]int{}
	for f, last := range s.known {
		peak, ended, outstanding := int(f.peak.Swap(0)), f.ended.Load(), f.running()+int(f.queued.Load())
		if peak == 0 && outstanding == 0 {
			delete(s.known, f)
			f.listed.Store(false)
			f.conn.forget(f)
			continue
		}
		if ended != last.ended || f.running() == 0 {
			s.known[f] = progress{ended, now}
		} else if now.Sub(last.at) > hungAfter {
			continue
		}
		key := partyKey{f.conn.addr, f.User}
		if parties[key] == nil {
			parties[key] = new(party)
			hosts[f.User]++
		}
		p := parties[key]
		p.flows, p.excess, p.outstanding = append(p.flows, f), p.excess+max(peak-seemingDepth, 0), p.outstanding+outstanding
	}
	for key, p := range parties {
		if seemingDepth+p.excess < heavyDepth && p.outstanding < heavyDepth && hosts[key.user] <= maxLightHosts && p.conns() <= maxLightConns {
			c.light = append(c.light, p)
		} else {
			c.heavy.flows = append(c.heavy.flows, p.flows...)
		}
	}
	return c
}

// neighbours returns the heavy flows on the volumes that light parties use.
func (c *census) neighbours() party {
	used := map[bulkhead.Volume]bool{}
	for _, p := range c.light {
		for _, f := range p.flows {
			used[f.Volume] = true
		}
	}
	return party{flows: slices.DeleteFunc(slices.Clone(c.heavy.flows), func(f *flow) bool { return !used[f.Volume] })}
}
