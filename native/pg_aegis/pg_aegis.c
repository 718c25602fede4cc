/* The library's start-up, and its report on itself. */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/json.h"

#include "paths.h"
#include "pg_aegis.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	am_init();
	root_keys_define_settings();
}

static void
append_member(StringInfo json, const char *name, const char *value)
{
	appendStringInfo(json, "\"%s\": ", name);
	if (value == NULL)
		appendStringInfoString(json, "null");
	else
		escape_json(json, value);
	appendStringInfoString(json, ", ");
}

PG_FUNCTION_INFO_V1(aegis_status);
Datum
aegis_status(PG_FUNCTION_ARGS)
{
	StringInfo	json = makeStringInfo();
	List	   *fingerprints;
	ListCell   *cell;

	root_keys_refresh();
	fingerprints = root_keys_fingerprints();

	appendStringInfoChar(json, '{');
	append_member(json, "version", PG_AEGIS_VERSION);
	append_member(json, "aes", am_path_current(AM_AES));
	append_member(json, "s2k", am_path_current(AM_S2K));
	append_member(json, "key_source", root_keys_source());
	append_member(json, "problem", root_keys_problem());
	appendStringInfoString(json, "\"root_fingerprints\": [");
	foreach(cell, fingerprints)
		appendStringInfo(json, "%s\"%s\"", foreach_current_index(cell) > 0 ? ", " : "", (char *) lfirst(cell));
	appendStringInfoString(json, "]}");

	PG_RETURN_TEXT_P(cstring_to_text(json->data));
}
