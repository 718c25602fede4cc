"""The reader: a function on the table's row that is the application's feature flag.

A column's matcher is installed, published and removed with it.
"""

from collections.abc import Callable

from aegis_migrate.database.quoting import body, ident, literal
from aegis_migrate.schema import closing, matcher
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def code(target: Target, state: State, extension_schema: str) -> str:
    schema, twin = ident(extension_schema), "" if target.legacy.is_text else "_bytea"
    legacy = f"{schema}.aegis_legacy_decrypt{twin}($1.{target.legacy_sql}, {_record(target)})"
    new = f"{schema}.aegis_decrypt{twin}($1.{target.new_sql}, {literal(target.key)}::text)"
    if target.legacy.is_plain:
        legacy = f"{schema}.aegis_legacy_value($1.{target.legacy_sql}, {literal(target.key)})"
        new = _as_column_type(target, new, schema)
    if state.reads == "legacy":
        return f"SELECT {legacy}"
    if state.new_is_master:
        return f"SELECT {new}"
    # A row may hold the marker, or be unfilled since our trigger was disabled.
    is_unconverted = closing.is_unconverted_sql(f"$1.{target.new_sql}")
    return f"SELECT CASE WHEN {is_unconverted} THEN {legacy} ELSE {new} END"


def _as_column_type(target: Target, plaintext: str, schema: str) -> str:
    """A cast would depend on the session's settings, and quote a plaintext that it refuses."""
    if target.has_spellings:
        return f"{schema}.aegis_value({plaintext}, NULL::{target.column_type})"
    is_domain = target.column_type not in ("text", "bytea")
    return f"{plaintext}::{target.column_type}" if is_domain else plaintext


def _record(target: Target) -> str:
    """The arguments that choose the legacy secrets."""
    tenant = f", {target.tenant_text('$1')}" if target.legacy.secret_by else ""
    return literal(target.record) + tenant


def install(target: Target, state: State, extension_schema: str) -> list[str]:
    """Not STRICT and with no SET clause, since either would stop the planner inlining it."""
    if target.reader is None:
        return []
    return [
        f"CREATE OR REPLACE FUNCTION {target.reader_signature} RETURNS {target.plaintext_type}"
        f" LANGUAGE sql STABLE PARALLEL SAFE AS {body(code(target, state, extension_schema))}",
        *matcher.install(target, state, extension_schema),
    ]


def installer(state: State, extension_schema: str) -> Callable[[Target], list[str]]:
    return lambda target: install(target, state, extension_schema)


def publish(target: Target) -> list[str]:
    """The key's grant decides who can read; default privileges should not."""
    grant = f"GRANT EXECUTE ON FUNCTION {target.reader_signature} TO PUBLIC"
    return [grant, *matcher.publish(target)] if target.reader else []


def remove(target: Target) -> list[str]:
    drop = f"DROP FUNCTION IF EXISTS {target.reader_signature}"
    return [*matcher.remove(target), drop] if target.reader else []
