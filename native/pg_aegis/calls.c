/* What is known of the functions that an expression calls. */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_proc.h"
#include "nodes/nodeFuncs.h"
#include "parser/scanner.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "pg_aegis.h"
#include "statement.h"

/* parser/scanner.h fixes this code for IDENT, but the header that defines it is not installed. */
#define IDENTIFIER_TOKEN 258

typedef struct
{
	Oid			function;
	const TracedColumn *column;
	bool		names_table;
	bool		names_column;
} BodySearch;

typedef struct
{
	const TracedColumn *column;
	Origin		origin;
} Calls;

static bool
has_prefix(const char *string, const char *prefix)
{
	return strncmp(string, prefix, strlen(prefix)) == 0;
}

/* The C symbol that a call runs, or "" if it is not in that library. Anyone could reuse a SQL name. */
static const char *
symbol_in(const char *library, const void *node)
{
	char	   *path = NULL;
	char	   *symbol;

	if (node != NULL && IsA(node, FuncExpr))
		fmgr_symbol(((const FuncExpr *) node)->funcid, &path, &symbol);
	if (path == NULL)
		return "";
	return strcmp(last_dir_separator(path) != NULL ? last_dir_separator(path) + 1 : path, library) == 0 ? symbol : "";
}

bool
call_encrypts(Node *node, const TracedColumn *column)
{
	return strstr(symbol_in(column->is_legacy ? "pgcrypto" : "pg_aegis", node), "_encrypt") != NULL;
}

bool
call_decrypts(Node *node, const TracedColumn *column)
{
	if (!column->is_legacy)
		return has_prefix(symbol_in("pg_aegis", node), "aegis_decrypt");
	return strstr(symbol_in("pgcrypto", node), "_decrypt") != NULL ||
		has_prefix(symbol_in("pg_aegis", node), "aegis_legacy_decrypt");
}

/* Whether a NULL argument gives NULL. */
bool
call_passes_null_on(Node *node)
{
	if (IsA(node, FuncExpr))
		return func_strict(((FuncExpr *) node)->funcid) || *symbol_in("pg_aegis", node) != '\0';
	if (IsA(node, OpExpr))
		return func_strict(((OpExpr *) node)->opfuncid);
	return IsA(node, CoerceViaIO);
}

/* A plain column's reader gives the plaintext the column's type. */
static Expr *
without_type(Expr *value)
{
	if (value != NULL && IsA(value, RelabelType))
		return ((RelabelType *) value)->arg;
	if (value != NULL && IsA(value, CoerceToDomain))
		return ((CoerceToDomain *) value)->arg;
	return strcmp(symbol_in("pg_aegis", value), "aegis_value") == 0 ? linitial(((FuncExpr *) value)->args) : value;
}

/* After the flip, the reader is inlined as CASE WHEN new IS NULL THEN <open legacy> ELSE <open new> END. */
bool
is_inlined_reader(const CaseExpr *choice)
{
	CaseWhen   *when = linitial(choice->args);
	NullTest   *test = (NullTest *) when->expr;
	Expr	   *opened = without_type(choice->defresult);

	return list_length(choice->args) == 1 && IsA(test, NullTest) && test->nulltesttype == IS_NULL &&
		has_prefix(symbol_in("pg_aegis", when->result), "aegis_legacy_decrypt") &&
		has_prefix(symbol_in("pg_aegis", opened), "aegis_decrypt") &&
		equal(test->arg, linitial(((FuncExpr *) opened)->args));
}

static char *
function_body(Oid function)
{
	HeapTuple	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	bool		is_null;
	char	   *body;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", function);

	/* A BEGIN ATOMIC or RETURN body is stored parsed, and not as text. */
	SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_prosqlbody, &is_null);
	body = TextDatumGetCString(is_null ? SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_prosrc, &is_null) :
							   DirectFunctionCall1(pg_get_function_sqlbody, ObjectIdGetDatum(function)));
	ReleaseSysCache(tuple);
	return body;
}

/* PostgreSQL's scanner skips comments and strings, and folds case. With no keywords, every word is an identifier. */
static void
search_body(void *arg)
{
	static const ScanKeywordList no_keywords = {0};
	BodySearch *search = arg;
	const char *table = get_rel_name(search->column->root);
	core_yy_extra_type extra;
	core_yyscan_t scanner = scanner_init(function_body(search->function), &extra, &no_keywords, NULL);
	core_YYSTYPE value;
	YYLTYPE		location;
	int			token;

	while ((token = core_yylex(&value, &location, scanner)) != 0)
	{
		if (token != IDENTIFIER_TOKEN)
			continue;
		search->names_table |= strcmp(value.str, table) == 0;
		search->names_column |= strcmp(value.str, search->column->name) == 0;
	}
	scanner_finish(scanner);
}

static Origin
of_user_function(Oid function, const TracedColumn *column)
{
	TraceKey	key = {.kind = TRACED_FUNCTION, .id = function};
	BodySearch	search = {function, column};
	Origin		origin;

	if (trace_lookup(column, key, &origin))
		return origin;

	/* A body in another language may not scan as SQL, and that must not fail the write. */
	try_in_subtransaction(search_body, &search);
	origin = search.names_table && search.names_column ? READS_IN_FUNCTION | MAY_REPLACE_NULL : 0;
	return trace_store(column, key, origin | MAY_READ_COLUMN);
}

/* Any user's function may run a query, unless it is in C. Built-in and C functions that do are not parallel safe. */
static bool
add_function(Oid function, void *context)
{
	Calls	   *calls = context;
	char	   *library;
	char	   *symbol;

	fmgr_symbol(function, &library, &symbol);
	if (function >= FirstNormalObjectId && library == NULL)
		calls->origin |= of_user_function(function, calls->column);
	else if (func_parallel(function) != PROPARALLEL_SAFE)
		calls->origin |= MAY_READ_COLUMN;
	return false;
}

/* What the node's functions may read by queries of their own. 0 if they run none. */
Origin
call_queries(Node *node, const TracedColumn *column)
{
	Calls		calls = {column};

	check_functions_in_node(node, add_function, &calls);
	return calls.origin;
}
