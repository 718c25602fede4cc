\echo Use "ALTER EXTENSION pg_aegis UPDATE TO '1.2'" to load this file. \quit

ALTER FUNCTION aegis_decrypt(bytea, text) STRICT;
ALTER FUNCTION aegis_decrypt_bytea(bytea, text) STRICT;

-- For a sealed column: the trigger that stays on it, and its DEFAULT.

CREATE FUNCTION aegis_guard() RETURNS trigger
	AS 'MODULE_PATHNAME', 'aegis_guard' LANGUAGE C VOLATILE;

CREATE FUNCTION aegis_default(rules text, key_name text) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_default' LANGUAGE C VOLATILE STRICT PARALLEL SAFE;

-- For matchers. search.c explains them.

CREATE FUNCTION aegis_search_support(internal) RETURNS internal
	AS 'MODULE_PATHNAME', 'aegis_search_support' LANGUAGE C STRICT;

CREATE FUNCTION aegis_search(wanted anyelement, test boolean, simple_test boolean) RETURNS boolean
	AS 'MODULE_PATHNAME', 'aegis_not_planned' LANGUAGE C STABLE PARALLEL SAFE SUPPORT aegis_search_support;

CREATE FUNCTION aegis_wanted(of_type anyelement) RETURNS anyelement
	AS 'MODULE_PATHNAME', 'aegis_not_planned' LANGUAGE C STABLE PARALLEL SAFE SUPPORT aegis_search_support;

CREATE FUNCTION aegis_confirm(test boolean) RETURNS boolean
	AS 'MODULE_PATHNAME', 'aegis_confirm' LANGUAGE C STABLE STRICT PARALLEL SAFE COST 100;

-- For the SQL that "aegis-migrate schema" prints. It returns the column "wrapped" of a new key row.

CREATE FUNCTION aegis_wrap_new(
	id bigint, name text, version integer, format smallint, roles text[], root_fingerprint text, suffix bytea
) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_wrap_new' LANGUAGE C VOLATILE STRICT;

REVOKE EXECUTE ON FUNCTION aegis_wrap_new FROM PUBLIC;
