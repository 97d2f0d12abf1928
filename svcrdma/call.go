package svcrdma

import (
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/convoy"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// A call carries one message at a time from its receive to its reply. At any
// moment it is free, parked, or in the hands of one goroutine.
type call struct {
	conn *conn
	id   backend.RequestID // its index in conn.calls, and the ID of its chains
	send area
	// These are k.resume and k.resumeInConvoy, kept so that a hand-off allocates nothing.
	work, convoyWork func()

	*draft // nil once the reply is queued
	region *frmr.Region
	chain  []backend.WorkRequest

	parked parking // guarded by conn.mu
}

// A draft is what a call needs only until its reply is queued. Calls that run one
// after the other share one, which so stays in the CPU's cache.
type draft struct {
	exchange *oncrpc.Exchange
	message  received
	header   rpcrdma.Header // of the call, then turned into that of the reply
	plan     chunk.Plan
	layout   layout
	stage    stage
	mayBlock bool // the call is not on the goroutine that polls
}

// A stage is what a call does next.
type stage uint8

const (
	borrowing stage = iota
	pullingMessage
	pullingArgument
	executing
)

// An area is registered memory.
type area struct {
	bytes []byte
	span  backend.Span
}

func (a area) slice(offset, length int) area {
	return area{
		a.bytes[offset : offset+length : offset+length],
		backend.Span{Key: a.span.Key, Addr: a.span.Addr + uint64(offset), Length: uint32(length)},
	}
}

// handOff moves the call to a goroutine that may block.
func (k *call) handOff(next stage) {
	c := k.conn
	k.stage = next
	if next != executing || !c.convoy.Add(convoy.Key(k.exchange.Serial()), k.convoyWork) {
		c.workers.Add(1)
		go k.work()
	}
}

func (k *call) resumeInConvoy() {
	c, large := k.conn, k.layout.size() > inlineLimit
	if k.proceed(); large {
		c.advance() // the next call takes too long for the reply to wait
	}
}

func (k *call) resume() {
	c := k.conn
	defer c.workers.Done()
	defer c.advance()
	k.proceed()
}

// proceed runs the call's next stage, and leaves it to the caller to post.
func (k *call) proceed() {
	defer k.contain()
	k.mayBlock = true
	if k.stage == borrowing {
		k.borrow()
	} else {
		k.execute()
	}
}

// contain keeps a panic in one call from costing more than its connection.
func (k *call) contain() {
	if cause := recover(); cause != nil {
		c := k.conn
		c.server.panicked(c.origin.Peer.Addr(), cause)
		c.fail(fmt.Errorf("panic: %v", cause))
	}
}
