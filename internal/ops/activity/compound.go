package activity

import (
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A COMPOUND of NFSv4 counts as one call of the program nfs, under the name of its main
// operation. So SEQUENCE, PUTFH, WRITE, GETATTR is a WRITE, as it would be in NFSv3. Each
// operation is also counted by itself, apart from the calls.

// compoundVersions is indexed by minor version. The first stands for any that does not exist here.
var compoundVersions = [...]string{"4", "4.1", "4.2"}

// noOperation names a call in which none ran. It is below the lowest opcode.
const noOperation nfs4proto.Opcode = 0

// compoundCounts are shared by all observers of a meter.
type compoundCounts struct {
	calls      [len(compoundVersions)][nfs4proto.OpcodeLimit + 1]*procedure
	operations [nfs4proto.OpcodeLimit + 1]*procedure
	// The samplers are not those of the series, since a call has no name until it has run.
	shards [shardCount]seriesShard
}

// Compounds returns the value for [nfs4.Config.NewObserver]. Call it once.
func (m *Meter) Compounds() func() nfs4.Observer {
	m.mu.Lock()
	defer m.mu.Unlock()
	counts := new(compoundCounts)
	for code := range nfs4proto.OpcodeLimit + 1 {
		name := code.String()
		if code == noOperation {
			name = "COMPOUND"
		}
		for minor, version := range compoundVersions {
			counts.calls[minor][code] = m.procedure(nfsProgram, version, name, shape{})
		}
		counts.operations[code] = &procedure{meter: m, program: nfsProgram, name: name}
		m.operations = append(m.operations, counts.operations[code])
	}
	return func() nfs4.Observer { return &observer{meter: m, compoundCounts: counts} }
}

// An observer collects the steps of one attempt at a call, and counts them at its end.
type observer struct {
	meter *Meter
	*compoundCounts

	shard       int
	weight      uint64 // zero unless the call is timed
	start, last time.Duration
	steps       []step
	main        nfs4proto.Opcode
	file        localfs.Handle // of the main operation
}

type step struct {
	code   nfs4proto.Opcode
	status nfs4proto.Status
	bytes  uint32
	took   time.Duration
}

func (o *observer) Begin(call *oncrpc.Call) {
	o.shard, o.steps, o.main, o.file = shardOf(call), o.steps[:0], noOperation, localfs.Handle{}
	c := &o.shards[o.shard]
	if o.weight = c.sampler.draw(c.calls.Load() + uint64(call.XID)<<32); o.weight > 0 {
		o.start = o.meter.clock()
		o.last = o.start
	}
}

func (o *observer) Step(outcome *nfs4.Outcome) {
	s := step{code: outcome.Code, status: outcome.Status, bytes: outcome.Bytes}
	if s.code < nfs4proto.OpAccess || s.code > nfs4proto.OpcodeLimit {
		s.code = nfs4proto.OpcodeLimit // which is named ILLEGAL
	}
	if o.weight > 0 {
		now := o.meter.clock()
		s.took, o.last = now-o.last, now
	}
	if o.steps = append(o.steps, s); importance(s.code) > importance(o.main) {
		o.main, o.file = s.code, outcome.File
	}
}

// importance ranks operations. A call's main one is the first of the highest rank.
func importance(code nfs4proto.Opcode) int {
	switch code {
	case noOperation:
		return 0
	case nfs4proto.OpSequence:
		return 1
	case nfs4proto.OpPutFH, nfs4proto.OpPutRootFH, nfs4proto.OpPutPubFH, nfs4proto.OpSaveFH, nfs4proto.OpRestoreFH, nfs4proto.OpGetFH:
		return 2
	case nfs4proto.OpGetattr, nfs4proto.OpVerify, nfs4proto.OpNVerify:
		return 3
	default:
		return 4
	}
}

func (o *observer) End(call *oncrpc.Call, minor nfs4proto.Minor, outcome nfs4proto.Status, err error) {
	if comesAgain(call) {
		return
	}
	this := callSum{Counts: Counts{Calls: 1}}
	for _, step := range o.steps {
		s := o.operations[step.code].on(call.Transport)
		s.shards[o.shard].calls.Add(1)
		if status := faultOf(step.status); status != nfsproto.OK {
			s.fail(status)
		}
		if o.weight > 0 {
			s.latency.add(step.took, o.weight)
		}
		if step.code == nfs4proto.OpRead {
			this.ReadBytes += uint64(step.bytes)
		} else {
			this.WrittenBytes += uint64(step.bytes)
		}
	}
	status := faultOf(outcome)
	if err != nil {
		status = statusRPC
	}
	if minor >= nfs4proto.Minor(len(compoundVersions)) {
		minor = 0
	}
	c := &o.shards[o.shard]
	if c.calls.Add(1); o.weight > 0 {
		end := o.meter.clock()
		this.timed, this.took = o.weight, (end-o.start+call.Waited)*time.Duration(o.weight)
		c.sampler.adapt(end)
	}
	p := o.calls[minor][o.main]
	p.on(call.Transport).add(o.shard, status, &this)
	if watches := o.meter.watches.Load(); watches != nil {
		for _, w := range *watches {
			w.record(o.shard, p, call, o.file.Bytes(), status, &this)
		}
	}
}

// faultOf returns OK for the statuses by which an operation answers a question with no.
func faultOf(s nfs4proto.Status) nfsproto.Status {
	if s == nfs4proto.ErrSame || s == nfs4proto.ErrNotSame || s == nfs4proto.ErrDenied {
		return nfsproto.OK
	}
	return nfsproto.Status(s)
}

// Operations lists the operations of NFSv4 that have run, once for each transport. Their
// bytes are in the totals of their calls.
func (m *Meter) Operations() []Total {
	m.mu.Lock()
	operations := m.operations
	m.mu.Unlock()
	return totalsOf(operations)
}
