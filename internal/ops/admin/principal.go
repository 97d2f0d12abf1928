package admin

import (
	"net/netip"
	"time"
)

// A Principal is a Kerberos principal that has a security context, from one host.
type Principal struct {
	Name    string     `json:"name"`
	Address netip.Addr `json:"address"`
	// Flavor is that of the context's latest call, such as krb5p, or gss before the first.
	Flavor string `json:"flavor"`
	// UID is its user on the server. It is null for a principal that acts as the anonymous user.
	UID           *uint32   `json:"uid"`
	Expires       time.Time `json:"expires"`
	SilentSeconds float64   `json:"silent_seconds"`
}
