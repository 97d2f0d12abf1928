// Package activity counts what the RPC programs do, by wrapping their handlers.
//
// Calls, bytes and errors are counted exactly, in shards that are chosen by
// connection. Latencies are sampled, since reading the clock can cost more than a
// call. Clients, users, exports and files are told apart only while a [Watch] is
// open, or for a [Usage]. Counting allocates nothing, and all memory is bounded.
//
// Only calls that reach a handler are seen: not those that RPC refuses, nor
// those that are answered from the reply cache.
package activity

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	shardBits  = 5
	shardCount = 1 << shardBits
	// transportCount covers the values of oncrpc.Transport, less one.
	transportCount = int(oncrpc.RDMA)
	// nfsProgram is the name of all versions of NFS.
	nfsProgram = "nfs"
)

// A Meter counts calls. Its methods are safe for concurrent use.
type Meter struct {
	clock func() time.Duration

	mu         sync.Mutex
	procedures []*procedure
	operations []*procedure // of NFSv4
	watchers   int
	// watches is replaced under mu, and is nil while there are none.
	watches atomic.Pointer[[]*Watch]
}

// NewMeter returns a meter that has no programs yet.
func NewMeter() *Meter {
	start := time.Now()
	return &Meter{clock: func() time.Duration { return time.Since(start) }}
}

// A shape says what the meter can read from a procedure's messages.
type shape struct {
	handle bool // the arguments start with a file handle
	status bool // the results start with a status of NFS or MOUNT
	reads  bool // the results end with the number of bytes read
	writes bool // the bulk argument is written to a file
}

func shapeOf(program oncrpc.ProgramNumber, version oncrpc.Version, number oncrpc.ProcedureNumber) shape {
	switch {
	case number == nfsproto.ProcNull, program == nfsproto.Program && version != nfsproto.Version:
	case program == nfsproto.Program:
		return shape{handle: true, status: true, reads: number == nfsproto.ProcRead, writes: number == nfsproto.ProcWrite}
	case program == nfsproto.ACLProgram:
		return shape{handle: true, status: true}
	case program == nfsproto.MountProgram:
		return shape{status: number == nfsproto.MountProcMnt}
	}
	return shape{}
}

// A procedure is the counts of one procedure.
type procedure struct {
	meter         *Meter
	index         uint16 // in meter.procedures
	program, name string
	version       string // only of NFS
	shape
	// by is indexed by transport less one. An entry is made by its first call.
	by [transportCount]atomic.Pointer[series]
}

// A series is the counts of a procedure on a transport.
type series struct {
	shards  [shardCount]seriesShard
	latency histogram
	errors  map[nfsproto.Status]*atomic.Uint64 // has the keys of faults, and never changes
}

// A seriesShard is one shard of a series. It is padded to a cache line, so that cores do
// not contend for it.
type seriesShard struct {
	calls, read, written atomic.Uint64
	sampler              sampler
	_                    [24]byte
}

// Wrap returns programs that do what the given ones do, and are counted.
// Versions of one program share their counts, except those of NFS. Its COMPOUND is
// left to [Meter.Compounds].
func (m *Meter) Wrap(programs ...oncrpc.Program) []oncrpc.Program {
	m.mu.Lock()
	defer m.mu.Unlock()
	programs = slices.Clone(programs)
	for i := range programs {
		program := &programs[i]
		program.Procedures = slices.Clone(program.Procedures)
		name, version := program.Name, ""
		if program.Number == nfsproto.Program {
			name, version = nfsProgram, strconv.Itoa(int(program.Version))
		}
		for number, declared := range program.Procedures {
			newTask := declared.Tasks()
			compound := program.Number == nfs4proto.Program && program.Version == nfs4proto.Version && number == int(nfs4proto.ProcCompound)
			if newTask == nil || compound {
				continue
			}
			p := m.procedure(name, version, declared.Name, shapeOf(program.Number, program.Version, oncrpc.ProcedureNumber(number)))
			program.Procedures[number].NewTask = func() oncrpc.Task { return &counted{procedure: p, Task: newTask()} }
		}
	}
	return programs
}

// procedure finds or adds a procedure. The caller holds m.mu.
func (m *Meter) procedure(program, version, name string, s shape) *procedure {
	for _, p := range m.procedures {
		if p.program == program && p.version == version && p.name == name {
			return p
		}
	}
	p := &procedure{meter: m, index: uint16(len(m.procedures)), program: program, version: version, name: name, shape: s}
	m.procedures = append(m.procedures, p)
	return p
}

type counted struct {
	*procedure
	oncrpc.Task
	cache   oncrpc.Cache
	refusal error // of the plan
}

func (p *counted) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	plan, err := p.Task.Plan(call)
	if p.refusal = err; err != nil {
		return oncrpc.Plan{TurnAway: err}, nil // so that it is counted
	}
	if p.cache = plan.Cache; plan.Cache != nil {
		plan.Cache = p
	}
	return plan, nil
}

func (p *counted) Answer(call *oncrpc.Call, reply *oncrpc.Reply) (answered bool) {
	_ = p.count(call, reply, func() (bool, error) {
		answered = p.cache.Answer(call, reply)
		return answered, nil
	})
	return answered
}

func (p *counted) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	return p.count(call, reply, func() (bool, error) {
		if p.refusal != nil {
			return true, p.refusal
		}
		return true, p.Task.ServeRPC(call, reply)
	})
}

// count accounts for run, if that answers the call.
func (p *counted) count(call *oncrpc.Call, reply *oncrpc.Reply, run func() (answered bool, err error)) error {
	s, shard := p.on(call.Transport), shardOf(call)
	c := &s.shards[shard]
	var start time.Duration
	weight := c.sampler.draw(c.calls.Load() + uint64(call.XID)<<32)
	if weight > 0 {
		start = p.meter.clock()
	}

	answered, err := run()
	if !answered || comesAgain(call) {
		return err
	}

	status, this := nfsproto.OK, callSum{Counts: Counts{Calls: 1}}
	switch results := reply.Results; {
	case err != nil && !errors.Is(err, oncrpc.ErrNoReply):
		status = statusRPC
	case err != nil, !p.status, len(results) < xdr.Unit:
	case binary.BigEndian.Uint32(results) != uint32(nfsproto.OK):
		status = nfsproto.Status(binary.BigEndian.Uint32(results))
	case p.reads: // reply.Bulk is empty when the data is spliced
		this.ReadBytes = uint64(binary.BigEndian.Uint32(results[len(results)-xdr.Unit:]))
	case p.writes:
		this.WrittenBytes = uint64(len(call.Bulk))
	}
	if weight > 0 {
		end := p.meter.clock()
		this.timed, this.took = weight, (end-start+call.Waited)*time.Duration(weight)
		c.sampler.adapt(end)
	}
	s.add(shard, status, &this)
	if watches := p.meter.watches.Load(); watches != nil {
		var handle []byte
		if p.handle {
			handle = nfsproto.FirstHandle(call.Args)
		}
		for _, w := range *watches {
			w.record(shard, p.procedure, call, handle, status, &this)
		}
	}
	return err
}

// comesAgain reports whether a call was left to wait in its client, for a cap. It counts once it runs.
func comesAgain(call *oncrpc.Call) bool {
	return call.TurnedAway != nil && errors.Is(call.TurnedAway, caps.ErrComeBack)
}

// shardOf spreads connections by their ports alone, which clients choose at random.
func shardOf(call *oncrpc.Call) int { return spread(uint64(call.Peer.Port()), shardBits) }

// add counts one call, and notes in it whether it failed.
func (s *series) add(shard int, status nfsproto.Status, this *callSum) {
	c := &s.shards[shard]
	c.calls.Add(1)
	if this.ReadBytes > 0 {
		c.read.Add(this.ReadBytes)
	}
	if this.WrittenBytes > 0 {
		c.written.Add(this.WrittenBytes)
	}
	if status != nfsproto.OK {
		this.Errors = 1
		s.fail(status)
	}
	if this.timed > 0 {
		s.latency.add(this.took/time.Duration(this.timed), this.timed)
	}
}

func (s *series) fail(status nfsproto.Status) { cmp.Or(s.errors[status], s.errors[statusOther]).Add(1) }

func (p *procedure) on(t oncrpc.Transport) *series {
	if s := p.by[t-1].Load(); s != nil {
		return s
	}
	return p.firstCall(t)
}

func (p *procedure) firstCall(t oncrpc.Transport) *series {
	s := &series{errors: map[nfsproto.Status]*atomic.Uint64{}}
	for status := range faults {
		s.errors[status] = new(atomic.Uint64)
	}
	p.by[t-1].CompareAndSwap(nil, s)
	return p.by[t-1].Load()
}

// golden is 2⁶⁴ divided by the golden ratio.
const golden = 0x9e3779b97f4a7c15

// spread is Fibonacci hashing, to a number of the given bits.
func spread(n uint64, bits int) int { return int(n * golden >> (64 - bits)) }

func (m *Meter) all() []*procedure {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clip(m.procedures)
}
