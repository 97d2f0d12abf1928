package svcrdma

import (
	"errors"
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
)

// inlineLimit is the most memory that a call may work on while it holds up the
// connection's other calls. Copying that much takes about as long as a hand-off.
const inlineLimit = 32 << 10

var errRestricted = errors.New("the address is lent no memory for a long call")

// Inline implements [rpc.Transfer].
func (k *call) Inline() (rpc.Buffers, bool) {
	if k.layout.argument > 0 || k.layout.size() > inlineLimit || !k.tryBorrow(bufpool.Ordinary) {
		return rpc.Buffers{}, false
	}
	return k.buffers(), true
}

// Skip implements [rpc.Transfer]. A long call keeps its region, where its message is.
func (k *call) Skip() rpc.Buffers {
	if k.plan.Message == nil {
		k.releaseRegion()
		k.layout = layout{}
	}
	return k.buffers()
}

// Fetch gets the call's region, and pulls. Overload shows as a wait here, during which
// the call keeps its credit, so that the client slows down.
func (k *call) Fetch(priority bufpool.Priority, on rpc.Goroutine) {
	if k.tryBorrow(priority) {
		k.pull(on)
	} else {
		go k.borrow(priority)
	}
}

func (k *call) tryBorrow(priority bufpool.Priority) bool {
	c, size := k.conn, k.layout.size()
	if k.region == nil && size > 0 && c.admission == rpc.Admitted {
		k.region = c.account.TryGetAs(size, priority)
	}
	return k.region != nil || size == 0
}

func (k *call) borrow(priority bufpool.Priority) {
	c := k.conn
	var err error
	switch {
	case c.admission == rpc.Admitted:
		if k.region, err = c.account.GetAs(c.ctx, k.layout.size(), priority); err == nil {
			k.pull(rpc.Own)
			return
		}
		if c.ctx.Err() == nil {
			c.fail(fmt.Errorf("no memory for a call of %d bytes: %w", k.layout.size(), err))
		}
		k.drop(rpc.Own)
	case c.readmit():
		k.drop(rpc.Own) // the client sends the call again, on a connection with its new rights
	case !k.started:
		k.refuse(errRestricted, rpc.Own)
	default:
		k.exchange.Deny()
		k.exchange.Run(k.Skip(), rpc.Own)
	}
}

// pull parks the call until its next Read chunk lies in its region, if it has one.
func (k *call) pull(on rpc.Goroutine) {
	switch {
	case !k.started:
		k.chain = k.region.Prepare(k.chain[:0], k.id, k.layout.messageAt(), k.plan.Message)
	case k.layout.argument > 0:
		k.chain = k.region.Prepare(k.chain[:0], k.id, 0, k.plan.Argument.Segments)
	default:
		k.run(on)
		return
	}
	k.conn.park(k, pullChain, on)
}

// pulled continues after a bundle has succeeded. It never blocks.
func (k *call) pulled() {
	k.region.Complete(backend.StatusOK)
	k.conn.count.readChunks.Add(1)
	if k.started {
		k.run(rpc.Receiver)
	} else {
		k.start(k.part(k.layout.messageAt(), k.layout.message).bytes)
	}
}

func (k *call) run(on rpc.Goroutine) {
	if on == rpc.Receiver && k.layout.size() > inlineLimit {
		on = rpc.Foreign
	}
	k.exchange.Run(k.buffers(), on)
}
