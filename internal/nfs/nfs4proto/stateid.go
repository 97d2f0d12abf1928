package nfs4proto

import (
	"math"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Stateid names an open, a set of locks or a delegation (RFC 5661, 8.2). It is the argument
// of DELEGRETURN and FREE_STATEID, and the result of CLOSE, OPEN_DOWNGRADE, LOCK and LOCKU.
type Stateid struct {
	// Version rises with each change. In a call, 0 stands for the latest.
	Version uint32
	// Only the server looks into the other twelve bytes.
	Client ClientID
	Number StateNumber
}

// A StateNumber tells the stateids of one client apart.
type StateNumber uint32

// The stateids with a meaning of their own.
var (
	// Anonymous is for I/O without an open.
	Anonymous = Stateid{}
	// Bypass is the same, and lets a READ pass share reservations.
	Bypass = Stateid{math.MaxUint32, math.MaxUint64, math.MaxUint32}
	// Current is the one that an earlier operation of the COMPOUND returned.
	Current = Stateid{Version: 1}
	// Invalid is what CLOSE returns.
	Invalid = Stateid{Version: math.MaxUint32}
)

// XDR implements [xdr.Value].
func (s *Stateid) XDR(c *xdr.Codec) {
	xdr.Uint32(c, &s.Version)
	s.Client.XDR(c)
	xdr.Uint32(c, &s.Number)
}

// Stateids are the argument of TEST_STATEID.
type Stateids []Stateid

// MaxTested is how many stateids one TEST_STATEID may have.
const MaxTested = 1024

// XDR implements [xdr.Value].
func (l *Stateids) XDR(c *xdr.Codec) {
	xdr.Array(c, (*[]Stateid)(l), MaxTested, func(s *Stateid) { s.XDR(c) })
}

// Statuses are its result.
type Statuses []Status

// XDR implements [xdr.Value].
func (l *Statuses) XDR(c *xdr.Codec) {
	xdr.Array(c, (*[]Status)(l), MaxTested, func(s *Status) { s.XDR(c) })
}

// An Owner is a user or a process that has opens or locks. In a call, the session says
// who the Client is.
type Owner struct {
	Client ClientID
	Name   []byte
}

// XDR implements [xdr.Value].
func (o *Owner) XDR(c *xdr.Codec) {
	o.Client.XDR(c)
	xdr.Opaque(c, &o.Name, MaxOpaque)
}
