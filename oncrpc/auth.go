package oncrpc

import (
	"strconv"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Flavor is a kind of authentication.
type Flavor uint32

// The flavors that this package knows. Any other needs an [Authenticator].
const (
	AuthNone Flavor = 0
	AuthSys  Flavor = 1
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

// A Credential is what a caller claims to be. Nothing proves it. All fields
// but Flavor are zero for AuthNone, which must not be mistaken for root.
type Credential struct {
	Flavor  Flavor
	Stamp   uint32
	Machine []byte
	UID     UID
	GID     GID
	Groups  []GID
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

// An OpaqueAuth is a credential or a verifier as it is on the wire.
type OpaqueAuth struct {
	Flavor Flavor
	Body   []byte
}

func parseAuth(d *xdr.Decoder) OpaqueAuth {
	return OpaqueAuth{Flavor(d.Uint32()), d.Opaque(maxAuthBody)}
}

func (a OpaqueAuth) append(dst []byte) []byte {
	return xdr.AppendOpaque(xdr.AppendUint32(dst, a.Flavor), a.Body)
}

// A Proof is what a call offers to show who makes it.
type Proof struct {
	Credential, Verifier OpaqueAuth
	// Header is the message up to the verifier, which that may sign.
	Header []byte
}

// An Authenticator checks the calls of one flavor, before they are planned.
type Authenticator interface {
	// Authenticate fills in call.Cred, replaces call.Args if they are sealed, and returns
	// the verifier of the reply. It may block. Its error is the answer, as a handler's is.
	Authenticate(*Call, Proof) (verifier OpaqueAuth, err error)
}

// accept is the authentication of AUTH_NONE and AUTH_SYS, which takes the caller's
// word. It reuses c.Groups. Machine aliases the message.
func (c *Credential) accept(p *Proof) error {
	*c = Credential{Flavor: p.Credential.Flavor, Groups: c.Groups[:0]}
	switch {
	case c.Flavor != AuthNone && (c.Flavor != AuthSys || !c.parse(p.Credential.Body)):
		return AuthBadCred
	case p.Verifier.Flavor != AuthNone:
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

// The reasons that apply to AUTH_NONE and AUTH_SYS.
const (
	AuthBadCred      AuthStat = 1
	AuthRejectedCred AuthStat = 2
	AuthBadVerf      AuthStat = 3
	AuthRejectedVerf AuthStat = 4
	AuthTooWeak      AuthStat = 5
)

func (s AuthStat) Error() string {
	names := [...]string{"", "bad credential", "credential rejected", "bad verifier", "verifier rejected", "authentication too weak"}
	if s == 0 || int(s) >= len(names) {
		return "rpc: denied with authentication status " + strconv.Itoa(int(s))
	}
	return "rpc: denied: " + names[s]
}
