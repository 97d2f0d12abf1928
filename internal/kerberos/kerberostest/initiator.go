//go:build gssapi && cgo

package kerberostest

/*
#cgo LDFLAGS: -lgssapi_krb5
#include <stdlib.h>
#include <gssapi/gssapi_ext.h>
#include <gssapi/gssapi_krb5.h>

static OM_uint32 acquire(OM_uint32 *minor, const char *cache, gss_cred_id_t *cred)
{
	gss_key_value_element_desc element = {"ccache", cache};
	gss_key_value_set_desc store = {1, &element};
	gss_OID_set_desc mechanisms = {1, gss_mech_krb5};

	return gss_acquire_cred_from(minor, GSS_C_NO_NAME, GSS_C_INDEFINITE, &mechanisms, GSS_C_INITIATE, &store, cred, NULL, NULL);
}
*/
import "C"

import (
	"fmt"
	"unsafe"
)

// An Initiator is the caller's side of a context. It serves one goroutine at a time. It uses
// GSS-API's plain calls, and so checks the server's use of those that work in place.
type Initiator struct {
	cred    C.gss_cred_id_t
	target  C.gss_name_t
	context C.gss_ctx_id_t
	flags   C.OM_uint32
}

// Options are what an initiator asks for, besides mutual authentication.
type Options struct {
	Enctypes []Enctype // in order of preference; by default MIT's
	Ordered  bool      // that the order of tokens is checked
	DCEStyle bool      // a third token
}

// An Enctype is the number of an encryption type.
type Enctype int32

// The types that a [Realm] has keys of.
const (
	AES128SHA1  Enctype = 17
	AES256SHA1  Enctype = 18
	AES128SHA2  Enctype = 19
	AES256SHA2  Enctype = 20
	Camellia128 Enctype = 25
)

// Initiate begins a context with the principal server, for the owner of a cache of tickets.
// It returns the first token.
func Initiate(cache, server string, options Options) (*Initiator, []byte, error) {
	cacheName, serverName := C.CString("FILE:"+cache), buffer([]byte(server))
	defer C.free(unsafe.Pointer(cacheName))
	defer C.free(serverName.value)
	var (
		minor  C.OM_uint32
		cred   C.gss_cred_id_t
		target C.gss_name_t
	)
	major := C.acquire(&minor, cacheName, &cred)
	if types := options.Enctypes; major == C.GSS_S_COMPLETE && len(types) > 0 {
		major = C.gss_krb5_set_allowable_enctypes(&minor, cred, C.OM_uint32(len(types)), (*C.krb5_enctype)(&types[0]))
	}
	if major == C.GSS_S_COMPLETE {
		major = C.gss_import_name(&minor, serverName, C.GSS_KRB5_NT_PRINCIPAL_NAME, &target)
	}
	i := &Initiator{cred: cred, target: target, flags: C.GSS_C_MUTUAL_FLAG}
	if options.Ordered {
		i.flags |= C.GSS_C_REPLAY_FLAG | C.GSS_C_SEQUENCE_FLAG
	}
	if options.DCEStyle {
		i.flags |= C.GSS_C_DCE_STYLE
	}
	var token []byte
	err := check("acquire", major, minor)
	if err == nil {
		token, err = i.step(nil)
	}
	if err != nil {
		i.Close()
		return nil, nil, err
	}
	return i, token, nil
}

// Finish checks the server's token, which establishes the context.
func (i *Initiator) Finish(reply []byte) error {
	_, err := i.step(reply)
	return err
}

func (i *Initiator) step(token []byte) ([]byte, error) {
	return call("init", token, func(minor *C.OM_uint32, in, out C.gss_buffer_t) C.OM_uint32 {
		context := i.context
		major := C.gss_init_sec_context(minor, i.cred, &context, i.target, C.gss_mech_krb5,
			i.flags, 0, nil, in, nil, out, nil, nil)
		i.context = context
		if token == nil {
			major &^= C.GSS_S_CONTINUE_NEEDED
		}
		return major
	})
}

// MIC returns the checksum of message.
func (i *Initiator) MIC(message []byte) ([]byte, error) {
	return call("get_mic", message, func(minor *C.OM_uint32, in, out C.gss_buffer_t) C.OM_uint32 {
		return C.gss_get_mic(minor, i.context, C.GSS_C_QOP_DEFAULT, in, out)
	})
}

// VerifyMIC fails unless mic is the server's checksum of message.
func (i *Initiator) VerifyMIC(message, mic []byte) error {
	token := buffer(mic)
	defer C.free(token.value)
	_, err := call("verify_mic", message, func(minor *C.OM_uint32, in, _ C.gss_buffer_t) C.OM_uint32 {
		return C.gss_verify_mic(minor, i.context, in, token, nil)
	})
	return err
}

// Wrap returns a token that holds message, encrypted if seal is set, and else only signed.
func (i *Initiator) Wrap(message []byte, seal bool) ([]byte, error) {
	var confidential C.int
	if seal {
		confidential = 1
	}
	return call("wrap", message, func(minor *C.OM_uint32, in, out C.gss_buffer_t) C.OM_uint32 {
		return C.gss_wrap(minor, i.context, confidential, C.GSS_C_QOP_DEFAULT, in, nil, out)
	})
}

// Unseal returns the message of a token, and fails unless it was encrypted.
func (i *Initiator) Unseal(token []byte) ([]byte, error) {
	return call("unwrap", token, func(minor *C.OM_uint32, in, out C.gss_buffer_t) C.OM_uint32 {
		var sealed C.int
		major := C.gss_unwrap(minor, i.context, in, out, &sealed, nil)
		if major == C.GSS_S_COMPLETE && sealed == 0 {
			return C.GSS_S_BAD_QOP
		}
		return major
	})
}

// Close frees the context.
func (i *Initiator) Close() {
	var minor C.OM_uint32
	context, target, cred := i.context, i.target, i.cred
	C.gss_delete_sec_context(&minor, &context, nil)
	C.gss_release_name(&minor, &target)
	C.gss_release_cred(&minor, &cred)
}

// call runs a function of GSS-API that turns one buffer into another.
func call(name string, input []byte, f func(minor *C.OM_uint32, in, out C.gss_buffer_t) C.OM_uint32) ([]byte, error) {
	var minor, ignored C.OM_uint32
	var out C.gss_buffer_desc
	in := buffer(input)
	defer C.free(in.value)
	defer C.gss_release_buffer(&ignored, &out)
	major := f(&minor, in, &out)
	return C.GoBytes(out.value, C.int(out.length)), check(name, major, minor)
}

// buffer copies b to memory of C's, which the caller frees.
func buffer(b []byte) C.gss_buffer_t {
	return &C.gss_buffer_desc{length: C.size_t(len(b)), value: C.CBytes(b)}
}

func check(name string, major, minor C.OM_uint32) error {
	if major != C.GSS_S_COMPLETE {
		return fmt.Errorf("%s: GSS-API status %#x, minor %d", name, uint32(major), int32(minor))
	}
	return nil
}
