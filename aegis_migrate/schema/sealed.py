"""A sealed column, and the names of its objects. It knows nothing of where its values came from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from aegis_migrate.database.quoting import ROW, Relation, fitted, ident, shown
from aegis_migrate.schema import names

TRIGGER_PREFIX = "~aegis"  # sorts last, and so fires last
NO_LOOKUP = "none"


@dataclass(frozen=True, kw_only=True)
class SealedColumn:
    table: Relation
    column: str  # its name in the playbook, from which the names of its objects derive
    new_column: str  # the bytea column that holds the sealed values
    plaintext_type: str  # what the reader returns
    is_text: bool  # a value is sealed as its text in UTF-8, and not as its bytes
    has_rules: bool  # it takes only what a plain column of its type would, and not any text
    reader: str | None
    key: str
    cipher: str
    lookup: str | None = None  # exact or caseless
    unique: tuple[str, ...] | None = None  # the other columns of the key, which may be none
    # The lookup that `apply` is bringing it to, or NO_LOOKUP. Until then, `lookup` is what every
    # value can be found by: nothing while tags come or go, and exact while they change their kind.
    pending: str | None = None
    schemas: str | None = field(default=None, compare=False)  # the playbook's pattern
    collation: str | None = field(default=None, compare=False)  # if not its type's
    base_type: str | None = field(default=None, compare=False)  # if its type is a domain
    children: tuple[Relation, ...] = field(default=(), compare=False)  # by INHERITS; not stored
    # The rest differs from the default only after a finished migration's names have changed.
    pinned_name: str | None = field(default=None, compare=False)
    former_tables: tuple[Relation, ...] = field(default=(), compare=False)  # oldest first
    former_new_columns: tuple[str, ...] = field(default=(), compare=False)
    reader_schema: str | None = field(default=None, compare=False)  # if not the table's
    lost: bool = field(default=False, compare=False)  # the catalog does not show its table

    def __str__(self) -> str:
        return f"{self.table}.{shown(self.column)}"

    @property
    def stable_name(self) -> str:
        """What the names of its objects derive from. No rename changes it."""
        return self.pinned_name or str(self)

    def moved_to(self, table: Relation, new_column: str) -> Self:
        """The same column, with the same objects, under its present names."""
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
    def slug(self) -> str:
        return hashlib.sha256(self.stable_name.encode()).hexdigest()[:12]

    @property
    def new_sql(self) -> str:
        return ident(self.new_column)

    @property
    def reader_signature(self) -> str:
        schema = self.reader_schema or self.table.schema
        return f"{ident(schema, self.reader or '')}({self.table.sql})"

    @property
    def reader_type(self) -> str:
        """A function's result has a collation only by its type, so such a column gets a domain."""
        if not self.collation:
            return self.plaintext_type
        name = fitted(f"aegis_{self.slug[:8]}_", self.column, "")
        return ident(self.reader_schema or self.table.schema, name)

    @property
    def value_type(self) -> str:
        """The type whose `=` compares its values."""
        return self.base_type or self.plaintext_type

    @property
    def guard(self) -> str:
        """Its name sorts before the dual-write trigger's, which fires beside it in a rebuild."""
        return fitted(f"{TRIGGER_PREFIX}-guard_", self.column, "")

    @property
    def rules_table(self) -> Relation:
        return Relation("aegis", f"rules_{self.slug}")

    @property
    def matcher(self) -> str | None:
        """The name of the function that searches it. A column with no reader has none."""
        is_searched = self.lookup or self.pending not in (None, NO_LOOKUP)
        return names.matcher(self.column) if is_searched and self.reader else None

    @property
    def format_check(self) -> str:
        return fitted("aegis_", self.column, "_format")

    @property
    def has_spellings(self) -> bool:
        """True if different plaintexts can stand for one value of the column, as for a date."""
        return self.is_text and self.plaintext_type != "text"

    @property
    def twin(self) -> str:
        """What the names of pg_aegis's functions for it end in."""
        return "" if self.is_text else "_bytea"

    def create_trigger(self, name: str, events: str, action: str) -> list[str]:
        """Replacing a trigger takes no lock slots, where dropping takes one for each partition."""
        return [
            statement
            for table in self._trigger_tables
            for statement in (
                f"CREATE OR REPLACE TRIGGER {ident(name)} BEFORE {events} ON {table.sql}"
                f" FOR EACH ROW {action}",
                # ALWAYS: bulk loaders and logical replication switch ordinary triggers off.
                f"ALTER TABLE {table.sql} ENABLE ALWAYS TRIGGER {ident(name)}",
            )
        ]

    def drop_trigger(self, name: str) -> list[str]:
        return [f"DROP TRIGGER IF EXISTS {ident(name)} ON {t.sql}" for t in self._trigger_tables]

    @property
    def _trigger_tables(self) -> tuple[Relation, ...]:
        """PostgreSQL gives partitions their table's triggers, but not INHERITS children."""
        return (self.table, *self.children)

    def sealed_under(self, key_ids: Iterable[int]) -> str:
        """SQL that is true if the new column's value names one of these keys.

        It reads only a value's header. `rejects keep` puts one zero byte before that header.
        """
        value = f"{ROW}.{self.new_sql}"
        is_kept = f"pg_catalog.substr({value}, 1, 1) = pg_catalog.decode('00', 'hex')"
        key_id = f"pg_catalog.substr({value}, CASE WHEN {is_kept} THEN 3 ELSE 2 END, 4)"
        listed = ", ".join(f"pg_catalog.decode('{each:08x}', 'hex')" for each in key_ids)
        return f"{key_id} IN ({listed})" if listed else "false"
