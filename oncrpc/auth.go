package oncrpc

import (
	"strconv"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// Limits from RFC 5531, section 8.2 and appendix A.
const (
	maxAuthBody    = 400
	maxMachineName = 255
	// MaxGroups is the most supplementary groups that AUTH_SYS carries.
	MaxGroups = 16
)

// Identities, as the caller's host numbers them.
type (
	// A UID is a user.
	UID uint32
	// A GID is a group.
	GID uint32
)

// noID is the id that no user or group has.
const noID = 1<<32 - 1

// A Credential is who a caller is. Under AuthSys that is a claim, which nothing proves.
// All fields but Flavor are zero for AuthNone, which must not be mistaken for root.
type Credential struct {
	Flavor  Flavor
	Stamp   uint32
	Machine []byte
	UID     UID
	GID     GID
	Groups  []GID
	// Principal is who Kerberos has proved the caller to be, or nil. The ids are then those
	// of its [User], or have all bits set if it has none. Neither it nor Groups may be changed.
	Principal *Principal
}

// HasUser reports whether the ids name a user.
func (c *Credential) HasUser() bool {
	return c.Flavor == AuthSys || c.Principal != nil && c.Principal.User != nil
}

// Name returns the name of the principal, or "" if there is none.
func (c *Credential) Name() string {
	if c.Principal == nil {
		return ""
	}
	return c.Principal.Name
}

// append cuts the machine name and the groups to what AUTH_SYS can carry.
func (c *Credential) append(dst []byte) []byte {
	dst = xdr.AppendUint32(dst, c.Flavor)
	if c.Flavor != AuthSys {
		return xdr.AppendUint32(dst, uint32(0))
	}
	machine := c.Machine[:min(len(c.Machine), maxMachineName)]
	groups := c.Groups[:min(len(c.Groups), MaxGroups)]
	dst = xdr.AppendUint32(dst, uint32(xdr.OpaqueSize(len(machine))+(4+len(groups))*xdr.Unit))
	dst = xdr.AppendUint32(dst, c.Stamp)
	dst = xdr.AppendOpaque(dst, machine)
	dst = xdr.AppendUint32(dst, c.UID)
	dst = xdr.AppendUint32(dst, c.GID)
	dst = xdr.AppendUint32(dst, uint32(len(groups)))
	for _, g := range groups {
		dst = xdr.AppendUint32(dst, g)
	}
	return dst
}

// An opaqueAuth is a credential or a verifier as it is on the wire.
type opaqueAuth struct {
	flavor Flavor
	body   []byte
}

func parseAuth(d *xdr.Decoder) opaqueAuth {
	return opaqueAuth{Flavor(d.Uint32()), d.Opaque(maxAuthBody)}
}

func (a opaqueAuth) append(dst []byte) []byte {
	return xdr.AppendOpaque(xdr.AppendUint32(dst, a.flavor), a.body)
}

// A proof is what a call offers to show who makes it.
type proof struct {
	credential, verifier opaqueAuth
	// header is the message up to the verifier, which that may sign.
	header []byte
}

// accept is the authentication of AUTH_NONE and AUTH_SYS, which takes the caller's
// word. It reuses c.Groups. Machine aliases the message.
func (c *Credential) accept(p *proof) error {
	*c = Credential{Flavor: p.credential.flavor, Groups: c.Groups[:0]}
	switch {
	case c.Flavor != AuthNone && (c.Flavor != AuthSys || !c.parse(p.credential.body)):
		return AuthBadCred
	case p.verifier.flavor != AuthNone:
		return AuthBadVerf
	}
	return nil
}

func (c *Credential) parse(body []byte) (ok bool) {
	d := xdr.NewDecoder(body)
	c.Stamp = d.Uint32()
	c.Machine = d.Opaque(maxMachineName)
	c.UID, c.GID = UID(d.Uint32()), GID(d.Uint32())
	for range d.Count(MaxGroups, xdr.Unit) {
		c.Groups = append(c.Groups, GID(d.Uint32()))
	}
	return d.Err() == nil
}

// An AuthStat is the reason why a call was denied. It is an error.
type AuthStat uint32

// The reasons.
const (
	AuthBadCred      AuthStat = 1
	AuthRejectedCred AuthStat = 2
	AuthBadVerf      AuthStat = 3
	AuthRejectedVerf AuthStat = 4
	AuthTooWeak      AuthStat = 5
	// After these two, the caller sets up a new security context and tries again.
	AuthGSSCredProblem AuthStat = 13
	AuthGSSCtxProblem  AuthStat = 14
)

var authStatNames = map[AuthStat]string{
	AuthBadCred: "bad credential", AuthRejectedCred: "credential rejected", AuthBadVerf: "bad verifier", AuthRejectedVerf: "verifier rejected",
	AuthTooWeak: "authentication too weak", AuthGSSCredProblem: "unknown security context", AuthGSSCtxProblem: "expired security context",
}

func (s AuthStat) Error() string {
	if name, ok := authStatNames[s]; ok {
		return "rpc: denied: " + name
	}
	return "rpc: denied with authentication status " + strconv.Itoa(int(s))
}
