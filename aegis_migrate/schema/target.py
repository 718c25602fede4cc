"""A playbook's column as it is found in the database, and the names of what we add to it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database import plain
from aegis_migrate.database.quoting import ROW, Relation, fitted, ident, shown, unquoted
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import names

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
    renamed: bool = False  # while a drop is rehearsed, and while a rebuild fills the column
    lookup: str | None = None  # exact or caseless
    unique: tuple[str, ...] | None = None  # the other columns of the key, which may be none
    children: tuple[Relation, ...] = field(default=(), compare=False)  # by INHERITS; not stored
    # The rest differs from the default only after a finished migration's names have changed.
    pinned_name: str | None = field(default=None, compare=False)
    former_tables: tuple[Relation, ...] = field(default=(), compare=False)  # oldest first
    former_new_columns: tuple[str, ...] = field(default=(), compare=False)
    reader_schema: str | None = field(default=None, compare=False)  # if not the table's
    lost: bool = field(default=False, compare=False)  # the catalog does not show its table

    @classmethod
    def of(cls, column: Column, table: Relation, name: str, column_type: str = "bytea") -> "Target":
        """The playbook's `column`, found as `name` in `table`, with every default filled in."""
        reader = unquoted(column.reader) if isinstance(column.reader, str) else names.reader(name)
        storage = column.legacy.storage or names.storage(column_type == "bytea")
        return cls(
            table=table,
            column=name,
            column_type=column_type,
            new_column=unquoted(column.new_column) if column.new_column else names.new_column(name),
            reader=reader if column.reader else None,
            key=column.key or names.key(table, name),
            cipher=column.cipher or names.DEFAULT_CIPHER,
            lookup=column.lookup,
            unique=None if column.unique is None else tuple(map(unquoted, column.unique)),
            legacy=replace(
                column.legacy, storage=storage, secret_by=unquoted(column.legacy.secret_by)
            ),
        )

    def __str__(self) -> str:
        return f"{self.table}.{shown(self.column)}"

    @property
    def stable_name(self) -> str:
        """What the names of its record and objects derive from. No rename changes it."""
        return self.pinned_name or str(self)

    def moved_to(self, table: Relation, new_column: str) -> "Target":
        """The same column, with the same record and objects, under its present names."""
        if (table, new_column) == (self.table, self.new_column):
            return replace(self, lost=False)
        return replace(
            self,
            table=table,
            new_column=new_column,
            pinned_name=self.stable_name,
            former_tables=tuple(dict.fromkeys((*self.former_tables, self.table))),
            former_new_columns=tuple(dict.fromkeys((*self.former_new_columns, self.new_column))),
            lost=False,
        )

    @property
    def record(self) -> str:
        """The name of its legacy secrets in `aegis.keys`."""
        return f"legacy:{self.stable_name}"

    @property
    def slug(self) -> str:
        return hashlib.sha256(self.stable_name.encode()).hexdigest()[:12]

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
        schema = self.reader_schema or self.table.schema
        return f"{ident(schema, self.reader or '')}({self.table.sql})"

    @property
    def matcher(self) -> str | None:
        """The name of the function that searches it. A column with no reader has none."""
        return names.matcher(self.column) if self.lookup and self.reader else None

    @property
    def proof_check(self) -> str:
        return fitted("aegis_", self.column, "_complete")

    @property
    def format_check(self) -> str:
        return fitted("aegis_", self.column, "_format")

    @property
    def domain_check(self) -> str:
        return fitted("aegis_", self.column, "_domain")

    def trigger(self, helper: str = "") -> str:
        """Our trigger's name. A `helper` trigger's name sorts first, so that it fires first."""
        return fitted(f"{TRIGGER_PREFIX}{helper and '-'}{helper}_", self.column, "")

    def clock(self, side: str) -> str:
        """The sequence that holds when the application last wrote `side`: legacy or new."""
        return f"{side}_writes_{self.slug}"

    def stored_bytes(self) -> str:
        """SQL for the legacy value's bytes, whatever the column's type."""
        value = self.stored()
        if self.holds_bytes:
            return value
        return f"pg_catalog.convert_to({value}, pg_catalog.getdatabaseencoding())"

    def stored(self) -> str:
        """SQL for the legacy value as text or bytea. Read it under `text_settings`."""
        value = f"{ROW}.{self.legacy_sql}"
        return plain.text_sql(value, self.column_type) if self.has_spellings else value

    @property
    def holds_bytes(self) -> bool:
        return not self.legacy.is_text if self.legacy.is_plain else self.column_type == "bytea"

    @property
    def plaintext_type(self) -> str:
        """What the reader returns."""
        if self.legacy.is_plain:
            return self.column_type
        return "text" if self.legacy.is_text else "bytea"

    @property
    def has_spellings(self) -> bool:
        """True if different plaintexts can stand for one value of the column, as for a date."""
        return self.legacy.is_plain and self.legacy.is_text and self.column_type != "text"

    def tenant_text(self, row: str = ROW) -> str:
        """SQL for what chooses the row's secret, under `legacy.secret_by`."""
        return f"coalesce({row}.{ident(self.legacy.secret_by)}::pg_catalog.text, '')"

    def tenant_bytes(self) -> str:
        """The same in UTF-8. SQL_ASCII has no conversion, so there it is as stored."""
        if not self.legacy.secret_by:
            return "NULL::bytea"
        own = "pg_catalog.getdatabaseencoding()"
        unicode = f"CASE {own} WHEN 'SQL_ASCII' THEN {own} ELSE 'UTF8' END"
        return f"pg_catalog.convert_to({self.tenant_text()}, {unicode})"

    def sealed_under(self, key_ids: Iterable[int]) -> str:
        """SQL that is true if the new column's value names one of these keys.

        It reads only a value's header. `rejects keep` puts one zero byte before that header.
        """
        value = f"{ROW}.{self.new_sql}"
        is_kept = f"pg_catalog.substr({value}, 1, 1) = pg_catalog.decode('00', 'hex')"
        key_id = f"pg_catalog.substr({value}, CASE WHEN {is_kept} THEN 3 ELSE 2 END, 4)"
        listed = ", ".join(f"pg_catalog.decode('{each:08x}', 'hex')" for each in key_ids)
        return f"{key_id} IN ({listed})" if listed else "false"

    def to_json(self) -> dict[str, Any]:
        """The stored form. Databases hold these keys for years, so none may be renamed."""
        stored: dict[str, Any] = {
            "table": _relation_to_json(self.table),
            "column": self.column,
            "column_type": self.column_type,
            "new_column": self.new_column,
            "reader": self.reader,
            "key": self.key,
            "cipher": self.cipher,
            "legacy": {
                "form": self.legacy.form,
                "storage": self.legacy.storage,
                "options": self.legacy.options,
                "iv": self.legacy.iv,
                "unencrypted": self.legacy.unencrypted,
            },
        }
        rare = {"prefix": self.legacy.prefix, "secret_by": self.legacy.secret_by}
        stored["legacy"] |= {name: value for name, value in rare.items() if value}
        optional = {
            "pinned_name": self.pinned_name,
            "former_tables": [_relation_to_json(table) for table in self.former_tables],
            "former_new_columns": list(self.former_new_columns),
            "reader_schema": self.reader_schema,
        }
        if self.lookup:
            stored["lookup"] = self.lookup
            stored["unique"] = None if self.unique is None else list(self.unique)
        return stored | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any], renamed: bool = False) -> "Target":
        legacy = stored["legacy"]
        return cls(
            table=_relation_from_json(stored["table"]),
            column=stored["column"],
            column_type=stored["column_type"],
            new_column=stored["new_column"],
            reader=stored["reader"],
            key=stored["key"],
            cipher=stored["cipher"],
            legacy=LegacyForm(
                form=legacy["form"],
                storage=legacy["storage"],
                options=legacy["options"],
                iv=legacy["iv"],
                unencrypted=legacy["unencrypted"],
                prefix=legacy.get("prefix", ""),
                secret_by=legacy.get("secret_by", ""),
            ),
            renamed=renamed,
            lookup=stored.get("lookup"),
            unique=None if stored.get("unique") is None else tuple(stored["unique"]),
            pinned_name=stored.get("pinned_name"),
            former_tables=tuple(map(_relation_from_json, stored.get("former_tables", ()))),
            former_new_columns=tuple(stored.get("former_new_columns", ())),
            reader_schema=stored.get("reader_schema"),
        )


def _relation_to_json(table: Relation) -> dict[str, str]:
    return {"schema": table.schema, "name": table.name}


def _relation_from_json(stored: dict[str, str]) -> Relation:
    return Relation(schema=stored["schema"], name=stored["name"])


def text_settings(targets: Iterable[Target]) -> dict[str, str]:
    """The settings for reading these targets' legacy values."""
    return plain.TEXT_SETTINGS if any(target.has_spellings for target in targets) else {}


def plain_columns(targets: Iterable[Target], table: Relation) -> list[str]:
    """The table's columns that hold plaintext, and so must not serve to name a row."""
    return [t.legacy_column for t in targets if t.legacy.is_plain and t.table == table]


def by_table(targets: Iterable[Target]) -> dict[Relation, list[Target]]:
    tables: dict[Relation, list[Target]] = {}
    for target in targets:
        tables.setdefault(target.table, []).append(target)
    return dict(sorted(tables.items()))
