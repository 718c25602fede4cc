/* What the files that read the running statement's plan share. */
#ifndef PG_AEGIS_STATEMENT_H
#define PG_AEGIS_STATEMENT_H

#include "nodes/execnodes.h"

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
	List	   *targets;		/* one for each column, first */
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

/* origin.c: where a value may come from, and what it depends on */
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

typedef int Origin;

typedef struct
{
	const Statement *statement;
	const char *name;
	bool		is_legacy;
} TracedColumn;

extern Origin origin_of(Node *expression, Plan *plan, const TracedColumn *column);
extern bool conditions_read(Plan *plan, const TracedColumn *column);

#pragma GCC visibility pop

#endif
