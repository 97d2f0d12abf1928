package svcrdma

import (
	"sync/atomic"
)

// receivesFor adds a spare receive for each credit. When a signal makes a Linux
// client abandon a call, it reuses the credit although the call is still running
// here, and one killed process can have had the whole window. A message in a spare
// receive waits in the backlog, so it needs no send buffer of its own.
// The replies to callbacks use spare receives too (RFC 8167, 4.3).
func receivesFor(credits int) int { return 2 * credits }

// A grant is the credits that a connection's replies have given so far. It starts
// low and rises to the connection's limit, so that replies never outnumber the
// receives of a Linux client. On a card, one that did would end the connection.
//
// That client has seven receives left after the first reply. It opens its window
// to a new grant before it posts more, and does so only when it has none beyond the
// grant; it then has seven beyond it. Each reply uses up one of those seven, and
// another if it raises the grant. So of four replies only three may raise it.
type grant struct {
	current atomic.Int32 // written with conn.mu held
	replies int          // while it rises; conn.mu guards it
}

const (
	firstGrant = 7
	// grantCycle is the number of replies between two postings of the client.
	grantCycle = 4
)

// credits is what the client may use. It has one before any reply (RFC 8166, 3.3.3).
func (g *grant) credits() int { return max(1, int(g.current.Load())) }

// next returns the grant for a reply. Replies must be sent in the order of the calls to it.
func (g *grant) next(limit int) uint32 {
	if g.credits() < limit {
		g.current.Store(int32(min(limit, firstGrant+g.replies*(grantCycle-1)/grantCycle)))
		g.replies++
	}
	return uint32(g.credits())
}
