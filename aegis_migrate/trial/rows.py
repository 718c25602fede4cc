"""Samples a few rows of the tables that matter, with the rows that they refer to."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import psycopg

from aegis_migrate.database import connection
from aegis_migrate.database.connection import READ_SETTINGS, Database
from aegis_migrate.database.plain import TEXT_SETTINGS
from aegis_migrate.database.quoting import ROW, Relation, ident, literal
from aegis_migrate.schema.target import Target
from aegis_migrate.trial.production import USERS_SCHEMA
from aegis_migrate.trial.report import Report

_ROWS, _ROWS_WITH_VALUE, _LARGEST_VALUE = 20, 5, 100_000
_REFERENCE_DEPTH = 6
_TIMEOUT = "5s"
_TABLES = f"""SELECT c.oid, n.nspname, c.relname, c.relispartition,
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
              AND NOT attisdropped AND attgenerated = '' ORDER BY attnum)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND {USERS_SCHEMA}"""
_REFERENCES = """SELECT conrelid, confrelid,
        (SELECT string_agg(format('%I', attname), ', ' ORDER BY array_position(conkey, attnum))
         FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)),
        (SELECT string_agg(format('%I', attname), ', ' ORDER BY array_position(confkey, attnum))
         FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY (confkey))
    FROM pg_constraint k WHERE contype = 'f' AND NOT EXISTS (
        SELECT FROM pg_constraint p WHERE p.oid = k.conparentid AND p.confrelid <> k.confrelid)
      AND (SELECT relkind FROM pg_class WHERE oid = conrelid) = 'r'"""
# Reading such a table would make production ask another server.
_ABOVE_FOREIGN = """WITH RECURSIVE above AS (SELECT ftrelid AS oid FROM pg_foreign_table
    UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = above.oid) TABLE above"""


@dataclass(frozen=True)
class Rows:
    """Of one table or partition, as lines of COPY."""

    table: Relation
    columns: str
    lines: list[bytes] = field(repr=False)


@dataclass(frozen=True)
class Sample:
    tables: list[Relation]  # those that matter; partitions are not listed
    rows: list[Rows]
    sequences: list[tuple[str, int]]


def sample(
    db: Database, targets: Collection[Target], texts: str, is_under_way: bool, report: Report
) -> Sample:
    """A table matters if it is migrated, or if `texts` name it."""
    settings = READ_SETTINGS | {"row_security": "on"}  # any rows will do, so policies may choose
    with db.transaction(undo=True, isolation="REPEATABLE READ, READ ONLY", **settings):
        return _Sampler(db, report).take(targets, texts.lower(), is_under_way)


class _Sampler:
    """Rows are known by their places in one snapshot, so that no value is in any SQL text."""

    def __init__(self, db: Database, report: Report) -> None:
        self._db, self._report = db, report
        found, foreign = db.rows(_TABLES), set(db.column(_ABOVE_FOREIGN))
        self._tables = {oid: Relation(schema, name) for oid, schema, name, _, _ in found}
        self._partitions = {row[0] for row in found if row[3]}
        self._columns = {row[0]: row[4] for row in found}
        self._above_foreign = foreign
        self._places: dict[int, set[str]] = defaultdict(set)

    def take(self, targets: Collection[Target], texts: str, is_under_way: bool) -> Sample:
        migrated = {target.table for target in targets}
        chosen = [
            oid
            for oid, table in self._tables.items()
            if table in migrated
            or (oid not in self._partitions and _matters(table, texts, migrated))
        ]
        for oid in chosen:
            self._pick(oid, f"true LIMIT {_ROWS}")
            for target in (each for each in targets if each.table == self._tables[oid]):
                size = f"pg_column_size({ROW}.{target.legacy_sql})"
                self._pick(oid, f"{size} < {_LARGEST_VALUE} LIMIT {_ROWS_WITH_VALUE}")
        self._follow_references()
        ours = {target.new_column for target in targets if is_under_way}
        rows = [each for oid in list(self._places) for each in self._read(oid, ours)]
        sequences = self._db.rows(
            """SELECT format('%I.%I', schemaname, sequencename), last_value FROM pg_sequences
            WHERE last_value IS NOT NULL"""
        )
        return Sample([self._tables[oid] for oid in chosen], rows, sequences)

    def _pick(self, oid: int, condition: str) -> None:
        if oid not in self._tables or oid in self._above_foreign:
            return
        query = f"SELECT tableoid, ctid::text FROM {self._tables[oid].sql} AS {ROW} WHERE "
        try:
            with self._db.transaction(statement_timeout=_TIMEOUT, lock_timeout=_TIMEOUT):
                for holder, place in self._db.rows(query + condition):
                    self._places[holder].add(place)
        except psycopg.Error as error:
            self._skip(oid, error)

    def _follow_references(self) -> None:
        references, followed = self._db.rows(_REFERENCES), defaultdict[int, set[str]](set)
        for _ in range(_REFERENCE_DEPTH):
            new = {oid: places - followed[oid] for oid, places in self._places.items()}
            for child, parent, columns, key in references:
                if new.get(child):
                    self._pick(
                        parent, f"({key}) IN (SELECT {columns} {self._at(child, new[child])})"
                    )
                    followed[child] |= new[child]

    def _at(self, oid: int, places: Iterable[str]) -> str:
        listed = ", ".join(map(literal, sorted(places)))
        table = self._tables[oid].sql
        return f"FROM ONLY {table} AS {ROW} WHERE ctid = ANY (ARRAY[{listed}]::tid[])"

    def _read(self, oid: int, ours: Collection[str]) -> Iterable[Rows]:
        table = self._tables[oid]
        columns = ", ".join(ident(name) for name in self._columns[oid] if name not in ours)
        select = f"COPY (SELECT {columns} {self._at(oid, self._places[oid])}) TO STDOUT"
        try:
            with (
                self._db.transaction(undo=False, **TEXT_SETTINGS),
                self._db.connection.cursor().copy(select) as copy,
            ):
                return [Rows(table, columns, [bytes(line) for line in copy])]
        except psycopg.Error as error:
            self._skip(oid, error)
            return []

    def _skip(self, oid: int, error: psycopg.Error) -> None:
        if connection.is_lost(error):
            raise error
        why = f"reading them took over {_TIMEOUT}, or failed (SQLSTATE {error.sqlstate})"
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            why = "this role may not read them all"
        self._report.not_load(f"some rows of {self._tables[oid]}", why)


def _matters(table: Relation, texts: str, migrated: Collection[Relation]) -> bool:
    """A trigger may build a name such as player_history at run time."""
    name = table.name.lower()
    is_kin = any(f"_{each.name}_" in f"_{table.name}_" for each in migrated)
    return is_kin or name in texts or name.replace('"', '""') in texts
