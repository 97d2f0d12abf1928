//go:build gssapi && cgo

package kerberos

// #include <stdlib.h>
// #include <krb5.h>
import "C"

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unsafe"
)

// openKeytab returns a keytab, which the caller closes. The empty name is the host's default.
func (l library) openKeytab(file string) (keytab C.krb5_keytab, err error) {
	name, err := keytabName(file)
	if err != nil {
		return nil, err
	}
	if name == "" {
		err = l.check(C.krb5_kt_default(l.context, &keytab))
		return keytab, err
	}
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	err = l.check(C.krb5_kt_resolve(l.context, text, &keytab))
	return keytab, err
}

// ReadKeytab lists a keytab, which is named as for [Open]. The result has a name even with an
// error, if that is the file's.
func ReadKeytab(file string) (Keytab, error) {
	accepted, err := acceptedEnctypes()
	if err != nil {
		return Keytab{}, err
	}
	lib, err := openLibrary()
	if err != nil {
		return Keytab{}, err
	}
	defer lib.close()
	keytab, err := lib.openKeytab(file)
	if err != nil {
		return Keytab{}, err
	}
	defer C.krb5_kt_close(lib.context, keytab)
	var name [C.MAX_KEYTAB_NAME_LEN]C.char
	if err := lib.check(C.krb5_kt_get_name(lib.context, keytab, &name[0], C.uint(len(name)))); err != nil {
		return Keytab{}, err
	}
	found := Keytab{Name: strings.TrimPrefix(C.GoString(&name[0]), "FILE:")}
	var cursor C.krb5_kt_cursor
	if err := lib.check(C.krb5_kt_start_seq_get(lib.context, keytab, &cursor)); err != nil {
		return found, err
	}
	defer C.krb5_kt_end_seq_get(lib.context, keytab, &cursor)
	for {
		var entry C.krb5_keytab_entry
		switch code := C.krb5_kt_next_entry(lib.context, keytab, &entry, &cursor); {
		case code == C.KRB5_KT_END:
			return found, nil
		case code != 0:
			return found, lib.check(code)
		}
		principal, err := lib.unparse(entry.principal)
		usable := slices.Contains(accepted, entry.key.enctype)
		C.krb5_free_keytab_entry_contents(lib.context, &entry)
		if err != nil {
			return found, err
		}
		if usable && !slices.Contains(found.Principals, principal) {
			found.Principals = append(found.Principals, principal)
		}
	}
}

// TryKey logs in to the KDC with the newest key of principal in a keytab, and compares the clocks.
// Unless server is empty, it then gets a ticket for [Service] on that host. It keeps no ticket.
func TryKey(file, principal, server string) error {
	lib, err := openLibrary()
	if err != nil {
		return err
	}
	defer lib.close()
	keytab, err := lib.openKeytab(file)
	if err != nil {
		return err
	}
	defer C.krb5_kt_close(lib.context, keytab)
	client, err := lib.parse(principal)
	if err != nil {
		return err
	}
	defer C.krb5_free_principal(lib.context, client)

	var granting C.krb5_creds
	if err := lib.check(C.krb5_get_init_creds_keytab(lib.context, &granting, client, keytab, 0, nil, nil)); err != nil {
		return classify(err)
	}
	defer C.krb5_free_cred_contents(lib.context, &granting)
	if server != "" {
		if err := lib.askForTicket(&granting, server); err != nil {
			return classify(err)
		}
	}
	// The library now keeps the KDC's time.
	now := time.Now()
	if C.krb5_check_clockskew(lib.context, C.krb5_timestamp(now.Unix())) != 0 {
		skew := now.Sub(time.Unix(int64(uint32(granting.times.authtime)), 0)).Round(time.Second)
		if skew < 0 {
			return fmt.Errorf("%w: this host is %v behind the KDC", ErrSkew, -skew)
		}
		return fmt.Errorf("%w: this host is %v ahead of the KDC", ErrSkew, skew)
	}
	return nil
}

// askForTicket names the server as rpc.gssd does, so that krb5.conf has the same say in it.
func (l library) askForTicket(granting *C.krb5_creds, server string) error {
	memory, host, service := C.CString("MEMORY"), C.CString(server), C.CString(Service)
	defer C.free(unsafe.Pointer(memory))
	defer C.free(unsafe.Pointer(host))
	defer C.free(unsafe.Pointer(service))
	var cache C.krb5_ccache
	if err := l.check(C.krb5_cc_new_unique(l.context, memory, nil, &cache)); err != nil {
		return err
	}
	defer C.krb5_cc_destroy(l.context, cache)
	if err := l.check(C.krb5_cc_initialize(l.context, cache, granting.client)); err != nil {
		return err
	}
	if err := l.check(C.krb5_cc_store_cred(l.context, cache, granting)); err != nil {
		return err
	}
	wanted := C.krb5_creds{client: granting.client}
	if err := l.check(C.krb5_sname_to_principal(l.context, host, service, C.KRB5_NT_SRV_HST, &wanted.server)); err != nil {
		return err
	}
	defer C.krb5_free_principal(l.context, wanted.server)
	var ticket *C.krb5_creds
	err := l.check(C.krb5_get_credentials(l.context, 0, cache, &wanted, &ticket))
	C.krb5_free_creds(l.context, ticket)
	return err
}

// classify wraps a failure to get a ticket in the error that names its cause.
func classify(err error) error {
	failure, ok := errors.AsType[*libraryError](err)
	if !ok {
		return err
	}
	var cause error
	switch failure.code {
	case C.KRB5_KDC_UNREACH, C.KRB5_REALM_UNKNOWN, C.KRB5_REALM_CANT_RESOLVE:
		cause = ErrNoKDC
	case C.KRB5KDC_ERR_C_PRINCIPAL_UNKNOWN:
		cause = ErrUnknownKey
	case C.KRB5KDC_ERR_PREAUTH_FAILED, C.KRB5_PREAUTH_FAILED, C.KRB5KRB_AP_ERR_BAD_INTEGRITY, C.KRB5_KT_NOTFOUND:
		cause = ErrStaleKey
	case C.KRB5KRB_AP_ERR_SKEW, C.KRB5_KDCREP_SKEW, C.KRB5KDC_ERR_NEVER_VALID, C.KRB5KRB_AP_ERR_TKT_EXPIRED:
		cause = ErrSkew
	case C.KRB5KDC_ERR_S_PRINCIPAL_UNKNOWN:
		cause = ErrUnknownServer
	default:
		return err
	}
	return fmt.Errorf("%w (%w)", cause, err)
}
