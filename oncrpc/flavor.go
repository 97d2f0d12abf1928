package oncrpc

import "strconv"

// A Flavor is a kind of authentication.
type Flavor uint32

// The flavors.
const (
	AuthNone Flavor = 0
	AuthSys  Flavor = 1
	// AuthGSS is RPCSEC_GSS on the wire. A handler sees one of the three that follow,
	// which name a mechanism and a service together (RFC 2623, 4.2).
	AuthGSS Flavor = 6

	// Krb5 proves who the caller is.
	Krb5 Flavor = 390003
	// Krb5i also proves that arguments and results are unchanged.
	Krb5i Flavor = 390004
	// Krb5p also encrypts them.
	Krb5p Flavor = 390005
)

// String returns the flavor's name in mount options and exports files.
func (f Flavor) String() string {
	switch f {
	case AuthNone:
		return "none"
	case AuthSys:
		return "sys"
	case AuthGSS:
		return "gss"
	case Krb5:
		return "krb5"
	case Krb5i:
		return "krb5i"
	case Krb5p:
		return "krb5p"
	}
	return "flavor " + strconv.FormatUint(uint64(f), 10)
}

// A GSSService is how much of a call RPCSEC_GSS protects.
type GSSService uint32

// The services.
const (
	GSSNone GSSService = iota + 1
	GSSIntegrity
	GSSPrivacy
)

// Service returns the service of a Kerberos flavor, and zero for any other.
func (f Flavor) Service() GSSService {
	if f < Krb5 || f > Krb5p {
		return 0
	}
	return GSSNone + GSSService(f-Krb5)
}

// GSSFlavor returns Kerberos with a service, or AuthGSS if there is no such service.
func GSSFlavor(s GSSService) Flavor {
	if s < GSSNone || s > GSSPrivacy {
		return AuthGSS
	}
	return Krb5 + Flavor(s-GSSNone)
}
