"""A column in a migration: a sealed column, and the source that its values come from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database import plain
from aegis_migrate.database.quoting import ROW, Relation, fitted, ident, unquoted
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import names, sources
from aegis_migrate.schema.sealed import TRIGGER_PREFIX, SealedColumn
from aegis_migrate.schema.sources import Source


@dataclass(frozen=True, kw_only=True)
class Target(SealedColumn):
    column_type: str  # of the legacy column
    legacy: LegacyForm
    renamed: bool = False  # while a drop is rehearsed, and while a rebuild fills the column
    # These follow from the fields above.
    source: Source = field(init=False, compare=False, repr=False)
    plaintext_type: str = field(init=False)
    is_text: bool = field(init=False)
    has_rules: bool = field(init=False)

    def __post_init__(self) -> None:
        source = sources.kind_of(self.legacy)(self.legacy, self.column_type)
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "plaintext_type", source.plaintext_type)
        object.__setattr__(self, "is_text", self.legacy.is_text)
        object.__setattr__(self, "has_rules", source.is_in_the_clear)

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
            schemas=column.schemas,
            unique=None if column.unique is None else tuple(map(unquoted, column.unique)),
            legacy=replace(
                column.legacy, storage=storage, secret_by=unquoted(column.legacy.secret_by)
            ),
        )

    @property
    def record(self) -> str:
        """The name of its legacy secrets in `aegis.keys`."""
        return f"legacy:{self.stable_name}"

    @property
    def entry(self) -> tuple[str, str, str] | None:
        """What it shares with its peers: the other schemas' columns under one pattern."""
        first_table = (*self.former_tables, self.table)[0]
        return (self.schemas, first_table.name, self.column) if self.schemas else None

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
    def proof_check(self) -> str:
        return fitted("aegis_", self.column, "_complete")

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
        if self.source.holds_bytes:
            return value
        return f"pg_catalog.convert_to({value}, pg_catalog.getdatabaseencoding())"

    def stored(self) -> str:
        """SQL for the legacy value as text or bytea. Read it under `text_settings`."""
        value = f"{ROW}.{self.legacy_sql}"
        return plain.text_sql(value, self.column_type) if self.has_spellings else value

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
            "collation": self.collation,
            "base_type": self.base_type,
            "pending": self.pending,
            "schemas": self.schemas,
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
            collation=stored.get("collation"),
            base_type=stored.get("base_type"),
            pending=stored.get("pending"),
            schemas=stored.get("schemas"),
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
    return [t.legacy_column for t in targets if t.source.is_in_the_clear and t.table == table]


def by_table(targets: Iterable[Target]) -> dict[Relation, list[Target]]:
    tables: dict[Relation, list[Target]] = {}
    for target in targets:
        tables.setdefault(target.table, []).append(target)
    return dict(sorted(tables.items()))
