/* What the trigger does for a column that has a secret for each tenant. */
#include "postgres.h"

#include "access/htup_details.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

typedef struct
{
	DualWrite  *state;
	Datum		stored;
	bytea	   *plain;			/* NULL if it did not open */
	ErrorData  *error;
} Opening;

static void
open_stored(void *arg)
{
	Opening    *opening = arg;

	opening->plain = plaintext_of(opening->state, &opening->state->legacy, opening->stored);
}

static Opening
open_as_tenant_of(DualWrite *state, HeapTuple row, Datum stored)
{
	Opening		opening = {state, stored};

	state->tenant_row = row;
	opening.error = try_in_subtransaction(open_stored, &opening);
	return opening;
}

static bool
holds_kept(const Cell *sealed)
{
	return is_kept(bytes_of(DatumGetByteaPSlice(sealed->value, 0, 1)));
}

/*
 * The statement moves a row to another tenant, and leaves its legacy value as
 * it was. The old application reads that value with the new tenant's secret,
 * so it is encrypted anew. Under a raw form, the statement is refused.
 */
HeapTuple
follow_tenant(DualWrite *state, HeapTuple before, HeapTuple row, const Cell *legacy, const Cell *sealed)
{
	Opening		old = open_as_tenant_of(state, before, legacy->value);
	Opening		new = open_as_tenant_of(state, row, legacy->value);
	int			number = state->legacy.number;
	bool		is_null = false;
	bytea	   *written;
	Datum		value;

	/* The application has encrypted it for the new tenant already, or both have the same secret. */
	if (new.plain != NULL && (old.plain == NULL || bytes_equal(bytes_of(old.plain), bytes_of(new.plain))))
		return copy_follows(state, row, legacy);
	if (old.plain == NULL && (sealed->is_null || sealed->is_marker || holds_kept(sealed)))
		return row;
	if (old.plain == NULL)
		ReThrowError(old.error);

	/* Without the grant, a role that knows one tenant's secret could read every tenant's rows. */
	if (!keyring_newest(state->keyring, state->record->key_name)->granted)
	{
		if (!state->warned)
			ereport(WARNING,
					(errmsg("a row of \"%s\" changed its tenant, and \"%s\" stays under the former tenant's secret",
							RelationGetRelationName(state->relation), state->legacy.name),
					 errhint("Write the value anew. It moves by itself only for a role that has the column's key."),
					 errhidestmt(true), errhidecontext(true)));
		state->warned = true;
		return row;
	}

	/* A later statement that decrypts with the former tenant's key could get garbage, and store it. */
	if (state->record->form->family == FAMILY_RAW || state->record->form->family == FAMILY_RAW_IV)
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
				 errmsg("a row of \"%s\" cannot change its tenant unless \"%s\" is written too",
						RelationGetRelationName(state->relation), state->legacy.name),
				 errdetail("A raw form can accept a wrong key, so the value cannot safely move by itself."),
				 errhint("Change the tenant and write the value in one statement.")));

	written = legacy_write(record_of_row(state), old.plain);
	check_fits(&state->legacy, written);
	value = PointerGetDatum(written);
	return heap_modify_tuple_by_cols(row, RelationGetDescr(state->relation), 1, &number, &value, &is_null);
}
