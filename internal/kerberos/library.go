//go:build gssapi && cgo

package kerberos

// #include <stdlib.h>
// #include <krb5.h>
import "C"

import (
	"fmt"
	"unsafe"
)

// A library is MIT's Kerberos below GSS-API, with krb5.conf as it was at openLibrary.
// It serves one goroutine.
type library struct{ context C.krb5_context }

func openLibrary() (library, error) {
	var context C.krb5_context
	if err := (library{}).check(C.krb5_init_context(&context)); err != nil {
		return library{}, fmt.Errorf("cannot read krb5.conf: %w", err)
	}
	return library{context}, nil
}

func (l library) close() { C.krb5_free_context(l.context) }

// parse returns a principal, which the caller frees.
func (l library) parse(name string) (C.krb5_principal, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	var principal C.krb5_principal
	code := C.krb5_parse_name(l.context, text, &principal)
	return principal, l.check(code)
}

func (l library) unparse(principal C.krb5_principal) (string, error) {
	var text *C.char
	if err := l.check(C.krb5_unparse_name(l.context, principal, &text)); err != nil {
		return "", err
	}
	defer C.krb5_free_unparsed_name(l.context, text)
	return C.GoString(text), nil
}

type libraryError struct {
	code C.krb5_error_code
	text string
}

func (e *libraryError) Error() string { return e.text }

// check returns the error of the latest call, if it failed.
func (l library) check(code C.krb5_error_code) error {
	if code == 0 {
		return nil
	}
	text := C.krb5_get_error_message(l.context, code)
	defer C.krb5_free_error_message(l.context, text)
	return &libraryError{code, C.GoString(text)}
}
