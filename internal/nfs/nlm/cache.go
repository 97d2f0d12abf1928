package nlm

import (
	"hash/maphash"
	"net/netip"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	cacheSize = 4096
	cacheLife = 2 * time.Minute
)

// A statusCache remembers how the latest calls ended. Running one again is harmless only
// until its owner's next: a late UNLOCK would free a newer lock, and a late LOCK
// would take one that nobody frees.
//
// [oncrpc.Procedure.Cached] will not do. It would also repeat "try again" to a call
// that was put off, and would not send a one-way message's results again.
type statusCache struct {
	seed  maphash.Seed
	known *lru.Cache[callKey, outcome]
}

type callKey struct {
	peer, local netip.AddrPort
	xid         oncrpc.XID
	procedure   oncrpc.ProcedureNumber
	args        uint64 // their hash
}

type outcome struct {
	status status
	at     time.Time
}

func newStatusCache() statusCache {
	known, _ := lru.New[callKey, outcome](cacheSize) // it fails only for a size below 1
	return statusCache{maphash.MakeSeed(), known}
}

func (c statusCache) key(r *request) callKey {
	return callKey{r.call.Peer, r.call.Local, r.call.XID, r.call.Procedure, maphash.Comparable(c.seed, r.args)}
}

func (c statusCache) find(r *request) (status, bool) {
	o, ok := c.known.Peek(c.key(r))
	return o.status, ok && time.Since(o.at) < cacheLife
}

// keep leaves out what changes nothing and what is to be tried again. It also
// leaves out clients without an export, who could push out everything else.
func (c statusCache) keep(r *request, s status) {
	if r.admitted() && r.procedure() != procTest && s != deniedGracePeriod {
		c.known.Add(c.key(r), outcome{s, time.Now()})
	}
}
