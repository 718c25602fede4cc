"""Searches the whole database for values under a key's versions, by their headers."""

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from psycopg import errors

from aegis_migrate.ciphers.envelope import KEPT, SealingKey
from aegis_migrate.database import row_security
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, Relation, ident, shown
from aegis_migrate.engine import scans
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.keyadmin import columns
from aegis_migrate.wording import counted

# A partitioned table stands for its partitions, unless one of them is foreign.
_COLUMNS = """WITH mixed AS (SELECT pg_partition_root(ftrelid) AS root FROM pg_foreign_table)
    SELECT n.nspname, c.relname, c.relkind::text, a.attname, a.atttypid, a.attgenerated <> '',
        EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conkey = ARRAY[a.attnum]
            AND conname ~ '^aegis_.*_format$')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    WHERE c.relkind IN ('r', 'p', 'm', 'f') AND c.relispopulated AND c.relpersistence <> 't'
      AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'aegis', 'aegis_migrate')
      AND CASE WHEN pg_partition_root(c.oid) IN (TABLE mixed) THEN c.relkind <> 'p'
          ELSE NOT c.relispartition END
    ORDER BY 1, 2, a.attnum"""
# What a type is made of: a domain's base type, an array's elements, or a composite's fields.
_PARTS = """SELECT 'base', '', typbasetype FROM pg_type WHERE oid = $1 AND typtype = 'd'
    UNION ALL SELECT 'element', '', oid FROM pg_type WHERE typarray = $1
    UNION ALL SELECT 'field', attname::text, atttypid FROM pg_type t
    JOIN pg_attribute ON attrelid = typrelid WHERE t.oid = $1 AND attnum > 0 AND NOT attisdropped"""
_BYTEA = 17
_READ_ALL = (
    "Connect as a role that can read every row. Under forced row security, the table's owner can, "
    'with bypass = "owner" in the playbook.'
)


@dataclass(frozen=True)
class Place:
    """A column whose type is or contains bytea."""

    table: Relation
    kind: str  # the table's relkind
    column: str
    type: int
    is_generated: bool
    has_our_check: bool  # as a detached partition's column has
    is_nested: bool  # in an array or a composite
    is_recorded: bool  # a migration has it

    def __str__(self) -> str:
        return f"{self.table}.{shown(self.column)}"

    @property
    def can_be_updated(self) -> bool:
        return not (self.kind == "m" or self.is_generated or self.is_nested)


@dataclass
class Found:
    key: str
    counts: dict[Place, int] = field(default_factory=dict)  # of rows
    unsearched: dict[Relation, str] = field(default_factory=dict)  # each with the reason

    def __bool__(self) -> bool:
        return bool(self.counts or self.unsearched)

    def __str__(self) -> str:
        held = [f"{counted(count, 'value')} in {place}" for place, count in self.counts.items()]
        unseen = [f"{table} could not be searched: {why}" for table, why in self.unsearched.items()]
        return "".join(f"\n- {each}." for each in (*held, *unseen))

    @property
    def remedy(self) -> str:
        lines = list(map(self._remedy, self.counts))
        if self.unsearched:
            lines.append(f"{_READ_ALL} A foreign table is never searched.")
        others = [place.table for place in self.counts if not place.is_recorded]
        if tables := dict.fromkeys((*others, *self.unsearched)):
            flags = " ".join(f"`--leave {shlex.quote(str(table))}`" for table in tables)
            lines.append(f"For a table with no such value that must stay readable, add: {flags}")
        return "\n".join(dict.fromkeys(lines))

    def _remedy(self, place: Place) -> str:
        if place.kind == "m":
            return f"After `keys reencrypt`, run `REFRESH MATERIALIZED VIEW {place.table}`."
        if place.is_generated:
            return f"{place} is generated. Re-encrypt the column that it is computed from."
        if place.is_nested:
            return f"Open the values inside {place} and seal them again, with an UPDATE."
        copies = "" if place.is_recorded or place.has_our_check else " --copies"
        return f"Run `aegis-migrate keys reencrypt {shlex.quote(self.key)}{copies}`."


class Search:
    """`leave` names tables to pass over, but for the columns that a migration has there."""

    def __init__(self, db: Database, key: str, leave: Collection[str], recorded_too: bool) -> None:
        self._db, self._key, self._leave, self._recorded_too = db, key, leave, recorded_too
        self._parts = cache(partial(db.rows, _PARTS))

    def tables(self) -> dict[Relation, tuple[Place, ...]]:
        recorded = {
            (table, target.new_column)
            for use in columns.uses(self._db, self._key)
            for target in use.targets
            for table in (target.table, *target.children)
        }
        found: dict[Relation, tuple[Place, ...]] = {}
        for schema, name, kind, column, type_id, is_generated, has_check in self._db.rows(_COLUMNS):
            table = Relation(schema, name)
            is_recorded = (table, column) in recorded
            is_wanted = self._recorded_too if is_recorded else str(table) not in self._leave
            if is_wanted and (test := self._test(type_id, "itself", str)):
                facts = (is_generated, has_check, test != "(itself)", is_recorded)
                place = Place(table, kind, column, type_id, *facts)
                found[table] = (*found.get(table, ()), place)
        return found

    def run(self, versions: Sequence[SealingKey]) -> Found:
        """It reads each table once, and also those that were made or renamed meanwhile."""
        found, done = Found(self._key), set[tuple[Place, ...]]()
        while left := [each for each in self.tables().values() if each not in done]:
            for places in left:
                done.add(places)
                self._read(places, versions, found)
        return found

    def _read(self, places: Sequence[Place], versions: Sequence[SealingKey], found: Found) -> None:
        db, table, is_sealed = self._db, places[0].table, partial(_is_sealed, versions)
        if places[0].kind == "f":
            found.unsearched[table] = "it is a foreign table"
            return
        tests = [self._test(each.type, f"{ROW}.{ident(each.column)}", is_sealed) for each in places]
        counts = ", ".join(f"count(*) FILTER (WHERE {test})" for test in tests)
        source = f"{'' if places[0].kind == 'p' else 'ONLY '}{table.sql} AS {ROW}"

        def read(marker: str) -> Sequence[int]:
            with db.table_read():
                row_security.see_all_rows(db, table)
                return db.rows(f"{marker} SELECT {counts} FROM {source}")[0]

        try:
            pairs = zip(places, scans.read_whole(db, table, read), strict=True)
            found.counts |= {place: count for place, count in pairs if count}
        except (errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName):
            pass  # it was dropped, or comes again under its new name
        except errors.InsufficientPrivilege as error:
            why = str(error.diag.message_primary)
            if ours := [place for place in places if place.is_recorded]:
                raise AegisMigrateError(
                    f"{ours[0]} can't be checked: {why}.",
                    _READ_ALL,
                ) from None
            found.unsearched[table] = why

    def _test(self, type_id: int, value: str, of_bytea: Callable[[str], str]) -> str:
        """SQL that applies `of_bytea` to each bytea in a value. It is empty if there is none."""
        if type_id == _BYTEA:
            return f"({of_bytea(value)})"
        return " OR ".join(filter(None, self._tests_of_parts(type_id, value, of_bytea)))

    def _tests_of_parts(
        self, type_id: int, value: str, of_bytea: Callable[[str], str]
    ) -> Iterator[str]:
        for kind, name, part in self._parts(type_id):
            if kind != "element":
                yield self._test(part, f"({value}).{ident(name)}" if name else value, of_bytea)
            elif test := self._test(part, "element.value", of_bytea):
                elements = f"(SELECT pg_catalog.unnest({value}) AS value) element"
                yield f"EXISTS (SELECT FROM {elements} WHERE {test})"


def _is_sealed(versions: Sequence[SealingKey], value: str) -> str:
    """It goes by the format, the key id and the length, and fetches only a value's first bytes."""
    forms = [(key.header, key.format.overhead) for key in versions]
    for key in (each.without_lookup for each in versions):
        forms.append((KEPT + key.header, len(KEPT) + key.format.overhead))
    return " OR ".join(
        f"pg_catalog.octet_length({value}) >= {least}"
        f" AND pg_catalog.substr({value}, 1, {len(start)})"
        f" = pg_catalog.decode('{start.hex()}', 'hex')"
        for start, least in forms
    )
