/* Finds the legacy record that serves the trigger's table, and the secrets of a row's tenant in it. */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

bool
is_plain(const LegacyRecord *record)
{
	return record->form->family == FAMILY_PLAIN;
}

const LegacyRecord *
require_record(DualWrite *state)
{
	const LegacyRecord *record;

	if (state->record != NULL)
		return state->record;

	state->record_failed = true;
	record = keyring_record(state->keyring, bytes_of_string(state->record_name));
	if (!legacy_record_covers(record, state->relation))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("legacy record \"%s\" belongs to another table", record->name),
				 errhint("It serves only %s and its partitions.",
						 quote_qualified_identifier(record->schema, record->table))));
	if (!is_plain(record) && state->legacy.type.base_type != BYTEAOID && state->legacy.type.base_type != TEXTOID &&
		state->legacy.type.base_type != VARCHAROID)
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 errmsg("column \"%s\" is not of a type that holds pgcrypto's values", state->legacy.name)));
	state->record_failed = false;
	return state->record = record;
}

/* NULL counts as the empty string. */
static text *
tenant_of(const DualWrite *state, HeapTuple row)
{
	TupleDesc	descriptor = RelationGetDescr(state->relation);
	bool		is_null;
	Datum		value = heap_getattr(row, state->tenant, descriptor, &is_null);
	Oid			output;
	bool		is_varlena;

	getTypeOutputInfo(TupleDescAttr(descriptor, state->tenant - 1)->atttypid, &output, &is_varlena);
	return cstring_to_text(is_null ? "" : OidOutputFunctionCall(output, value));
}

const LegacyRecord *
record_of_row(DualWrite *state)
{
	const LegacyRecord *record = require_record(state);

	return state->tenant == InvalidAttrNumber ? record : legacy_record_of_tenant(record, tenant_of(state, state->tenant_row));
}

bool
changes_tenant(const DualWrite *state, HeapTuple before, HeapTuple row)
{
	return state->tenant != InvalidAttrNumber && before != NULL &&
		!bytes_equal(bytes_of(tenant_of(state, before)), bytes_of(tenant_of(state, row)));
}
