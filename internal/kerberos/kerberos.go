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
