package activity

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	// maxNamed is how many clients, and how many users, have totals of their own.
	maxNamed = 32
	// maxRanked is how many of each are remembered, to tell who the busiest are.
	maxRanked = 4096
	// halfLife is how soon past load stops counting for that.
	halfLife = time.Minute
	// others names the sum of the rest.
	others = "other"
)

// UsageTotals are counts that only grow, by name. They have no latencies.
type UsageTotals struct {
	// Exports are by path.
	Exports map[string]Counts
	// Clients are by address, and Users by uid or "anonymous". Each has the busiest of the
	// last minutes, counted from when they became that, and all other calls as "other".
	Clients, Users map[string]Counts
}

// Usage adds up the calls of each export, and of the busiest clients and users. It is safe for concurrent use.
type Usage struct {
	mu             sync.Mutex
	watch          *Watch
	exports        grouping[localfs.ExportID]
	clients, users ranking
}

// Usage starts counting, for as long as the meter does. exportPath is as [Names.Export].
func (m *Meter) Usage(exportPath func(localfs.ExportID) string) *Usage {
	m.mu.Lock()
	defer m.mu.Unlock()
	return &Usage{watch: m.addWatch(Names{Export: exportPath}, true), exports: grouping[localfs.ExportID]{}}
}

// Totals returns the counts up to now.
func (u *Usage) Totals() UsageTotals {
	u.mu.Lock()
	defer u.mu.Unlock()
	w := u.watch
	var flows []flow
	var unlisted callSum
	for i := range w.shards {
		flows = w.shards[i].takeFlows(flows, &unlisted)
	}
	clients, users := grouping[string]{}, grouping[string]{}
	for i := range flows {
		f, name := &flows[i], "anonymous"
		if !f.anonymous {
			name = strconv.FormatUint(uint64(f.uid), 10)
		}
		u.exports.add(f.export, &f.callSum)
		clients.add(f.addr.String(), &f.callSum)
		users.add(name, &f.callSum)
	}
	now := w.meter.clock()
	decay := math.Exp2(-float64(now-w.since) / float64(halfLife))
	w.since = now

	totals := UsageTotals{Exports: map[string]Counts{}, Clients: u.clients.add(clients, &unlisted, decay), Users: u.users.add(users, &unlisted, decay)}
	for id, sum := range u.exports {
		if path := w.names.Export(id); path != "" {
			totals.Exports[Printable(path)] = sum.Counts
		} else {
			delete(u.exports, id)
		}
	}
	return totals
}

// A ranking keeps totals for the names that have lately been the busiest.
type ranking struct {
	load  map[string]float64
	named grouping[string]
	rest  callSum
}

// add takes the calls of an interval, after which earlier load counts decay times as much.
func (r *ranking) add(calls grouping[string], unlisted *callSum, decay float64) map[string]Counts {
	if r.load == nil {
		r.load, r.named = map[string]float64{}, grouping[string]{}
	}
	for name := range r.load {
		r.load[name] *= decay
	}
	for name, sum := range calls {
		r.load[name] += float64(sum.load())
	}
	busiest := slices.SortedFunc(maps.Keys(r.load), func(a, b string) int { return cmp.Or(cmp.Compare(r.load[b], r.load[a]), strings.Compare(a, b)) })
	for place, name := range busiest {
		sum := cmp.Or(calls[name], new(callSum))
		if place < maxNamed {
			r.named.add(name, sum)
			continue
		}
		r.rest.add(sum)
		if delete(r.named, name); place >= maxRanked {
			delete(r.load, name)
		}
	}
	r.rest.add(unlisted)

	totals := map[string]Counts{others: r.rest.Counts}
	for name, sum := range r.named {
		totals[name] = sum.Counts
	}
	return totals
}
