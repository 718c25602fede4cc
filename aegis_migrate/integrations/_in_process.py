"""What the ORM types do with one column in application mode: read it, write it and search it.

The SQL made here has no `%` or `:` of its own. It names a column through the ORM's `Name`, and
its shape depends on the flags alone, so an ORM may cache it by them.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aegis_migrate.database import plain
from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.integrations._client import encoded
from aegis_migrate.integrations._following import Follower, Listed
from aegis_migrate.integrations._legacy import LegacyValues
from aegis_migrate.integrations._schema import Run
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import matcher
from aegis_migrate.schema.lookup_indexes import tag_sql

T = TypeVar("T")
# Gives the SQL for the column of this name, in the row at hand.
Name = Callable[[str], str]
# A search opens at most this many rows that have no tag.
MOST_UNFILLED_ROWS = 10_000
# No sealed value begins with this. The row's tenant, a zero byte and the legacy value follow it.
_LEGACY = b"\xff"


class InProcess:
    """One column in one database, under the flags of this moment. Make one for each statement."""

    def __init__(self, follower: Follower, column: Column) -> None:
        standing = follower.standing(column)
        self.flags, self.target, self.type = standing.flags, standing.target, standing.type
        self._follower, self._column, self._legacy = follower, column, standing.legacy

    @classmethod
    def of(cls, listed: Listed, dsn: str) -> "InProcess":
        return cls(listed.follower(dsn), listed.column)

    @property
    def writes_new(self) -> bool:
        return self.flags.writes != "legacy"

    @property
    def writes_legacy(self) -> bool:
        return self.flags.writes != "aegis"

    @property
    def has_unique_tag(self) -> bool:
        """True if an upsert can count on the tag's index to find the row."""
        return self.target.unique is not None and self.flags.reads == "aegis"

    def require_key(self, key: str) -> None:
        if key != self.target.key:
            raise UsageError(
                f"The model gives {self.target} the key {key!r}, and the playbook gives it "
                f"{self.target.key!r}.",
                "Write the playbook's key in the model.",
            )

    def select_sql(self, name: Name) -> str:
        """One bytea for `open`, which is NULL only if the value is."""
        if not self.writes_legacy:
            return name(self.target.new_column)
        if not self.writes_new:
            return self._packed_sql(name)
        # With the other column second, flags that are out of date never turn a value into NULL.
        both = [name(self.target.new_column), self._packed_sql(name)]
        return f"COALESCE({', '.join(both if self.flags.reads == 'aegis' else both[::-1])})"

    def is_null_sql(self, name: Name) -> str:
        used = [self.target.new_column] * self.writes_new + [
            self.target.column
        ] * self.writes_legacy
        return f"({' AND '.join(f'{name(each)} IS NULL' for each in used)})"

    def open(self, selected: bytes | memoryview) -> bytes:
        """Opens what `select_sql` gave under any flags, or a value of the new column."""
        value = bytes(selected)
        if not value.startswith(_LEGACY):
            return self._follower.decrypt_bytes(value, self.target.key)
        tenant, _, stored = value[1:].partition(b"\0")
        return self._with_legacy(lambda legacy: legacy.open(stored, tenant))

    def open_text(self, selected: bytes | memoryview) -> str:
        try:
            return self.open(selected).decode()
        except UnicodeDecodeError:
            pass  # raised below, since this error holds the plaintext
        raise UsageError(f"A value of {self.target} is not UTF-8 text.", "Read it with the client.")

    def open_legacy_text(self, stored: bytes) -> str:
        """For the legacy column as a raw query gives it, if it is bytea and has one secret."""
        return self.open_text(_LEGACY + b"\0" + stored)

    def seal_new(self, plaintext: Any) -> bytes | None:
        """A plaintext is bytes, a value that `to_text` takes, or such a text."""
        if plaintext is None:
            return None
        if self.target.unique is not None:
            self._require_lookup(self.target.lookup == "caseless")
        return self._follower.encrypt_bytes(self.type.assigned(plaintext), self.target.key)

    def seal_legacy(
        self, plaintexts: Sequence[Any], tenants: Sequence[str] = ()
    ) -> list[str | bytes | None]:
        """Values to cast to `legacy_type`. Under `secret_by`, give each row's tenant as text."""
        rows = list(zip(plaintexts, tenants or [""] * len(plaintexts), strict=True))
        given = [(self.type.assigned(it), encoded(tenant)) for it, tenant in rows if it is not None]
        texts, owners = [text for text, _ in given], [tenant for _, tenant in given]
        written = self._with_legacy(lambda legacy: legacy.write(texts, owners))
        values = (each if self.target.source.holds_bytes else each.decode() for each in written)
        return [None if text is None else next(values) for text in plaintexts]

    @property
    def legacy_type(self) -> str:
        """With no length, so that a value that is too long fails and is not cut short."""
        return plain.without_length(self.target.column_type)

    def search_sql(
        self, name: Name, row_key: Sequence[str], bind: Callable[[str], str], ignore_case: bool
    ) -> str:
        """True for the rows that hold one of the plaintexts. It is NULL or false for a NULL.

        `row_key` names the primary key's columns. `bind` gives the placeholder for the array that
        `search_values` has under this name, and is called in the order of the placeholders.
        """
        self._require_lookup(ignore_case)
        if self._has_one_legacy_value:
            kind = re.sub(r"\([\d,-]+\)", "", self.legacy_type)
            given = "bytea" if self.target.source.holds_bytes else "text"
            stored = f"CAST({bind('stored')} AS {given}[])"
            return f"{name(self.target.column)} = ANY (CAST({stored} AS {kind}[]))"
        arms = []
        if self.writes_new:
            arms.append(self._has_tag_sql(name, f"CAST({bind('tags')} AS bytea[])"))
        if not self._opens_rows(ignore_case):
            return arms[0]
        is_found = f"{_row_sql(name, row_key)} = ANY (CAST({bind('rows')} AS text[]))"
        if self.writes_legacy:
            arms.append(self._is_unfilled_sql(name))
        if not self._tag_decides(ignore_case):
            return f"(({' OR '.join(arms)}) AND {is_found})"
        # COALESCE would keep the index from being used.
        is_filled = f"{name(self.target.new_column)} IS NOT NULL AND " if self.writes_new else ""
        return f"({is_filled}{' OR '.join(arms)} AND {is_found})"

    def search_values(
        self,
        values: Sequence[Any],
        row_key: Sequence[str],
        run: Run,
        ignore_case: bool,
        table: str = "",
    ) -> dict[str, list[Any]]:
        """The arrays for `search_sql`. It may run one query, on the statement's own connection.

        `table` is the table as that statement names it, where the search_path may choose another.
        """
        self._require_lookup(ignore_case)
        plaintexts = [each for value in values for each in self.type.sought(value)]
        if self._has_one_legacy_value:
            return {"stored": self.seal_legacy(plaintexts)}
        key = self.target.key
        tags = {tag for each in plaintexts for tag in self._follower.lookups(each, key)}
        if not self._opens_rows(ignore_case):
            return {"tags": sorted(tags)}
        wanted = set(map(self.type.compared, plaintexts))

        def matches(selected: bytes) -> bool:
            if not ignore_case:
                return self.type.compared(self.open(selected)) in wanted
            return not tags.isdisjoint(self._follower.lookups(self.open(selected), key))

        found = self._candidates(tags, table or self.target.table.sql, row_key, run)
        rows = [row for row, value in found if matches(value)]
        return {"tags": sorted(tags), "rows": rows}

    def _candidates(
        self, tags: set[bytes], table: str, row_key: Sequence[str], run: Run
    ) -> list[tuple[str, bytes]]:
        """Rows with a tag come too, since the old version may take that away at any moment."""
        columns = f"{_row_sql(ident, row_key)}, {self.select_sql(ident)}"
        source, arms = f"FROM {table}", []
        if self.writes_new:
            listed = f"CAST(ARRAY[{', '.join(map(_bytes_sql, sorted(tags)))}] AS bytea[])"
            arms.append(
                f"SELECT {columns}, false {source} WHERE {self._has_tag_sql(ident, listed)}"
            )
        if self.writes_legacy:
            unfilled = f"{self._is_unfilled_sql(ident)} LIMIT {MOST_UNFILLED_ROWS + 1}"
            arms.append(f"(SELECT {columns}, true {source} WHERE {unfilled})")
        rows, values, unfilled_rows = run(
            "SELECT pg_catalog.array_agg(id), pg_catalog.array_agg(value),"
            " pg_catalog.count(*) FILTER (WHERE is_unfilled)"
            f" FROM ({' UNION ALL '.join(arms)}) found (id, value, is_unfilled)"
        )
        if unfilled_rows > MOST_UNFILLED_ROWS:
            raise GateError(
                f"{self.target} can't be searched yet: more than {MOST_UNFILLED_ROWS:,} of its "
                "rows have no lookup tag.",
                "Run `aegis-migrate run --to 3`. Until it ends, search with the old version.",
            )
        return list(zip(rows or (), values or (), strict=True))

    def _require_lookup(self, ignore_case: bool) -> None:
        if self.target.lookup is None or (ignore_case and self.target.lookup != "caseless"):
            needed = "caseless" if ignore_case else "exact"
            raise UsageError(
                f"This search of {self.target} needs a lookup, since the server has no key in "
                "application mode.",
                f'Give the column lookup = "{needed}" in the playbook, before `add-columns`.',
            )
        tag = partial(self._follower.lookup, key=self.target.key)
        self.type.require_equality(ignore_case, lambda one, other: tag(one) == tag(other))

    def _tag_decides(self, ignore_case: bool) -> bool:
        return ignore_case or self.target.lookup == "exact"

    def _opens_rows(self, ignore_case: bool) -> bool:
        return self.writes_legacy or not self._tag_decides(ignore_case)

    @property
    def _has_one_legacy_value(self) -> bool:
        """True if the legacy column can be compared as it is, through the user's own index."""
        target = self.target
        is_comparable = matcher.has_one_ciphertext(target) or matcher.compares_plaintext(target)
        return self.flags.reads == "legacy" and target.lookup == "exact" and is_comparable

    def _has_tag_sql(self, name: Name, tags: str) -> str:
        return f"{tag_sql(name(self.target.new_column))} = ANY ({tags})"

    def _is_unfilled_sql(self, name: Name) -> str:
        """As `lookup_indexes.is_unfilled_sql`, which says why each test stands twice."""
        legacy = name(self.target.column)
        if not self.writes_new:
            return f"{legacy} IS NOT NULL"
        new = name(self.target.new_column)
        return (
            f"{new} IS NULL AND {legacy} IS NOT NULL"
            f" AND pg_catalog.num_nulls({new}) = 1 AND pg_catalog.num_nulls({legacy}) = 0"
        )

    def _packed_sql(self, name: Name) -> str:
        target, stored = self.target, name(self.target.column)
        if not target.source.holds_bytes:
            encoding = (
                "'UTF8'" if target.source.is_in_the_clear else "pg_catalog.getdatabaseencoding()"
            )
            text = plain.text_sql(stored, target.column_type)
            stored = f"pg_catalog.convert_to({text}, {encoding})"
        head = _bytes_sql(_LEGACY + b"\0")
        if target.legacy.secret_by:
            tenant = f"COALESCE(CAST({name(target.legacy.secret_by)} AS text), '')"
            tenant = f"pg_catalog.convert_to({tenant}, 'UTF8')"
            head = " || ".join((_bytes_sql(_LEGACY), tenant, _bytes_sql(b"\0")))
        return f"({head} || {stored})"

    def _with_legacy(self, use: Callable[[LegacyValues], T]) -> T:
        with suppress(AegisMigrateError):
            if self._legacy:
                return use(self._legacy)
        # A secret may just have been added, as for a new tenant.
        self._legacy = self._follower.standing(self._column, afresh=True).legacy
        if self._legacy is None:
            raise GateError(
                f"The legacy secrets of {self.target} are not in aegis.keys under this root key.",
                "Point `keys.root` at the root key that this database was set up with.",
            )
        return use(self._legacy)


def needs_plaintext(column: object, use: str) -> UsageError:
    """The error for a query that only a server with the key could answer."""
    return UsageError(
        f"{column} is encrypted, and in application mode the server can't read it, so it can't "
        f"be used {use}.",
        "Do that in Python. The server can test it for NULL, and with a `lookup` in the playbook "
        "it can find a value.",
    )


def _row_sql(name: Name, row_key: Sequence[str]) -> str:
    return f"CAST(ROW({', '.join(map(name, row_key))}) AS text)"


def _bytes_sql(value: bytes) -> str:
    return f"pg_catalog.decode('{value.hex()}', 'hex')"
