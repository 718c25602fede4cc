/*
 * Keeps what tracing has found until the statement ends.
 *
 * Each partition has its own trigger state, but they all share one plan, which
 * has a scan for each. Tracing it again for every partition would take cubic time.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "statement.h"

typedef struct
{
	TracedColumn column;
	dlist_node	link;
	MemoryContextCallback on_statement_end;
} LiveColumn;

typedef struct
{
	TraceKey	key;
	Origin		origin;
} Traced;

/* The columns traced for the statements that are running, which may be nested. */
static dlist_head live_columns = DLIST_STATIC_INIT(live_columns);

static void
forget_column(void *arg)
{
	dlist_delete(&((LiveColumn *) arg)->link);
}

/* Every partition that the statement writes gets the same object for the same column. */
const TracedColumn *
traced_column(const Statement *statement, const char *name, bool is_legacy)
{
	MemoryContext context = statement->estate->es_query_cxt;
	Oid			root = column_root(RelationGetRelid(statement->target->ri_RelationDesc), name);
	HASHCTL		layout = {.keysize = sizeof(TraceKey), .entrysize = sizeof(Traced), .hcxt = context};
	LiveColumn *live;
	dlist_iter	iterator;

	dlist_foreach(iterator, &live_columns)
	{
		const TracedColumn *each = &dlist_container(LiveColumn, link, iterator.cur)->column;

		if (each->estate == statement->estate && each->node == statement->node && each->root == root &&
			each->is_legacy == is_legacy && strcmp(each->name, name) == 0)
			return each;
	}

	live = MemoryContextAlloc(context, sizeof(LiveColumn));
	live->column = (TracedColumn) {statement->estate, statement->node, root, MemoryContextStrdup(context, name), is_legacy};
	live->column.traced = hash_create("pg_aegis traces", 8, &layout, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	live->on_statement_end = (MemoryContextCallback) {.func = forget_column, .arg = live};
	dlist_push_head(&live_columns, &live->link);
	MemoryContextRegisterResetCallback(context, &live->on_statement_end);
	return &live->column;
}

bool
trace_lookup(const TracedColumn *column, TraceKey key, Origin *origin)
{
	Traced	   *found = hash_search(column->traced, &key, HASH_FIND, NULL);

	if (found != NULL)
		*origin = found->origin;
	return found != NULL;
}

/* Returns the origin. */
Origin
trace_store(const TracedColumn *column, TraceKey key, Origin origin)
{
	((Traced *) hash_search(column->traced, &key, HASH_ENTER, NULL))->origin = origin;
	return origin;
}
