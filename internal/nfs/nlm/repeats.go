package nlm

import (
	"hash/maphash"
	"net/netip"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	maxRepeats = 4096
	repeatLife = 2 * time.Minute
)

// repeats remembers how the latest calls ended. Running one again is harmless only
// until its owner's next: a late UNLOCK would free a newer lock, and a late LOCK
// would take one that nobody frees.
//
// The RPC layer's cache will not do. It would answer a call that has reserved a
// turn, which nobody then ends, and would not send a message's results again.
type repeats struct {
	seed  maphash.Seed
	known *lru.Cache[transmission, outcome]
}

type transmission struct {
	peer, local netip.AddrPort
	xid         oncrpc.XID
	procedure   oncrpc.ProcedureNumber
	args        uint64 // their hash
}

type outcome struct {
	status status
	at     time.Time
}

func newRepeats() repeats {
	known, _ := lru.New[transmission, outcome](maxRepeats) // it fails only for a size below 1
	return repeats{maphash.MakeSeed(), known}
}

func (rs repeats) key(r *request) transmission {
	return transmission{r.call.Peer, r.call.Local, r.call.XID, r.call.Procedure, maphash.Comparable(rs.seed, r.args)}
}

func (rs repeats) find(r *request) (status, bool) {
	o, ok := rs.known.Peek(rs.key(r))
	return o.status, ok && time.Since(o.at) < repeatLife
}

// keep leaves out what changes nothing and what is to be tried again. It also
// leaves out strangers, who could push out everything else.
func (rs repeats) keep(r *request, s status) {
	if r.admitted() && r.procedure() != procTest && s != deniedGracePeriod {
		rs.known.Add(rs.key(r), outcome{s, time.Now()})
	}
}
