"""The reader: a function on the table's row that is the application's feature flag.

A column's matcher is installed, published and removed with it.
"""

from collections.abc import Callable

from aegis_migrate.database.plain import without_length
from aegis_migrate.database.quoting import body, do_block, ident, literal
from aegis_migrate.schema import closing, matcher
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def final_code(column: SealedColumn, extension_schema: str) -> str:
    return f"SELECT {_opened(column, ident(extension_schema))}"


def code(target: Target, state: State, extension_schema: str) -> str:
    schema, key = ident(extension_schema), literal(target.key)
    legacy = target.source.read_sql(schema, f"$1.{target.legacy_sql}", key, literal(target.record))
    if state.reads == "legacy":
        return f"SELECT {legacy}"
    if state.new_is_master:
        return final_code(target, extension_schema)
    # A row may hold the marker, or be unfilled since our trigger was disabled.
    is_unconverted = closing.is_unconverted_sql(f"$1.{target.new_sql}")
    return f"SELECT CASE WHEN {is_unconverted} THEN {legacy} ELSE {_opened(target, schema)} END"


def _opened(column: SealedColumn, schema: str) -> str:
    """A cast would depend on the session's settings, and quote a plaintext that it refuses."""
    kind, key = column.plaintext_type, literal(column.key)
    plaintext = f"{schema}.aegis_decrypt{column.twin}($1.{column.new_sql}, {key}::text)"
    if column.has_spellings:
        return f"{schema}.aegis_value({plaintext}, NULL::{kind})"
    return plaintext if kind in ("text", "bytea") else f"{plaintext}::{kind}"


def install(target: Target, state: State, extension_schema: str) -> list[str]:
    given = (target, state, extension_schema)
    return _reader(target, code(*given)) + (
        _function(matcher.signature(target), "boolean", matcher.code(*given))
        if target.matcher
        else []
    )


def install_final(column: SealedColumn, extension_schema: str) -> list[str]:
    given = (column, extension_schema)
    return _reader(column, final_code(*given)) + (
        _function(matcher.signature(column), "boolean", matcher.final_code(*given))
        if column.matcher
        else []
    )


def _reader(column: SealedColumn, sql: str) -> list[str]:
    if not column.reader:
        return []
    return [*_create_type(column), *_function(column.reader_signature, column.reader_type, sql)]


def _create_type(column: SealedColumn) -> list[str]:
    """With no length, since a cast to it would cut a value short."""
    if not column.collation:
        return []
    name, base = column.reader_type, without_length(column.plaintext_type)
    create = f"CREATE DOMAIN {name} AS {base} COLLATE {column.collation}"
    is_missing = f"pg_catalog.to_regtype({literal(name)}) IS NULL"
    return [do_block(f"BEGIN IF {is_missing} THEN {create}; END IF; END")]


def _function(signature: str, returns: str, sql: str) -> list[str]:
    """Not STRICT and with no SET clause, since either would stop the planner inlining it."""
    return [
        f"CREATE OR REPLACE FUNCTION {signature} RETURNS {returns}"
        f" LANGUAGE sql STABLE PARALLEL SAFE AS {body(sql)}"
    ]


def installer(state: State, extension_schema: str) -> Callable[[Target], list[str]]:
    return lambda target: install(target, state, extension_schema)


def publish(target: SealedColumn) -> list[str]:
    """The key's grant decides who can read; default privileges should not."""
    grant = f"GRANT EXECUTE ON FUNCTION {target.reader_signature} TO PUBLIC"
    return [grant, *matcher.publish(target)] if target.reader else []


def remove(target: SealedColumn) -> list[str]:
    drops = [f"DROP FUNCTION IF EXISTS {target.reader_signature}"]
    drops += [f"DROP DOMAIN IF EXISTS {target.reader_type}"] if target.collation else []
    return [*matcher.remove(target), *drops] if target.reader else []
