"""The matcher: a function on the table's row that finds a plaintext, and follows the flip."""

import re

from aegis_migrate.ciphers.legacy import IV_PREFIX
from aegis_migrate.database.quoting import body, ident, literal
from aegis_migrate.schema.lookup_indexes import is_marked_sql, is_unfilled_sql, tag_sql
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_EQUALS = "OPERATOR(pg_catalog.=)"
_HAS_MODIFIER = re.compile(r"(numeric|character|time|timestamp)\([\d,-]+\)[ a-z]*")
_NO_EQUALITY = ("json", "json[]", "jsonpath", "xml", "point", "polygon")


def signature(target: Target) -> str:
    return f"{_beside_reader(target, target.matcher)}({target.table.sql}, {_argument(target)})"


def code(target: Target, state: State, extension_schema: str) -> str:
    schema, key = ident(extension_schema), f"{literal(target.key)}::text"
    twin = "" if target.legacy.is_text else "_bytea"
    wanted, plaintext = "$2", f"{_beside_reader(target, target.reader)}($1)"
    if target.has_spellings:
        wanted = f"{schema}.aegis_text({_as_stored(target)})"
        plaintext = f"{schema}.aegis_text({plaintext})"
    # While a lookup key is being rotated, a plaintext has a tag under each. This is the body of
    # aegis_lookups, which the planner would otherwise inline in every statement.
    is_wanted = f"{_EQUALS} ANY (({schema}.aegis_lookups_record{twin}({wanted}, {key})).tags)"
    by_tag = f"{tag_sql(f'$1.{target.new_sql}')} {is_wanted}"
    # Comparing tags folds case exactly as the index does.
    by_reading = f"{schema}.aegis_lookup{twin}({plaintext}, {key}) {is_wanted}"
    if state.reads == "legacy":
        if has_one_ciphertext(target):
            stored = f"{schema}.aegis_legacy_encrypt($2, {literal(target.record)})"
            return f"SELECT $1.{target.legacy_sql} {_EQUALS} {stored}"
        if compares_plaintext(target):
            return f"SELECT $1.{target.legacy_sql} {_EQUALS} $2 AND {by_reading}"
        return f"SELECT {by_reading}"
    if state.new_is_master:
        return f"SELECT {by_tag}"
    is_unfilled = f"({is_unfilled_sql(target, '$1')} OR {is_marked_sql(target, '$1')})"
    # Without this, an unfilled row that differs would give NULL, and NOT would miss it.
    is_filled = f"($1.{target.new_sql} IS NOT NULL OR $1.{target.legacy_sql} IS NULL)"
    return f"SELECT ({by_tag} AND {is_filled}) OR ({is_unfilled} AND {by_reading})"


def _as_stored(target: Target) -> str:
    """The argument with the column's scale or padding. NULL if that would change its value."""
    if not _HAS_MODIFIER.fullmatch(target.column_type):
        return "$2"
    stored = f"$2::{target.column_type}"
    return f"CASE WHEN {stored} {_EQUALS} $2 THEN {stored} END"


def compares_plaintext(target: Target) -> bool:
    """True if `=` on a plain column finds all that the tag does, and so the user's index can."""
    # A type outside pg_catalog may have its own `=`, which we can't name, or none.
    is_built_in = "." not in target.column_type and target.column_type not in _NO_EQUALITY
    return target.legacy.is_plain and target.lookup == "exact" and is_built_in


def has_one_ciphertext(target: Target) -> bool:
    """True if each plaintext has one legacy value, so that the user's own index can find it."""
    form = target.legacy
    return (
        target.lookup == "exact"
        and form.is_raw
        and (form.storage, form.unencrypted) == ("bytea", "reject")
        and not (form.prefix or form.secret_by or form.iv == IV_PREFIX)
        and "pad:none" not in form.options
    )


def install(target: Target, state: State, extension_schema: str) -> list[str]:
    """Not STRICT and with no SET clause, since either would stop the planner inlining it."""
    if not target.matcher:
        return []
    return [
        f"CREATE OR REPLACE FUNCTION {signature(target)} RETURNS boolean"
        f" LANGUAGE sql STABLE PARALLEL SAFE AS {body(code(target, state, extension_schema))}"
    ]


def publish(target: Target) -> list[str]:
    return [f"GRANT EXECUTE ON FUNCTION {signature(target)} TO PUBLIC"] if target.matcher else []


def remove(target: Target) -> list[str]:
    return [f"DROP FUNCTION IF EXISTS {signature(target)}"] if target.matcher else []


def _beside_reader(target: Target, name: str | None) -> str:
    return ident(target.reader_schema or target.table.schema, name or "")


def _argument(target: Target) -> str:
    """Text does not become citext by itself, but citext does become text."""
    return "text" if target.column_type.endswith(".citext") else target.plaintext_type
