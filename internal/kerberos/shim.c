//go:build gssapi && cgo

#include "shim.h"

#include <stdio.h>
#include <string.h>

// succeeded puts the status into words if it is a failure. The call has set f->minor.
static int succeeded(struct shim_failure *f, OM_uint32 major)
{
	OM_uint32 ignored, more = 0;
	gss_buffer_desc text = GSS_C_EMPTY_BUFFER;

	f->major = major;
	if (major == GSS_S_COMPLETE)
		return 1;
	if (f->minor != 0)
		gss_display_status(&ignored, f->minor, GSS_C_MECH_CODE, gss_mech_krb5, &more, &text);
	else
		gss_display_status(&ignored, major, GSS_C_GSS_CODE, GSS_C_NO_OID, &more, &text);
	snprintf(f->text, sizeof f->text, "%.*s", (int)text.length, text.length ? (char *)text.value : "");
	gss_release_buffer(&ignored, &text);
	return 0;
}

// acquire gets the keys of the service, for any host and realm, and for plain Kerberos only.
static int acquire(const char *keytab, const char *service, krb5_enctype *enctypes, size_t count, gss_cred_id_t *cred,
		   struct shim_failure *f)
{
	OM_uint32 ignored;
	gss_buffer_desc text = {strlen(service), (void *)service};
	gss_name_t name = GSS_C_NO_NAME;
	gss_OID_set_desc mechanisms = {1, gss_mech_krb5};
	gss_key_value_element_desc element = {"keytab", keytab};
	gss_key_value_set_desc store = {1, &element};

	int ok = succeeded(f, gss_import_name(&f->minor, &text, GSS_C_NT_HOSTBASED_SERVICE, &name)) &&
		 succeeded(f, gss_acquire_cred_from(&f->minor, name, GSS_C_INDEFINITE, &mechanisms, GSS_C_ACCEPT,
						    keytab ? &store : GSS_C_NO_CRED_STORE, cred, NULL, NULL)) &&
		 succeeded(f, gss_krb5_set_allowable_enctypes(&f->minor, *cred, count, enctypes));
	gss_release_name(&ignored, &name);
	return ok;
}

static int measure(gss_ctx_id_t context, struct shim_accepted *out, struct shim_failure *f)
{
	gss_iov_buffer_desc mic[] = {{GSS_IOV_BUFFER_TYPE_DATA}, {GSS_IOV_BUFFER_TYPE_MIC_TOKEN}};
	gss_iov_buffer_desc wrap[] = {{GSS_IOV_BUFFER_TYPE_HEADER}, {GSS_IOV_BUFFER_TYPE_DATA}, {GSS_IOV_BUFFER_TYPE_TRAILER}};

	if (!succeeded(f, gss_get_mic_iov_length(&f->minor, context, GSS_C_QOP_DEFAULT, mic, 2)) ||
	    !succeeded(f, gss_wrap_iov_length(&f->minor, context, 1, GSS_C_QOP_DEFAULT, NULL, wrap, 3)))
		return 0;
	out->mic = mic[1].buffer.length;
	out->header = wrap[0].buffer.length;
	out->trailer = wrap[2].buffer.length;
	return 1;
}

int shim_accept(const char *keytab, const char *service, krb5_enctype *enctypes, size_t count, uint8_t *token, size_t len,
		struct shim_accepted *out, struct shim_failure *f)
{
	OM_uint32 ignored;
	gss_buffer_desc input = {len, token};
	gss_cred_id_t cred = GSS_C_NO_CREDENTIAL;
	gss_ctx_id_t context = GSS_C_NO_CONTEXT;
	gss_name_t caller = GSS_C_NO_NAME;

	int ok = acquire(keytab, service, enctypes, count, &cred, f) &&
		 succeeded(f, gss_accept_sec_context(&f->minor, &context, cred, &input, GSS_C_NO_CHANNEL_BINDINGS, &caller,
						     NULL, &out->reply, NULL, &out->seconds, NULL)) &&
		 succeeded(f, gss_display_name(&f->minor, caller, &out->name, NULL)) && measure(context, out, f) &&
		 succeeded(f, gss_export_sec_context(&f->minor, &context, &out->exported));
	gss_release_name(&ignored, &caller);
	shim_delete(context);
	gss_release_cred(&ignored, &cred);
	return ok;
}

void shim_release(struct shim_accepted *a)
{
	OM_uint32 ignored;

	if (a->exported.value)
		explicit_bzero(a->exported.value, a->exported.length);
	gss_release_buffer(&ignored, &a->exported);
	gss_release_buffer(&ignored, &a->name);
	gss_release_buffer(&ignored, &a->reply);
}

gss_ctx_id_t shim_import(uint8_t *exported, size_t len)
{
	OM_uint32 minor;
	gss_buffer_desc token = {len, exported};
	gss_ctx_id_t context = GSS_C_NO_CONTEXT;

	return gss_import_sec_context(&minor, &token, &context) == GSS_S_COMPLETE ? context : NULL;
}

void shim_delete(gss_ctx_id_t context)
{
	OM_uint32 minor;

	if (context != GSS_C_NO_CONTEXT)
		gss_delete_sec_context(&minor, &context, GSS_C_NO_BUFFER);
}

OM_uint32 shim_get_mic(gss_ctx_id_t context, uint8_t *message, size_t len, uint8_t *mic, size_t mic_len)
{
	OM_uint32 minor;
	gss_iov_buffer_desc iov[] = {{GSS_IOV_BUFFER_TYPE_DATA, {len, message}}, {GSS_IOV_BUFFER_TYPE_MIC_TOKEN, {mic_len, mic}}};

	return GSS_ERROR(gss_get_mic_iov(&minor, context, GSS_C_QOP_DEFAULT, iov, 2));
}

OM_uint32 shim_verify_mic(gss_ctx_id_t context, uint8_t *message, size_t len, uint8_t *mic, size_t mic_len)
{
	OM_uint32 minor;
	gss_iov_buffer_desc iov[] = {{GSS_IOV_BUFFER_TYPE_DATA, {len, message}}, {GSS_IOV_BUFFER_TYPE_MIC_TOKEN, {mic_len, mic}}};

	return GSS_ERROR(gss_verify_mic_iov(&minor, context, NULL, iov, 2));
}

static void split(gss_iov_buffer_desc iov[3], uint8_t *token, size_t len, size_t header, size_t trailer)
{
	iov[0] = (gss_iov_buffer_desc){GSS_IOV_BUFFER_TYPE_HEADER, {header, token}};
	iov[1] = (gss_iov_buffer_desc){GSS_IOV_BUFFER_TYPE_DATA, {len - header - trailer, token + header}};
	iov[2] = (gss_iov_buffer_desc){GSS_IOV_BUFFER_TYPE_TRAILER, {trailer, token + len - trailer}};
}

OM_uint32 shim_seal(gss_ctx_id_t context, uint8_t *token, size_t len, size_t header, size_t trailer)
{
	OM_uint32 minor;
	gss_iov_buffer_desc iov[3];
	int sealed = 0;

	split(iov, token, len, header, trailer);
	OM_uint32 major = GSS_ERROR(gss_wrap_iov(&minor, context, 1, GSS_C_QOP_DEFAULT, &sealed, iov, 3));
	return major == GSS_S_COMPLETE && !sealed ? GSS_S_BAD_QOP : major;
}

OM_uint32 shim_unseal(gss_ctx_id_t context, uint8_t *token, size_t len, size_t header, size_t trailer)
{
	OM_uint32 minor;
	gss_iov_buffer_desc iov[3];
	int sealed = 0;

	split(iov, token, len, header, trailer);
	OM_uint32 major = GSS_ERROR(gss_unwrap_iov(&minor, context, &sealed, NULL, iov, 3));
	return major == GSS_S_COMPLETE && !sealed ? GSS_S_BAD_QOP : major;
}
