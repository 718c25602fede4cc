"""Finds the tables that the user's SQL text names."""

import re
from collections.abc import Collection, Mapping, Sequence

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation

_WORD = re.compile(r"\w+")


class TableNames:
    """`tables` are those that the caller asks about. A partition of one stands for that table."""

    def __init__(self, db: Database, tables: Collection[Relation]) -> None:
        self.tables = frozenset(tables)
        self._db = db
        self._columns: dict[Relation, dict[str, str]] = {}
        self._by_name: dict[str, dict[str, Relation]] = {}
        self._by_oid: dict[int, Relation] = {}
        self._words: set[str] = set()
        for oid, schema, name, root_schema, root_name in db.rows(
            """WITH RECURSIVE ours (root, oid) AS (
                SELECT c.oid, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                WHERE (n.nspname, c.relname) IN (SELECT * FROM unnest($1::name[], $2::name[]))
                UNION SELECT root, inhrelid FROM ours JOIN pg_inherits ON inhparent = oid)
            SELECT c.oid, n.nspname, c.relname, rn.nspname, r.relname
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            LEFT JOIN ours ON ours.oid = c.oid JOIN pg_class r ON r.oid = coalesce(root, c.oid)
            JOIN pg_namespace rn ON rn.oid = r.relnamespace
            WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'c') AND c.relpersistence <> 't'
              AND n.nspname NOT IN ('pg_catalog', 'information_schema')
            ORDER BY n.nspname = ANY (current_schemas(false)) DESC, 2""",
            [table.schema for table in self.tables],
            [table.name for table in self.tables],
        ):
            table = Relation(
                root_schema, root_name
            )  # a partition or child of ours counts as its table
            self._by_oid[oid] = self._by_name.setdefault(name, {})[schema] = table
            if table in self.tables:
                self._words.add(_longest_word(name))
        # The functions that return rows of `tables`, by name.
        self.results: dict[str, Relation] = {}
        for name, oid in db.rows(
            """SELECT p.proname, t.typrelid FROM pg_proc p JOIN pg_type t ON t.oid = p.prorettype
            WHERE t.typrelid <> 0"""
        ):
            if self._by_oid.get(oid) in self.tables:
                self.results[name] = self._by_oid[oid]
                self._words.add(_longest_word(name))

    def by_oid(self, oid: int) -> Relation | None:
        return self._by_oid.get(oid)

    def find(self, name: tuple[str, ...], schemas: Sequence[str] = ()) -> Relation | None:
        """An unqualified name is looked for in `schemas`, then in `tables`, then anywhere."""
        found = self._by_name.get(name[-1], {}) if name else {}
        if len(name) > 1:
            return found.get(name[-2])
        likely = [found[each] for each in schemas if each in found]
        likely += [table for table in found.values() if table in self.tables]
        return next(iter([*likely, *found.values()]), None)

    def may_be_in(self, text: str) -> bool:
        """A quick test that spares the scanner most texts."""
        return not self._words.isdisjoint(["", *_WORD.findall(text.lower())])

    def columns(self, table: Relation) -> Mapping[str, str]:
        """Each column's type by its name, in the table's order."""
        if table not in self._columns:
            self._columns[table] = dict(
                self._db.rows(
                    """SELECT a.attname, a.atttypid::regtype::text FROM pg_attribute a
                    JOIN pg_class c ON c.oid = a.attrelid
                    JOIN pg_namespace n ON n.oid = c.relnamespace
                    WHERE n.nspname = $1 AND c.relname = $2 AND a.attnum > 0
                      AND NOT a.attisdropped ORDER BY a.attnum""",
                    table.schema,
                    table.name,
                )
            )
        return self._columns[table]


def _longest_word(name: str) -> str:
    return str(max(_WORD.findall(name.lower()), key=len, default=""))
