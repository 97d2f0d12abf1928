//go:build gssapi && cgo

package kerberos

// #include <gssapi/gssapi_krb5.h>
// #include "shim.h"
import "C"

import (
	"fmt"
	"strings"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// refusal says why MIT refused a token, and what to do about it.
func refusal(f *C.struct_shim_failure) *oncrpc.GSSError {
	e := &oncrpc.GSSError{Major: uint32(f.major), Minor: uint32(f.minor), Reason: C.GoString(&f.text[0])}
	if e.Major == C.GSS_S_CONTINUE_NEEDED {
		e.Major = C.GSS_S_DEFECTIVE_TOKEN
	}
	if e.Reason == "Success" { // MIT gives a number even to the minor status 0.
		e.Minor, e.Reason = 0, "Cannot decode it"
	}
	if cause, remedy := explain(e); cause != "" {
		e.Reason = fmt.Sprintf("%s (%s): %s", cause, e.Reason, remedy)
	}
	return e
}

func explain(e *oncrpc.GSSError) (cause, remedy string) {
	const addKey = "add the key of " + Service + "/NAME to the keytab, where NAME is the server's full name as the client knows it"
	switch int32(e.Minor) {
	case C.KRB5KRB_AP_ERR_NOT_US:
		return "the ticket is for another service name", addKey
	case C.KRB5KRB_AP_ERR_BADKEYVER, C.KRB5KRB_AP_ERR_BAD_INTEGRITY:
		return "the keytab or the ticket is stale", "give the server the realm's current key; if it has that, run kinit on the client"
	case C.KRB5KRB_AP_ERR_SKEW, C.KRB5KRB_AP_ERR_TKT_NYV:
		return "the clocks differ", "synchronize those of the client, the server and the KDC"
	case C.KRB5KRB_AP_ERR_TKT_EXPIRED:
		return "the ticket has expired", "run kinit on the client, and check the server's clock"
	case C.KRB5KRB_AP_ERR_REPEAT:
		return "the token was sent before", "the client must make a new one"
	case C.KRB5_NOPERM_ETYPE, C.KRB5_BAD_ENCTYPE:
		return "the encryption type is not accepted", "give the server's principal AES keys, and let the client use them"
	case C.KRB5KRB_AP_ERR_NOKEY:
		return "the keytab has no key of the service " + Service, addKey
	}
	switch {
	case strings.Contains(e.Reason, "rcache"): // The status is a bare errno, and the text names the file.
		return "the replay cache cannot be written", "set KRB5RCACHEDIR to a directory that only the server can write"
	case e.Major == C.GSS_S_NO_CRED && e.Minor != 0:
		return "the keytab is missing, unreadable, or has no key of the service " + Service, addKey
	case e.Minor == 0, e.Major == C.GSS_S_DEFECTIVE_TOKEN:
		return "the token is no Kerberos request", "the client must send a plain one, without SPNEGO"
	}
	return "", ""
}
