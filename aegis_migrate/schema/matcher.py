"""The matcher: a function on the table's row that finds a plaintext, and follows the flip."""

import re

from aegis_migrate.ciphers.legacy import IV_PREFIX
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.schema.lookup_indexes import is_marked_sql, is_unfilled_sql, tag_sql
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_EQUALS = "OPERATOR(pg_catalog.=)"
_HAS_MODIFIER = re.compile(r"(numeric|character|time|timestamp)\([\d,-]+\)[ a-z]*")
_NO_EQUALITY = ("json", "json[]", "jsonpath", "xml", "point", "polygon")


def signature(target: SealedColumn) -> str:
    return f"{_beside_reader(target, target.matcher)}({target.table.sql}, {_argument(target)})"


def final_code(column: SealedColumn, extension_schema: str) -> str:
    return f"SELECT {_tests(column, extension_schema)[0]}"


def _tests(column: SealedColumn, extension_schema: str) -> tuple[str, str]:
    """Whether a row has the wanted value: by its stored tag, and by reading it."""
    schema, key, twin = ident(extension_schema), f"{literal(column.key)}::text", column.twin
    wanted, plaintext = "$2", f"{_beside_reader(column, column.reader)}($1)"
    if column.has_spellings:
        wanted = f"{schema}.aegis_text({_as_stored(column)})"
        plaintext = f"{schema}.aegis_text({plaintext})"
    # While a lookup key is being rotated, a plaintext has a tag under each. This is the body of
    # aegis_lookups, which the planner would otherwise inline in every statement.
    is_wanted = f"{_EQUALS} ANY (({schema}.aegis_lookups_record{twin}({wanted}, {key})).tags)"
    by_tag = f"{tag_sql(f'$1.{column.new_sql}')} {is_wanted}"
    # Comparing tags folds case exactly as the index does.
    return by_tag, f"{schema}.aegis_lookup{twin}({plaintext}, {key}) {is_wanted}"


def code(target: Target, state: State, extension_schema: str) -> str:
    schema, (by_tag, by_reading) = ident(extension_schema), _tests(target, extension_schema)
    if state.reads == "legacy":
        if has_one_ciphertext(target):
            stored = f"{schema}.aegis_legacy_encrypt($2, {literal(target.record)})"
            return f"SELECT $1.{target.legacy_sql} {_EQUALS} {stored}"
        if compares_plaintext(target):
            return f"SELECT $1.{target.legacy_sql} {_EQUALS} $2 AND {by_reading}"
        return f"SELECT {by_reading}"
    if state.new_is_master:
        return final_code(target, extension_schema)
    is_unfilled = f"({is_unfilled_sql(target, '$1')} OR {is_marked_sql(target, '$1')})"
    # Without this, an unfilled row that differs would give NULL, and NOT would miss it.
    is_filled = f"($1.{target.new_sql} IS NOT NULL OR $1.{target.legacy_sql} IS NULL)"
    return f"SELECT ({by_tag} AND {is_filled}) OR ({is_unfilled} AND {by_reading})"


def _as_stored(target: SealedColumn) -> str:
    """The argument with the column's scale or padding. NULL if that would change its value."""
    if not _HAS_MODIFIER.fullmatch(target.plaintext_type):
        return "$2"
    stored = f"$2::{target.plaintext_type}"
    return f"CASE WHEN {stored} {_EQUALS} $2 THEN {stored} END"


def compares_plaintext(target: Target) -> bool:
    """True if `=` on a plain column finds all that the tag does, and so the user's index can."""
    # A type outside pg_catalog may have its own `=`, which we can't name, or none.
    is_built_in = "." not in target.plaintext_type and target.plaintext_type not in _NO_EQUALITY
    return target.source.is_in_the_clear and target.lookup == "exact" and is_built_in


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


def publish(target: SealedColumn) -> list[str]:
    return [f"GRANT EXECUTE ON FUNCTION {signature(target)} TO PUBLIC"] if target.matcher else []


def remove(target: SealedColumn) -> list[str]:
    return [f"DROP FUNCTION IF EXISTS {signature(target)}"] if target.matcher else []


def _beside_reader(target: SealedColumn, name: str | None) -> str:
    return ident(target.reader_schema or target.table.schema, name or "")


def _argument(target: SealedColumn) -> str:
    """Text does not become citext by itself, but citext does become text."""
    return "text" if target.plaintext_type.endswith(".citext") else target.plaintext_type
