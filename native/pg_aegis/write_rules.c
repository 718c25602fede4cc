/*
 * What a write does to a row's two columns.
 *
 * While the copy is closed, a NULL there may mean "not filled yet", so it only
 * follows the source. Once it is open, NULL means NULL, and either column may
 * be written. A rebuild's copy is always closed.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "catalog/pg_trigger.h"
#include "replication/logicalworker.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

typedef enum
{
	NEITHER_FOLLOWS,
	COPY_FOLLOWS,
	SOURCE_FOLLOWS,
} Verdict;

typedef struct
{
	const TriggerData *data;
	DualWrite  *state;
	Cell		source;
	Cell		copy;
	bool		agree;			/* the result of compare_columns */
} Write;

typedef struct
{
	DualWrite  *state;
	Oid			sequence;
} Activity;

static Cell
read_cell(const TriggerData *data, const DualWrite *state, const Column *column, HeapTuple before, HeapTuple after)
{
	Cell		cell = {0};

	cell.value = heap_getattr(after, column->number, RelationGetDescr(state->relation), &cell.is_null);
	cell.is_marker = column == &state->sealed && !cell.is_null && value_length(cell.value) == MARKER_LEN;
	cell.changed = before != NULL ? row_changes(state->relation, column->number, before, after) : !cell.is_null;
	cell.is_named = bms_is_member(column->number - FirstLowInvalidHeapAttributeNumber, data->tg_updatedcols);
	return cell;
}

/* Anyone can put this trigger on a table. So the table's owner needs UPDATE on the sequence, or a record for the table. */
static void
note_if_entitled(void *arg)
{
	Activity   *activity = arg;
	Oid			owner = activity->state->relation->rd_rel->relowner;

	if (pg_class_aclcheck(activity->sequence, owner, ACL_UPDATE) != ACLCHECK_OK)
		require_record(activity->state);
	activity_note(activity->sequence);
}

static void
note_write(DualWrite *state, const char *sequence)
{
	Activity	activity = {state, activity_due(sequence)};

	if (OidIsValid(activity.sequence))
		try_in_subtransaction(note_if_entitled, &activity);
}

/* The statement is hidden from the log, since it may hold plaintext or the application's passphrase. */
static void
refuse(const Write *write, int code, const char *problem, const char *hint)
{
	const DualWrite *state = write->state;

	ereport(ERROR,
			(errcode(code),
			 errmsg("column \"%s\" of \"%s\" %s", state->copy->name, RelationGetRelationName(state->relation), problem),
			 errhint("%s", hint), errhidestmt(true), errhidecontext(true)));
}

static Verdict
written_through_copy(const Write *write)
{
	const DualWrite *state = write->state;
	const char *remedy = state->copy == &state->sealed ?
		"Run \"aegis-migrate run\" before you deploy the version that writes it." :
		"Let \"aegis-migrate rollback --to 4\" finish first.";

	if (state->is_closed)
		refuse(write, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "cannot be written until every row of it is filled",
			   psprintf("%s Until then, write %s.", remedy, quote_identifier(state->source->name)));
	return SOURCE_FOLLOWS;
}

static void
refuse_disagreement(const Write *write, const char *hint)
{
	refuse(write, ERRCODE_TRIGGERED_ACTION_EXCEPTION,
		   psprintf("and column \"%s\" were given different values", write->state->source->name), hint);
}

static void
compare_columns(void *arg)
{
	Write	   *write = arg;
	DualWrite  *state = write->state;

	write->agree = bytes_equal(bytes_of(plaintext_of(state, state->copy, write->copy.value)),
							   bytes_of(plaintext_of(state, state->source, write->source.value)));
}

/*
 * Whether following the source could lose what the copy was given. A role
 * without the grant can't have sealed a value. So if it gave the source too, it
 * only saves a copy that it loaded.
 */
static bool
columns_disagree(Write *write, bool gave_source)
{
	ErrorData  *error;

	if (write->source.is_null || write->copy.is_null)
		return write->source.is_null != write->copy.is_null;
	error = try_in_subtransaction(compare_columns, write);
	return error == NULL ? !write->agree : !(gave_source && error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE);
}

static bool
has_earlier_insert_trigger(const TriggerData *data)
{
	const TriggerDesc *all = data->tg_relation->trigdesc;

	for (const Trigger *each = all->triggers; each < all->triggers + all->numtriggers; each++)
		if (TRIGGER_TYPE_MATCHES(each->tgtype, TRIGGER_TYPE_ROW, TRIGGER_TYPE_BEFORE, TRIGGER_TYPE_INSERT) &&
			each->tgenabled != TRIGGER_DISABLED && each->tgfoid != data->tg_trigger->tgfoid)
			return true;
	return false;
}

/* aegis-migrate makes a blank marker the new column's DEFAULT where the legacy column has one. */
static bool
shows_omission(const DualWrite *state)
{
	return !state->is_closed && TupleDescAttr(RelationGetDescr(state->relation), state->sealed.number - 1)->atthasdef;
}

static bool
is_left_out(const Cell *copy)
{
	return copy->is_marker && is_blank_marker(bytes_of(DatumGetByteaPP(copy->value)));
}

static Verdict
judge_insert(Write *write)
{
	DualWrite  *state = write->state;
	const Cell *source = &write->source;
	const Cell *copy = &write->copy;
	Likeness	likeness;
	bool		has_trigger;

	if (is_left_out(copy))
		return COPY_FOLLOWS;
	if (source->is_null)
		return copy->is_null ? NEITHER_FOLLOWS : written_through_copy(write);
	if (state->source != &state->legacy || (copy->is_null && !shows_omission(state)))
		return COPY_FOLLOWS;

	/* The statement gave the copy. The source is its own too, or a default's, or an earlier trigger's. */
	likeness = likeness_to_default(state, source->value);
	has_trigger = !state->is_closed && !copy->is_null && !copy->is_marker && has_earlier_insert_trigger(write->data);
	if ((likeness == IS_NOT_DEFAULT && !has_trigger) || !columns_disagree(write, likeness == IS_NOT_DEFAULT))
		return COPY_FOLLOWS;
	if (likeness != IS_DEFAULT)
		refuse_disagreement(write, psprintf("Insert only one of the two. If a default or a trigger fills %s, have it leave "
											"such a row alone.", quote_identifier(state->source->name)));
	return written_through_copy(write);
}

/* The statement leaves the source out, though an earlier trigger may have changed it. */
static Verdict
judge_update_of_copy(Write *write)
{
	const Cell *source = &write->source;
	const Cell *copy = &write->copy;
	const char *name = quote_identifier(write->state->source->name);

	if (write->state->is_closed && source->changed && !copy->is_named)
		return COPY_FOLLOWS;
	written_through_copy(write);
	if (copy->is_null && !copy->changed && !source->is_null)
		refuse(write, ERRCODE_TRIGGERED_ACTION_EXCEPTION, "is not filled in this row, so a NULL there may not mean to erase it",
			   psprintf("Run \"aegis-migrate backfill\". To erase the value before that, set %s to NULL.", name));
	if (!source->changed)
		return copy->changed ? SOURCE_FOLLOWS : NEITHER_FOLLOWS;
	if (copy->changed && columns_disagree(write, true))
		refuse_disagreement(write, psprintf("Another trigger assigns %s. Make it fire only on INSERT OR UPDATE OF %s, "
											"or write that column instead.", name, name));
	return COPY_FOLLOWS;
}

/* This is a model that maps every column and saves them all. Its old version looks like its new one. */
static Verdict
judge_update_of_both(Write *write)
{
	DualWrite  *state = write->state;
	const Cell *source = &write->source;
	const Cell *copy = &write->copy;

	if (state->is_closed)
		note_write(state, state->closed_flag);
	if (!copy->changed)
		return source->changed ? COPY_FOLLOWS : NEITHER_FOLLOWS;
	if (!source->changed && !copy->is_null)
		return written_through_copy(write);
	if (!state->is_closed && columns_disagree(write, true))
		refuse_disagreement(write, "Have each version of the application map only the column that it writes.");
	return COPY_FOLLOWS;
}

/*
 * A publisher sends every column except an unchanged TOASTed one, so names
 * prove nothing. A real erasure there changes the source too.
 */
static Verdict
judge_replicated(const Write *write)
{
	const Cell *copy = &write->copy;

	if (write->source.changed || (copy->changed && (copy->is_null || copy->is_marker)))
		return COPY_FOLLOWS;
	return copy->changed ? SOURCE_FOLLOWS : NEITHER_FOLLOWS;
}

static Verdict
judge(Write *write, bool is_insert)
{
	if (IsLogicalWorker())
		return judge_replicated(write);
	if (is_insert)
		return judge_insert(write);
	if (write->copy.is_named || write->copy.changed)
		return write->source.is_named ? judge_update_of_both(write) : judge_update_of_copy(write);
	return write->source.changed ? COPY_FOLLOWS : NEITHER_FOLLOWS;
}

/* The statement says SET new = DEFAULT. */
static HeapTuple
both_take_default(DualWrite *state, HeapTuple row)
{
	Cell		given = legacy_default(state);

	return copy_follows(state, row_with(state->relation, row, state->legacy.number, given.value, given.is_null), &given);
}

HeapTuple
keep_in_step(const TriggerData *data, DualWrite *state, HeapTuple before, HeapTuple row)
{
	Write		write = {data, state, read_cell(data, state, state->source, before, row), read_cell(data, state, state->copy, before, row)};
	const Cell *source = &write.source;
	const Cell *copy = &write.copy;
	Verdict		verdict;

	state->tenant_row = row;
	verdict = judge(&write, before == NULL);
	if (verdict == SOURCE_FOLLOWS)
	{
		row = is_left_out(copy) ? both_take_default(state, row) : source_follows(state, row, copy);
		note_write(state, state->copy->sequence);
		return row;
	}

	/* A copy that holds no value is one that a model loaded, so this is no write to both. */
	if (source->changed && (!copy->changed || copy->is_marker || (copy->is_null && !source->is_null)))
		note_write(state, state->source->sequence);
	if (!source->changed && !source->is_null && changes_tenant(state, before, row))
	{
		if (state->source == &state->legacy)
			return follow_tenant(state, before, row, source, copy);
		/* An unfilled row is filled too, since a worker may have read it under its former tenant. */
		return copy_follows(state, row, source);
	}
	/* If the row moves to another partition, it is inserted there, and its NULL would count as given. */
	if (verdict == COPY_FOLLOWS || (copy->is_null && !source->is_null && shows_omission(state)))
		return copy_follows(state, row, source);
	return row;
}
