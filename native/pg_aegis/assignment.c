/*
 * What does a statement mean by the value that it gives the copy?
 *
 * On a row that has no copy yet, "copy = NULL" gives the same row as
 * "copy = coalesce($1, copy)". A statement must do to such a row what it would
 * do to a filled one, so it goes ahead only if its plan proves what that is.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/xact.h"
#include "catalog/pg_trigger.h"
#include "executor/executor.h"
#include "parser/parsetree.h"
#include "replication/logicalworker.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "pg_aegis.h"
#include "statement.h"

/* Lasts for one statement on one table. */
struct Assignment
{
	Statement	statement;
	const char *source_name;
	const char *copy_name;
	AttrNumber	source;
	AttrNumber	copy;
	bool		copy_is_legacy;

	/* What is known of the last SET clause. An origin is 0 if the clause does not name the column. */
	List	   *targets;
	Origin		source_origin;
	Origin		copy_origin;
	bool		conditions_read_copy;
};

Assignment *
assignment_create(MemoryContext context, Relation relation, AttrNumber source, AttrNumber copy, bool copy_is_legacy)
{
	Assignment *assignment = MemoryContextAllocZero(context, sizeof(Assignment));

	assignment->source_name = NameStr(TupleDescAttr(RelationGetDescr(relation), source - 1)->attname);
	assignment->copy_name = NameStr(TupleDescAttr(RelationGetDescr(relation), copy - 1)->attname);
	assignment->source = source;
	assignment->copy = copy;
	assignment->copy_is_legacy = copy_is_legacy;
	return assignment;
}

static bool
has_column(const Bitmapset *columns, AttrNumber column)
{
	return bms_is_member(column - FirstLowInvalidHeapAttributeNumber, columns);
}

static AttrNumber
column_in_plan(const Statement *statement, const char *name)
{
	return get_attnum(exec_rt_fetch(statement->relation, statement->estate)->relid, name);
}

static Origin
assigned_origin(const Statement *statement, const SetClause *set, const char *name, bool is_legacy)
{
	AttrNumber	number = column_in_plan(statement, name);
	ListCell   *cell;

	foreach(cell, set->columns)
	{
		if (lfirst_int(cell) == number)
		{
			TargetEntry *entry = list_nth(set->targets, foreach_current_index(cell));
			Origin		origin = origin_of_expression((Node *) entry->expr, set->plan,
													  traced_column(statement, name, is_legacy));

			return origin & FROM_ANYWHERE ? origin : origin | FROM_ELSEWHERE;
		}
	}
	return 0;
}

/* Traces the SET clause that updates this row. False if it can't be found. */
static bool
read_clause(Assignment *assignment, const TriggerData *data)
{
	Statement  *statement = &assignment->statement;
	bool		copy_is_legacy = assignment->copy_is_legacy;
	SetClause	set;

	if (!statement_find(statement, data->tg_trigger) || !statement_set_clause(statement, &set))
		return false;
	if (set.targets != assignment->targets)
	{
		const TracedColumn *copy = traced_column(statement, assignment->copy_name, copy_is_legacy);

		assignment->conditions_read_copy = origin_of_conditions(&statement->node->plan, copy) != 0;
		assignment->source_origin = assigned_origin(statement, &set, assignment->source_name, !copy_is_legacy);
		assignment->copy_origin = assigned_origin(statement, &set, assignment->copy_name, copy_is_legacy);
		assignment->targets = set.targets;
	}
	return true;
}

/* If the row has changed, a second scan in this statement may have read it before a worker filled it. */
static bool
changed_since_statement_began(HeapTuple row)
{
	TransactionId writer = HeapTupleHeaderGetXmin(row->t_data);

	return ActiveSnapshotSet() && !TransactionIdIsCurrentTransactionId(writer) &&
		XidInMVCCSnapshot(writer, GetActiveSnapshot());
}

static Intent
intent_of_value(const Assignment *assignment)
{
	Origin		origin = assignment->copy_origin;

	if ((origin & MAY_REPLACE_NULL) && (origin & READS_OLD_VALUE))
		return INTENT_UNCLEAR;
	return (origin & MAY_REPLACE_NULL) || assignment->conditions_read_copy ? INTENT_UNPROVED : INTENT_WRITE;
}

static Intent
intent_of_null(const Assignment *assignment)
{
	Origin		origin = assignment->copy_origin;

	if ((origin & FROM_ANYWHERE) == FROM_OLD_VALUE)
		return origin & READS_IN_FUNCTION ? INTENT_UNCLEAR : INTENT_KEEP;
	if (origin & READS_COLUMN)
		return INTENT_UNCLEAR;
	return origin == FROM_ENCRYPTION && !assignment->conditions_read_copy ? INTENT_WRITE : INTENT_UNPROVED;
}

/*
 * A publisher sends every column except an unchanged TOASTed one, so a named
 * column proves nothing. A real erasure on the publisher changes the source too.
 */
static Intent
intent_of_replicated_null(const Assignment *assignment, const TriggerData *data, bool was_null)
{
	if (!was_null && !has_column(data->tg_updatedcols, assignment->source))
		ereport(WARNING,
				(errmsg("a replicated NULL was not taken as an erasure in \"%s\"",
						RelationGetRelationName(data->tg_relation)),
				 errhint("Keep the publisher and the subscriber in the same phase of the migration.")));
	return was_null ? INTENT_KEEP : INTENT_RECOMPUTE;
}

/* What an UPDATE means, when it gives the copy a new value or leaves it NULL. */
Intent
assignment_intent(Assignment *assignment, const TriggerData *data, bool was_null, bool is_null)
{
	bool		names_source = has_column(data->tg_updatedcols, assignment->source);
	bool		names_copy = has_column(data->tg_updatedcols, assignment->copy);
	bool		raced = !was_null && changed_since_statement_began(data->tg_trigtuple);

	if (was_null && is_null && !names_copy)
		return INTENT_KEEP;
	if (IsLogicalWorker())
		return is_null ? intent_of_replicated_null(assignment, data, was_null) : INTENT_WRITE;
	if (!is_null && (!names_copy || (!was_null && !raced)))
		return INTENT_WRITE;

	if (!read_clause(assignment, data))
	{
		if (!is_null)
			return was_null ? INTENT_UNPROVED : INTENT_WRITE;
		return was_null || names_source ? INTENT_UNCLEAR : INTENT_WRITE;
	}
	if (is_null && was_null && assignment->copy_origin == 0)
		return INTENT_KEEP;
	if (is_null && assignment->source_origin != 0)
		return INTENT_RECOMPUTE;
	if (was_null || (raced && (assignment->copy_origin & (READS_INDIRECTLY | READS_IN_FUNCTION))))
		return is_null ? intent_of_null(assignment) : intent_of_value(assignment);

	/* This row is filled, but the one that the NULL was copied from may not be. */
	return is_null && (assignment->copy_origin & FROM_ANYWHERE) == FROM_OTHER_SCAN ? INTENT_UNPROVED : INTENT_WRITE;
}

/* Whether an INSERT of a single row gives the column a literal NULL. */
static bool
inserts_null(const Statement *statement, const char *name)
{
	TargetEntry *entry;

	if (statement->node == NULL || statement->node->operation != CMD_INSERT)
		return false;
	entry = get_tle_by_resno(outerPlan(statement->node)->targetlist, column_in_plan(statement, name));
	return entry != NULL && IsA(entry->expr, Const) && ((Const *) entry->expr)->constisnull;
}

static bool
others_may_assign_source(const Assignment *assignment, const TriggerData *data)
{
	const TriggerDesc *all = data->tg_relation->trigdesc;

	for (int i = 0; all != NULL && i < all->numtriggers; i++)
		if (TRIGGER_FOR_ROW(all->triggers[i].tgtype) && TRIGGER_FOR_BEFORE(all->triggers[i].tgtype) &&
			all->triggers[i].tgfoid != data->tg_trigger->tgfoid)
			return true;
	return TupleDescAttr(RelationGetDescr(data->tg_relation), assignment->source - 1)->atthasdef;
}

/*
 * Whether the statement writes the copy and not the source, so that a change to
 * the source is the work of an earlier trigger or a default. False if in doubt,
 * since a write to the source must not fail.
 */
bool
assignment_is_to_copy_alone(Assignment *assignment, const TriggerData *data)
{
	Statement  *statement = &assignment->statement;
	const Bitmapset *columns = data->tg_updatedcols;

	if (IsLogicalWorker() || !others_may_assign_source(assignment, data))
		return false;
	if (TRIGGER_FIRED_BY_UPDATE(data->tg_event))
	{
		if (!has_column(columns, assignment->copy))
			return false;
		if (!read_clause(assignment, data))
			return !has_column(columns, assignment->source);
		return assignment->copy_origin != 0 && (assignment->source_origin & FROM_ANYWHERE & ~FROM_OLD_VALUE) == 0;
	}

	if (!statement_find(statement, data->tg_trigger))
		return false;
	/* A row that an UPDATE moves to another partition is inserted there. */
	columns = bms_union(ExecGetInsertedCols(statement->target, statement->estate),
						statement->node != NULL && statement->node->operation != CMD_INSERT ?
						ExecGetUpdatedCols(statement->target, statement->estate) : NULL);
	return has_column(columns, assignment->copy) &&
		(!has_column(columns, assignment->source) || inserts_null(statement, assignment->source_name));
}
