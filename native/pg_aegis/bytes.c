/* Memory for values and for secrets. */
#include "postgres.h"

#include "utils/memutils.h"

#include "pg_aegis.h"

typedef struct
{
	MemoryContextCallback callback;
	size_t		len;
} SecretHeader;

#define SECRET_DATA(header) ((char *) (header) + MAXALIGN(sizeof(SecretHeader)))

bytea *
bytea_alloc(size_t len)
{
	bytea	   *result;

	if (len > MaxAllocSize - VARHDRSZ)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("the result would pass PostgreSQL's limit of 1 GB for a value"),
				 errhint("Split the value.")));

	result = palloc(VARHDRSZ + len);
	SET_VARSIZE(result, VARHDRSZ + len);
	return result;
}

bytea *
bytea_from(am_bytes bytes)
{
	bytea	   *result = bytea_alloc(bytes.len);

	memcpy(VARDATA(result), bytes.data, bytes.len);
	return result;
}

/* It may return its argument. */
bytea *
bytea_insert(bytea *value, size_t offset, am_bytes inserted)
{
	am_bytes	bytes = bytes_of(value);
	bytea	   *result;

	if (inserted.len == 0)
		return value;
	result = bytea_alloc(bytes.len + inserted.len);
	memcpy(VARDATA(result), bytes.data, offset);
	memcpy(VARDATA(result) + offset, inserted.data, inserted.len);
	memcpy(VARDATA(result) + offset + inserted.len, bytes.data + offset, bytes.len - offset);
	return result;
}

static void
wipe_secret(void *arg)
{
	SecretHeader *header = arg;

	am_wipe(SECRET_DATA(header), header->len);
}

/* Memory that is wiped when the current context goes, by an error too. Never pfree it. */
void *
secret_alloc(size_t len)
{
	SecretHeader *header = palloc(MAXALIGN(sizeof(SecretHeader)) + len);

	header->len = len;
	header->callback.func = wipe_secret;
	header->callback.arg = header;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &header->callback);
	return SECRET_DATA(header);
}
