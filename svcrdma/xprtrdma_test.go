package svcrdma_test

import (
	"errors"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// receiveBatch is how many receives Linux posts beyond those that it needs.
const receiveBatch = 7

// An xprtrdma is a peer that spends credits and posts receives as the client of
// Linux 6.12 does. Its provider is as strict as a card that may not retry: a Send
// that finds no receive, at either end, cuts the connection.
type xprtrdma struct {
	*peer
	unposted []backend.RequestID
	// receives counts those that are posted, or hold a reply that is not handled yet.
	receives int
	// window is the latest grant, and used the calls that hold a credit of it.
	window, used int
	arrived      []*message // in order, and not handled yet
	abandoned    map[rpcrdma.XID]bool
	grants       []int // of the handled replies
}

func (r *rig) dialXprtrdma() *xprtrdma {
	r.Helper()
	const first = 1 + receiveBatch
	p, err := r.connect(first, linux.RecvSize, backend.Params{PrivateData: linux.Append(nil), IRD: 16})
	if err != nil {
		r.Fatal(err)
	}
	x := &xprtrdma{peer: p, receives: first, window: 1, abandoned: make(map[rpcrdma.XID]bool)}
	p.consumed = func(id backend.RequestID) { x.unposted = append(x.unposted, id) }
	for id := backend.RequestID(first); id < peerReceives; id++ {
		p.consumed(id)
	}
	return x
}

// fillWindow sends as many of the calls as it has credits for, and returns the others.
func (x *xprtrdma) fillWindow(calls []call) []call {
	for ; x.used < x.window && len(calls) > 0; x.used++ {
		x.start(calls[0])
		calls = calls[1:]
	}
	return calls
}

// abandonCalls does what a fatal signal does to the callers: their credits are
// free again, and the server is not told.
func (x *xprtrdma) abandonCalls() {
	for xid := range x.pending {
		x.abandoned[xid] = true
	}
	x.used = 0
}

// awaitReply lets the next reply land in a receive.
func (x *xprtrdma) awaitReply() {
	x.Helper()
	a, err := x.next()
	if errors.Is(err, backend.ErrClosed) {
		x.Fatalf("cut with %d receives for %d calls, after the grants %v: %v", x.receives, x.used, x.grants, err)
	}
	if err != nil && a.Type != rpcrdma.TypeError {
		x.Fatal(err)
	}
	x.arrived = append(x.arrived, a.message)
}

// completeCall is the first half of Linux's reply handler. It takes the oldest
// reply, opens the window to its grant, and frees its call's credit.
func (x *xprtrdma) completeCall() {
	m := x.arrived[0]
	x.arrived, x.grants = x.arrived[1:], append(x.grants, int(m.Credits))
	x.receives--
	if !x.abandoned[m.XID] {
		x.window = int(m.Credits)
		x.used--
	}
}

// postReceives is the second half. It posts only once no receive is left beyond the grant.
func (x *xprtrdma) postReceives() {
	grant := x.grants[len(x.grants)-1]
	if x.receives > grant {
		return
	}
	for ; x.receives < grant+receiveBatch; x.receives++ {
		x.repost(x.unposted[0])
		x.unposted = x.unposted[1:]
	}
}

// run makes the calls with the worst timing that Linux can have. Between the two
// halves of each reply's handling, other CPUs fill the window and every reply arrives.
func (x *xprtrdma) run(calls []call) {
	x.Helper()
	exchange := func() {
		for calls = x.fillWindow(calls); len(x.pending) > 0; {
			x.awaitReply()
		}
	}
	for exchange(); len(x.arrived) > 0; {
		x.completeCall()
		exchange()
		x.postReceives()
	}
}
