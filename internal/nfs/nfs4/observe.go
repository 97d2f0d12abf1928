package nfs4

import (
	"encoding/binary"
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// An Observer is told what one COMPOUND at a time does. It must not block.
type Observer interface {
	// Begin starts an attempt at a call. Only an attempt that reaches End counts: a hurried
	// one may be given up, and a retransmission gets the reply that its slot has kept.
	Begin(*oncrpc.Call)
	// Step follows each operation. The outcome is valid until it returns.
	Step(*Outcome)
	// End says that the call is answered: with a status, or by RPC with err.
	End(call *oncrpc.Call, minor nfs4proto.Minor, status nfs4proto.Status, err error)
}

// An Outcome is what one operation did.
type Outcome struct {
	Code   nfs4proto.Opcode
	Status nfs4proto.Status
	// File was the current one before it ran. It is zero in the pseudo filesystem.
	File localfs.Handle
	// Bytes is the data that a READ or a WRITE moved.
	Bytes uint32
}

// observation is a compound's part in that.
type observation struct {
	observer Observer // nil if there is none
	outcome  Outcome
	replayed bool
}

func newCompound(cfg *Config) *compound {
	c := &compound{cfg: cfg}
	if cfg.NewObserver != nil {
		c.observer = cfg.NewObserver()
	}
	return c
}

// runObserved is [compound.run], and tells the observer.
func (c *compound) runObserved(reply *oncrpc.Reply, hurried bool) error {
	if c.observer == nil {
		return c.run(reply, hurried)
	}
	c.replayed = false
	c.observer.Begin(c.call)
	err := c.run(reply, hurried)
	switch {
	case err == nil && !c.replayed:
		c.observer.End(c.call, c.head.Minor, nfs4proto.Status(binary.BigEndian.Uint32(reply.Results)), nil)
	case err != nil && !errors.Is(err, errWouldWait):
		c.observer.End(c.call, c.head.Minor, nfs4proto.OK, err)
	}
	return err
}

// runObservedStep is [compound.runStep], and tells the observer.
func (c *compound) runObservedStep(d decoded) (nfs4proto.Status, error) {
	if c.observer == nil {
		return c.runStep(d)
	}
	c.outcome = Outcome{Code: d.code, File: c.current.handle}
	start, wasInTail := len(c.out.Out)+resultHeadSize, c.inTail
	status, err := c.runStep(d)
	if err != nil {
		c.replayed = errors.Is(err, errReplayed)
		return status, err
	}
	results := c.out.Out
	if c.inTail != wasInTail {
		results = c.reply.Results
	}
	switch c.outcome.Status = status; {
	case status != nfs4proto.OK:
	case d.code == nfs4proto.OpWrite:
		c.outcome.Bytes = binary.BigEndian.Uint32(results[start:])
	case d.code == nfs4proto.OpRead: // its count follows the flag for the end of the file
		c.outcome.Bytes = binary.BigEndian.Uint32(results[start+xdr.Unit:])
	}
	c.observer.Step(&c.outcome)
	return status, nil
}
