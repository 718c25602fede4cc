"""The matcher: a function on the table's row that finds a plaintext, and follows the flip.

It gives the rows that `=` on the old column gave, or with a caseless lookup `lower() = lower()`.
"""

import re
from collections.abc import Callable

from aegis_migrate.ciphers.legacy import IV_PREFIX
from aegis_migrate.database.plain import without_length
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.schema import equality
from aegis_migrate.schema.lookup_indexes import is_marked_sql, is_unfilled_sql, tag_sql
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_EQUALS = "OPERATOR(pg_catalog.=)"
_NO_EQUALITY = ("json", "json[]", "jsonpath", "xml", "point", "polygon")


def signature(target: SealedColumn) -> str:
    return f"{_beside_reader(target, target.matcher)}({target.table.sql}, {_argument(target)})"


class _Tests:
    """SQL for whether the row $1 has the value `wanted`."""

    def __init__(self, column: SealedColumn, extension_schema: str, wanted: str) -> None:
        self._column, self._schema, self._wanted = column, ident(extension_schema), wanted
        self._key = f"{literal(column.key)}::text"
        self._reader = f"{_beside_reader(column, column.reader)}($1)"
        # Bytes have no lower(), so there the tags decide.
        self._is_caseless = _kind(column) == "caseless" and column.is_text

    def final(self) -> str:
        return self._confirmed(self._by_tag()) if self._column.lookup else self.by_reading()

    def in_state(self, target: Target, state: State) -> str:
        legacy = f"$1.{target.legacy_sql}"
        if state.new_is_master:
            return self.final()
        if state.reads == "aegis":
            return self._after_flip(target)
        if has_one_ciphertext(target):
            record = literal(target.record)
            return (
                f"{legacy} {_EQUALS} {self._schema}.aegis_legacy_encrypt({self._wanted}, {record})"
            )
        if compares_plaintext(target):  # the reader still asks for the key's grant
            return f"{self._compared(legacy)} AND {self.by_reading()}"
        return self.by_reading()

    def _after_flip(self, target: Target) -> str:
        is_unfilled = f"({is_unfilled_sql(target, '$1')} OR {is_marked_sql(target, '$1')})"
        # Without this, an unfilled row that differs would give NULL, and NOT would miss it.
        is_filled = f"($1.{target.new_sql} IS NOT NULL OR $1.{target.legacy_sql} IS NULL)"
        tagged = f"({self._by_tag()} AND {is_filled})"
        if self._is_caseless:
            return self._confirmed(f"({tagged} OR {is_unfilled})")
        return f"{tagged} OR ({is_unfilled} AND {self.by_reading()})"

    def by_reading(self) -> str:
        """It uses no index, and has the wanted value only once."""
        column = self._column
        if self._is_caseless or _has_equals(column):
            return self._compared(self._reader)
        if _kind(column) == "exact":
            return f"{self._text(self._reader)} {_EQUALS} {self._text(self._wanted)}"
        tag = f"{self._schema}.aegis_lookup{column.twin}({self._text(self._reader)}, {self._key})"
        return self._is_wanted(tag)

    def _confirmed(self, by_tag: str) -> str:
        """The tags fold more letters than some collations do, and than an exact search does."""
        confirm = f" AND {self._schema}.aegis_confirm({self.by_reading()})"
        return by_tag + confirm * bool(self._is_caseless or self._column.pending)

    def _compared(self, value: str) -> str:
        if not self._is_caseless:
            return f"{value} {_EQUALS} {self._wanted}"
        base = self._column.value_type
        texts = [
            f"{each}::pg_catalog.text" if equality.is_string(base) else self._text(each)
            for each in (value, self._wanted)
        ]
        if equality.is_citext(base):  # its `=` ignores the column's collation
            texts[0] += f" COLLATE {equality.DEFAULT_COLLATION}"
        return f" {_EQUALS} ".join(f"pg_catalog.lower({text})" for text in texts)

    def _by_tag(self) -> str:
        return self._is_wanted(tag_sql(f"$1.{self._column.new_sql}"))

    def _is_wanted(self, tag: str) -> str:
        """While a lookup key is being rotated, a plaintext has a tag under each.

        This is the body of aegis_lookups, which the planner would otherwise inline each time.
        """
        function = f"{self._schema}.aegis_lookups_record{self._column.twin}"
        return (
            f"{tag} {_EQUALS} ANY (({function}({self._text(self._as_stored())}, {self._key})).tags)"
        )

    def _text(self, value: str) -> str:
        return f"{self._schema}.aegis_text({value})" if self._column.has_spellings else value

    def _as_stored(self) -> str:
        """With the column's scale or padding. A value that this would change is in no row."""
        base, wanted = self._column.value_type, self._wanted
        if scale := re.fullmatch(r"numeric\(\d+,(-?\d+)\)", base):
            stored = f"pg_catalog.round({wanted}, {scale[1]})"
        elif re.fullmatch(r"character\(\d+\)", base):
            stored = f"{wanted}::{base}"
        else:
            return wanted
        return f"CASE WHEN {stored} {_EQUALS} {wanted} THEN {stored} ELSE {wanted} END"


def final_code(column: SealedColumn, extension_schema: str) -> str:
    return _code(column, extension_schema, _Tests.final)


def code(target: Target, state: State, extension_schema: str) -> str:
    return _code(target, extension_schema, lambda tests: tests.in_state(target, state))


def _code(column: SealedColumn, extension_schema: str, test: Callable[[_Tests], str]) -> str:
    """PostgreSQL would not inline a function that repeats a subquery. See pg_aegis's search.c."""
    schema = ident(extension_schema)
    wanted = f"{schema}.aegis_wanted(NULL::{without_length(_argument(column))})"
    tests = _Tests(column, extension_schema, wanted)
    given = "$2"
    if equality.is_citext(column.value_type):  # its `=` ignores the argument's collation too
        given = f"($2 COLLATE {equality.DEFAULT_COLLATION})"
    if test(tests).count(wanted) == 1:
        return f"SELECT {test(_Tests(column, extension_schema, given))}"
    return f"SELECT {schema}.aegis_search({given}, {test(tests)}, {tests.by_reading()})"


def _kind(column: SealedColumn) -> str | None:
    return column.lookup or column.pending


def _has_equals(column: SealedColumn) -> bool:
    """A type outside pg_catalog may have its own `=`, which we can't name, or none."""
    base = column.value_type
    return _kind(column) == "exact" and "." not in base and base not in _NO_EQUALITY


def compares_plaintext(target: Target) -> bool:
    """True if the matcher makes the old search on a plain column, which the user's index serves."""
    is_lowered = target.lookup == "caseless" and equality.is_string(target.value_type)
    is_same = _has_equals(target) or (is_lowered and not equality.is_citext(target.value_type))
    return target.source.is_in_the_clear and is_same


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
    """A domain would round or refuse it. Text does not become citext by itself, but the reverse."""
    return "text" if equality.is_citext(target.value_type) else target.value_type
