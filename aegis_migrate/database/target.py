"""A playbook's column as it is found in the database, and the names of what we add to it."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.quoting import Relation, fitted, ident, shown

# Every query of ours on a user's table uses this alias, so pg_stat_statements can tell them apart.
ROW = "aegis_row"
TRIGGER_PREFIX = "~aegis"  # sorts last, and so fires last


@dataclass(frozen=True)
class Target:
    table: Relation
    column: str
    column_type: str
    new_column: str
    reader: str | None
    key: str
    cipher: str
    legacy: LegacyForm
    renamed: bool = False  # while a drop is rehearsed

    def __str__(self) -> str:
        return f"{self.table}.{shown(self.column)}"

    @property
    def record(self) -> str:
        """The name of its legacy secrets in `aegis.keys`."""
        return f"legacy:{self}"

    @property
    def slug(self) -> str:
        return hashlib.sha256(str(self).encode()).hexdigest()[:12]

    @property
    def legacy_column(self) -> str:
        return self.rehearsal_column if self.renamed else self.column

    @property
    def rehearsal_column(self) -> str:
        return fitted("", self.column, "_dropping")

    @property
    def legacy_sql(self) -> str:
        return ident(self.legacy_column)

    @property
    def new_sql(self) -> str:
        return ident(self.new_column)

    @property
    def reader_signature(self) -> str:
        return f"{ident(self.table.schema, self.reader or '')}({self.table.sql})"

    @property
    def proof_check(self) -> str:
        return fitted("aegis_", self.column, "_complete")

    @property
    def format_check(self) -> str:
        return fitted("aegis_", self.column, "_format")

    def trigger(self, helper: str = "") -> str:
        """A helper's name sorts, and so fires, before the main trigger's."""
        return fitted(f"{TRIGGER_PREFIX}{helper and '-'}{helper}_", self.column, "")

    def clock(self, side: str) -> str:
        """The sequence that holds when the application last wrote `side`: legacy or new."""
        return f"{side}_writes_{self.slug}"

    def stored_bytes(self) -> str:
        """SQL for the legacy value's bytes, whatever the column's type."""
        value = f"{ROW}.{self.legacy_sql}"
        if self.column_type == "bytea":
            return value
        return f"pg_catalog.convert_to({value}, pg_catalog.getdatabaseencoding())"

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["renamed"]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any], renamed: bool = False) -> "Target":
        nested = {"table": Relation(**fields["table"]), "legacy": LegacyForm(**fields["legacy"])}
        return replace(cls(**{**fields, **nested}), renamed=renamed)


def by_table(targets: Iterable[Target]) -> dict[Relation, list[Target]]:
    tables: dict[Relation, list[Target]] = {}
    for target in targets:
        tables.setdefault(target.table, []).append(target)
    return dict(sorted(tables.items()))
