// Package kerberos is the Kerberos mechanism of RPCSEC_GSS (RFC 4121). All cryptography is
// that of MIT's GSS-API, so it needs cgo and the build tag "gssapi". Without them the package
// still builds, [Built] is false, and [Open] fails.
//
// Nothing is remembered between contexts. Each reads the keytab, krb5.conf and the user
// database anew, so a change to any of them holds from the next context on.
package kerberos

import "errors"

// Service is the first part of the server's principal, as in nfs/server.example.org.
const Service = "nfs"

// ErrNotBuilt is the error of a build without Kerberos.
var ErrNotBuilt = errors.New("this build has no Kerberos support: use the deb or rpm package, or install the headers of " +
	"MIT Kerberos (libkrb5-dev or krb5-devel) and build with CGO_ENABLED=1 and -tags gssapi")

// A Keytab is what a file of keys holds, without the keys.
type Keytab struct {
	// Name is the file's path.
	Name string
	// Principals lists those that have a key of an accepted type.
	Principals []string
}

// What [TryKey] can find. Its errors wrap one of these, unless the cause is another.
var (
	ErrNoKDC         = errors.New("no KDC answers")
	ErrUnknownKey    = errors.New("the KDC does not know the principal")
	ErrStaleKey      = errors.New("the KDC has another key")
	ErrSkew          = errors.New("the clocks differ")
	ErrUnknownServer = errors.New("the KDC does not know the server")
)
