/*
 * The text that is sealed for a value of any type, and the way back.
 *
 * It is the type's own text form under fixed settings, so it is the same in
 * every session. aegis-migrate's workers use the same settings.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"

/* With YMD, a date such as 03/04/2020 is refused instead of being read one way or the other. */
static const char *const fixed_settings[][2] = {
	{"extra_float_digits", "1"},
	{"DateStyle", "ISO, YMD"},
	{"TimeZone", "UTC"},
	{"timezone_abbreviations", "Default"},
	{"IntervalStyle", "postgres"},
	{"bytea_output", "hex"},
	{"lc_monetary", "C"},
	{"xmloption", "content"},
	{"array_nulls", "on"},
};

/* How many of those, from the first, it takes. Changing one costs more than sealing a value. */
static size_t
settings_needed(Oid type)
{
	switch (type)
	{
		case VARCHAROID:
		case BPCHAROID:
		case BOOLOID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case NUMERICOID:
		case UUIDOID:
		case INETOID:
		case JSONOID:
		case JSONBOID:
			return 0;
		case FLOAT4OID:
		case FLOAT8OID:
			return 1;
		case DATEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return 4;
		default:
			return type_is_enum(type) ? 0 : lengthof(fixed_settings);
	}
}

/* restore_settings undoes it, and so does an error. */
static int
fix_settings(Oid base_type)
{
	size_t		count = settings_needed(base_type);
	int			level = 0;

	for (size_t i = 0; i < count; i++)
	{
		if (strcmp(GetConfigOption(fixed_settings[i][0], false, false), fixed_settings[i][1]) == 0)
			continue;
		if (level == 0)
			level = NewGUCNestLevel();
		set_config_option(fixed_settings[i][0], fixed_settings[i][1], PGC_USERSET, PGC_S_SESSION,
						  GUC_ACTION_SAVE, true, 0, false);
	}
	return level;
}

static void
restore_settings(int level)
{
	if (level != 0)
		AtEOXact_GUC(true, level);
}

PlainType
plain_type_of(Form_pg_attribute column, MemoryContext context)
{
	PlainType	type = {column->atttypid, InvalidOid, column->atttypmod, NULL, context};

	type.base_type = getBaseTypeAndTypmod(type.type, &type.typmod);
	return type;
}

static text *
to_text(Datum value, Oid base_type)
{
	int			level;
	Oid			output;
	bool		is_varlena;
	char	   *string;

	if (base_type == TEXTOID || base_type == VARCHAROID)
		return DatumGetTextPP(value);

	level = fix_settings(base_type);
	getTypeOutputInfo(base_type, &output, &is_varlena);
	string = OidOutputFunctionCall(output, value);
	restore_settings(level);
	return cstring_to_text(string);
}

/* The bytes that are sealed for a value. */
bytea *
plain_bytes(const PlainType *type, Datum value)
{
	bytea	   *bytes = type->base_type == BYTEAOID ? DatumGetByteaPP(value) : text_to_utf8(to_text(value, type->base_type));

	check_length(bytes_of(bytes).len, MAX_PLAINTEXT_LEN);
	return bytes;
}

/* For PG_CATCH. An error that may quote the value is ended and returned, and the caller must raise another. */
ErrorData *
plain_take_error(MemoryContext context)
{
	int			code = geterrcode();
	int			category = ERRCODE_TO_CATEGORY(code);
	ErrorData  *error;

	if (category == ERRCODE_OPERATOR_INTERVENTION || category == ERRCODE_TRANSACTION_ROLLBACK ||
		category == ERRCODE_INSUFFICIENT_RESOURCES || code == ERRCODE_LOCK_NOT_AVAILABLE)
		PG_RE_THROW();
	MemoryContextSwitchTo(context);
	error = CopyErrorData();
	FlushErrorState();
	return error;
}

static Datum
from_text(text *value, const PlainType *type)
{
	int			level = fix_settings(type->base_type);
	Oid			input;
	Oid			parameter;
	Datum		result;

	getTypeInputInfo(type->base_type, &input, &parameter);
	result = OidInputFunctionCall(input, text_to_cstring(value), parameter, type->typmod);
	restore_settings(level);
	return result;
}

/* As an assignment does: it refuses what a cast would cut short. Of the type's error, only its names and code are kept. */
static Datum
assigned(PlainType *type, struct varlena *value, bool is_text)
{
	MemoryContext context = CurrentMemoryContext;
	volatile Datum result = PointerGetDatum(value);

	PG_TRY();
	{
		if (is_text && type->base_type != TEXTOID)
			result = from_text(value, type);
		if (type->type != type->base_type)
			domain_check(result, false, type->type, &type->domain_cache, type->context);
	}
	PG_CATCH();
	{
		ErrorData  *error = plain_take_error(context);
		const char *name = error->constraint_name;

		ereport(ERROR,
				(errcode(error->sqlerrcode),
				 errmsg("the plaintext is not a valid value of type %s",
						format_type_with_typemod(type->type, type->type == type->base_type ? type->typmod : -1)),
				 name != NULL ? errdetail("It violates check constraint \"%s\".", name) : 0,
				 name != NULL ? errdomainconstraint(type->type, name) : 0,
				 errhint("Seal aegis_text(value), where the value has that type."),
				 errhidestmt(true), errhidecontext(true)));
	}
	PG_END_TRY();
	return result;
}

/* The value that sealed bytes stand for. */
Datum
plain_value(PlainType *type, bytea *bytes)
{
	return type->base_type == BYTEAOID ? assigned(type, bytes, false) : assigned(type, text_from_utf8(bytes), true);
}

static Oid
base_type_of_argument(FunctionCallInfo fcinfo, int index)
{
	Oid			type = get_fn_expr_argtype(fcinfo->flinfo, index);

	if (!OidIsValid(type))
		elog(ERROR, "could not determine the argument's type");
	return getBaseType(type);
}

PG_FUNCTION_INFO_V1(aegis_text);
Datum
aegis_text(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(to_text(PG_GETARG_DATUM(0), base_type_of_argument(fcinfo, 0)));
}

/* The second argument only gives the type. */
PG_FUNCTION_INFO_V1(aegis_value);
Datum
aegis_value(PG_FUNCTION_ARGS)
{
	FmgrInfo   *call_site = fcinfo->flinfo;
	PlainType  *type = call_site->fn_extra;

	if (type == NULL)
	{
		PlainType	found = {get_fn_expr_argtype(call_site, 1), base_type_of_argument(fcinfo, 1), -1, NULL, call_site->fn_mcxt};

		type = call_site->fn_extra = memcpy(MemoryContextAlloc(call_site->fn_mcxt, sizeof(found)), &found, sizeof(found));
	}
	if (!PG_ARGISNULL(0))
		return assigned(type, PG_GETARG_TEXT_PP(0), true);
	if (type->type != type->base_type)
		domain_check(0, true, type->type, &type->domain_cache, type->context);
	PG_RETURN_NULL();
}

/*
 * The reader's way to a plain column. It asks for the key's grant, so that a
 * missing one shows before the flip. The trigger knows the reader by this symbol.
 */
PG_FUNCTION_INFO_V1(aegis_legacy_decrypt_plain);
Datum
aegis_legacy_decrypt_plain(PG_FUNCTION_ARGS)
{
	key_row_require_grant(keyring_newest(keyring_of_call(fcinfo), bytes_of(PG_GETARG_TEXT_PP(1))));
	return PG_GETARG_DATUM(0);
}
