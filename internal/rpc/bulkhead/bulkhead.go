// Package bulkhead keeps calls that hang on one volume from stopping those to others.
//
// A call that hangs keeps a credit of its connection, its bulk memory and a thread.
// A hang cannot be told in advance, so a volume's calls get at most half of each, and
// less as other volumes hold more: together they get three quarters. Of the volume's
// part, an address gets half of what the other addresses leave. One call always fits.
// The rest wait in order, holding neither memory nor a thread. They are turned away
// only if all the calls that they wait for are running, and none ends for a while.
//
// A client sends the calls of a lost connection again, so those that still run count
// against the credits of its other connections.
package bulkhead

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// A Volume names what calls may hang on, such as a disk. It is not zero.
type Volume uint64

// A ConnID names a connection. It is not zero.
type ConnID uint64

var lastConnID atomic.Uint64

// NewConnID returns an id that no other connection has.
func NewConnID() ConnID { return ConnID(lastConnID.Add(1)) }

// A Resource is something that calls hold.
type Resource uint8

// The resources. Each transport has memory of its own.
const (
	calls Resource = iota
	singles
	SocketMemory
	RegisteredMemory
	resources
)

// A Claim is what a call will hold.
type Claim struct {
	// Credits is how many calls its connection may have at once.
	Credits int
	// Bytes is its part of the Limit bytes of Memory, or zero.
	Memory       Resource
	Bytes, Limit int
	// Single has the call wait until no other such call of its connection runs on the volume.
	Single bool
}

// Config sets the limits. All must be positive.
type Config struct {
	// MaxCalls is how many calls the system has threads and descriptors for.
	MaxCalls int
	// MaxAbandoned is how many calls of lost connections a volume may run before each
	// address that has one among them must wait. They keep those connections' memory.
	MaxAbandoned int
	// Stall is how long none of a queue's calls may end before it counts as hung.
	Stall time.Duration
}

// ErrHung is wrapped by the reasons for which a call is turned away.
var ErrHung = errors.New("the filesystem does not answer")

// A Limiter admits calls. It is safe for concurrent use.
type Limiter struct {
	cfg Config

	mu       sync.Mutex // guards all accounts and tickets; never held during Ticket.Resume
	accounts map[scope]*account

	requests atomic.Pointer[request] // the latest
	batch    []*request              // guarded by mu
	runBatch func()                  // carryOut, kept so that starting it allocates nothing
}

// New returns a limiter that has admitted nothing.
func New(cfg Config) *Limiter {
	l := &Limiter{cfg: cfg, accounts: make(map[scope]*account)}
	l.runBatch = l.carryOut
	return l
}

// A scope selects calls. A field that is zero selects all.
type scope struct {
	conn   ConnID
	addr   netip.Addr
	volume Volume
}

// An account is what the calls of a scope hold.
type account struct {
	scope     scope
	routes    int // that refer to it
	abandoned int // calls
	queues    [resources]queue
}

// A route is the accounts that the calls of one connection to one volume count in:
// three for that volume, and the same three for all volumes.
type route struct{ conn, address, volume, connTotal, addressTotal, total *account }

// A Conn is one connection's use of a limiter.
type Conn struct {
	limiter *Limiter
	id      ConnID
	addr    netip.Addr
	routes  map[Volume]*route
	tickets []*Ticket
	lost    bool
}

// Open starts a connection from addr.
func (l *Limiter) Open(id ConnID, addr netip.Addr) *Conn {
	return &Conn{limiter: l, id: id, addr: addr, routes: make(map[Volume]*route)}
}

func (c *Conn) routeTo(v Volume) *route {
	if c.routes[v] == nil {
		join := func(s scope) *account {
			a := c.limiter.accounts[s]
			if a == nil {
				a = &account{scope: s}
				c.limiter.accounts[s] = a
			}
			a.routes++
			return a
		}
		c.routes[v] = &route{
			join(scope{conn: c.id, volume: v}), join(scope{addr: c.addr, volume: v}), join(scope{volume: v}),
			join(scope{conn: c.id}), join(scope{addr: c.addr}), join(scope{}),
		}
	}
	return c.routes[v]
}

// Lose says that the client has left the connection, and so has abandoned its calls.
func (c *Conn) Lose() {
	c.limiter.mu.Lock()
	defer c.limiter.mu.Unlock()
	c.lost = true
	for _, t := range c.tickets {
		t.setAbandoned(t.next > connCredit)
	}
}

// Close ends a connection whose calls have all left.
func (c *Conn) Close() {
	c.limiter.mu.Lock()
	defer c.limiter.mu.Unlock()
	for _, r := range c.routes {
		for _, a := range [...]*account{r.conn, r.address, r.volume, r.connTotal, r.addressTotal, r.total} {
			if a.routes--; a.routes == 0 {
				delete(c.limiter.accounts, a.scope)
			}
		}
	}
}

// Abandoned returns the number of calls that their clients have abandoned.
func (l *Limiter) Abandoned() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if total := l.accounts[scope{}]; total != nil {
		return total.abandoned
	}
	return 0
}
