// Each function here is several calls of GSS-API, or one whose arguments hold pointers,
// which Go may not pass. None keeps a pointer that it is given.

#include <stddef.h>
#include <stdint.h>
#include <gssapi/gssapi_ext.h>
#include <gssapi/gssapi_krb5.h>

// A failure in words. MIT keeps the words of a minor status for the thread that met it, so
// they are fetched before the goroutine can move.
struct shim_failure {
	OM_uint32 major, minor;
	char text[512];
};

// The outcome of shim_accept, which shim_release frees.
struct shim_accepted {
	gss_buffer_desc reply;
	gss_buffer_desc name;     // the caller's principal
	gss_buffer_desc exported; // the context, for shim_import
	OM_uint32 seconds;        // until the context expires
	size_t mic, header, trailer;
};

// shim_accept establishes a context in one round, or returns 0. keytab may be NULL.
int shim_accept(const char *keytab, const char *service, krb5_enctype *enctypes, size_t count, uint8_t *token, size_t len,
		struct shim_accepted *out, struct shim_failure *failure);
void shim_release(struct shim_accepted *accepted);

// shim_import returns a new copy of an exported context, or NULL.
gss_ctx_id_t shim_import(uint8_t *exported, size_t len);
void shim_delete(gss_ctx_id_t context);

// These return a major status without its supplementary bits, which tell of the order of
// tokens. A token is a header, a message and a trailer, and is len bytes in all.
OM_uint32 shim_get_mic(gss_ctx_id_t context, uint8_t *message, size_t len, uint8_t *mic, size_t mic_len);
OM_uint32 shim_verify_mic(gss_ctx_id_t context, uint8_t *message, size_t len, uint8_t *mic, size_t mic_len);
OM_uint32 shim_seal(gss_ctx_id_t context, uint8_t *token, size_t len, size_t header, size_t trailer);
OM_uint32 shim_unseal(gss_ctx_id_t context, uint8_t *token, size_t len, size_t header, size_t trailer);
