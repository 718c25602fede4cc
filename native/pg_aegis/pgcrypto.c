/*
 * Calls into pgcrypto's own library. Going through SQL would hand secrets to
 * whatever function a user had put under that name.
 */
#include "postgres.h"

#include "pg_aegis.h"

/* Loading a symbol touches the file system, so results are cached. The symbol must be a string literal. */
PGFunction
pgcrypto_function(const char *symbol)
{
	static struct
	{
		const char *symbol;
		PGFunction	function;
	}			found[16];
	static size_t count = 0;
	PGFunction	function;

	for (size_t i = 0; i < count; i++)
		if (found[i].symbol == symbol)
			return found[i].function;

	function = (PGFunction) load_external_function("$libdir/pgcrypto", symbol, true, NULL);
	if (count < lengthof(found))
	{
		found[count].symbol = symbol;
		found[count++].function = function;
	}
	return function;
}

/* pgcrypto's own messages are fixed strings and safe to show. PostgreSQL's errors about encodings quote plaintext. */
static const char *
safe_cause(const ErrorData *error)
{
	if (error->sqlerrcode == ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION ||
		error->sqlerrcode == ERRCODE_INVALID_PARAMETER_VALUE)
		return error->message;
	if (ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_PROGRAM_LIMIT_EXCEEDED)
		return "the plaintext is too large";
	return "the plaintext is not valid text";
}

static bytea *
call(const LegacyRecord *record, const char *symbol, bytea *data, bytea *key, bytea *extra, const char **cause)
{
	Datum		args[4] = {PointerGetDatum(data), PointerGetDatum(key)};
	int			nargs = 2;
	bytea	   *result;
	ErrorData  *error;

	if (extra != NULL)
		args[nargs++] = PointerGetDatum(extra);
	if (bytes_of(record->options).len > 0 || record->form->family == FAMILY_RAW || record->form->family == FAMILY_RAW_IV)
		args[nargs++] = PointerGetDatum(record->options);

	error = try_function(pgcrypto_function(symbol), nargs, args, &result);
	if (error != NULL)
		*cause = safe_cause(error);
	return result;
}

bytea *
pgcrypto_decrypt(const LegacyRecord *record, bytea *message, bytea *secret, const char **cause)
{
	bytea	   *extra = NULL;

	if (record->iv_prefix_len > 0)
	{
		am_bytes	whole = bytes_of(message);
		size_t		iv_len = Min(record->iv_prefix_len, whole.len);

		extra = bytea_from((am_bytes) {whole.data, iv_len});
		message = bytea_from((am_bytes) {whole.data + iv_len, whole.len - iv_len});
	}
	else if (record->form->family == FAMILY_RAW_IV)
		extra = record->iv;
	else if (record->form->family == FAMILY_PGP_PUB)
		extra = record->password;
	return call(record, record->form->decrypt_symbol, message, secret, extra, cause);
}

bytea *
pgcrypto_encrypt(const LegacyRecord *record, bytea *plain, const char **cause)
{
	bytea	   *key = record->form->family == FAMILY_PGP_PUB ? record->public_key : linitial(record->secrets);
	bytea	   *extra = record->form->family == FAMILY_RAW_IV ? record->iv : NULL;
	bytea	   *message;

	if (record->iv_prefix_len == 0)
		return call(record, record->form->encrypt_symbol, plain, key, extra, cause);

	extra = bytea_alloc(record->iv_prefix_len);
	if (!pg_strong_random(VARDATA(extra), record->iv_prefix_len))
	{
		*cause = "no random IV could be drawn";
		return NULL;
	}
	message = call(record, record->form->encrypt_symbol, plain, key, extra, cause);
	return message != NULL ? bytea_insert(message, 0, bytes_of(extra)) : NULL;
}
