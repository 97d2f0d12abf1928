//go:build gssapi && cgo

package kerberos

// #cgo LDFLAGS: -lgssapi_krb5 -lkrb5
// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"fmt"
	"os/user"
	"path/filepath"
	"time"
	"unsafe"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Built says whether this build can serve Kerberos.
const Built = true

// Open returns the mechanism that accepts tickets for the principals of [Service] in the file
// keytab, which need not exist yet. The empty name is the host's default keytab.
func Open(keytab string) (oncrpc.Mechanism, error) {
	name, err := keytabName(keytab)
	if err != nil {
		return nil, err
	}
	return &mechanism{keytab: name, lookup: user.Lookup}, nil
}

// keytabName returns MIT's name for a file, in which a colon is not taken to end a type.
func keytabName(file string) (string, error) {
	if file == "" {
		return "", nil
	}
	path, err := filepath.Abs(file)
	if err != nil {
		return "", fmt.Errorf("keytab %s: %w", file, err)
	}
	return "FILE:" + path, nil
}

type mechanism struct {
	keytab string
	lookup userLookup
}

func (m *mechanism) NewContext() oncrpc.SecurityContext { return &securityContext{mechanism: m} }

// Accept needs one token. A caller that asks for more rounds is refused, so that nobody holds
// a context without having proved a name.
func (c *securityContext) Accept(token []byte) ([]byte, *oncrpc.Principal, error) {
	if c.copies != nil {
		return nil, nil, &oncrpc.GSSError{Major: C.GSS_S_FAILURE, Reason: "the context is already established"}
	}
	enctypes, err := acceptedEnctypes()
	if err != nil {
		return nil, nil, &oncrpc.GSSError{Major: C.GSS_S_FAILURE, Reason: err.Error()}
	}
	keytab, service := optionalString(c.mechanism.keytab), C.CString(Service)
	defer C.free(unsafe.Pointer(keytab))
	defer C.free(unsafe.Pointer(service))

	var accepted C.struct_shim_accepted
	var failure C.struct_shim_failure
	defer C.shim_release(&accepted)
	if C.shim_accept(keytab, service, &enctypes[0], C.size_t(len(enctypes)), pointer(token), C.size_t(len(token)), &accepted, &failure) == 0 {
		return nil, nil, refusal(&failure)
	}
	who := &oncrpc.Principal{
		Name:    string(bytesOf(accepted.name)),
		Expires: time.Now().Add(time.Duration(accepted.seconds) * time.Second),
	}
	if who.User, err = userOf(who.Name, c.mechanism.lookup); err != nil {
		return nil, nil, &oncrpc.GSSError{Major: C.GSS_S_FAILURE, Reason: fmt.Sprintf("cannot tell which user %s is: %v", who.Name, err)}
	}
	c.overhead = oncrpc.Overhead{MIC: int(accepted.mic), Header: int(accepted.header), Trailer: int(accepted.trailer)}
	c.copies = newCopies(bytesOf(accepted.exported))
	return bytesOf(accepted.reply), who, nil
}

func optionalString(s string) *C.char {
	if s == "" {
		return nil
	}
	return C.CString(s)
}

func bytesOf(b C.gss_buffer_desc) []byte { return C.GoBytes(b.value, C.int(b.length)) }

// pointer is typed, since cgo refuses an untyped one into a struct that has pointers of its own.
func pointer(b []byte) *C.uint8_t { return (*C.uint8_t)(unsafe.SliceData(b)) }
