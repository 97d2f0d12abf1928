package nfs4

import (
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// resultHeadSize is an opcode and a status.
	resultHeadSize = 2 * xdr.Unit
	// unplannedRoom is for each operation behind a bulk argument. It holds a GETATTR.
	unplannedRoom = 320
)

// planning is what a COMPOUND learns from its arguments, before it has its turn or its data.
type planning struct {
	head  nfs4proto.CompoundHead
	in    xdr.Codec
	steps []decoded
	// split is the step whose bulk item is yet to come. It and those behind it are parsed then.
	split    nfs4proto.BulkArgs
	item     *[]byte
	bulkSize uint32

	plan oncrpc.Plan
	// room counts the results, and moves to the tail once a step has the bulk result.
	room *int
	// bulkStep is the index of that step, or 0.
	bulkStep int
	// use is what the call does with its first file, and stepUse the part of the step that is being planned.
	use, stepUse localfs.Use
	// needsWorker says that a step cannot be answered from memory.
	needsWorker bool
	// node is as far as the look-ups can be followed through the pseudo filesystem.
	node *export.Node
	// digest sums up what the call does.
	digest nfs4state.Digest
}

// A decoded is an operation of the call. It has no step if the table has none.
type decoded struct {
	code nfs4proto.Opcode
	step step
}

func (d decoded) changes() bool { return operations[d.code].changes }

// Plan parses the operations up to a bulk argument, and checks the export of the first handle.
func (c *compound) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	c.call = call
	c.planning = planning{in: xdr.Decoding(call.Args), steps: c.steps[:0], use: localfs.Inspecting}
	if c.head.XDR(&c.in); c.in.Decoder.Err() != nil {
		return oncrpc.Plan{}, oncrpc.GarbageArgs
	}
	c.room = &c.plan.Room.Results
	*c.room = 2*xdr.Unit + xdr.OpaqueSize(len(c.head.Tag))
	if !slices.Contains(c.cfg.Minors, c.head.Minor) {
		c.plan.Inline = true
		return c.plan, nil
	}
	c.decode(true)
	if c.split != nil {
		*c.room += (int(c.wanted()) - len(c.steps)) * unplannedRoom
	}
	c.plan.Room.Results, c.plan.Room.Tail = min(c.plan.Room.Results, nfs4state.MaxMessage), min(c.plan.Room.Tail, nfs4state.MaxMessage)
	if c.onlyReturnsDelegation() {
		c.plan.Share.Counted = false // another user may be waiting for it
	}
	if !c.needsWorker && c.split == nil {
		c.plan.Cache = c
	}
	return c.plan, nil
}

// onlyReturnsDelegation reports whether the call gives one back, and does no other work.
func (p *planning) onlyReturnsDelegation() bool {
	returns := false
	for _, d := range p.steps {
		if d.code == nfs4proto.OpDelegReturn {
			returns = true
		} else if d.code != nfs4proto.OpSequence && d.code != nfs4proto.OpPutFH && d.code != nfs4proto.OpGetattr {
			return false
		}
	}
	return returns
}

// wanted returns how many operations are worth parsing. With more, the first already fails.
func (p *planning) wanted() uint32 {
	if p.head.Count > nfs4state.MaxOperations {
		return 1
	}
	return p.head.Count
}

// decode parses operations, up to one that cannot run. While planning, it also stops
// at the length of a bulk item.
func (c *compound) decode(planning bool) {
	for uint32(len(c.steps)) < c.wanted() && c.in.Decoder.Err() == nil {
		code := nfs4proto.Opcode(c.in.Decoder.Uint32())
		if !code.In(c.head.Minor) || operations[code] == nil {
			c.steps = append(c.steps, decoded{code: code})
			*c.room += resultHeadSize
			c.head.Count = min(c.head.Count, uint32(len(c.steps)))
			return
		}
		s := c.pool.get(code)
		c.steps = append(c.steps, decoded{code, s})
		args := s.reset()
		if bulk, ok := args.(nfs4proto.BulkArgs); ok && planning {
			c.decodeHead(bulk)
		} else {
			args.XDR(&c.in)
		}
		if planning && c.in.Decoder.Err() == nil {
			c.planStep(code, s)
		}
		if c.split != nil {
			return
		}
	}
}

func (c *compound) decodeHead(args nfs4proto.BulkArgs) {
	item := args.Head(&c.in)
	if item == nil {
		args.Tail(&c.in)
		return
	}
	if c.bulkSize = c.in.Decoder.Uint32(); c.in.Decoder.Err() == nil {
		c.split, c.item, c.plan.BulkAt = args, item, c.in.Decoder.Offset()
	}
}

// decodeRest parses what follows the bulk item, now that the transport has fetched that.
func (c *compound) decodeRest() {
	if args := c.split; args != nil {
		*c.item, c.in, c.split = c.call.Bulk, xdr.Decoding(c.call.Tail), nil
		args.Tail(&c.in)
		c.decode(false)
	}
}

func (c *compound) planStep(code nfs4proto.Opcode, s step) {
	op := operations[code]
	c.mix(uint64(code))
	*c.room += resultHeadSize + op.results
	c.needsWorker, c.stepUse = c.needsWorker || !op.fromMemory, op.use
	s.plan(c)
	switch use := c.stepUse; {
	case use == localfs.Inspecting, use == c.use:
	case c.use == localfs.Inspecting, c.use == localfs.Asking && use != localfs.Changing:
		c.use = use
	case use != localfs.Asking:
		c.use = localfs.Changing
	}
}

// mix adds to the digest, as FNV-1a would a byte.
func (p *planning) mix(v uint64) { p.digest = (p.digest ^ nfs4state.Digest(v)) * 1099511628211 }

// planBulkResult gives the step that is being planned the call's one bulk result, of at
// most size bytes. If an earlier step has that, its bytes go with the other results.
func (c *compound) planBulkResult(size int) {
	if c.bulkStep != 0 {
		*c.room += xdr.Roundup(size)
		return
	}
	c.bulkStep, c.plan.Room.Bulk, c.room = len(c.steps)-1, size, &c.plan.Room.Tail
}

// Go implements [oncrpc.Worker].
func (c *compound) Go(run func()) bool {
	first := c.accesses.first()
	return c.cfg.Policy.FS().Go(&first.Call, &first.Handle, c.use, run)
}

// Release implements [oncrpc.Task].
func (c *compound) Release() {
	for _, d := range c.steps {
		if d.step != nil {
			c.pool.put(d.code, d.step)
		}
	}
	c.accesses.reset()
	c.steps, c.call, c.session = c.steps[:0], nil, nil
}
