package oncrpc

import (
	"net/netip"
	"sync"
)

// cappedCalls are the [Procedure.Cached] calls that wait for a cap. The reply cache does not
// know them yet. If one copy of such a call were told to try again while another still waits,
// the client would call anew with another XID, and both would run.
type cappedCalls struct {
	mu      sync.Mutex
	waiting map[cappedKey]*exchange
}

type cappedKey struct {
	callKey
	addr netip.Addr
}

func (x *exchange) cappedKey() cappedKey { return cappedKey{x.key, x.call.Peer.Addr()} }

// add reports false if a copy of the call waits on the same connection, whose reply will do
// for both. A copy on another connection, which the client has left, gives way.
func (c *cappedCalls) add(x *exchange) bool {
	x.key = x.session.replies.cache.keyOf(&x.call)
	c.mu.Lock()
	defer c.mu.Unlock()
	if earlier := c.waiting[x.cappedKey()]; earlier != nil && earlier.session == x.session {
		return false
	}
	if c.waiting == nil {
		c.waiting = map[cappedKey]*exchange{}
	}
	c.waiting[x.cappedKey()], x.listed = x, true
	return true
}

// remove reports false if the call has given way to a later copy.
func (c *cappedCalls) remove(x *exchange) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.waiting[x.cappedKey()] != x {
		return false
	}
	delete(c.waiting, x.cappedKey())
	return true
}
