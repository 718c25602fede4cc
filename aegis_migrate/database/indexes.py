"""An index that we build while the table is in use, and what the catalog says of it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import Leaf
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, fitted, ident, literal

_STATUS = """SELECT i.indisvalid, EXISTS (
        SELECT FROM pg_constraint WHERE conindid = c.oid AND conrelid = i.indrelid)
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
    WHERE i.indrelid = $1::regclass AND c.relname = $2"""


@dataclass(frozen=True)
class Index:
    """It names no table, so it still fits one that was renamed."""

    name: str
    keys: list[str]  # in SQL
    is_unique: bool = False
    using: str = ""  # the method, columns and options, if not just a btree on the keys
    where: str = ""
    constraint: str = ""  # its definition, if the index belongs to one
    tablespace: str | None = None
    comment: str | None = None
    partition_names: Mapping[str, str] = field(default_factory=dict)  # by the partition's name

    def name_on(self, table: Relation, leaf: Leaf) -> str:
        if leaf.relation == table:
            return self.name
        digest = hashlib.sha256(str(leaf.relation).encode()).hexdigest()[:8]
        return self.partition_names.get(str(leaf.relation), fitted("", self.name, f"_{digest}"))

    def with_column_renamed(self, old: str, new: str) -> "Index":
        """Both names are in SQL. A function, type, method or option may have the old one too."""
        token = re.compile(rf"""(?<![\w$".:]){re.escape(old)}(?![\w$".=]| ?\()""")

        def renamed(sql: str) -> str:
            return token.sub(lambda _: new, sql)

        return replace(
            self,
            keys=[renamed(key) for key in self.keys],
            using=renamed(self.using),
            where=renamed(self.where),
            constraint=renamed(self.constraint),
        )

    def create_sql(self, table: Relation, name: str = "", concurrently: bool = False) -> str:
        words = (
            "CREATE UNIQUE INDEX" if self.is_unique else "CREATE INDEX",
            "CONCURRENTLY" if concurrently else "",
            f"{ident(name or self.name)} ON {table.sql}",
            f"USING {self.using}" if self.using else f"({', '.join(self.keys)})",
            f"TABLESPACE {ident(self.tablespace)}" if self.tablespace else "",
            f"WHERE {self.where}" if self.where else "",
        )
        return " ".join(filter(None, words))

    def comment_sql(self, table: Relation) -> list[str]:
        if not self.comment:
            return []
        on = f"INDEX {ident(table.schema, self.name)}"
        if self.constraint:
            on = f"CONSTRAINT {ident(self.name)} ON {table.sql}"
        return [f"COMMENT ON {on} IS {literal(self.comment)}"]


def validity(db: Database, table: Relation, name: str) -> bool | None:
    """None if the table has no index of this name. False for one whose build did not end."""
    valid: bool | None = db.value(_STATUS, table.sql, name)
    return valid


def has_constraint(db: Database, table: Relation, name: str) -> bool:
    return any(row[1] for row in db.rows(_STATUS, table.sql, name))


def stands(db: Database, table: Relation, index: Index) -> bool:
    if not validity(db, table, index.name):
        return False
    if index.constraint:
        return has_constraint(db, table, index.name)
    # A partitioned table's index covers its partitions. Children that inherit need their own.
    leaves = catalog.leaves(db, table)
    return table not in (leaf.relation for leaf in leaves) or all(
        validity(db, leaf.relation, index.name_on(table, leaf)) for leaf in leaves
    )
