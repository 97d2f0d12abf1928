package activity

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	// maxWatches is low, since each adds to the cost of a call.
	maxWatches = 8
	// maxFlows is for each shard and report. Further calls count only in the total.
	maxFlows = 2048
	// maxMachine is the longest host name of Linux.
	maxMachine = 64
)

// A Watch tells calls apart by client, user, export and file.
type Watch struct {
	meter  *Meter
	names  Names
	since  time.Duration
	shards [shardCount]watchShard
	// coarse says that procedures and files are not told apart. Such a watch is the server's own.
	coarse   bool
	gathered gathered
}

// Watch starts a watch, which the caller closes.
func (m *Meter) Watch(names Names) (*Watch, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.watchers == maxWatches {
		return nil, fmt.Errorf("the server is being watched %d times already; end one of those", maxWatches)
	}
	m.watchers++
	return m.addWatch(names, false), nil
}

// addWatch is called with m.mu held.
func (m *Meter) addWatch(names Names, coarse bool) *Watch {
	var watches []*Watch
	if old := m.watches.Load(); old != nil {
		watches = slices.Clip(*old)
	}
	w := &Watch{meter: m, names: names, since: m.clock(), coarse: coarse}
	m.watches.Store(new(append(watches, w)))
	return w
}

// Close ends the watch. Call it once.
func (w *Watch) Close() {
	m := w.meter
	m.mu.Lock()
	defer m.mu.Unlock()
	m.watchers--
	rest := slices.DeleteFunc(slices.Clone(*m.watches.Load()), func(other *Watch) bool { return other == w })
	if len(rest) == 0 {
		m.watches.Store(nil)
	} else {
		m.watches.Store(&rest)
	}
}

// A callSum is one call, or many added up. Its Latency is left to counts.
type callSum struct {
	Counts
	// timed is the weight of the samples, and took their weighted sum.
	timed uint64
	took  time.Duration
}

func (t *callSum) add(u *callSum) {
	t.Calls += u.Calls
	t.Errors += u.Errors
	t.ReadBytes += u.ReadBytes
	t.WrittenBytes += u.WrittenBytes
	t.timed += u.timed
	t.took += u.took
}

type flowKey struct {
	addr   netip.Addr
	export localfs.ExportID // 0 if there is none
	user
	procedure uint16
	transport oncrpc.Transport
}

// A user is who a call comes from, and how it shows that.
type user struct {
	uid       oncrpc.UID
	anonymous bool // uid is void
	flavor    oncrpc.Flavor
	principal string
}

func (a user) compare(b user) int {
	return cmp.Or(cmp.Compare(a.uid, b.uid), cmp.Compare(a.flavor, b.flavor), strings.Compare(a.principal, b.principal))
}

// A flow is the calls that agree in all that a report tells apart, but the file.
type flow struct {
	flowKey
	callSum
	machine     [maxMachine]byte
	machineSize uint8
}

type watchShard struct {
	mu       sync.Mutex
	flows    []flow
	index    map[flowKey]int
	latest   *flow // the one that the next call most likely belongs to
	overflow callSum
	files    *fileTable
	sample   *fileSample
}

// record counts a call in a shard.
func (w *Watch) record(shard int, p *procedure, call *oncrpc.Call, handle []byte, status nfsproto.Status, this *callSum) {
	var export localfs.ExportID
	s, procedure := &w.shards[shard], p.index
	s.mu.Lock()
	if w.coarse {
		procedure = 0
	}
	switch {
	case !namesExport(status):
	case w.coarse:
		if h, err := localfs.ParseHandle(handle); err == nil {
			export = h.Export()
		}
	default:
		if s.files == nil {
			s.files, s.sample = new(fileTable), new(fileSample)
		}
		if file := s.files.find(handle, s.sample); file != nil {
			export = file.handle.Export()
			file.add(this)
			file.served = file.served || status == nfsproto.OK || status == nfsproto.ErrNoEnt
		}
	}
	// Comparing in place costs a fraction of building a key.
	f := s.latest
	if f == nil || f.procedure != procedure || f.uid != call.Cred.UID || f.export != export ||
		f.addr != call.Peer.Addr() || f.transport != call.Transport || f.flavor != call.Cred.Flavor || f.principal != call.Cred.Name() {
		caller := user{call.Cred.UID, !call.Cred.HasUser(), call.Cred.Flavor, call.Cred.Name()}
		f = s.flow(flowKey{call.Peer.Addr(), export, caller, procedure, call.Transport}, call.Cred.Machine)
		s.latest = f
	}
	if f != nil {
		f.add(this)
	} else {
		s.overflow.add(this)
	}
	s.mu.Unlock()
}

// flow finds or adds a flow, which may move the others. It returns nil if there is no room.
func (s *watchShard) flow(key flowKey, machine []byte) *flow {
	i, ok := s.index[key]
	if !ok {
		if i = len(s.flows); i == maxFlows {
			return nil
		}
		if s.index == nil {
			s.index = make(map[flowKey]int)
		}
		f := flow{flowKey: key}
		f.machineSize = uint8(copy(f.machine[:], machine))
		s.flows, s.index[key] = append(s.flows, f), i
	}
	return &s.flows[i]
}

// takeFiles moves the shard's files to files, and its sample of the others to sampled.
func (s *watchShard) takeFiles(files, sampled grouping[localfs.Handle]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.files != nil {
		s.files.take(files)
		(*fileTable)(s.sample).take(sampled)
	}
}

// takeFlows appends the shard's flows, adds the calls that had no room there to overflow, and forgets both.
func (s *watchShard) takeFlows(flows []flow, overflow *callSum) []flow {
	s.mu.Lock()
	defer s.mu.Unlock()
	flows = append(flows, s.flows...)
	overflow.add(&s.overflow)
	s.flows, s.latest, s.overflow = s.flows[:0], nil, callSum{}
	clear(s.index)
	return flows
}
