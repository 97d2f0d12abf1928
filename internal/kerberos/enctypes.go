//go:build gssapi && cgo

package kerberos

// #include <krb5.h>
import "C"

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"
)

// aesTypes are the encryption types of a context, which gets the first that the caller knows.
// Linux learns the length of a checksum once for each mount, and cannot read longer ones. So the
// longest comes first, and all of a client's contexts get the same.
var aesTypes = []C.krb5_enctype{
	C.ENCTYPE_AES256_CTS_HMAC_SHA384_192,
	C.ENCTYPE_AES128_CTS_HMAC_SHA256_128,
	C.ENCTYPE_AES256_CTS_HMAC_SHA1_96,
	C.ENCTYPE_AES128_CTS_HMAC_SHA1_96,
}

// acceptedEnctypes returns those of aesTypes that krb5.conf permits. GSS-API takes a list of ours
// instead of the host's, and not in addition to it.
func acceptedEnctypes() ([]C.krb5_enctype, error) {
	lib, err := openLibrary()
	if err != nil {
		return nil, err
	}
	defer lib.close()
	var list *C.krb5_enctype
	if err := lib.check(C.krb5_get_permitted_enctypes(lib.context, &list)); err != nil {
		return nil, fmt.Errorf("permitted_enctypes in krb5.conf: %w", err)
	}
	defer C.krb5_free_enctypes(lib.context, list)
	var permitted []C.krb5_enctype
	for next := list; *next != C.ENCTYPE_NULL; next = (*C.krb5_enctype)(unsafe.Add(unsafe.Pointer(next), C.sizeof_krb5_enctype)) {
		permitted = append(permitted, *next)
	}
	accepted := slices.DeleteFunc(slices.Clone(aesTypes), func(e C.krb5_enctype) bool { return !slices.Contains(permitted, e) })
	if len(accepted) == 0 {
		return nil, errors.New("permitted_enctypes in krb5.conf has no type with AES: add one")
	}
	return accepted, nil
}
