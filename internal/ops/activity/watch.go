package activity

import (
	"fmt"
	"net/netip"
	"slices"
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
}

// Watch starts a watch, which the caller closes.
func (m *Meter) Watch(names Names) (*Watch, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var watches []*Watch
	if old := m.watches.Load(); old != nil {
		watches = slices.Clip(*old)
	}
	if len(watches) == maxWatches {
		return nil, fmt.Errorf("the server is being watched %d times already; end one of those", maxWatches)
	}
	w := &Watch{meter: m, names: names, since: m.clock()}
	m.watches.Store(new(append(watches, w)))
	return w, nil
}

// Close ends the watch. Call it once.
func (w *Watch) Close() {
	m := w.meter
	m.mu.Lock()
	defer m.mu.Unlock()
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
	addr      netip.Addr
	export    localfs.ExportID // 0 if there is none
	uid       oncrpc.UID
	procedure uint16
	transport oncrpc.Transport
	anonymous bool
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
}

func (s *watchShard) record(p *procedure, call *oncrpc.Call, handle []byte, status nfsproto.Status, this *callSum) {
	var export localfs.ExportID
	s.mu.Lock()
	if s.files == nil {
		s.files, s.index = new(fileTable), make(map[flowKey]int)
	}
	if namesExport(status) {
		if file := s.files.find(handle); file != nil {
			export = file.handle.Export()
			file.add(this)
			file.served = file.served || status == nfsproto.OK || status == nfsproto.ErrNoEnt
		}
	}
	anonymous := call.Cred.Flavor != oncrpc.AuthSys
	// Comparing in place costs a fraction of building a key.
	f := s.latest
	if f == nil || f.procedure != p.index || f.uid != call.Cred.UID || f.export != export ||
		f.addr != call.Peer.Addr() || f.transport != call.Transport || f.anonymous != anonymous {
		f = s.flow(flowKey{call.Peer.Addr(), export, call.Cred.UID, p.index, call.Transport, anonymous}, call.Cred.Machine)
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
		f := flow{flowKey: key}
		f.machineSize = uint8(copy(f.machine[:], machine))
		s.flows, s.index[key] = append(s.flows, f), i
	}
	return &s.flows[i]
}

// take empties the shard. It appends its flows, and adds the rest to files and overflow.
func (s *watchShard) take(flows []flow, files grouping[localfs.Handle], overflow *callSum) []flow {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.files != nil {
		s.files.take(files)
	}
	flows = append(flows, s.flows...)
	overflow.add(&s.overflow)
	s.flows, s.latest, s.overflow = s.flows[:0], nil, callSum{}
	clear(s.index)
	return flows
}
