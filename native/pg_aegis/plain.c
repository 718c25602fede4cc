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

#include "pg_aegis.h"

/* With YMD, a date such as 03/04/2020 is refused instead of being read one way or the other. */
static const char *const fixed_settings[][2] = {
	{"DateStyle", "ISO, YMD"},
	{"TimeZone", "UTC"},
	{"timezone_abbreviations", "Default"},
	{"IntervalStyle", "postgres"},
	{"extra_float_digits", "1"},
	{"bytea_output", "hex"},
	{"lc_monetary", "C"},
	{"xmloption", "content"},
	{"array_nulls", "on"},
};

static bool
ignores_settings(Oid type)
{
	return type == BPCHAROID || type == UUIDOID || type == NUMERICOID || type == INT4OID || type == INT8OID ||
		type == JSONBOID;
}

/* AtEOXact_GUC undoes it, and so does an error. */
static int
fix_settings(Oid base_type)
{
	int			level = NewGUCNestLevel();

	for (size_t i = 0; i < lengthof(fixed_settings) && !ignores_settings(base_type); i++)
		if (strcmp(GetConfigOption(fixed_settings[i][0], false, false), fixed_settings[i][1]) != 0)
			set_config_option(fixed_settings[i][0], fixed_settings[i][1], PGC_USERSET, PGC_S_SESSION,
							  GUC_ACTION_SAVE, true, 0, false);
	return level;
}

text *
plain_to_text(Datum value, Oid base_type)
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
	AtEOXact_GUC(true, level);
	return cstring_to_text(string);
}

static bool
is_about_the_text(int code)
{
	int			category = ERRCODE_TO_CATEGORY(code);

	return category != ERRCODE_OPERATOR_INTERVENTION && category != ERRCODE_TRANSACTION_ROLLBACK &&
		category != ERRCODE_INSUFFICIENT_RESOURCES && code != ERRCODE_LOCK_NOT_AVAILABLE;
}

/* An input function's error quotes the text, so it is replaced. Only its SQLSTATE is kept. */
Datum
plain_from_text(text *value, Oid base_type, int32 typmod)
{
	MemoryContext context = CurrentMemoryContext;
	volatile Datum result = 0;
	int			level;
	Oid			input;
	Oid			parameter;

	if (base_type == TEXTOID)
		return PointerGetDatum(value);

	level = fix_settings(base_type);
	getTypeInputInfo(base_type, &input, &parameter);
	PG_TRY();
	{
		result = OidInputFunctionCall(input, text_to_cstring(value), parameter, typmod);
	}
	PG_CATCH();
	{
		int			code = geterrcode();

		if (!is_about_the_text(code))
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		FlushErrorState();
		ereport(ERROR,
				(errcode(code),
				 errmsg("the plaintext is not a valid value of type %s",
						format_type_with_typemod(base_type, typmod)),
				 errhint("Seal aegis_text(value), where the value has that type."),
				 errhidestmt(true)));
	}
	PG_END_TRY();
	AtEOXact_GUC(true, level);
	return result;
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
	PG_RETURN_TEXT_P(plain_to_text(PG_GETARG_DATUM(0), base_type_of_argument(fcinfo, 0)));
}

/* The second argument only gives the type. */
PG_FUNCTION_INFO_V1(aegis_value);
Datum
aegis_value(PG_FUNCTION_ARGS)
{
	Oid			base_type = base_type_of_argument(fcinfo, 1);
	Oid			type = get_fn_expr_argtype(fcinfo->flinfo, 1);
	bool		is_null = PG_ARGISNULL(0);
	Datum		value = is_null ? 0 : plain_from_text(PG_GETARG_TEXT_PP(0), base_type, -1);

	if (type != base_type)
		domain_check(value, is_null, type, &fcinfo->flinfo->fn_extra, fcinfo->flinfo->fn_mcxt);
	fcinfo->isnull = is_null;
	return value;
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
