/* Two ways to catch an error and go on. Both let a query cancel through. */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/resowner.h"

#include "pg_aegis.h"

#define MAX_ARGS 4

static bool
is_about_the_value(int code)
{
	return ERRCODE_TO_CATEGORY(code) == ERRCODE_DATA_EXCEPTION ||
		ERRCODE_TO_CATEGORY(code) == ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION ||
		ERRCODE_TO_CATEGORY(code) == ERRCODE_PROGRAM_LIMIT_EXCEEDED;
}

static bool
must_end_the_statement(int code)
{
	return ERRCODE_TO_CATEGORY(code) == ERRCODE_OPERATOR_INTERVENTION ||
		ERRCODE_TO_CATEGORY(code) == ERRCODE_TRANSACTION_ROLLBACK;
}

static void
release_owner(ResourceOwner owner)
{
	ResourceOwnerRelease(owner, RESOURCE_RELEASE_BEFORE_LOCKS, false, false);
	ResourceOwnerRelease(owner, RESOURCE_RELEASE_LOCKS, false, false);
	ResourceOwnerRelease(owner, RESOURCE_RELEASE_AFTER_LOCKS, false, false);
	ResourceOwnerDelete(owner);
}

/*
 * Calls a function that only computes, and returns its error about the
 * input, if any. A subtransaction is not allowed in a parallel query, and such
 * a function needs none: all that it can hold belongs to a resource owner.
 */
ErrorData *
try_function(PGFunction function, int nargs, const Datum *args, bytea **result)
{
	LOCAL_FCINFO(call, MAX_ARGS);
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner outer = CurrentResourceOwner;
	ResourceOwner owner = ResourceOwnerCreate(outer, "pg_aegis");
	uint32		holdoff = InterruptHoldoffCount;
	uint32		cancel_holdoff = QueryCancelHoldoffCount;
	ErrorData  *volatile error = NULL;

	InitFunctionCallInfoData(*call, NULL, nargs, InvalidOid, NULL, NULL);
	for (int i = 0; i < nargs; i++)
		call->args[i] = (NullableDatum) {args[i], false};

	*result = NULL;
	CurrentResourceOwner = owner;
	PG_TRY();
	{
		*result = (bytea *) DatumGetPointer(function(call));
	}
	PG_CATCH();
	{
		CurrentResourceOwner = outer;
		if (!is_about_the_value(geterrcode()))
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		InterruptHoldoffCount = holdoff;
		QueryCancelHoldoffCount = cancel_holdoff;
	}
	PG_END_TRY();
	CurrentResourceOwner = outer;
	release_owner(owner);
	return error;
}

/* Runs any step, and returns its error, if any. A step that writes no row takes no transaction id. */
ErrorData *
try_in_subtransaction(void (*step) (void *), void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData  *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		step(arg);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;

	if (error != NULL && must_end_the_statement(error->sqlerrcode))
		ReThrowError(error);
	return error;
}
