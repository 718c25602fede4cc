/* What the files that read the running statement's plan share. */
#ifndef PG_AEGIS_STATEMENT_H
#define PG_AEGIS_STATEMENT_H

#include "nodes/execnodes.h"
#include "utils/hsearch.h"

#pragma GCC visibility push(hidden)

/* statement.c */
typedef struct
{
	EState	   *estate;
	ResultRelInfo *target;		/* the table or partition that the trigger is on */
	Index		relation;		/* in the range table */
	ModifyTable *node;			/* NULL for COPY */
	int			position;		/* among the node's result relations */
} Statement;

typedef struct
{
	List	   *columns;		/* attribute numbers in Statement.relation */
	List	   *targets;		/* the first entries are the values of those columns */
	Plan	   *plan;			/* the node that computes the targets */
} SetClause;

extern bool statement_find(Statement *statement, const Trigger *trigger);
extern bool statement_set_clause(const Statement *statement, SetClause *set);

/* plan_tree.c */
typedef struct
{
	Node	   *expression;		/* NULL for every column of the plan */
	Plan	   *plan;			/* the node that computes it */
	bool		is_subquery;
} Definition;

extern List *plan_inputs(const PlannedStmt *planned, Plan *plan);
extern List *plan_conditions(Plan *plan);
extern List *plan_define_column(const PlannedStmt *planned, Plan *plan, const Var *var);
extern List *plan_define_parameter(const PlannedStmt *planned, int id);
extern Definition *plan_define_subquery(const PlannedStmt *planned, const SubPlan *subquery, int column);

/* An Origin says where a value may come from (FROM_*), and what it depends on. */
#define FROM_OLD_VALUE	0x01	/* the row's own value of the column, untouched */
#define FROM_OTHER_SCAN	0x02	/* the column, untouched, by way of a second scan or a subquery */
#define FROM_ENCRYPTION	0x04
#define FROM_ELSEWHERE	0x08
#define FROM_ANYWHERE	0x0F

#define READS_OLD_VALUE	0x10
#define READS_INDIRECTLY 0x20	/* reads the column through a whole row, a second scan or a subquery */
#define READS_COLUMN	(READS_OLD_VALUE | READS_INDIRECTLY)
#define MAY_READ_COLUMN	0x40	/* calls a user's function, or decrypts what may be the column */
#define MAY_REPLACE_NULL 0x80	/* may have a value because the column has none */
#define READS_IN_FUNCTION 0x100 /* calls a user's function whose body names the table and the column */

typedef int Origin;

/* trace_cache.c */
typedef struct
{
	EState	   *estate;
	ModifyTable *node;
	Oid			root;			/* the table, or the root of its partition tree */
	const char *name;
	bool		is_legacy;
	HTAB	   *traced;			/* an Origin for each TraceKey */
} TracedColumn;

/* It is hashed as bytes, so it must have no padding. */
typedef struct
{
	enum
	{
		TRACED_EXPRESSION, TRACED_CONDITIONS, TRACED_PARAMETER, TRACED_FUNCTION,
	}			kind;
	uint32		id;				/* of a parameter or a function */
	const Node *expression;
	const Plan *plan;
} TraceKey;

extern const TracedColumn *traced_column(const Statement *statement, const char *name, bool is_legacy);
extern bool trace_lookup(const TracedColumn *column, TraceKey key, Origin *origin);
extern Origin trace_store(const TracedColumn *column, TraceKey key, Origin origin);

/* calls.c */
extern bool call_encrypts(Node *node, const TracedColumn *column);
extern bool call_decrypts(Node *node, const TracedColumn *column);
extern bool call_passes_null_on(Node *node);
extern Origin call_queries(Node *node, const TracedColumn *column);
extern bool is_inlined_reader(const CaseExpr *choice);

/* origin.c */
extern Origin origin_of_expression(Node *expression, Plan *plan, const TracedColumn *column);
extern Origin origin_of_conditions(Plan *plan, const TracedColumn *column);

#pragma GCC visibility pop

#endif
